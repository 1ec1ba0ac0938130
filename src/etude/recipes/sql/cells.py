"""The cells of DuckDB's and PostgreSQL's results, whose many types must compare by what they mean."""

import datetime
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

RELATIVE_TOLERANCE = 1e-12
_QUOTIENT_DIGITS, _QUOTIENT_PLACES = 16, 8  # PostgreSQL divides to at least 16 digits
# A session gives every timestamp in its own time zone, so the offset adds nothing.
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)( \d\d:\d\d:\d\d)(\.\d+)?(?:[+-][\d:]+)?")

Number = int | float | Decimal
Rows = list[tuple[Any, ...]]


def plain(value: object) -> object:
    """A hashable value of a built-in type. Dates and times become ISO text, as they are in SQLite."""
    if value is None or isinstance(value, str | bytes | int | float | Decimal):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    if isinstance(value, dict):
        named = {str(key): plain(each) for key, each in value.items()}
        return json.dumps(named, sort_keys=True, ensure_ascii=False, default=str)
    if isinstance(value, datetime.timedelta) and value.days < 0:
        return f"-{-value}"
    return str(value)


def comparable(left: Rows, right: Rows) -> tuple[Rows, Rows]:
    """Both results, rewritten so that cells are equal just when they mean the same."""
    if left == right:  # as most votes are, and rewriting 100,000 rows takes seconds
        return left, right
    same = _merge_close_numbers(_numbers([*left, *right]))

    def rewrite(cell: object) -> Any:
        if isinstance(cell, tuple):
            return tuple(map(rewrite, cell))
        if isinstance(cell, str) and (moment := _TIMESTAMP.fullmatch(cell)):
            time = moment[2] + (moment[3] or "").rstrip("0").rstrip(".")
            return moment[1] + time.removesuffix(" 00:00:00")
        if isinstance(cell, Number):
            return same.get(cell, cell) if cell == cell else "NaN"
        return cell

    return list(map(rewrite, left)), list(map(rewrite, right))


def _numbers(cells: Sequence[object]) -> Iterator[Number]:
    for cell in cells:
        if isinstance(cell, tuple):
            yield from _numbers(cell)
        elif isinstance(cell, Number) and Decimal(cell).is_finite():
            yield cell


def _merge_close_numbers(numbers: Iterable[Number]) -> dict[Number, Number]:
    """Maps numbers that differ only by rounding to one of them. Two exact numbers are never merged."""
    is_rounded: dict[Number, bool] = {}
    for number in numbers:
        is_rounded[number] = is_rounded.get(number, True) and _is_rounded(number)
    same: dict[Number, Number] = {}
    first, has_exact = None, False
    for number in sorted(is_rounded):
        is_exact = not is_rounded[number]
        if first is None or (is_exact and has_exact) or not _is_close(first, number):
            first, has_exact = number, False
        same[number], has_exact = first, has_exact or is_exact
    return same


def _is_close(left: Number, right: Number) -> bool:
    return math.isclose(Decimal(left), Decimal(right), rel_tol=RELATIVE_TOLERANCE)


def _is_rounded(number: Number) -> bool:
    if isinstance(number, Decimal):
        _, digits, exponent = number.as_tuple()
        return len(digits) >= _QUOTIENT_DIGITS and -int(exponent) >= _QUOTIENT_PLACES
    return isinstance(number, float)
