"""The process in which queries run, one at a time. It is a script that needs only the standard library.

SQLite cannot interrupt a single long function call, and its memory limit covers a whole process.
So limits hold, and touch nobody else, only if each running query has a process to itself.
The sandboxes of DuckDB and PostgreSQL use its loop and its limits on a result.
"""

import contextlib
import os
import pickle
import resource
import signal
import sqlite3
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

MAX_ROWS = 100_000
MAX_RESULT_MIB = 32
MAX_HEAP_MIB = 256
TOO_LARGE = f"the result is larger than {MAX_RESULT_MIB} MiB"

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_FILE_FAULTS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_READONLY,
}
_READ_ONLY_FOLDER = {sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN}
_CELL_BYTES = _HEADER_BYTES = 16
_TIMERS = {signal.ITIMER_PROF: signal.SIGPROF, signal.ITIMER_REAL: signal.SIGALRM}

Reply = tuple[str, Any]  # a kind, such as "rows", "query_error", "limit" or "fault", and its details


class DatabaseFault(Exception):
    """The database could not be read, whatever the query."""


def too_slow(seconds: float) -> str:
    return f"the query took more than {seconds:g} s"


def send(pipe: IO[bytes], message: tuple[Any, ...]) -> None:
    payload = pickle.dumps(message)
    pipe.write(len(payload).to_bytes(8, "big") + payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Raises `EOFError` once the other end has gone."""
    return pickle.loads(pipe.read(int.from_bytes(pipe.read(8), "big")))


def decode(text: bytes) -> str:
    """Real databases hold broken UTF-8. Like Spider's evaluator, this drops the bad bytes."""
    return text.decode(errors="ignore")


def connect(path: str) -> sqlite3.Connection:
    """Opens a SQLite file to read it."""
    uri = f"{Path(path).as_uri()}?mode=ro"
    connection = sqlite3.connect(uri, uri=True, isolation_level=None)
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        connection.close()
        # To read in WAL mode SQLite makes two files, which a read-only folder forbids. Without a log beside
        # it, nobody has the database open and the file holds every row, so it can be read without locks.
        log = Path(f"{Path(path).resolve()}-wal")
        if _primary_code(error) not in _READ_ONLY_FOLDER or (log.exists() and log.stat().st_size):
            raise
        connection = sqlite3.connect(f"{uri}&immutable=1", uri=True, isolation_level=None)
    connection.text_factory = decode
    return connection


def _primary_code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    allowed = (
        action in _READING
        or (action == sqlite3.SQLITE_FUNCTION and second not in _UNSAFE_FUNCTIONS)
        # SQLite asks for these two itself when it opens json_each or a full-text table. Neither can write.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
        or (action == sqlite3.SQLITE_PRAGMA and first == "data_version")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _size(cells: tuple[Any, ...]) -> int:
    texts = sum([len(cell) for cell in cells if isinstance(cell, str | bytes)])
    return texts + _CELL_BYTES * len(cells) + sum([_size(cell) for cell in cells if type(cell) is tuple])


def collect(columns: list[str], rows: Iterable[tuple[Any, ...]], keep_rows: int) -> Reply:
    kept = []
    count = size = 0
    for count, row in enumerate(rows, 1):
        size += _size(row)
        if count > MAX_ROWS:
            return "limit", f"the result has more than {MAX_ROWS} rows"
        if size > MAX_RESULT_MIB << 20:
            return "limit", TOO_LARGE
        if count <= keep_rows:
            kept.append(row)
    return "rows", (columns, kept, count)


def _run(path: str, query: str, keep_rows: int, seconds: float) -> Reply:
    # The kernel ends this process when the time is up. It counts CPU time: load fails no query.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with contextlib.closing(connect(path)) as connection:
            connection.execute(f"PRAGMA hard_heap_limit = {MAX_HEAP_MIB << 20}")
            connection.execute("PRAGMA temp_store = MEMORY")  # so that a sort cannot fill the disk instead
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            connection.set_authorizer(_authorize)
            cursor = connection.execute(query)
            return collect([column[0] for column in cursor.description or ()], cursor, keep_rows)
    except MemoryError:
        return "limit", f"the query needs more than {MAX_HEAP_MIB} MiB of memory"
    except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
        return "fault" if _primary_code(error) in _FILE_FAULTS else "query_error", str(error)


def _read_header(path: str) -> Reply:
    """Done here, because a process that closes a file loses every lock that it holds on it."""
    try:
        with Path(path).open("rb") as file:
            return "header", file.read(_HEADER_BYTES)
    except OSError as error:
        return "fault", error.strerror


def serve(handlers: dict[str, Callable[..., Reply]], process_mib: int = 4 * MAX_HEAP_MIB) -> None:
    """Answers requests, each a handler's name and its arguments, until the input closes."""
    # Not every allocation is counted: some builds of SQLite ignore their heap limit altogether.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (process_mib << 20,) * 2)
    for number in _TIMERS.values():
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TIMERS.values())
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not be taken for a reply
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            name, *arguments = receive(sys.stdin.buffer)
            try:
                reply = handlers[name](*arguments)
            except DatabaseFault as fault:
                reply = "fault", str(fault)
            for timer in _TIMERS:
                signal.setitimer(timer, 0)
            send(replies, reply)


if __name__ == "__main__":
    serve({"run": _run, "read_header": _read_header})
