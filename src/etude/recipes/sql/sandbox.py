"""The process in which queries run, one at a time. It is a script that needs only the standard library.

SQLite cannot interrupt a single long function call, and its memory limit covers a whole process.
So limits hold, and touch nobody else, only if each running query has a process to itself.
"""

import contextlib
import marshal
import resource
import signal
import sqlite3
import sys
from typing import IO, Any

MAX_ROWS = 100_000
MAX_RESULT_MIB = 32
MAX_HEAP_MIB = 256

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_FILE_FAULTS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOTADB,
}
_CELL_BYTES = 16

Reply = tuple[str, Any]  # "rows", "query_error", "limit" or "file_error", and its details


def send(pipe: IO[bytes], message: tuple[Any, ...]) -> None:
    payload = marshal.dumps(message)
    pipe.write(len(payload).to_bytes(8, "big") + payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Raises `EOFError` once the other end has gone."""
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(8), "big")))


def decode(text: bytes) -> str:
    """Real databases hold broken UTF-8. Like Spider's evaluator, this drops the bad bytes."""
    return text.decode(errors="ignore")


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    allowed = (
        action in _READING
        or (action == sqlite3.SQLITE_FUNCTION and second not in _UNSAFE_FUNCTIONS)
        # SQLite asks for these two itself when it opens json_each or a full-text table. Neither can write.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
        or (action == sqlite3.SQLITE_PRAGMA and first == "data_version")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _fetch(cursor: sqlite3.Cursor, keep_rows: int) -> Reply:
    rows = []
    count = size = 0
    for count, row in enumerate(cursor, 1):
        size += sum([_CELL_BYTES + (len(cell) if isinstance(cell, str | bytes) else 0) for cell in row])
        if count > MAX_ROWS:
            return "limit", f"the result has more than {MAX_ROWS} rows"
        if size > MAX_RESULT_MIB << 20:
            return "limit", f"the result is larger than {MAX_RESULT_MIB} MiB"
        if count <= keep_rows:
            rows.append(row)
    return "rows", ([column[0] for column in cursor.description or ()], rows, count)


def _run(uri: str, query: str, keep_rows: int) -> Reply:
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
            connection.text_factory = decode
            connection.execute(f"PRAGMA hard_heap_limit = {MAX_HEAP_MIB << 20}")
            connection.execute("PRAGMA temp_store = MEMORY")  # so that a sort cannot fill the disk instead
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            connection.set_authorizer(_authorize)
            return _fetch(connection.execute(query), keep_rows)
    except MemoryError:
        return "limit", f"the query needs more than {MAX_HEAP_MIB} MiB of memory"
    except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return "file_error" if primary_code in _FILE_FAULTS else "query_error", str(error)


def main() -> None:
    # Some builds of SQLite do not count their memory, and ignore the heap limit.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (4 * MAX_HEAP_MIB << 20,) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            uri, query, keep_rows, cpu_seconds = receive(sys.stdin.buffer)
            # The kernel ends this process when the time is up. It counts CPU time: load fails no query.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            reply = _run(uri, query, keep_rows)
            signal.setitimer(signal.ITIMER_PROF, 0)
            send(sys.stdout.buffer, reply)


if __name__ == "__main__":
    main()
