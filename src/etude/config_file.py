"""Reads a `Config` from a TOML file and `key.sub=value` overrides, and explains what is wrong with them."""

import contextlib
import datetime
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from etude.config import Config
from etude.data.files import nearest, read_text, require_file
from etude.errors import ConfigError, DataError

Key = tuple[str | int, ...]
Table = dict[str, Any]

_ALTERNATIVES: dict[Key, str] = {
    (section, given): other
    for section in ("train", "warm_start")
    for given, other in (("steps", "epochs"), ("epochs", "steps"))
}
_BACKSLASH_FIX = (
    "A backslash starts an escape in \"double quotes\": write paths with /, or in 'single quotes'"
)
_SYNTAX_FIXES = {
    r"[“”‘’„«»]": 'Replace the curly quotes with straight ones (")',  # noqa: RUF001
    r"[^\S \t]|[\u200b\ufeff]": "The line holds an invisible character, such as a no-break space: retype it",
    r'"[^"]*\\': _BACKSLASH_FIX,
    r"^```": "Remove the Markdown fence",
    r"^\s*(;|//)": "A comment starts with #",
    r"^\s*[\w.-]+\s*:": "Write key = value",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case",
    r"=\s*(None|none|null)?\s*$": "To leave a setting unset, remove its line",
    r"=\s*-?(\d+,\d|\.\d)": "Write numbers as 0.5 or 1000",
    r"=\s*(?!true|false)[A-Za-z./~]": 'Put text in "quotes"',
}
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": 'text in "quotes"',
    "path_type": 'a path in "quotes"',
    "list_type": "a list in [ ]",
    "dict_type": "a table",
    "model_type": "a section",
}


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Relative paths, in overrides too, start at the file's folder. Raises one error for all problems."""
    path = Path(path)
    data = _read_toml(path)
    problems = _apply_overrides(data, overrides)
    problems += [f"{path}: {problem}" for problem in _find_escaped_paths(data)]
    try:
        config = Config.model_validate(data, context={"base_dir": path.absolute().parent.resolve()})
    except ValidationError as error:
        problems += [f"{path}: {problem}" for problem in _explain(error.errors())]
    except (OSError, RuntimeError) as error:  # pathlib's, for an unknown ~user or an over-long name
        problems.append(f"{path}: a path cannot be used ({error}). Correct it.")
    if problems:
        raise ConfigError("\n".join(problems))
    return config


def _read_toml(path: Path) -> Table:
    try:
        require_file(path)
        text = read_text(path)
    except DataError as error:
        raise ConfigError(str(error)) from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause, _, place = str(error).partition(" (at ")
        lines = text.rstrip("\n").split("\n")
        number = min(int(found[1]), len(lines)) if (found := re.match(r"line (\d+)", place)) else len(lines)
        line = lines[number - 1]
        fixes = (fix for pattern, fix in _SYNTAX_FIXES.items() if re.search(pattern, line[:1000]))
        repeated = cause.startswith(("Cannot overwrite", "Cannot declare"))
        fix = "Give each key and section once" if repeated else next(fixes, "Correct it")
        raise ConfigError(f"{path}, line {number}: not valid TOML ({cause}): {line[:80]!r}. {fix}.") from None


# What the settings' types say


def _fields(kind: Any) -> dict[str, Any]:
    is_section = isinstance(kind, type) and issubclass(kind, BaseModel)
    return kind.model_fields if is_section else {}


def _bare(kind: Any) -> Any:
    """A type without its constraints and its `| None`."""
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = next(member for member in get_args(kind) if member is not NoneType)
    return kind


def _kind_of(key: Key) -> Any:
    """The type of a setting: `Any` inside a free table, and None if there is no such setting."""
    kind: Any = Config
    for part in key:
        if get_origin(kind) in (list, dict):
            kind = _bare(get_args(kind)[-1])
        elif kind is not Any:
            field = _fields(kind).get(str(part))
            kind = _bare(field.annotation) if field else None
    return kind


def _all_keys(section: Key = ()) -> Iterator[Key]:
    for name in _fields(_kind_of(section)):
        key = (*section, name)
        yield key
        yield from _all_keys((*key, 0) if get_origin(_kind_of(key)) is list else key)


def _dotted(key: Key) -> str:
    return ".".join(str(part) if str(part).isprintable() else repr(part) for part in key)


# Overrides


