"""Finds the tables that a question needs, when a schema is too large to show whole.

Each word or value of the question is a term, which counts for more the fewer tables it matches. A table
scores for the terms that it matches, and less for those of the tables that it joins.
"""

import itertools
import math
from collections import defaultdict
from pathlib import Path

from etude.recipes.sql.linking.advice import SOURCE
from etude.recipes.sql.linking.catalog import Catalog, Name, read_catalog
from etude.recipes.sql.linking.words import INSTRUCTIONS, Words, is_compound, likeness, split_text
from etude.recipes.sql.schema import read_once, read_tables
from etude.recipes.sql.schema.table import fold

# Tuned on Spider's training questions, with `benchmarks/run.py large_schema`.
_COLUMN_WEIGHT = 0.6
_VALUE_WEIGHT = 0.6
_INSTRUCTION_WEIGHT = 0.3
_PARTIAL_NAME = 0.4
_JOIN_DECAY = 0.5
_MOST_JOINS = 2
_BORROWED = 0.7

Matches = dict[str, float]  # how strongly each table matches one term


def is_large(database: str | Path, max_columns: int) -> bool:
    return sum(len(table.columns) for table in read_tables(database)) > max_columns


def select_tables(database: str | Path, text: str, max_columns: int) -> set[str]:
    """The likeliest tables that have at most so many columns together, and always the first of them."""
    chosen: set[str] = set()
    room, index = max_columns, _read_index(database)
    for table in index.rank(split_text(text)):
        width = max(1, len(index.catalog.columns[table]))
        if width <= room or not chosen:
            chosen.add(table)
            room -= width
    return chosen


def catalog_for(database: str | Path, text: str, max_columns: int) -> Catalog:
    """The whole catalog, or of a large one the part that the text is about."""
    catalog = read_catalog(database)
    if not is_large(database, max_columns):
        return catalog
    return catalog.part(select_tables(database, text, max_columns), split_text(text))


def tables_named(database: str | Path, query: str) -> set[str]:
    """Those that follow FROM or JOIN."""
    written = {name.replace('"', "") for name in SOURCE.findall(fold(query))}
    identifiers = (table.identifier for table in read_tables(database))
    return {name for name in identifiers if fold(name).replace('"', "") in written}


def finds_tables(database: str | Path, question: str, query: str, max_columns: int) -> bool:
    """Whether the prompt for the question shows the tables that the query names."""
    if not is_large(database, max_columns):
        return True
    return tables_named(database, query) <= select_tables(database, question, max_columns)


class _TableIndex:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._names: dict[str, list[Name]] = defaultdict(list)  # by each of their words
        for name, words in catalog.words.items():
            for word in words:
                self._names[word].append(name)
        self._alike: dict[str, dict[str, float]] = {}
        self._neighbours: dict[str, set[str]] = defaultdict(set)
        for child, parent in catalog.joins:
            self._neighbours[child.table].add(parent.table)
            self._neighbours[parent.table].add(child.table)

    def rank(self, asked: Words) -> list[str]:
        """Every table, the likeliest first. Ties keep the schema's order."""
        scores = dict.fromkeys(self.catalog.columns, 0.0)
        for matches in [*self._match_names(asked), *self._match_values(asked)]:
            rarity = math.log(1 + len(scores) / sum(matches.values()))
            for table, strength in self._spread(matches).items():
                own = matches.get(table, 0.0)
                scores[table] += rarity * (own + _BORROWED * (strength - own))
        return sorted(scores, key=lambda table: -scores[table])

    def _spread(self, matches: Matches) -> Matches:
        """Gives each table the best match within a few joins of it, weakened by each join."""
        reached = dict(matches)
        for _ in range(_MOST_JOINS):
            for table, strength in list(reached.items()):
                for neighbour in self._neighbours.get(table, ()):
                    reached[neighbour] = max(reached.get(neighbour, 0.0), _JOIN_DECAY * strength)
        return reached

    def _match_names(self, asked: Words) -> list[Matches]:
        """A word matches a name more strongly when the question has the name's other words too."""
        terms = {word: self._words_like(word) for word in asked}
        for first, second in itertools.pairwise(asked):
            compounds = (word for word in (first + second, first[0] + second) if word in self._names)
            terms[second] = terms[second] | {
                word: 1.0 for word in compounds if is_compound(word, first, second)
            }
        met: dict[str, float] = defaultdict(float)
        for alike in terms.values():
            for word, score in alike.items():
                met[word] = max(met[word], score)

        found = []
        for term, alike in terms.items():
            matches: Matches = {}
            for word, score in alike.items():
                for name in self._names[word]:
                    words = self.catalog.words[name]
                    share = sum([met[each] for each in words]) / len(words)
                    strength = score * (_PARTIAL_NAME + (1 - _PARTIAL_NAME) * share)
                    strength *= _COLUMN_WEIGHT if name.column else 1
                    strength *= _INSTRUCTION_WEIGHT if term in INSTRUCTIONS else 1
                    matches[name.table] = max(matches.get(name.table, 0.0), strength)
            found += [matches] if matches else []
        return found

    def _words_like(self, asked: str) -> dict[str, float]:
        if asked not in self._alike:
            self._alike[asked] = {word: score for word in self._names if (score := likeness(word, asked))}
        return self._alike[asked]

    def _match_values(self, asked: Words) -> list[Matches]:
        return [
            {name.table: _VALUE_WEIGHT for name, _ in cells}
            for cells in self.catalog.values_in(asked).values()
        ]


@read_once
def _read_index(address: str) -> _TableIndex:
    return _TableIndex(read_catalog(address))
