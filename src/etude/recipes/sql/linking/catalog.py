"""What is known of a database before any question: its names, how its tables join, and its short texts."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from etude.recipes.sql.linking.words import INSTRUCTIONS, Words, split_name, split_text
from etude.recipes.sql.schema import read_once, read_tables, read_texts
from etude.recipes.sql.schema.table import ForeignKey, Table

MAX_VALUE_WORDS = 8
_MOST_ROWS_READ, _FEWEST_ROWS_READ = 20_000, 100
_COLUMNS_READ_IN_FULL = 400
_MAX_CODES, _MAX_CODE_CHARS = 3, 6


class Name(NamedTuple):
    """A table, or one of its columns, by their identifiers."""

    table: str
    column: str = ""

    def __str__(self) -> str:
        return f"{self.table}.{self.column}" if self.column else self.table


class Join(NamedTuple):
    child: Name
    parent: Name

    def __str__(self) -> str:
        return f"{self.child} = {self.parent}"


@dataclass
class Catalog:
    columns: dict[str, list[Name]] = field(default_factory=dict)
    """By table."""
    words: dict[Name, Words] = field(default_factory=dict)
    joins: list[Join] = field(default_factory=list)
    values: dict[Words, list[tuple[Name, str]]] = field(default_factory=dict)
    """Texts that cells hold, by their words."""
    codes: dict[Name, list[str]] = field(default_factory=dict)
    """All the values of each column that has only a few short ones, such as 'F' and 'M'."""

    def values_in(self, asked: Words) -> dict[Words, list[tuple[Name, str]]]:
        """The part of `values` that is a run of these words."""
        runs = (
            asked[start : start + size]
            for size in range(1, MAX_VALUE_WORDS + 1)
            for start in range(len(asked))
        )
        return {run: self.values[run] for run in runs if run in self.values}

    def part(self, tables: set[str], asked: Words) -> "Catalog":
        """Only these tables, and only the values that are asked about."""
        values = {
            run: [(name, text) for name, text in cells if name.table in tables]
            for run, cells in self.values_in(asked).items()
        }
        return Catalog(
            columns={table: names for table, names in self.columns.items() if table in tables},
            words={name: words for name, words in self.words.items() if name.table in tables},
            joins=[join for join in self.joins if {name.table for name in join} <= tables],
            values={run: cells for run, cells in values.items() if cells},
            codes={name: codes for name, codes in self.codes.items() if name.table in tables},
        )

    def path(self, tables: Iterable[str], goal: str) -> list[tuple[str, Join]] | None:
        """The fewest tables, each with its condition, that must be joined to `tables` to reach `goal`."""
        paths: dict[str, list[tuple[str, Join]]] = {table: [] for table in tables}
        queue = deque(paths)
        while queue and goal not in paths:
            table = queue.popleft()
            for join in self.joins:
                for near, far in (join, join[::-1]):
                    if near.table == table and far.table not in paths:
                        paths[far.table] = [*paths[table], (far.table, join)]
                        queue.append(far.table)
        return paths.get(goal)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@read_once
def read_catalog(address: str) -> Catalog:
    catalog = Catalog()
    tables = read_tables(address)
    for table in tables:
        names = {Name(table.identifier, column): name for column, name in table.columns.items()}
        catalog.columns[table.identifier] = list(names)
        for name, text in ({Name(table.identifier): table.name} | names).items():
            catalog.words[name] = split_name(text)
    # Every worker holds the texts, so a large schema has fewer rows read.
    share = min(1.0, _COLUMNS_READ_IN_FULL / max(1, sum(map(len, catalog.columns.values())))) ** 2
    for owner, column, texts in read_texts(address, max(_FEWEST_ROWS_READ, round(share * _MOST_ROWS_READ))):
        _add_values(catalog, Name(owner, column), [text for text in texts if text.isprintable()])
    joins = _find_joins([table for table in tables if table.is_stored])
    catalog.joins = [join for join in dict.fromkeys(joins) if all(name in catalog.words for name in join)]
    return catalog


def _add_values(catalog: Catalog, name: Name, texts: list[str]) -> None:
    if 0 < len(texts) <= _MAX_CODES and max(map(len, texts)) <= _MAX_CODE_CHARS:
        catalog.codes[name] = texts
    for text in texts:
        if not INSTRUCTIONS.issuperset(words := split_text(text)):
            catalog.values.setdefault(words, []).append((name, text))


def _find_joins(tables: list[Table]) -> Iterator[Join]:
    """Foreign keys, and for a column without one, the only other table whose primary key has its name."""
    keys = {table.identifier: table.primary_key for table in tables}
    keyed_by = defaultdict(list)
    for parent, key in keys.items():
        if len(key) == 1 and key[0].strip('"').lower() not in ("id", "name", "code"):
            keyed_by[key[0]].append(parent)
    for table in tables:
        guessed = [
            ForeignKey(column, keyed_by[column][0], column)
            for column in table.columns
            if len(keyed_by[column]) == 1
            and keyed_by[column] != [table.identifier]
            and column not in (key.column for key in table.foreign_keys)
        ]
        for column, parent, target in table.foreign_keys + guessed:
            for key_column in [target] if target else keys.get(parent, [])[:1]:
                yield Join(Name(table.identifier, column), Name(parent, key_column))
