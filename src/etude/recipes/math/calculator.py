"""Exact arithmetic. An expression is parsed and walked, and never run as code."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Context, Overflow, Underflow
from fractions import Fraction
from typing import Any

from etude.recipes.math.answers import THOUSANDS_COMMA
from etude.recipes.tools.tool import ToolFailed

_MAX_CHARS = 200
_MAX_BITS = 1000  # of any numerator or denominator
_SPELLINGS = {"x": "*", "\N{MULTIPLICATION SIGN}": "*", "÷": "/", "\N{MINUS SIGN}": "-", "^": "**", "$": ""}
_PERCENT = re.compile(r"([\d.]+)\s*%(?!\s*[\d.(])")  # before a number, it is a remainder
_LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)")
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_TOO_LONG = "the result has too many digits"
_USAGE = "write only numbers, + - * / ** and brackets, as in (12 + 3) * 4"


def calculate(expression: str) -> str:
    """Works out an arithmetic expression, such as (12 + 3) * 4."""
    if len(expression) > _MAX_CHARS:
        raise ToolFailed(f"an expression may have {_MAX_CHARS} characters")
    text = THOUSANDS_COMMA.sub("", " ".join(expression.split()).translate(str.maketrans(_SPELLINGS)))
    text = _LEADING_ZEROS.sub("", _PERCENT.sub(r"(\1/100)", text)).removesuffix("=").strip()
    if not re.fullmatch(r"[0-9 .+\-*/%()]+", text):
        raise ToolFailed(_USAGE)
    try:
        value = _evaluate(ast.parse(text, mode="eval").body, text)
    except SyntaxError:
        raise ToolFailed(_USAGE) from None
    except ZeroDivisionError:
        raise ToolFailed("division by zero") from None
    except ArithmeticError:
        raise ToolFailed(_TOO_LONG) from None
    precision = Context(prec=len(str(abs(int(value)))) + 8)
    return format(precision.normalize(precision.divide(value.numerator, value.denominator)), "f")


def _evaluate(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            return Fraction(text[node.col_offset : node.end_col_offset])  # as written, so 0.1 is exact
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _evaluate(operand, text) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=operation, right=right):
            return _apply(type(operation), _evaluate(left, text), _evaluate(right, text))
    raise ToolFailed(_USAGE)


def _apply(operation: type, left: Fraction, right: Fraction) -> Fraction:
    is_power = operation is ast.Pow
    if is_power and left < 0 and right.denominator > 1:
        raise ToolFailed("a negative number has no such root")
    if is_power and left.denominator > 1 and _bits(left) * abs(right) > _MAX_BITS:
        result = _rounded_power(left, right)
    elif is_power and (_bits(left) - 1) * abs(right) >= _MAX_BITS:  # too slow to try first
        raise ToolFailed(_TOO_LONG)
    else:
        result = Fraction(_OPERATORS[operation](left, right))
    if _bits(result) > _MAX_BITS:
        raise ToolFailed(_TOO_LONG)
    return result


def _rounded_power(base: Fraction, exponent: Fraction) -> Fraction:
    """Compound interest, such as 1.005 ** 360, is a small number but a long fraction."""
    context = Context(prec=50, Emin=-300, Emax=40, traps=[Overflow, Underflow])
    return Fraction(context.power(*(context.divide(*each.as_integer_ratio()) for each in (base, exponent))))


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
