"""Execution accuracy, by the rules of Spider's evaluator (Zhong, Yu and Klein, 2020) or of BIRD's."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sqlparse.engine import FilterStack
from sqlparse.lexer import tokenize

from etude import DataError
from etude.recipes.sql.cells import comparable
from etude.recipes.sql.execution import CPU_SECONDS, QueryResult, Row, dialect_of, run_query
from etude.recipes.sql.sandbox import MAX_ROWS
from etude.recipes.sql.tables import same_table

_BIRD_SECONDS = 30.0
_SPLIT_OPERATOR = re.compile(r"([<>!]) =")
_CURRENT_YEAR = re.compile(r"year\s*\(\s*curdate\s*\(\s*\)\s*\)\s*", re.IGNORECASE)


class Verdict(NamedTuple):
    runs: bool
    matches: bool


def execution_match(
    database_path: str | Path, gold: str, predicted: str, keep_distinct: bool = False
) -> bool:
    """The verdict, which on SQLite is Spider's own. Raises `DataError` if the gold query does not run."""
    return ResultMatcher(database_path, keep_distinct).judge(gold, predicted).matches


@dataclass(frozen=True)
class ResultMatcher:
    """Runs queries on one database, and compares their results.

    Spider's quirks apply only to SQLite. Elsewhere, removing DISTINCT would break `IS DISTINCT FROM`.
    """

    database: str | Path
    keep_distinct: bool = False
    bird: bool = False
    """Queries run as written, and results are sets of rows whose columns must be in the same order."""

    def judge(self, gold: str, predicted: str) -> Verdict:
        expected = self.run(gold)
        if error := gold_error(expected):
            raise DataError(
                f"The gold query fails on {self.database}: {error}. Correct or remove its task: {gold}"
            )
        if not predicted.strip():
            return Verdict(runs=False, matches=False)
        # In a bag, rows beyond the gold's count cannot matter, so they are counted but not fetched.
        actual = self.run(predicted, keep_rows=MAX_ROWS if self.bird else expected.row_count)
        if actual.error is not None:
            return Verdict(runs=False, matches=False)
        return Verdict(runs=bool(actual.columns), matches=self.same(expected, actual, self.is_ordered(gold)))

    def as_run(self, query: str) -> str:
        return normalize(query, self.keep_distinct) if self._is_spider else query

    def run(self, query: str, keep_rows: int = MAX_ROWS) -> QueryResult:
        return run_query(
            self.database, self.as_run(query), keep_rows, _BIRD_SECONDS if self.bird else CPU_SECONDS
        )

    def is_ordered(self, query: str) -> bool:
        if self._is_spider:
            return "order by" in query.lower()  # officially this very text, even in a subquery or a string
        depth = 0
        for _, token in tokenize(query):
            depth += (token == "(") - (token == ")")
            if depth == 0 and token.lower().split() == ["order", "by"]:
                return True
        return False

    def same(self, left: QueryResult, right: QueryResult, ordered: bool) -> bool:
        if self.bird:
            is_sqlite = dialect_of(self.database) == "SQLite"
            ours, theirs = (left.rows, right.rows) if is_sqlite else comparable(left.rows, right.rows)
            return set(ours) == set(theirs)
        if left.row_count != right.row_count:
            return False
        if self._is_spider:
            return _same_rows(left.rows, right.rows, ordered)
        return same_table(*comparable(left.rows, right.rows), ordered)

    @property
    def _is_spider(self) -> bool:
        return not self.bird and dialect_of(self.database) == "SQLite"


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
