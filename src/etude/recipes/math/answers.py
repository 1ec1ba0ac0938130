"""Finds the number that a solution gives as its answer."""

import re
from fractions import Fraction

THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_MAX_CHARS = 100  # of a number
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_DECORATION = re.compile(r"\\?[$€£]|\\[!,]")
# A minus sign after a word or a number is a hyphen or a subtraction.
_NUMBER = re.compile(r"((?<![\w)])-)?(\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/(\d+))?")
# But not a heading, as in "#### 2. Add".
_MARK = re.compile(r"####(?=[\s*]*-?\.?\d+(?![.)] [A-Z*]|\d))|\\boxed\{")


def final_number(solution: str) -> Fraction | None:
    """The first number after the last `####` or `\\boxed{`, or else the last number.

    So "$1,250.50", "1250.5" and "2501/2" are equal, and a list of guesses counts as one of them.
    """
    text = _LATEX_FRACTION.sub(r"\1/\2", solution.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    *before, last = _MARK.split(THOUSANDS_COMMA.sub("", _DECORATION.sub("", text)))
    if not (numbers := _NUMBER.findall(last)):
        return None
    sign, digits, denominator = numbers[0 if before else -1]
    if len(digits + denominator) > _MAX_CHARS or not int(denominator or 1):
        return None
    return Fraction(sign + digits) / int(denominator or 1)
