"""Reads and writes tool calls in any `ToolFormat`. Text that is not a whole call stays content.

transformers' `parse_response` is not used, because a reward depends on what it changes: it reads a cut-off
XML call as a call with fewer arguments, raises on cut-off JSON, and strips the spaces around strings.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, repeat
from typing import Any, NamedTuple

from etude.gateway.chat.arguments import (
    loose,
    parse_arguments,
    read_arguments,
    read_json,
    write_arguments,
)
from etude.gateway.chat.formats import (
    CALL_ID,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL_LIST,
    NAME,
    ToolFormat,
    first_tag,
)
from etude.gateway.request import Json

Schemas = Mapping[str, Json]  # each tool's parameters, by its name

_UNREADABLE = (ValueError, OverflowError, RecursionError)
_NAME = r'\s*+(?P<name>[^\n<>"(){}\[\]]{1,256}+)'
# The model puts the recipient after the channel, and its template puts it before.
_HARMONY_HEAD = re.compile(
    r"\s*(?:<\|channel\|>\w+)?\s*to=functions\.(?P<name>[^\s<]{1,256})[^{]{0,80}?<\|message\|>"
)
_HERMES_END = re.compile(r"\s*(</tool_call>|\Z|(?=<tool_call>))")
_LLAMA_SEPARATOR = re.compile(r"\s*[;,]?")


class FunctionCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, unless an agent sent something else


def functions_of(calls: list[Json]) -> list[FunctionCall]:
    return [FunctionCall(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def write_call(tool_format: ToolFormat, call: FunctionCall, call_id: str = "") -> str:
    is_quoted = tool_format.name in (HERMES.name, LLAMA.name, MISTRAL_LIST.name)
    name = json.dumps(call.name, ensure_ascii=False)[1:-1] if is_quoted else call.name
    given = parse_arguments(call.arguments)
    arguments = call.arguments if given is None else write_arguments(tool_format, given)
    head = f"{tool_format.before_name}{name}{tool_format.after_name.replace(NAME, name)}"
    if call_id and tool_format.before_id:
        arguments += f"{tool_format.before_id}{call_id}{tool_format.after_id}"
    return f"{head}{arguments}{tool_format.after_arguments}"


def write_calls(tool_format: ToolFormat, calls: Sequence[FunctionCall], ids: Sequence[str] = ()) -> str:
    written = (
        write_call(tool_format, call, call_id)
        for call, call_id in zip(calls, chain(ids, repeat("")), strict=False)
    )
    return f"{tool_format.before_calls}{tool_format.between_calls.join(written)}{tool_format.after_calls}"


def read_call_ids(tool_format: ToolFormat, text: str) -> list[str]:
    """The id that each of an answer's calls has in its text, or "" if none that a template would take."""
    ids: list[str] = []
    tag, at = opening_tag(tool_format), 0
    while tool_format.before_id and (start := text.find(tag, at)) >= 0:
        at = start + len(tag)
        with suppress(*_UNREADABLE):
            _, found, at = _read_list(text, at)
            ids += found
    return ids


def opening_tag(tool_format: ToolFormat) -> str:
    """The tag that starts calls in the middle of a text. Llama 3 and the formats with headers have none."""
    return first_tag(tool_format.before_calls + tool_format.before_name)


def read_calls(tool_format: ToolFormat, text: str, schemas: Schemas) -> tuple[str, list[FunctionCall]]:
    """Returns a whole answer's content and calls."""
    if tool_format.name == LLAMA.name:
        return _read_llama(text)
    tag = opening_tag(tool_format)
    content, functions, at = "", [], 0
    while tag and (start := text.find(tag, at)) >= 0:
        try:
            found, end = _read_block(tool_format, text, start, schemas)
            functions += found
            content, at = content + text[at:start], end
        except _UNREADABLE:
            content, at = content + text[at : start + len(tag)], start + len(tag)
    return ((content + text[at:]).rstrip(), functions) if functions else (text, [])


def read_call_message(tool_format: ToolFormat, message: str, schemas: Schemas) -> FunctionCall | None:
    """Returns the call that one message is, in a format whose replies are a series of messages."""
    try:
        function, end = _read_call(tool_format, message, 0, schemas)
    except _UNREADABLE:
        return None
    return None if message[end:].strip() else function


def _read_block(
    tool_format: ToolFormat, text: str, at: int, schemas: Schemas
) -> tuple[list[FunctionCall], int]:
    if tool_format.name == HERMES.name:
        fields, at = read_json(text, at + len(opening_tag(HERMES)), "{")
        return [_from_envelope(fields, default_arguments={})], _expect(_HERMES_END, text, at).end()
    if tool_format.name == MISTRAL_LIST.name:
        functions, _, at = _read_list(text, at + len(opening_tag(tool_format)))
        return functions, at
    functions = []
    at = _expect(_literal(tool_format.before_calls), text, at).end()
    while True:
        function, at = _read_call(tool_format, text, at, schemas)
        functions.append(function)
        if closing := _literal(tool_format.after_calls).match(text, at):
            return functions, closing.end()
        at = _expect(_literal(tool_format.between_calls), text, at).end()


def _read_call(tool_format: ToolFormat, text: str, at: int, schemas: Schemas) -> tuple[FunctionCall, int]:
    head = _expect(_head(tool_format.name, tool_format.before_name, tool_format.after_name), text, at)
    name = head["name"].strip()
    arguments, at = read_arguments(tool_format, text, head.end(), schemas.get(name, {}))
    return _function(name, arguments), _expect(_literal(tool_format.after_arguments), text, at).end()


def _read_llama(text: str) -> tuple[str, list[FunctionCall]]:
    functions: list[FunctionCall] = []
    at = 0
    while True:
        try:
            fields, end = read_json(text, at, "{")
            function = _from_envelope(fields, default_arguments=None)  # or {"name": "Ada"} would be one
        except _UNREADABLE:
            return (text[at:].strip(), functions) if functions else (text, [])
        functions.append(function)
        at = _expect(_LLAMA_SEPARATOR, text, end).end()


def _read_list(text: str, at: int) -> tuple[list[FunctionCall], list[str], int]:
    """Reads a JSON array of calls. Returns them, their ids, and where it ends."""
    items, end = read_json(text, at, "[")
    if not items or not all(isinstance(item, dict) for item in items):
        raise ValueError("The array holds no calls.")
    given = (item.get("id") for item in items)
    ids = [value if isinstance(value, str) and re.fullmatch(CALL_ID, value) else "" for value in given]
    return [_from_envelope(item, default_arguments={}) for item in items], ids, end


def _from_envelope(fields: Json, default_arguments: Json | None) -> FunctionCall:
    """Takes one JSON object that holds both the name and the arguments, in either order."""
    given = fields.get("arguments", fields.get("parameters", default_arguments))
    return _function(fields.get("name"), parse_arguments(given) if isinstance(given, str) else given)


def _function(name: Any, arguments: Any) -> FunctionCall:
    text = json.dumps(arguments, ensure_ascii=False)
    if not isinstance(name, str) or not name or parse_arguments(text) is None:
        raise ValueError("A call needs a name, and arguments that can be sent on as a JSON object.")
    return FunctionCall(name, text)


@cache
def _head(format_name: str, before_name: str, after_name: str) -> re.Pattern[str]:
    if format_name == HARMONY.name:
        return _HARMONY_HEAD
    return re.compile(loose(before_name) + _NAME + loose(after_name).replace(re.escape(NAME), "(?P=name)"))


@cache
def _literal(text: str) -> re.Pattern[str]:
    return re.compile(loose(text))


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError(f"Expected {pattern.pattern} at {at}.")
    return found
