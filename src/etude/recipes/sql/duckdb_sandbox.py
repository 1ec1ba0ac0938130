"""The process in which queries on DuckDB files run. Each opens the file anew, so none can affect the next."""

import contextlib
import re
import resource
import signal
from collections.abc import Iterator
from typing import Any

import duckdb

from etude.recipes.sql import sandbox
from etude.recipes.sql.cells import plain

MAX_MEMORY_MIB = 1024
_WAITING_FACTOR = 6  # a query that sleeps uses no CPU time, so the clock limits it too
_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": f"{MAX_MEMORY_MIB}MiB",
    "temp_directory": "",  # so that a sort cannot fill the disk instead
    "threads": 1,  # with more, the order of rows and the last digits of sums change from run to run
    "lock_configuration": True,
}
_DAMAGED = re.compile("corrupt|could not read", re.IGNORECASE)

_KEYWORDS = (
    "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category IN ('reserved', 'type_function')"
)
_COLUMNS = """
    SELECT schema_name, table_name, table_oid IN (SELECT table_oid FROM duckdb_tables()),
        list([column_name, data_type] ORDER BY column_index)
    FROM duckdb_columns() WHERE NOT internal AND database_name = current_database()
    GROUP BY schema_name, table_name, table_oid ORDER BY schema_name != 'main', schema_name, table_name
"""
_KEYS = """
    SELECT schema_name, table_name, constraint_column_names, referenced_table, referenced_column_names
    FROM duckdb_constraints() WHERE constraint_type IN ('PRIMARY KEY', 'FOREIGN KEY')
    ORDER BY constraint_index
"""


def _connect(path: str) -> duckdb.DuckDBPyConnection:
    try:
        return duckdb.connect(path, read_only=True, config=_SETTINGS)
    except duckdb.Error as error:
        raise sandbox.DatabaseFault(_message(error)) from None


def _message(error: Exception) -> str:
    """Without the copy of the query, and the long list of a function's signatures, that DuckDB adds."""
    return " ".join(re.split(r"\n\nLINE |Candidate functions:", str(error))[0].split()).removesuffix(".")


def _rows(connection: duckdb.DuckDBPyConnection) -> Iterator[tuple[object, ...]]:
    while (row := connection.fetchone()) is not None:
        yield tuple(map(plain, row))


def run(path: str, query: str, keep_rows: int, seconds: float) -> sandbox.Reply:
    try:
        with contextlib.closing(_connect(path)) as connection:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, _WAITING_FACTOR * seconds)
            statements = connection.extract_statements(query)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                return "query_error", "only one SELECT statement is allowed"
            columns = [column[0] for column in connection.execute(statements[0]).description]
            return sandbox.collect(columns, _rows(connection), keep_rows)
    except (duckdb.OutOfMemoryException, MemoryError):
        return "limit", f"the query needs more than {MAX_MEMORY_MIB} MiB of memory"
    except (duckdb.Error, ValueError, OverflowError) as error:
        if isinstance(error, duckdb.IOException) and _DAMAGED.search(str(error)):
            raise sandbox.DatabaseFault(_message(error)) from None
        return "query_error", _message(error)


def list_tables(path: str) -> sandbox.Reply:
    with contextlib.closing(_connect(path)) as connection:
        keywords = {word for (word,) in connection.execute(_KEYWORDS).fetchall()}
        [(catalog,)] = connection.execute("SELECT current_database()").fetchall()
        tables, keys = connection.execute(_COLUMNS).fetchall(), connection.execute(_KEYS).fetchall()

    def spell(name: str) -> str:
        is_bare = name.isidentifier() and name.lower() not in keywords
        return name if is_bare else '"' + name.replace('"', '""') + '"'

    def qualify(schema: str, table: str) -> str:
        # A schema with the file's own name is ambiguous without the catalog.
        path = [] if schema == "main" else [catalog] * (schema.lower() == catalog.lower()) + [schema]
        return ".".join(map(spell, [*path, table]))

    listed = [
        (name, qualify(schema, name), stored, [(column, spell(column), kind) for column, kind in columns])
        for schema, name, stored, columns in tables
    ]
    spelled_keys = [
        (
            qualify(schema, table),
            [*map(spell, own)],
            parent and qualify(schema, parent),
            [*map(spell, theirs)],
        )
        for schema, table, own, parent, theirs in keys
    ]
    return "tables", (listed, spelled_keys)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    sandbox.serve({"run": run, "list_tables": list_tables}, 2 * MAX_MEMORY_MIB)
