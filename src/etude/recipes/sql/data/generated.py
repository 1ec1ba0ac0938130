"""Generates the made-up company's database and the questions about it."""

import random
from collections import Counter
from pathlib import Path

from etude.recipes.sql.data.company import create_company
from etude.recipes.sql.data.mistakes import list_mistakes
from etude.recipes.sql.data.question_kinds import KINDS, Kind
from etude.recipes.sql.data.sources import Record, Source
from etude.recipes.sql.execution import Row, run_query

HELD_OUT_VALUES = 2  # of each kind, in all its phrasings


def generate(database: Path, seed: int) -> Source:
    """A held-out question has a gold query that no training question has."""
    rng = random.Random(seed)
    create_company(database, rng)
    source = Source(train=[], val=[])
    for kind in KINDS:
        values = _telling_values(database, kind)
        rng.shuffle(values)
        for position, value in enumerate(values):
            records = source.val if position < HELD_OUT_VALUES else source.train
            for phrasing in kind.phrasings:
                question, query = phrasing.format(value), kind.query.format(value)
                records.append(
                    Record("generated", len(records) + 1, database, database.stem, question, query)
                )
    return source


def _telling_values(database: Path, kind: Kind) -> list[object]:
    """The values whose answer is not empty, is not another value's, and is missed by a careless query."""
    answers = {value: _answer(database, kind.query.format(value)) for value in kind.values}
    repeats = Counter(answers.values())
    telling = []
    for value, answer in answers.items():
        query = kind.query.format(value)
        careless = {mistake.query for mistake in list_mistakes(query, tables=[])} - {query}
        if answer and repeats[answer] == 1 and all(_answer(database, other) != answer for other in careless):
            telling.append(value)
    return telling


def _answer(database: Path, query: str) -> frozenset[Row]:
    return frozenset(run_query(database, query).rows)
