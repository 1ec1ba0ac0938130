"""The process in which queries on PostgreSQL run. Each has a new session, so none can affect the next.

A query becomes a cursor, which only one SELECT can be, in a read-only transaction that is never committed.
Functions could still read files, open connections or lift limits: `postgresql_guard` refuses those.
"""

import contextlib
import math
import random
import re
import signal
import time
from collections.abc import Generator, Iterator
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.types.string import TextLoader

from etude.recipes.sql import sandbox
from etude.recipes.sql.cells import plain
from etude.recipes.sql.postgresql_guard import find_refusal

Connection = psycopg.Connection[tuple[Any, ...]]

_CONNECT_S, _SLOT_WAIT_S, _SILENCE_S, _SCHEMA_S = 10, 60, 30, 60
_SERVER_FULL = re.compile("too many (?:clients|connections)|connection slots")
_FETCH_ROWS = 2000
# Rollbacks forced by a standby, resources, locks, an operator's action, I/O and damaged data.
_SERVER_FAULTS = ("40", "53", "55P03", "57", "58", "XX001", "XX002")
_TOO_LARGE = ("53200", "53400", "54")
_AS_TEXT = ("date", "time", "timetz", "timestamp", "timestamptz")  # Python's types lack infinity and BC

_BEGIN = """
    BEGIN READ ONLY;
    SET LOCAL statement_timeout = {milliseconds};
    SET LOCAL lock_timeout = {lock_milliseconds};
    SET LOCAL standard_conforming_strings = on;
    SET LOCAL DateStyle = ISO;
    SET LOCAL IntervalStyle = postgres;
    SET LOCAL cursor_tuple_fraction = 1;
    SET LOCAL synchronize_seqscans = off;
    SET LOCAL jit = off;
"""  # compiling cannot be interrupted, and a scan that joins another starts in the middle of its table
# "$user" in the search path would follow the role. Row security would hide rows from it without a word.
_GIVE_UP_SUPERUSER = """
    SELECT set_config('search_path', coalesce(string_agg(quote_ident(name), ','), ''), true)
    FROM unnest(current_schemas(false)) AS name;
    SET LOCAL temp_file_limit = '1GB';
    SET LOCAL row_security = off;
    SET LOCAL ROLE pg_read_all_data;
"""
_COLUMNS = """
    SELECT relname, class.oid::regclass::text, relkind != 'v',
        array_agg(ARRAY[attname::text, quote_ident(attname), format_type(atttypid, NULL)] ORDER BY attnum)
    FROM pg_class AS class JOIN pg_namespace AS space ON space.oid = relnamespace
        JOIN pg_attribute ON attrelid = class.oid AND attnum > 0 AND NOT attisdropped
    WHERE relkind IN ('r', 'p', 'v', 'm') AND NOT relispartition AND nspname !~ '^(pg_|information_schema$)'
        AND has_schema_privilege(space.oid, 'USAGE') AND has_column_privilege(class.oid, attnum, 'SELECT')
        AND NOT EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = class.oid AND deptype = 'e'
        )
    GROUP BY class.oid, relname, relkind, nspname
    ORDER BY NOT pg_table_is_visible(class.oid), nspname, relname
"""
_KEYS = """
    SELECT conrelid::regclass::text, array_agg(quote_ident(own.attname) ORDER BY place),
        nullif(confrelid, 0)::regclass::text, array_agg(quote_ident(theirs.attname) ORDER BY place)
    FROM pg_constraint AS key CROSS JOIN unnest(conkey, confkey) WITH ORDINALITY AS pair(child, parent, place)
        JOIN pg_attribute AS own ON own.attrelid = conrelid AND own.attnum = child
        LEFT JOIN pg_attribute AS theirs ON theirs.attrelid = confrelid AND theirs.attnum = parent
    WHERE contype IN ('p', 'f') AND conparentid = 0
    GROUP BY key.oid, conname, conrelid, confrelid ORDER BY conname
"""


class _UnpaddedLoader(TextLoader):
    """`char(n)` is padded with spaces, which mean nothing to the server."""

    def load(self, data: Buffer) -> bytes | str:
        return super().load(bytes(data).rstrip(b" "))


