"""Reads a demonstration's messages, whichever names a data set gives their roles, parts and marks."""

import contextlib
import json
import re
from typing import Any

from etude.data.files import nearest
from etude.data.images import IMAGE_PARTS, join_parts
from etude.data.json_values import decode
from etude.data.message_images import UnusableImage, given_image
from etude.errors import DataError
from etude.records import Message

WEIGHT = "weight"
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "function_call", "tool_call"),
    "tool": ("tool", "observation", "tool_response", "function", "function_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_CALL_ROLES = ("function_call", "tool_call")
_WEIGHTS = (WEIGHT, "loss", "loss_weight", "loss_scale", "step_loss_mask", "train", "training")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = '{"role": "user", "content": "..."}'
_THINKING = re.compile(r"\s*<think>(.*?)(?:</think>\n*|\Z)", re.DOTALL)
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


def parse_json_text(value: Any) -> Any:
    """Data sets store a field as JSON text if its shape differs from row to row. Other values are kept."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            parsed, end = decode(text := value.strip())
            return parsed if end == len(text) else value
    return value


def split_thinking(text: str) -> tuple[str, str]:
    """What an opening `<think>` block holds, and the rest."""
    found = _THINKING.match(text)
    return (found[1].strip("\n"), text[found.end() :]) if found else ("", text)


def read_messages(given: list[Any], has_tools: bool = False) -> list[Message]:
    """Each has a `weight`. Calls that are messages of their own join the assistant's message before them."""
    messages: list[Message] = []
    for number, item in enumerate(given, 1):
        try:
            name, message = _read_message(item, has_tools)
        except DataError as error:
            raise type(error)(f"message {number} {error}.") from None
        if name in _CALL_ROLES and messages and (last := messages[-1])["role"] == "assistant":
            last["tool_calls"] = [*last.get("tool_calls", []), *message.pop("tool_calls")]
            last[WEIGHT] = min(last[WEIGHT], message[WEIGHT])
            for key in ("content", "reasoning_content"):
                if message.get(key):
                    last[key] = last.get(key, "") + message[key]
        elif message["role"] == "tool" and "from" in item and _is_tagged_results(message["content"]):
            results = _TAGGED_RESULT.findall(message["content"]) or [""]  # Hermes writes the tags itself
            messages += [message | {"content": result} for result in results]
        else:
            messages.append(message)
    return messages


def _is_tagged_results(content: str | list[Any]) -> bool:
    return isinstance(content, str) and not _TAGGED_RESULT.sub("", content)


def _read_message(item: Any, has_tools: bool) -> tuple[str, Message]:
    """Also returns the data set's own name for the role."""
    if not isinstance(item, dict):
        raise DataError(f"is not an object. Write it as {_EXAMPLE}")
    name = _read_role(item)
    message: Message = {"role": _ROLE_OF[name], "content": ""}
    message |= {key: item[key] for key in ("name", "tool_call_id") if item.get(key) is not None}
    content = item.get("content", item.get("value"))
    calls = _read_calls(item.get("tool_calls") or item.get("function_call") or [])
    reasoning = next((item[key] for key in _REASONING if item.get(key) and isinstance(item[key], str)), "")
    if name in _CALL_ROLES and not calls:
        if isinstance(content, str):
            reasoning, content = split_thinking(content)
        content, calls = _split_tagged_calls(content) or ("", _read_calls(content))
    elif message["role"] == "tool":
        is_text = isinstance(content, str | None) or _is_parts(content)
        content = content if is_text else json.dumps(content, ensure_ascii=False, default=_refuse_image)
    elif name == "gpt" and has_tools and not calls:
        with contextlib.suppress(DataError):  # then it only looks like a call
            content, calls = _split_tagged_calls(content) or (content, [])
    if isinstance(content, list):
        content, thoughts, more_calls = read_parts(content, message["role"])
        reasoning, calls = reasoning or thoughts, more_calls + calls
    elif not isinstance(content, str) and not (content is None and calls):
        raise DataError(f"has no text for 'content'. Write it as {_EXAMPLE}")
    if name in _CALL_ROLES and not calls:
        raise DataError("holds no tool call. Add one, or remove the message")
    message["content"] = content or ""
    message |= {
        key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value
    }
    return name, message | {WEIGHT: _read_weight(item) if message["role"] == "assistant" else 0.0}


def _refuse_image(image: object) -> None:
    raise UnusableImage("has an image among other values. Give it as a part of type 'image'")


def _read_role(item: Message) -> str:
    role = item.get("role", item.get("from"))
    if not isinstance(role, str):
        raise DataError(f"has no text for 'role'. Write it as {_EXAMPLE}")
    if (name := role.strip().lower()) in _ROLE_OF:
        return name
    if match := nearest(name, _ROLE_OF):
        raise DataError(f"has the role {role!r}, not {match!r}. Correct it")
    raise DataError(f"has the unknown role {role!r}. Use one of {', '.join(_ROLES)}")


def _is_parts(content: Any) -> bool:
    """A tool's result may be any list, and its items may have a type of their own."""
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *IMAGE_PARTS) for part in content
    )


def read_parts(parts: list[Any], role: str) -> tuple[str | list[dict[str, Any]], str, list[Any]]:
    """The content, the reasoning and the calls."""
    content: list[Any] = []
    reasoning, calls = "", []
    for part in parts:
        part = part if isinstance(part, dict) else {"type": "text", "text": part}
        kind = part.get("type")
        value = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)
        if kind in ("tool_call", "tool_use"):
            calls += _read_calls(value or part)
        elif kind in IMAGE_PARTS:
            if role not in ("user", "tool"):
                raise UnusableImage("has an image, as only a user's message or a tool's result may. Move it")
            content.append(given_image(part))
        elif kind not in (*_TEXT_PARTS, *_REASONING):
            raise DataError(
                f"has a part of type {kind!r}, which is not read. Give it as text, or remove the row"
            )
        elif not isinstance(value, str):
            raise DataError(f"has a part of type {kind!r} with no 'text'. Add it")
        elif kind in _REASONING:
            reasoning += value
        else:
            content.append(value)
    return join_parts(content), reasoning, calls


def _split_tagged_calls(content: Any) -> tuple[str, list[Any]] | None:
    if not isinstance(content, str) or not (tagged := _TAGGED_CALL.findall(content)):
        return None
    return _TAGGED_CALL.sub("", content), _read_calls(tagged)


def _read_calls(given: Any) -> list[Any]:
    """One call or a list, bare or in OpenAI's wrapper, as objects or as JSON text."""
    given, calls = parse_json_text(given), []
    for call in map(parse_json_text, given if isinstance(given, list) else [given]):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise DataError(
                'has a tool call that is not {"name": "...", "arguments": {...}}. Write it so, as JSON'
            )
        key = next((key for key in ("parameters", "input") if key in function), "arguments")
        named = {"name": function["name"], "arguments": function.get("arguments", function.get(key, {}))}
        calls.append({"id": call.get("id") or "", "type": "function", "function": named})
    return calls


def _read_weight(item: Message) -> float:
    """A turn of which only some characters are to be learned is not learned at all."""
    marks = {name: item[name] for name in _WEIGHTS if item.get(name) is not None}
    for name, mark in marks.items():
        if not isinstance(mark, int | float) or not 0 <= mark <= 1e6:
            raise DataError(f"has {mark!r} for {name!r}. Write true, false, or a number from 0 to a million")
    spans = item.get("train_detail")
    is_partial = isinstance(spans, list) and not all(isinstance(s, dict) and s.get("train") for s in spans)
    return 0.0 if is_partial or item.get("masked") is True else float(min(marks.values(), default=1))
