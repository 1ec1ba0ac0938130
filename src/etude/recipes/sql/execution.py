"""Runs untrusted SQL, read-only and within limits, in a pool of `sandbox` processes."""

import asyncio
import atexit
import contextlib
import functools
import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from etude import ConfigError, RunError
from etude.recipes.sql import sandbox
from etude.recipes.sql.addresses import is_url, locate, unreadable, version_of

CPU_SECONDS = 5.0
MAX_SANDBOXES = 8

Row = tuple[Any, ...]
SqlDialect = Literal["SQLite", "DuckDB", "PostgreSQL"]

_ARGUMENTS = {
    "SQLite": ["-I", "-S", sandbox.__file__],
    "DuckDB": ["-P", "-m", "etude.recipes.sql.duckdb_sandbox"],
    "PostgreSQL": ["-P", "-m", "etude.recipes.sql.postgresql_sandbox"],
}
_DRIVERS = {"DuckDB": "duckdb", "PostgreSQL": "psycopg"}
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_TIME_IS_UP = (-signal.SIGPROF, -signal.SIGALRM)


@dataclass(frozen=True)
class QueryResult:
    """What a query returned, or why it did not run. `rows` may be only the first of `row_count`."""

    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    row_count: int = 0
    error: str | None = None
    hit_limit: bool = False


class _Sandbox:
    def __init__(self, dialect: SqlDialect) -> None:
        if (driver := _DRIVERS.get(dialect)) and not importlib.util.find_spec(driver):
            raise ConfigError(f"{dialect} needs {driver}. In Etude's folder, run: pip install '.[sql]'")
        # Its own session keeps Ctrl-C away from it. It ends when its input closes.
        self._process = subprocess.Popen(
            [sys.executable, *_ARGUMENTS[dialect]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def ask(self, request: tuple[Any, ...]) -> sandbox.Reply:
        """Returns the sandbox's reply, or "ended" and the exit code if its process died."""
        assert self._process.stdin and self._process.stdout
        try:
            sandbox.send(self._process.stdin, request)
            reply: sandbox.Reply = sandbox.receive(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self.close()
            return "ended", self._process.returncode
        except BaseException:
            self.close()
            raise
        return reply

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


class _SandboxPool:
    """Sandboxes start on demand and are reused."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: dict[tuple[str, ...], list[_Sandbox]] = {}
        self._slots = threading.Semaphore(MAX_SANDBOXES)
        # Not the event loop's own threads, which LangChain needs and slow queries would use up.
        self.threads = ThreadPoolExecutor(MAX_SANDBOXES, thread_name_prefix="sql")

    def ask(self, dialect: SqlDialect, request: tuple[Any, ...]) -> sandbox.Reply:
        # A sandbox keeps the variables that it started with, and libpq reads the password from them.
        variables = (f"{name}={os.environ[name]}" for name in os.environ if name.startswith("PG"))
        idle = self._idle.setdefault((dialect, *variables) if dialect == "PostgreSQL" else (dialect,), [])
        with self._slots:
            try:
                process = idle.pop()
            except IndexError:
                process = _Sandbox(dialect)
            kind, details = process.ask(request)
            if kind == "ended" and details not in _TIME_IS_UP:  # killed from outside, perhaps while idle
                process = _Sandbox(dialect)
                kind, details = process.ask(request)
            if kind != "ended":
                idle.append(process)
            return kind, details

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()


_pool = _SandboxPool()
atexit.register(_pool.close)
os.register_at_fork(after_in_child=_pool.reset)


def _ask(dialect: SqlDialect, handler: str, address: str, *arguments: object) -> sandbox.Reply:
    """Raises unless the sandbox replied, or was ended for taking too long over a file."""
    kind, details = _pool.ask(dialect, (handler, address, *arguments))
    if kind == "fault":
        raise unreadable(address, details)
    if kind == "ended" and details not in _TIME_IS_UP:
        raise RunError(
            f"The process that runs SQL ended twice, with code {details}. Check for lack of memory."
        )
    if kind == "ended" and dialect == "PostgreSQL":
        raise unreadable(address, "the server stopped answering")
    return kind, details


def dialect_of(database: str | Path) -> SqlDialect:
    """A file is known by its content, since `.db` is used for both kinds."""
    address = locate(database)
    return "PostgreSQL" if is_url(address) else _dialect_of_file(address, version_of(address))


@functools.lru_cache(maxsize=1024)
def _dialect_of_file(path: str, _version: int) -> SqlDialect:
    _, header = _ask("SQLite", "read_header", path)
    return "DuckDB" if header[8:12] == b"DUCK" else "SQLite"


def ask_for_tables(address: str) -> tuple[list[Row], list[Row]]:
    """The tables and keys of DuckDB or PostgreSQL, with every name spelled as a query must write it.

    A table is its name, its spelling, whether it is stored, and each column's name, spelling and type.
    A key is its table and columns, and then the table and columns that it refers to, if any.
    """
    tables, keys = _ask(dialect_of(address), "list_tables", address)[1]
    return tables, keys


def run_query(
    database: str | Path, query: str, keep_rows: int = sandbox.MAX_ROWS, cpu_seconds: float = CPU_SECONDS
) -> QueryResult:
    """Thread-safe. The query's own failure is returned in `error`, and any other failure raises."""
    address = locate(database)
    dialect = dialect_of(address)
    if dialect != "SQLite" and _NOT_TEXT.search(query):
        return QueryResult(error="the query holds a character that is not text")
    kind, details = _ask(dialect, "run", address, str(query), keep_rows, cpu_seconds)
    if kind == "rows":
        return QueryResult(*details)
    if kind == "ended":
        return QueryResult(error=sandbox.too_slow(cpu_seconds), hit_limit=True)
    return QueryResult(error=details, hit_limit=kind == "limit")


async def run_query_async(database: str | Path, query: str, keep_rows: int = sandbox.MAX_ROWS) -> QueryResult:
    """`run_query` without blocking the event loop."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_pool.threads, run_query, database, query, keep_rows)
