"""Rewrites a gold query with the spellings of a linked prompt, so that a model can copy and need not guess.

There are no aliases, each column follows its table, and joins start from the first table that is used.
Only running the result shows whether it means the same.
"""

import itertools
from collections.abc import Iterator

from etude.recipes.sql.data.mistakes import TOKEN, tidy
from etude.recipes.sql.linking.catalog import Catalog, Join, Name, literal
from etude.recipes.sql.schema.table import fold

_COMPOUNDS = {"UNION", "INTERSECT", "EXCEPT"}
_AFTER_FROM = {"WHERE", "GROUP", "HAVING", "ORDER", "LIMIT"}
_OTHER_JOINS = {"LEFT", "RIGHT", "FULL", "NATURAL"}
FUNCTIONS = {"count", "sum", "avg", "min", "max"}
_SYNONYMS = {"<>": "!=", "==": "=", "ASC": "", "INNER": ""}

Scope = dict[str, str]  # tables, by the names and aliases that stand for them
Item = Name | str


class _CannotRestyle(Exception):
    """The query has a form that is not handled, such as a self-join, which needs its aliases."""


def restyle(query: str, catalog: Catalog) -> str:
    tokens = [token for token in TOKEN.findall(tidy(query)) if token != " "]
    try:
        return _restyle(_join_schemas(tokens, catalog), {}, catalog)
    except _CannotRestyle:
        return tidy(query)


def _join_schemas(tokens: list[str], catalog: Catalog) -> list[str]:
    """A table with its schema, such as `sales.orders`, becomes one token."""
    joined: list[str] = []
    for token in tokens:
        joined.append(token)
        if joined[-2:-1] == ["."] and {name := "".join(joined[-3:]), fold(name)} & catalog.columns.keys():
            joined[-3:] = [name]
    return joined


def _restyle(tokens: list[str], outer: Scope, catalog: Catalog) -> str:
    for index in _outside_brackets(tokens, _COMPOUNDS):
        left, right = (_restyle(side, outer, catalog) for side in (tokens[:index], tokens[index + 1 :]))
        return f"{left} {tokens[index].upper()} {right}"
    start = next(_outside_brackets(tokens, {"FROM"}), None)
    if start is None:
        raise _CannotRestyle
    stop = next(_outside_brackets(tokens, _AFTER_FROM), len(tokens))
    scope, conditions = _read_from(tokens[start + 1 : stop], catalog)
    head, links, tail = (
        list(_resolve(part, scope, outer, catalog)) for part in (tokens[:start], conditions, tokens[stop:])
    )
    used = [item.table for item in head + tail if isinstance(item, Name) and item.table in scope.values()]
    tables = list(dict.fromkeys([*used, *scope.values()]))
    return _write([*head, *_join(tables, _read_joins(links, catalog)), *tail])


def _outside_brackets(tokens: list[str], wanted: set[str]) -> Iterator[int]:
    depth = 0
    for index, token in enumerate(tokens):
        depth -= token == ")"
        if depth == 0 and token.upper() in wanted:
            yield index
        depth += token == "("


def _spellings(token: str) -> tuple[str, str, str]:
    """The last is for PostgreSQL, where a quoted name keeps its case."""
    bare = fold(token[1:-1] if token[0] in '"`[' else token)
    return bare, f'"{bare}"', token


def _read_from(tokens: list[str], catalog: Catalog) -> tuple[Scope, list[str]]:
    """Its tables, and the tokens of its conditions, each led by AND."""
    scope: Scope = {}
    conditions = []
    for is_join, group in itertools.groupby(tokens, lambda token: token.upper() in ("JOIN", "INNER", ",")):
        if is_join:
            continue
        part = list(group)
        on = next(_outside_brackets(part, {"ON"}), len(part))
        names = [token for token in part[:on] if token.upper() != "AS"] or ["?"]
        table = next((name for name in _spellings(names[0]) if name in catalog.columns), None)
        if table is None or table in scope.values() or len(names) > 2 or names[-1].upper() in _OTHER_JOINS:
            raise _CannotRestyle
        scope |= {_spellings(name)[0]: table for name in names}
        if "." in table and table[-1] != '"':  # a table in a schema also goes by its own name
            scope.setdefault(table.rpartition(".")[2], table)
        conditions += ["AND", *part[on + 1 :]] if part[on:] else []
    return scope, conditions


def _resolve(tokens: list[str], scope: Scope, outer: Scope, catalog: Catalog) -> Iterator[Item]:
    while tokens:
        token, *tokens = tokens
        following = tokens[0].upper() if tokens else ""
        if token == "(" and following == "SELECT":
            stop = next(_outside_brackets([token, *tokens], {")"}), len(tokens)) - 1
            yield from (token, _restyle(tokens[:stop], outer | scope, catalog))
            tokens = tokens[stop:]
        elif following == "." and (table := (outer | scope).get(_spellings(token)[0])) and tokens[1:]:
            yield _column(tokens[1], [table], catalog) or f"{table}.{tokens[1]}"
            tokens = tokens[2:]
        elif following != "(" and (name := _column(token, list(scope.values()), catalog)):
            yield name
        elif token[0] == '"':
            yield literal(token[1:-1].replace('""', '"'))
        elif token[0] == "'":
            yield token
        else:
            yield (
                token.lower() if token.lower() in FUNCTIONS else _SYNONYMS.get(token.upper(), token.upper())
            )


def _column(token: str, tables: list[str], catalog: Catalog) -> Name | None:
    names = (Name(table, column) for table in tables for column in _spellings(token) if column)
    return next((name for name in names if name in catalog.words), None)


def _read_joins(items: list[Item], catalog: Catalog) -> list[Join]:
    joins = []
    for start in range(0, len(items), 4):
        match items[start : start + 4]:
            case ["AND", Name() as left, "=", Name() as right]:
                joins.append(Join(right, left) if (right, left) in catalog.joins else Join(left, right))
            case _:
                raise _CannotRestyle
    return joins


def _join(tables: list[str], joins: list[Join]) -> Iterator[str]:
    """Each table comes as soon as a condition leads to it."""
    joined, waiting = tables[:1], tables[1:]
    yield f"FROM {joined[0]}"
    while waiting:
        ready = {
            table: [join for join in joins if {name.table for name in join} - {*joined} == {table}]
            for table in waiting
        }
        table = next((table for table in waiting if ready[table]), waiting[0])
        yield f"JOIN {table}" + (" ON " + " AND ".join(map(str, ready[table])) if ready[table] else "")
        joined.append(table)
        waiting.remove(table)


def _write(items: list[Item]) -> str:
    """A space goes before every name, even after a bracket, so that it has the tokens that the prompt has."""
    text = ""
    spaced = []  # for each open bracket, whether a space follows it
    for item in filter(None, items):
        if text.endswith("("):
            spaced.append(has_space := isinstance(item, Name))
        elif item == ")":
            has_space = bool(spaced) and spaced.pop()
        else:
            has_space = item != "," and not (item == "(" and text.rpartition(" ")[2] in FUNCTIONS)
        text += f" {item}" if has_space else str(item)
    return text.lstrip()