def _apply_overrides(data: Table, overrides: Sequence[str]) -> list[str]:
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
        if _kind_of(key[:depth]) is None:
            raise ConfigError(_describe_unknown(key[:depth], key[depth:]))
    unset = text.lower() in ("none", "null")
    holder: Any = data
    for depth in range(1, len(key)):
        slot = _slot(holder, key[:depth])
        if isinstance(holder, dict) and slot not in holder:
            empty: Any = [] if get_origin(_kind_of(key[:depth])) is list else {}
            holder = empty if unset else holder.setdefault(key[depth - 1], empty)
        else:
            holder = holder[slot]
    slot = _slot(holder, key)
    if not unset:
        holder[slot] = _parse_value(text, _kind_of(key))
        if (other := _ALTERNATIVES.get(key)) and (key[0], other) not in given:
            holder.pop(other, None)
    elif isinstance(holder, list) or slot in holder:
        del holder[slot]
    elif _kind_of(key) is Any:
        raise ConfigError(f"there is nothing to unset. For the text, write '{_dotted(key)}=\"{text}\"'.")


def _slot(holder: Any, key: tuple[str, ...]) -> Any:
    if isinstance(holder, dict):
        return key[-1]
    if not isinstance(holder, list):
        raise ConfigError(f"{_dotted(key[:-1])} is one value, not a table. Set it whole.")
    if key[-1] not in map(str, range(len(holder))):
        raise ConfigError(f"{_dotted(key[:-1])} has {len(holder)} entries. Number them from 0.")
    return int(key[-1])


def _parse_value(text: str, kind: Any) -> Any:
    value: Any = text
    # Left as text, Python's False would count as true in a chat template.
    source = text.lower() if text.lower() in ("true", "false") else text
    with contextlib.suppress(ValueError, RecursionError):
        [value] = tomllib.loads(f"value = {source}").values()
    is_choice_of_text = get_origin(kind) is Literal and isinstance(get_args(kind)[0], str)
    if kind in (str, Path) or is_choice_of_text or isinstance(value, datetime.date | datetime.time):
        return value if isinstance(value, str) else text
    if kind == list[str] and isinstance(value, str):  # a shell turns ["a","b"] into [a,b]
        return [item.strip() for item in value.removeprefix("[").removesuffix("]").split(",") if item.strip()]
    if kind is float and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


# Messages


def _find_escaped_paths(data: Table) -> Iterator[str]:
    r"""TOML reads "data\train.jsonl" without complaint, as a name with a tab in it."""
    for key in _all_keys():
        if _kind_of(key) is Path or key in (("model", "path"), ("agent", "function"), ("agent", "scorer")):
            value: Any = data
            with contextlib.suppress(LookupError, TypeError):
                for part in key:
                    value = value[part]
                if re.search(r"[\t\n\r\f\x08]", value):
                    yield f"{_dotted(key)}: {value!r} holds a control character. {_BACKSLASH_FIX}."


def _suggest(key: Key) -> Key | None:
    """The same name in another section, else the nearest in this one, else the nearest anywhere."""
    name = str(key[-1]).lstrip("-")
    siblings = _fields(_kind_of(key[:-1]))
    everywhere: dict[str, Key] = {}
    for other in _all_keys():
        everywhere.setdefault(str(other[-1]), other)
    if name in everywhere and name not in siblings and key[0] != "services":
        return everywhere[name]
    if match := nearest(name, siblings):
        return (*key[:-1], match)
    return everywhere[match] if (match := nearest(name, everywhere)) else None


def _describe_unknown(key: Key, rest: Key = ()) -> str:
    if match := _suggest(key):
        return f"unknown setting. Did you mean {_dotted(match + rest)}?"
    siblings = _fields(_kind_of(key[:-1]) or Config)
    return "unknown setting. Remove it" + (f", or use one of: {', '.join(siblings)}." if siblings else ".")


def _explain(errors: list[ErrorDetails]) -> Iterator[str]:
    misspelt = {_suggest(error["loc"]) for error in errors if error["type"] == "extra_forbidden"}
    for error in errors:
        if error["type"] != "missing" or error["loc"] not in misspelt:
            yield f"{_dotted(error['loc'])}: {_describe(error)}".removeprefix(": ")


def _describe(error: ErrorDetails) -> str:
    key, kind, found = error["loc"], error["type"], repr(error["input"])[:60]
    if kind == "extra_forbidden":
        return _describe_unknown(key)
    if kind == "value_error":
        return f"{error['ctx']['error']}."
    if kind == "missing":
        if required := [name for name, field in _fields(_kind_of(key)).items() if field.is_required()]:
            return f"missing. Add a section [{_dotted(key)}] with {' and '.join(required)}."
        return f"missing. Add it. {_fields(_kind_of(key[:-1]))[str(key[-1])].description or ''}".strip()
    if kind == "list_type" and _fields(_kind_of((*key, 0))):
        return f"must be a list of sections. Start each with [[{_dotted(key)}]]."
    if kind in _EXPECTED:
        quoted = re.fullmatch(r"'([-+.e]*\d[-+.e\d]*|true|false)'", found, re.IGNORECASE)
        unquote = quoted and kind in ("int_type", "float_type", "bool_type")
        return f"found {found}. Write {_EXPECTED[kind]}{', without quotes' if unquote else ''}."
    return f"found {found}. {re.sub('^(Input|String|List) should', 'It must', error['msg'])}."
