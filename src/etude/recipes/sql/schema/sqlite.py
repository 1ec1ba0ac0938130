"""Reads a SQLite file's tables, and the texts in them."""

import contextlib
import sqlite3
from collections.abc import Iterator

from etude.recipes.sql.addresses import unreadable
from etude.recipes.sql.sandbox import connect
from etude.recipes.sql.schema.table import MAX_VALUE_CHARS, ForeignKey, Table, fold

_TABLE_NAMES = """
    SELECT name, type = 'table' AND rootpage > 0 FROM sqlite_master
    WHERE type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_' ORDER BY rowid
"""
_COLUMN_NAMES = "SELECT name FROM pragma_table_xinfo(?) WHERE hidden != 1"
_PRIMARY_KEY = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
_FOREIGN_KEYS = 'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)'


@contextlib.contextmanager
def _open(path: str) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(connect(path)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise unreadable(path, error) from error


def list_tables(path: str) -> list[Table]:
    with _open(path) as connection:
        return [_read_table(connection, *row) for row in connection.execute(_TABLE_NAMES).fetchall()]


def _read_table(connection: sqlite3.Connection, name: str, is_stored: bool) -> Table:
    def identify(name: str | None) -> str:
        return "" if name is None else spell(connection, fold(name))

    try:
        columns = [column for (column,) in connection.execute(_COLUMN_NAMES, [name])]
    except sqlite3.OperationalError:  # a broken view, or a virtual table whose module is not here
        return Table(name, identify(name), spell(connection, name))
    keys = connection.execute(_FOREIGN_KEYS, [name]).fetchall()
    arrows = {
        column: " -> " + ".".join(spell(connection, part) for part in target if part)
        for column, *target in keys
    }
    listed = ", ".join(spell(connection, column) + arrows.get(column, "") for column in columns)
    named = {identify(column): column for column in columns}
    return Table(
        name,
        identify(name),
        line=f"{spell(connection, name)}({listed})",
        columns=named,
        sampled=list(named) if is_stored else [],
        primary_key=[identify(column) for (column,) in connection.execute(_PRIMARY_KEY, [name]).fetchall()],
        foreign_keys=[ForeignKey(*map(identify, key)) for key in keys],
        is_stored=bool(is_stored),
    )


def list_texts(path: str, tables: list[Table], rows: int) -> Iterator[tuple[str, str, list[str]]]:
    with _open(path) as connection:
        for table in tables:
            for column in table.sampled:
                query = f"""
                    SELECT DISTINCT cell
                    FROM (SELECT {table.identifier}.{column} AS cell FROM {table.identifier} LIMIT {rows})
                    WHERE typeof(cell) = 'text' AND length(cell) <= {MAX_VALUE_CHARS}
                        AND cell GLOB '*[^ -9:]*'
                """
                with contextlib.suppress(sqlite3.OperationalError):  # it needs a collation that is not here
                    yield table.identifier, column, [text for (text,) in connection.execute(query)]


def spell(connection: sqlite3.Connection, name: str) -> str:
    """The name as a query must write it. Only SQLite knows which of its keywords may go unquoted."""
    quoted = '"' + name.replace('"', '""') + '"'
    with contextlib.suppress(sqlite3.OperationalError):
        probe = f"SELECT {name} FROM (SELECT 'found' AS {quoted})"
        if name.isidentifier() and connection.execute(probe).fetchone() == ("found",):
            return name
    return quoted
