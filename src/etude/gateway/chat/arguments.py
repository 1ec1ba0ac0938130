"""Reads and writes the arguments of one tool call, in each syntax. Readers raise `ValueError` on bad text."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from pydantic_core import from_json

from etude.gateway.chat.formats import (
    CDATA_CLOSE,
    CDATA_OPEN,
    GEMMA_QUOTE,
    NEEDS_CDATA,
    ArgumentTags,
    ToolFormat,
)
from etude.gateway.chat.schemas import resolve_reference
from etude.gateway.request import Json

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_CDATA_START = re.compile(rf"\s*+{re.escape(CDATA_OPEN)}")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SCALAR = re.compile(rf"{'|'.join(_CONSTANTS)}|-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPES = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True))
_KEYWORD = re.compile(r"""([^\s=,()'"][^\n=,()'"]{0,255})=""")
# With no escapes, a string ends only at a quote that the next argument, the next call or the end follows.
_AFTER_RAW_STRING = r"(?=, ?[\w$.-]+=|\)(?:, ?[\w.-]+\(|\]<\|))"
_BARE_KEY = re.compile(rf"([^{{}}]{{1,256}}?):(?=\s*(?:{re.escape(GEMMA_QUOTE)}|[\"{{\[]|{_SCALAR.pattern}))")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def read_arguments(tool_format: ToolFormat, text: str, at: int, schema: Json) -> tuple[Json, int]:
    """Returns the arguments that start at `at`, and where they end."""
    if tool_format.tags:
        return _read_tagged(tool_format.tags, tool_format.after_arguments, text, at, schema)
    if tool_format.syntax == "json":
        return read_json(text, at, "{")
    literals = _Literals(text, at, bare_keys=tool_format.syntax == "gemma")
    arguments = literals.value() if literals.bare_keys else literals.keywords(tool_format.raw_quote)
    if not isinstance(arguments, dict):
        raise ValueError("The arguments are no object.")
    return arguments, literals.at


def write_arguments(tool_format: ToolFormat, arguments: Json) -> str:
    if tags := tool_format.tags:
        return "".join(_write_tagged(tags, key, value) for key, value in arguments.items())
    if tool_format.syntax == "gemma":
        return _write_gemma(arguments)
    if tool_format.syntax == "python":
        quote = tool_format.raw_quote
        return ", ".join(
            f"{key}={quote}{value}{quote}" if quote and isinstance(value, str) else f"{key}={_json(value)}"
            for key, value in arguments.items()
        )
    return json.dumps(
        arguments, ensure_ascii=False, separators=(",", ":") if tool_format.compact_json else None
    )


def read_json(text: str, at: int, bracket: Literal["{", "["]) -> tuple[Any, int]:
    """Returns the object or array that starts at `at`, and where it ends."""
    at = _skip_space(text, at)
    if not text.startswith(bracket, at):
        raise ValueError(f"No {bracket} is here.")
    _, end = _DECODER.raw_decode(text, at)
    return from_json(text[at:end].encode(), allow_inf_nan=False), end  # refuses what we could not send on


def parse_arguments(arguments: str) -> Json | None:
    """Returns None unless the text is a JSON object."""
    try:
        value = from_json(arguments.encode(), allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def loose(literal: str) -> str:
    """A pattern for a format's literal, with any whitespace before it and between its words and tags."""
    return r"\s*+" + r"\s*+".join(map(re.escape, literal.replace("><", "> <").split()))


def _read_tagged(tags: ArgumentTags, closing: str, text: str, at: int, schema: Json) -> tuple[Json, int]:
    key_pattern, value_end, cdata_end = _tag_patterns(tags, closing)
    arguments = {}
    while key := key_pattern.match(text, at):
        cdata = _CDATA_START.match(text, key.end()) if tags.cdata else None
        start = (cdata or key).end()
        if not (end := (cdata_end if cdata else value_end).search(text, start)):
            raise ValueError("A value is never closed.")
        if tags.after_json_key:
            types = {"string"} if key["plain"] else set(_TYPE_NAMES.values()) - {"string"}
        else:
            types = _types_of(schema, schema, key["key"], set())
        if cdata and (not types or "string" in types):
            types = {"string"}
        arguments[key["key"]], at = _typed(text[start : end.start()], types), end.end()
    return arguments, at


@cache
def _tag_patterns(
    tags: ArgumentTags, closing: str
) -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    """Only the one newline that the template writes on each side of a value is not part of it."""
    plain = loose(tags.after_key) + (r"\n?" if tags.after_key.endswith("\n") else "")
    other = f"|{loose(tags.after_json_key)}" if tags.after_json_key else ""
    end = (r"\n?" if tags.after_value.startswith("\n") else "") + re.escape(tags.after_value.strip())
    end += f"(?={loose(tags.before_key)}|{loose(closing)})"
    return (
        re.compile(rf"{loose(tags.before_key)}(?P<key>[^\n]{{0,256}}?)(?:(?P<plain>{plain}){other})"),
        re.compile(end),
        re.compile(rf"{re.escape(CDATA_CLOSE)}\s*+{end}"),
    )


def _typed(text: str, types: set[str]) -> Any:
    """Text that is not of an allowed type stays a string, so that the agent can answer with an error."""
    may_be_string = not types or "string" in types
    if types == {"string"} or (may_be_string and text != text.strip()):
        return text
    literals = _Literals(text, 0)
    try:
        value = literals.value()
    except (ValueError, RecursionError):
        return text
    if text[literals.at :].strip():
        return text
    is_allowed = not isinstance(value, str) and (not types or _TYPE_NAMES[type(value)] in types)
    return value if is_allowed or not may_be_string else text


def _types_of(schema: Any, root: Json, key: str | None, seen: set[tuple[int, str | None]]) -> set[str]:
    """The JSON types that a schema names for its property `key`, or for itself. Empty if it names none."""
    if not isinstance(schema, dict) or (id(schema), key) in seen:
        return set()
    seen.add((id(schema), key))
    types: set[str] = set()
    if key is None:
        named = schema.get("type")
        types = {str(name) for name in (named if isinstance(named, list) else [named]) if name}
        values = _listed(schema.get("enum")) + ([schema["const"]] if "const" in schema else [])
        types |= {_TYPE_NAMES[type(value)] for value in values}
        types |= {"null"} if types and schema.get("nullable") else set()
    elif isinstance(properties := schema.get("properties", {}), dict):
        types = _types_of(properties.get(key, schema.get("additionalProperties")), root, None, seen)
    branches = [branch for name in ("anyOf", "oneOf", "allOf") for branch in _listed(schema.get(name))]
    for branch in (*branches, resolve_reference(schema.get("$ref"), root)):
        types |= _types_of(branch, root, key, seen)
    return {"number" if name == "integer" else name for name in types}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class _Literals:
    """Reads JSON, Python and Gemma 4 literals as one language, because templates mix them in one call."""

    def __init__(self, text: str, at: int, bare_keys: bool = False) -> None:
        self._text = text
        self.at = at
        self.bare_keys = bare_keys

    def keywords(self, raw_quote: str) -> Json:
        def keyword() -> tuple[str, Any]:
            name = self._match(_KEYWORD)[1].rstrip()
            if raw_quote and self._take(raw_quote):
                return name, self._until(raw_quote + _AFTER_RAW_STRING)
            return name, self.value()

        return dict(self._items(keyword, ")", takes_close=False))

    def value(self) -> Any:
        if self._take(GEMMA_QUOTE):
            return self._until(re.escape(GEMMA_QUOTE))
        if self._take("["):
            return self._items(self.value, "]")
        if self._take("{"):
            return dict(self._items(self._pair, "}"))
        if self._sees(("'", '"')):
            return _unquote(self._match(_QUOTED)[0])
        scalar = self._match(_SCALAR)[0]
        return _CONSTANTS[scalar] if scalar in _CONSTANTS else json.loads(scalar)

    def _pair(self) -> tuple[str, Any]:
        if self.bare_keys and not self._sees((GEMMA_QUOTE, '"')):
            return self._match(_BARE_KEY)[1].rstrip(), self.value()
        key = self.value()
        if not isinstance(key, str) or not self._take(":"):
            raise ValueError("A key must be a string, before a colon.")
        return key, self.value()

    def _items(self, item: Callable[[], Any], close: str, takes_close: bool = True) -> list[Any]:
        items = []
        while not self._sees(close):
            items.append(item())
            if not self._take(",") and not self._sees(close):
                raise ValueError("A comma is missing.")
        self.at += takes_close
        return items

    def _sees(self, start: str | tuple[str, ...]) -> bool:
        self.at = _skip_space(self._text, self.at)
        return self._text.startswith(start, self.at)

    def _take(self, literal: str) -> bool:
        found = self._sees(literal)
        self.at += len(literal) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self._text, _skip_space(self._text, self.at))):
            raise ValueError("No literal starts here.")
        self.at = found.end()
        return found

    def _until(self, end: str) -> str:
        if not (found := re.compile(end).search(self._text, self.at)):
            raise ValueError("A string is never closed.")
        string, self.at = self._text[self.at : found.start()], found.end()
        return string


def _unquote(quoted: str) -> str:
    def unescape(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if escape[1][1:] else _ESCAPES.get(escape[1], escape[0])

    try:
        return str(json.loads(quoted, strict=False))
    except ValueError:
        return _ESCAPE.sub(unescape, quoted[1:-1])


def _skip_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _write_tagged(tags: ArgumentTags, key: str, value: Any) -> str:
    if isinstance(value, str):
        if tags.cdata and re.search(f"[{NEEDS_CDATA}]", value):
            value = f"{CDATA_OPEN}{value}{CDATA_CLOSE}"
        return f"{tags.before_key}{key}{tags.after_key}{value}{tags.after_value}"
    return f"{tags.before_key}{key}{tags.after_json_key or tags.after_key}{_json(value)}{tags.after_value}"


def _write_gemma(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_write_gemma(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_write_gemma, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
