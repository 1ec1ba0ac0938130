"""Execution accuracy, by the rules of Spider's official evaluator (Zhong, Yu and Klein, 2020)."""

import re
from pathlib import Path
from typing import NamedTuple

from sqlparse.engine import FilterStack

from etude import DataError
from etude.recipes.sql.execution import QueryResult, Row, run_query
from etude.recipes.sql.tables import same_table

_SPLIT_OPERATOR = re.compile(r"([<>!]) =")
_CURRENT_YEAR = re.compile(r"year\s*\(\s*curdate\s*\(\s*\)\s*\)\s*", re.IGNORECASE)


class Verdict(NamedTuple):
    runs: bool
    matches: bool


def execution_match(
    database_path: str | Path, gold: str, predicted: str, keep_distinct: bool = False
) -> bool:
    """Spider's official verdict on one database. Raises `DataError` if the gold query does not run."""
    return judge(database_path, gold, predicted, keep_distinct).matches


def judge(database: str | Path, gold: str, predicted: str, keep_distinct: bool) -> Verdict:
    gold = normalize(gold, keep_distinct)
    expected = run_query(database, gold)
    if error := gold_error(expected):
        raise DataError(f"The gold query fails on {database}: {error}. Correct or remove its task: {gold}")
    if not predicted.strip():
        return Verdict(runs=False, matches=False)
    # Rows beyond the gold's count cannot matter, so they are counted but not fetched.
    actual = run_query(database, normalize(predicted, keep_distinct), keep_rows=expected.row_count)
    if actual.error is not None:
        return Verdict(runs=False, matches=False)
    ordered = "order by" in gold.lower()  # officially this very text, even in a subquery or a string
    matches = actual.row_count == expected.row_count and _same_rows(expected.rows, actual.rows, ordered)
    return Verdict(runs=bool(actual.columns), matches=matches)


def gold_error(result: QueryResult) -> str | None:
    return result.error or (None if result.columns else "it holds no statement")


def normalize(query: str, keep_distinct: bool) -> str:
    """The text that the official evaluator would run. Its repairs reach into strings too."""
    query = _SPLIT_OPERATOR.sub(r"\1=", query)
    if not keep_distinct:
        # The tokens of sqlparse.parse(query)[0], without the time it takes to build their tree.
        first_statement = next(FilterStack().run(query), ())
        query = "".join(token.value for token in first_statement if token.value.lower() != "distinct")
    return _CURRENT_YEAR.sub("2020", query)


def _same_rows(expected: list[Row], actual: list[Row], ordered: bool) -> bool:
    # Officially, rows must also agree once their cells are sorted as text. That changes some verdicts:
    # 1 equals 1.0, but the two can sort to different places.
    collect = list if ordered else set
    if collect(map(_sort_as_text, expected)) != collect(map(_sort_as_text, actual)):
        return False
    return same_table(expected, actual, ordered)


def _sort_as_text(row: Row) -> Row:
    return tuple(sorted(row, key=lambda cell: f"{cell}{type(cell)}"))