def _connect(url: str) -> Connection:
    """libpq itself finds the password. A server with no free connection is waited for."""
    deadline = time.monotonic() + _SLOT_WAIT_S
    while True:
        try:
            return psycopg.connect(
                url,
                autocommit=True,
                prepare_threshold=None,
                connect_timeout=_CONNECT_S,
                client_encoding="utf8",
                fallback_application_name="etude",
            )
        except psycopg.Error as error:
            if not _SERVER_FULL.search(str(error)) or time.monotonic() > deadline:
                raise sandbox.DatabaseFault(_message(error)) from None
            time.sleep(random.uniform(0.05, 0.3))


@contextlib.contextmanager
def _session(url: str, seconds: float) -> Iterator[Connection]:
    """An error that the body lets through is the server's fault."""
    with contextlib.closing(_connect(url)) as connection:
        signal.setitimer(signal.ITIMER_REAL, 2 * seconds + _SILENCE_S)
        for name in _AS_TEXT:
            connection.adapters.register_loader(name, TextLoader)
        connection.adapters.register_loader("bpchar", _UnpaddedLoader)
        # Waiting for another session's lock ends first, since that is not the query's fault.
        begin = _BEGIN.format(
            milliseconds=math.ceil(1000 * seconds), lock_milliseconds=math.ceil(500 * seconds)
        )
        is_superuser = connection.info.parameter_status("is_superuser") == "on"
        try:
            connection.execute(begin + _GIVE_UP_SUPERUSER * is_superuser)
            yield connection
        except psycopg.Error as error:
            raise sandbox.DatabaseFault(_message(error)) from None


def _message(error: psycopg.Error) -> str:
    parts = [error.diag.message_primary or str(error).partition("\n")[0], error.diag.message_hint]
    return ". ".join(filter(None, parts)).removesuffix(".")


def _rows(
    cursor: psycopg.Cursor[tuple[Any, ...]], deadline: float
) -> Generator[tuple[object, ...], None, None]:
    """The server limits each statement, so each fetch gets the time that is left."""
    while True:
        left = max(1, math.ceil(1000 * (deadline - time.monotonic())))
        cursor.execute(f"SET LOCAL statement_timeout = {left}")
        count = 0
        for row in cursor.stream(f"FETCH {_FETCH_ROWS} FROM answer"):
            count += 1
            yield tuple(map(plain, row))
        if count < _FETCH_ROWS:
            return
        if time.monotonic() > deadline:
            raise psycopg.errors.QueryCanceled


def run(url: str, query: str, keep_rows: int, seconds: float) -> sandbox.Reply:
    with _session(url, seconds) as connection:
        deadline = time.monotonic() + seconds
        try:
            if refusal := find_refusal(connection, query):
                return "query_error", refusal
            # Asking for a binary result takes the extended protocol, which refuses a second statement.
            connection.execute(f"DECLARE answer NO SCROLL CURSOR FOR {query}", binary=True)
            described = connection.pgconn.describe_portal(b"answer")
            columns = [(described.fname(index) or b"").decode() for index in range(described.nfields)]
            with contextlib.closing(_rows(connection.cursor(), deadline)) as rows:
                return sandbox.collect(columns, rows, keep_rows)
        except (MemoryError, RecursionError):
            return "limit", sandbox.TOO_LARGE
        except ValueError as error:
            return "query_error", str(error)
        except psycopg.Error as error:
            code = error.sqlstate or ""
            if isinstance(error, psycopg.errors.QueryCanceled) and time.monotonic() >= deadline:
                return "limit", sandbox.too_slow(seconds)
            if code.startswith(_TOO_LARGE):
                return "limit", _message(error)
            if not code and "memory" in str(error):  # libpq's own
                return "limit", sandbox.TOO_LARGE
            if connection.broken or code.startswith(_SERVER_FAULTS):
                raise
            return "query_error", _message(error)


def list_tables(url: str) -> sandbox.Reply:
    with _session(url, _SCHEMA_S) as connection:
        return "tables", (connection.execute(_COLUMNS).fetchall(), connection.execute(_KEYS).fetchall())


if __name__ == "__main__":
    sandbox.serve({"run": run, "list_tables": list_tables})
