"""Leaves out the records that could not be scored fairly."""

import functools
from dataclasses import dataclass
from pathlib import Path

from etude import DataError
from etude.recipes.sql.addresses import is_url
from etude.recipes.sql.data.sources import Problem, Record
from etude.recipes.sql.matching import ResultMatcher, gold_error
from etude.recipes.sql.sandbox import MAX_ROWS


@dataclass(frozen=True)
class Screened:
    kept: list[Record]
    left_out: list[tuple[Record, Problem]]


def screen(records: list[Record], training: bool, bird: bool = False) -> Screened:
    """Runs each gold query just as the scorer will."""
    check_once = functools.cache(check_gold)  # Spider asks most things twice
    screened = Screened([], [])
    for record in records:
        if problem := _check_fields(record) or check_once(record.database, record.query, training, bird):
            screened.left_out.append((record, problem))
        else:
            screened.kept.append(record)
    return screened


def _check_fields(record: Record) -> Problem | None:
    for name, text in (("question", record.question), ("query", record.query)):
        if not isinstance(text, str) or not text.strip():
            return Problem(f"no {name}")
    return None


def check_gold(database: str | Path | None, query: str, training: bool, bird: bool = False) -> Problem | None:
    if database is None:
        return Problem("database missing")
    try:
        result = ResultMatcher(database, keep_distinct=training, bird=bird).run(
            query, MAX_ROWS if bird else 1
        )
    except DataError as unreadable:
        if is_url(database):  # a server that fails now would cost the project good records
            raise
        return Problem("database unreadable", str(unreadable))
    if error := gold_error(result):
        return Problem("gold query fails", error)
    if training and result.row_count == 0:
        return Problem("gold result empty", "any query that returns nothing would be rewarded")
    is_one_row = len(set(result.rows)) == 1 if bird else result.row_count == 1
    if training and is_one_row and set(result.rows[0]) <= {0, None}:
        return Problem("gold result 0 or NULL", "SELECT 0 or SELECT NULL would be rewarded")
    return None
