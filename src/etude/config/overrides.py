"""Applies `key.sub=value` overrides."""

import contextlib
import datetime
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from etude.config.errors import describe_unknown
from etude.config.schema import FILES, Key, Table, dotted, kind_of
from etude.errors import ConfigError

# Setting one of a section's alternatives drops the file's others.
_ALTERNATIVES = {
    "train": ("steps", "epochs"),
    "warm_start": ("steps", "epochs"),
    "agent": ("function", "command", "agent_class"),
    "teacher": ("path", "url"),
}


def apply_overrides(data: Table, overrides: Sequence[str]) -> list[str]:
    problems = []
    given: set[Key] = set()
    for override in overrides:
        name, equals, text = override.partition("=")
        key = tuple(name.strip().split("."))
        try:
            if not equals or not all(key):
                raise ConfigError("write it as key.sub=value, with no spaces around the =.")
            _apply(data, key, text.strip(), given)
        except ConfigError as error:
            problems.append(f"Override {override!r}: {error}")
        given.add(key)
    return problems


def _apply(data: Table, key: tuple[str, ...], text: str, given: set[Key]) -> None:
    for depth in range(1, len(key) + 1):
        if kind_of(key[:depth]) is None:
            raise ConfigError(describe_unknown(key[:depth], key[depth:]))
    unset = text.lower() in ("none", "null")
    holder: Any = data
    for depth in range(1, len(key)):
        slot = _slot(holder, key[:depth])
        if isinstance(holder, dict) and slot not in holder:
            empty: Any = [] if get_origin(kind_of(key[:depth])) is list else {}
            holder = empty if unset else holder.setdefault(key[depth - 1], empty)
        else:
            holder = holder[slot]
    slot = _slot(holder, key)
    if not unset:
        holder[slot] = _parse_value(text, kind_of(key))
        if len(key) == 2 and key[1] in (alternatives := _ALTERNATIVES.get(key[0], ())):
            for other in alternatives:
                if other != key[1] and (key[0], other) not in given:
                    holder.pop(other, None)
    elif isinstance(holder, list) or slot in holder:
        del holder[slot]
    elif kind_of(key) is Any:
        raise ConfigError(f"there is nothing to unset. For the text, write '{dotted(key)}=\"{text}\"'.")


def _slot(holder: Any, key: tuple[str, ...]) -> Any:
    if isinstance(holder, dict):
        return key[-1]
    if not isinstance(holder, list):
        raise ConfigError(f"{dotted(key[:-1])} is one value, not a table. Set it whole.")
    if key[-1] not in map(str, range(len(holder))):
        raise ConfigError(f"{dotted(key[:-1])} has {len(holder)} entries. Number them from 0.")
    return int(key[-1])


def _parse_value(text: str, kind: Any) -> Any:
    value: Any = text
    # Left as text, Python's False would count as true in a chat template.
    source = text.lower() if text.lower() in ("true", "false") else text
    with contextlib.suppress(ValueError, RecursionError):
        [value] = tomllib.loads(f"value = {source}").values()
    if kind == FILES and not isinstance(value, list):
        kind = list[str] if text.startswith("[") and text.endswith("]") else Path
    is_choice_of_text = get_origin(kind) is Literal and isinstance(get_args(kind)[0], str)
    if kind in (str, Path) or is_choice_of_text or isinstance(value, datetime.date | datetime.time):
        return value if isinstance(value, str) else text
    member = get_args(kind)[0] if get_origin(kind) is list else None
    if (member is str or get_origin(member) is Literal) and isinstance(value, str):
        # A shell turns ["a","b"] into [a,b].
        return [item.strip() for item in value.removeprefix("[").removesuffix("]").split(",") if item.strip()]
    if kind is float and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value
