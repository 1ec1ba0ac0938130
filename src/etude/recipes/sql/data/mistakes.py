"""Edits of a correct query that look like a model's mistakes, for demonstrations of rewriting."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from etude.recipes.sql.linking.catalog import Catalog
from etude.recipes.sql.schema.table import Table

TOKEN = re.compile(
    r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/|\d+\.\d+|\w+|[<>!=]+|::|\s+|.""",
    re.DOTALL,
)
_SWAPS = {
    "wrong comparison": {">": "<", "<": ">", ">=": "<", "<=": ">", "=": "!=", "!=": "="},
    "wrong aggregate": {"min": "max", "max": "min", "avg": "sum", "sum": "count"},
    "wrong order": {"desc": "ASC", "asc": "DESC"},
    "wrong logic": {"and": "OR", "or": "AND", "intersect": "UNION", "except": "INTERSECT"},
}
_COLUMN = re.compile(r"(?<= )(\w+)\.(\w+)")
_JOIN = re.compile(r" JOIN (\w+) ON (\w+)\.\w+ = (\w+)\.\w+")
_AFTER_WHERE = {"group", "order", "limit", "union", "intersect", "except"}
_AFTER_JOIN = _AFTER_WHERE | {"join", "where"}


class Mistake(NamedTuple):
    reason: str
    query: str


def tidy(query: str) -> str:
    """The same query on one line, without comments or the doubled spaces that would cost tokens."""
    tokens: list[str] = []
    for token in TOKEN.findall(query):
        blank = token.isspace() or token.startswith(("--", "/*"))
        if (blank or token == ",") and tokens[-1:] == [" "]:
            tokens.pop()
        tokens.append(" " if blank else token)
    return "".join(tokens).strip("; ")


def list_mistakes(query: str, tables: list[Table]) -> Iterator[Mistake]:
    """Queries that differ by one edit. Only running one shows whether it fails, is wrong or is harmless."""
    tokens = TOKEN.findall(query)
    table_names = {table.name.lower() for table in tables}
    columns = sorted(
        {column.lower() for table in tables for column in table.columns.values() if column.isidentifier()}
    )
    for index, token in enumerate(tokens):
        before, after = "".join(tokens[:index]), "".join(tokens[index + 1 :])
        for reason, replacement in _replacements(token, table_names, columns):
            yield Mistake(reason, before + replacement + after)
        if token.lower() == "where":
            yield Mistake("missing filter", tidy(before + _skip_clause(tokens[index + 1 :], _AFTER_WHERE)))
        if token.lower() == "join":
            yield Mistake("missing join", tidy(before + _skip_clause(tokens[index + 1 :], _AFTER_JOIN)))


def _replacements(token: str, tables: set[str], columns: list[str]) -> Iterator[tuple[str, str]]:
    word = token.lower()
    if word in tables:
        yield "wrong table", token[:-1] if word.endswith("s") else token + "s"
        yield from (("wrong table", other) for other in sorted(tables - {word}))
    elif word in columns:
        yield "wrong column", token.rpartition("_")[2] if "_" in token else token + "_name"
        yield from (("wrong column", other) for other in columns if other != word)
    elif token.isdecimal():
        yield "wrong value", token + "0"
    elif token[0] in "'\"" and token[1:-1].isalpha():
        yield "unquoted text", token[1:-1]
        yield "wrong value", token.lower()
    yield from ((reason, swaps[word]) for reason, swaps in _SWAPS.items() if word in swaps)


def _skip_clause(tokens: list[str], next_clauses: set[str]) -> str:
    depth = 0
    for index, token in enumerate(tokens):
        depth += (token == "(") - (token == ")")
        if depth < 0 or (depth == 0 and token.lower() in next_clauses):
            return "".join(tokens[index:])
    return ""


def sample_mistakes(mistakes: list[Mistake], rng: random.Random) -> list[Mistake]:
    """Orders mistakes at random, with every kind equally likely however many variants it has."""
    by_reason = defaultdict(list)
    for mistake in mistakes:
        by_reason[mistake.reason].append(mistake)
    kinds = rng.sample(list(by_reason.values()), len(by_reason))
    return [rng.choice(kind) for kind in kinds] + [kind[0] for kind in kinds]


def list_linking_mistakes(query: str, catalog: Catalog) -> Iterator[Mistake]:
    """Edits of a restyled query that put a column in the wrong table, or join the tables wrongly."""
    columns = list(_COLUMN.finditer(query))
    for column in columns:
        for table in sorted({other[1] for other in columns} - {column[1]}):
            yield Mistake("column of another table", _replace(column, f"{table}.{column[2]}"))
    for join in _JOIN.finditer(query):
        joined, child, parent = join.groups()
        without = _replace(join, "")
        yield Mistake("table not joined", without)
        for key in ("id", f"{child.removesuffix('s')}_id", f"{parent.removesuffix('s')}_id"):
            yield Mistake("guessed key", _replace(join, f" JOIN {joined} ON {child}.{key} = {parent}.{key}"))
        for table in _neighbours(joined, catalog):
            yield Mistake("columns of a missing table", without.replace(f" {joined}.", f" {table}."))
            yield Mistake("wrong table joined", _replace(join, join[0].replace(f" {joined} ", f" {table} ")))


def _neighbours(table: str, catalog: Catalog) -> list[str]:
    pairs = ({join.child.table, join.parent.table} for join in catalog.joins)
    return sorted({other for pair in pairs if table in pair for other in pair} - {table})


def _replace(found: re.Match[str], text: str) -> str:
    return found.string[: found.start()] + text + found.string[found.end() :]
