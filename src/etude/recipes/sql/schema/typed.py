"""Reads the tables and texts of DuckDB and PostgreSQL. Their types are strict, so prompts show them."""

import re
from collections import defaultdict
from collections.abc import Iterator

from etude.recipes.sql.execution import ask_for_tables, dialect_of, run_query
from etude.recipes.sql.schema.table import MAX_VALUE_CHARS, ForeignKey, Table, fold

_SHORT_TYPES = {
    "character varying": "text",
    "varchar": "text",
    "character": "char",
    "integer": "int",
    "double precision": "float",
    "timestamp without time zone": "timestamp",
    "timestamp with time zone": "timestamptz",
    "time without time zone": "time",
    "time with time zone": "timetz",
}
_SIZED_TYPE = re.compile(r"(decimal|enum)\(.*\)", re.DOTALL)
_NOT_TEXT = re.compile(
    r"u?(?:tiny|small|big|huge)?int(?:eger|erval)?|decimal|numeric|real|float|double|money|boolean|date"
    r"|time(?:stamp)?(?:tz|_n?m?s)?|uuid|bytea|blob|jsonb?|.*[\])]",
    re.DOTALL,
)
_ONLY_A_NUMBER = re.compile("[ -9:]*")


def list_tables(address: str) -> list[Table]:
    listed, keys = ask_for_tables(address)
    identify = fold if dialect_of(address) == "DuckDB" else str
    readable = {identify(spelled) for _, spelled, *_ in listed}
    primary_keys = {}
    foreign_keys: dict[str, list[ForeignKey]] = defaultdict(list)
    for table, own, parent, theirs in keys:
        if parent is None:
            primary_keys[table] = own
        elif identify(parent) in readable:
            foreign_keys[table] += [ForeignKey(a, parent, b) for a, b in zip(own, theirs, strict=True)]

    tables = []
    for name, table, is_stored, columns in listed:
        types = {column: _shorten(kind) for _, column, kind in columns}
        arrows = {key.column: f" -> {key.parent}.{key.target}" for key in foreign_keys[table]}
        shown = ", ".join(f"{column} {kind}{arrows.get(column, '')}" for column, kind in types.items())
        texts = [identify(column) for column, kind in types.items() if not _NOT_TEXT.fullmatch(kind)]
        tables.append(
            Table(
                name,
                identify(table),
                line=f"{table}({shown})",
                columns={identify(column): plain for plain, column, _ in columns},
                sampled=texts if is_stored else [],
                primary_key=[*map(identify, primary_keys.get(table, []))],
                foreign_keys=[ForeignKey(*map(identify, key)) for key in foreign_keys[table]],
                is_stored=is_stored,
            )
        )
    return tables


def _shorten(kind: str) -> str:
    kind = kind.lower()
    return sized[1] if (sized := _SIZED_TYPE.fullmatch(kind)) else _SHORT_TYPES.get(kind, kind)


def list_texts(address: str, tables: list[Table], rows: int) -> Iterator[tuple[str, str, list[str]]]:
    """One query a table. A table on which it fails, or hits a limit, has no texts."""
    for table in tables:
        if table.sampled:
            cells = ", ".join(f"CAST({name} AS text) AS c{n}" for n, name in enumerate(table.sampled))
            lists = ", ".join(
                f"array_agg(DISTINCT c{n}) FILTER (WHERE length(c{n}) <= {MAX_VALUE_CHARS})"
                for n in range(len(table.sampled))
            )
            query = f"SELECT {lists} FROM (SELECT {cells} FROM {table.identifier} LIMIT {rows}) AS first_rows"
            for row in run_query(address, query).rows:
                for column, texts in zip(table.sampled, row, strict=True):
                    words = (text for text in texts or () if not _ONLY_A_NUMBER.fullmatch(text))
                    yield table.identifier, column, sorted(words)
