"""Turns a database's error about a name into suggested names and joins."""

import difflib
import functools
import re
from collections.abc import Iterable

from etude.recipes.sql.linking.catalog import Catalog, Name
from etude.recipes.sql.schema.table import fold

# Each of these is in SQLite's words, then PostgreSQL's, then DuckDB's.
_NO_TABLE = re.compile(
    r"no such table: (?:.*\.)?(.{1,200})$"
    r'|relation "(?:[^"]*\.)?([^"]+)" does not exist'
    r"|catalog error: table with name \"?(?:[^ ]*\.)?(.+?)\"? does not exist"
)
_NO_COLUMN = re.compile(
    r"(?:no such column|ambiguous column name): (?:(.*)\.)?(.{1,200})$"
    r'|column (?:reference )?(?:([^"]+)\.)?"?([^"]+?)"? (?:does not exist|is ambiguous)'
    r'|binder error: (?:table "([^"]+)" does not have a column named'
    r'|referenced column|ambiguous reference to column name) "([^"]+)"'
)
_NOT_JOINED = re.compile(r'(?:missing from-clause entry for|binder error: referenced) table "([^"]+)"')
_NAME = r'(?:"[^"]*"|\w+)'
_TABLE = rf"{_NAME}(?:\.{_NAME}){{0,2}}"
SOURCE = re.compile(rf"\b(?:from|join)\s+({_TABLE})")
_COLUMN = re.compile(rf"({_TABLE})\.({_NAME})")
_JOIN_CONDITION = re.compile(rf"\bon\s+{_TABLE}\.{_NAME}\s*=\s*{_TABLE}\.{_NAME}")
_TEXT = re.compile(r"'[^']*'")
_SUGGESTIONS = 3


def advise(catalog: Catalog, query: str, error: str) -> str:
    """The nearest names that exist, and a FROM clause that reaches them. Empty for any other error."""
    error, query = fold(error), _TEXT.sub("", fold(query))
    if found := _NO_TABLE.match(error):
        return _suggest(_nearest_tables(catalog, next(filter(None, found.groups()))))
    if not (wrong := _wrong_column(query, error)):
        return ""
    written = str(wrong).removeprefix(".")
    select = _select_with(written, query)
    known = {
        Name(*map(fold, name)): name for name in catalog.words
    }  # PostgreSQL's quoted names keep their case
    sources = [known[Name(table)].table for table in SOURCE.findall(select) if Name(table) in known]
    tables = sources + [
        known[name].table for name in map(Name._make, _COLUMN.findall(select)) if name in known
    ]
    wrong = known.get(wrong, wrong)
    columns = []
    if wrong in catalog.words:  # its table is not joined, and may not need to be
        same_name = (Name(table, wrong.column) for table in sources if table != wrong.table)
        columns = [name for name in same_name if name in catalog.words]
    elif _has(_JOIN_CONDITION.sub("", select), written):
        columns = _nearest_columns(catalog, wrong, tables)
    joined = _from_clause(catalog, tables + [name.table for name in columns[:1]])
    return " ".join(filter(None, [_suggest(columns), joined and f"Use {joined}"]))


def _wrong_column(query: str, error: str) -> Name | None:
    """The column that the error is about, as the query writes it."""
    if found := _NO_COLUMN.match(error):
        *table, column = filter(None, found.groups())
        if not table or error.startswith(("no such", "ambiguous")):
            return Name("".join(table), column)
    elif found := _NOT_JOINED.match(error):
        table, column = [found[1]], ""
    else:
        return None
    # DuckDB and PostgreSQL leave out its quotes, and often its schema.
    for name in map(Name._make, _COLUMN.findall(query)):
        if f".{name.table}".replace('"', "").endswith(f".{table[0]}") and column in (
            "",
            name.column.strip('"'),
        ):
            return name
    return None


def _has(text: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) is not None


def _select_with(name: str, query: str) -> str:
    """The SELECT that uses the name without joining its table, or else the first that uses it."""
    selects = [part for part in re.split(r"\bselect\b", query) if _has(part, name)]
    unjoined = (select for select in selects if name.rpartition(".")[0] not in SOURCE.findall(select))
    return next(unjoined, selects[0] if selects else "")


def _suggest(names: Iterable[Name]) -> str:
    listed = " or ".join(map(str, names))
    return listed and f"Did you mean {listed}?"


@functools.lru_cache(maxsize=2**16)
def _similarity(left: str, right: str) -> float:
    return difflib.SequenceMatcher(None, left, right).ratio()


def _nearest_tables(catalog: Catalog, wrong: str) -> list[Name]:
    tables = sorted(catalog.columns, key=lambda table: -_similarity(table, wrong))
    return [Name(table) for table in tables[:_SUGGESTIONS]]


def _nearest_columns(catalog: Catalog, wrong: Name, tables: list[str]) -> list[Name]:
    """Ranks columns by similarity of name, favouring exact matches and tables near those in the query."""
    scores = {}
    for table, columns in catalog.columns.items():
        path = catalog.path(tables, table)
        nearness = 0.1 * (table == wrong.table) - 0.1 * (3 if path is None else min(3, len(path)))
        for name in columns:
            spellings = (name.column, f"{table}_{name.column}", name.column.removeprefix(f"{table}_"))
            alike = max(_similarity(spelling, wrong.column) for spelling in set(spellings))
            scores[name] = alike + 0.3 * (name.column == wrong.column) + nearness
    ranked = sorted(scores, key=lambda name: -scores[name])[:_SUGGESTIONS]
    return [name for name in ranked if scores[name] > scores[ranked[0]] - 0.4]


def _from_clause(catalog: Catalog, tables: list[str]) -> str:
    """Joins the tables by the shortest paths. One that no key leads to is left out."""
    joined = {table: f"FROM {table}" for table in tables[:1]}
    for goal in tables:
        joined |= {table: f"JOIN {table} ON {join}" for table, join in catalog.path(joined, goal) or []}
    return " ".join(joined.values())
