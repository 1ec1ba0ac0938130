"""Checks OpenAI-style messages and reduces them to the plain text that chat templates take."""

from typing import Any

from etude.gateway.errors import Refusal, unsupported
from etude.records import Message

MAX_MESSAGES = 4096
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEMPLATE_FIELDS = ("name", "reasoning_content")


def parse_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise Refusal("'messages' must be a list of at least one message.", "messages")
    if len(messages) > MAX_MESSAGES:
        raise Refusal(f"A request may hold {MAX_MESSAGES} messages; shorten the history.", "messages")
    return [_parse_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _parse_message(message: Any, param: str) -> Message:
    if not isinstance(message, dict):
        raise Refusal(f"'{param}' must be an object with a role and content.", param)
    role = message.get("role")
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise unsupported("tool calls", param, "put calls and their results in the text of messages")
    if message.get("audio"):
        raise unsupported("audio", f"{param}.audio", "send text")
    if not isinstance(role, str) or role not in _ROLES:
        raise Refusal(f"'{param}.role' must be one of {', '.join(_ROLES)}.", f"{param}.role")
    parsed = {"role": _ROLES[role], "content": _parse_content(message.get("content"), f"{param}.content")}
    for name in _TEMPLATE_FIELDS:
        if (value := message.get(name)) is not None:
            if not isinstance(value, str):
                raise Refusal(f"'{param}.{name}' must be a string.", f"{param}.{name}")
            parsed[name] = value
    return parsed


def _parse_content(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list):
        raise Refusal(f"'{param}' must be a string, a list of text parts or null.", param)
    return "".join(_parse_part(part, f"{param}[{index}]") for index, part in enumerate(content))


def _parse_part(part: Any, param: str) -> str:
    if isinstance(part, str):  # LangChain allows bare strings among parts
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind != "text":
        raise unsupported(f"content of type {kind[:40]!r}", param, "the model reads text only")
    if kind != "text" or not isinstance(text := part.get("text"), str):
        raise Refusal(f'\'{param}\' must be {{"type": "text", "text": "..."}}.', param)
    return text
