"""A JSON decoder whose results can be stored, sent and tokenized as they are."""

import json
import math
import re
import sys
from collections import Counter
from typing import Any

MAX_DEPTH = 100  # far below what would overflow the stack of whoever pickles or stores it
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"values nest more than {MAX_DEPTH} deep. Flatten them"


class UnusableValue(ValueError):
    """A value that no task can hold. The message gives the cause and the fix."""


def plain_number(value: float | str) -> float | None:
    number = float(value)
    if math.isinf(number):
        raise UnusableValue(f"{value} is not a finite number. Write it as text, or as null")
    return None if math.isnan(number) else number


def _whole_number(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise UnusableValue(f"a number has {len(digits)} digits. Write it as text") from None


def plain_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {sys.intern(name): value for name, value in pairs}  # a million tasks share their few names
    if len(fields) < len(pairs):
        [(repeated, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise UnusableValue(f"the field {repeated!r} appears twice. Remove or rename one")
    return fields


_DECODER = json.JSONDecoder(
    object_pairs_hook=plain_object,
    parse_float=plain_number,
    parse_int=_whole_number,
    parse_constant=plain_number,
)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise UnusableValue(_TOO_DEEP) from None
    brackets = text.count("{", start, end) + text.count("[", start, end)
    if brackets > MAX_DEPTH and is_too_deep(value):
        raise UnusableValue(_TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text, start, end):
        _check_characters(value)
    return value, end


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [inner for items in members for inner in items if isinstance(inner, dict | list)]
        if not level:
            return False
    return True


def _check_characters(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        raise UnusableValue(f"\\u{half:x} is half of a character, such as a cut emoji. Remove it") from None
