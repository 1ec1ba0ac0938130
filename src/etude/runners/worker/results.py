"""Turns what the user's function returned into plain values."""

import json
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

from etude.data.json_values import MAX_DEPTH, is_too_deep
from etude.runners.messages import Kind, Score
from etude.runners.worker.tracebacks import shorten

_RESERVED = ("call_rewards", "role_rewards")


class NotJSON(Exception):
    pass


def copy_as_json(value: object) -> Any:
    try:
        copy = json.loads(json.dumps(value, allow_nan=False, default=_unwrap_or_refuse))
    except (TypeError, ValueError, RecursionError) as error:
        raise NotJSON(error) from None
    if is_too_deep(copy):
        raise NotJSON(f"it is nested more than {MAX_DEPTH} deep")
    return copy


def read_score(result: object, kind: Kind) -> Score:
    fields = result if isinstance(result, Mapping) else {"reward": result}
    numeric = {str(name): _finite(value) for name, value in fields.items()}
    if (reward := numeric.pop("reward", None)) is None:
        fix = 'Return a finite number or {"reward": number}' + (
            ", or set agent.scorer." if kind == "agent" else "."
        )
        return Score(
            problem=f"The {kind} returned {shorten(reprlib.repr(result))}, which is no reward. {fix}"
        )
    others = {name: value for name, value in numeric.items() if value is not None and name not in _RESERVED}
    return Score(reward, others=others, reserved=tuple(name for name in _RESERVED if name in fields))


def _unwrap(value: Any) -> Any:
    """A NumPy or torch scalar becomes the Python number, with neither library imported."""
    return value.item() if getattr(value, "shape", None) == () else value


def _unwrap_or_refuse(value: object) -> object:
    if isinstance(plain := _unwrap(value), int | float):
        return plain
    raise TypeError(f"it holds a {type(value).__name__}")


def _finite(value: object) -> float | None:
    plain = _unwrap(value)
    if not isinstance(plain, numbers.Number):
        return None
    try:
        number = float(plain)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
