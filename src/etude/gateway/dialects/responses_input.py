"""Reads a Responses request's input as chat messages, and keeps what a later request may refer to."""

from collections.abc import MutableMapping
from typing import Any

from pydantic_core import to_json

from etude.gateway.chat.content import parse_content, parse_text
from etude.gateway.chat.message_parser import (
    each_object,
    parse_message,
    parse_tool_call,
    parse_tool_result,
)
from etude.gateway.dialects.responses_tools import TOOL_SEARCH, ResponsesTools, function_name, text_arguments
from etude.gateway.errors import ClientError, unsupported
from etude.gateway.listener import MAX_BODY_BYTES
from etude.gateway.request import Json
from etude.records import Message

# Some clients send back only a reasoning item's `encrypted_content`. Ours is the plain text, after this.
REASONING_MARK = "etude:"


class ResponsesInput:
    """`stored` is `Session.responses`, which may be shared and may forget, so its values never change."""

    def __init__(self, stored: MutableMapping[str, Any], tools: ResponsesTools) -> None:
        self.messages: list[Message] = []
        self._stored = stored
        self._tools = tools
        self._added_tools: list[Json] = []
        self._referenced_bytes = 0

    def load(self, response_id: Any) -> None:
        """Starts from the history of an earlier response."""
        earlier = self._stored.get(f"response {response_id}") if isinstance(response_id, str) else None
        if earlier is None:
            raise ClientError(
                "'previous_response_id' must be a stored response of this episode; "
                "or send the whole history.",
                "previous_response_id",
                code="previous_response_not_found",
            )
        self.messages = list(earlier["messages"])
        for tool in earlier["tools"]:
            self._add_tools([tool], "previous_response_id")

    def read(self, items: Any) -> None:
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        messages: list[Message] = []
        for param, item in each_object(items, "input"):
            if (message := self._parse_item(item, param)) is None:
                continue
            if messages and _is_same_turn(last := messages[-1], message):
                last["content"] += message["content"]
                if calls := message.get("tool_calls"):
                    last.setdefault("tool_calls", []).extend(calls)
            else:
                messages.append(message)
        self.messages += messages

    def store(self, response_id: str, reply: Message, items: list[Json]) -> None:
        history = {"messages": [*self.messages, reply], "tools": self._added_tools}
        self._stored[f"response {response_id}"] = history
        for item in items:
            self._stored[f"item {item['id']}"] = item

    def keep_arguments(self, call_id: str, text: str, arguments: str) -> None:
        """Keeps a custom tool's arguments if its input does not give them back, as when they were wrong."""
        if arguments != text_arguments(text):
            self._stored[f"arguments {call_id}"] = {"input": text, "arguments": arguments}

    def _parse_item(self, item: Json, param: str) -> Message | None:
        match item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message"):
            case "message":
                return parse_message(item, param)
            case "agent_message":
                return {"role": "user", "content": _agent_content(item.get("content"), f"{param}.content")}
            case "item_reference":
                return self._parse_item(self._find(item.get("id"), param), param)
            case "reasoning":
                return {"role": "assistant", "content": "", "reasoning_content": _reasoning(item, param)}
            case "function_call":
                return _call(item, item.get("name"), item.get("arguments"), param)
            case "custom_tool_call":
                return _call(item, item.get("name"), self._custom_arguments(item, param), param)
            case "tool_search_call":
                return _call(item, TOOL_SEARCH, item.get("arguments"), param)
            case "function_call_output" | "custom_tool_call_output":
                return parse_tool_result(item.get("call_id"), item.get("output"), param, "output")
            case "tool_search_output":
                names = self._add_tools(item.get("tools"), f"{param}.tools")
                found = f"You can now call: {', '.join(names)}" if names else "No tool was found."
                return parse_tool_result(item.get("call_id"), found, param, "tools")
            case "additional_tools":
                self._add_tools(item.get("tools"), f"{param}.tools")
                return None
            case kind:
                raise unsupported(f"items of type {str(kind)[:40]!r}", param, "send messages and tool calls")

    def _add_tools(self, tools: Any, param: str) -> list[str]:
        names = self._tools.add(tools, param, replaces=True)
        self._added_tools += tools or []
        return names

    def _find(self, item_id: Any, param: str) -> Json:
        item: Json | None = self._stored.get(f"item {item_id}") if isinstance(item_id, str) else None
        if item is None:
            raise ClientError(
                f"'{param}' must refer to an item of a stored response of this episode; or send the item.",
                param,
                code="item_not_found",
            )
        self._count_referenced(item, param)
        return item

    def _count_referenced(self, value: Json, param: str) -> None:
        """Without a limit, a small body could stand for a prompt of gigabytes."""
        self._referenced_bytes += len(to_json(value))
        if self._referenced_bytes > MAX_BODY_BYTES:
            raise ClientError(
                f"The items that 'input' refers to exceed {MAX_BODY_BYTES // 2**20} MiB; shorten it.", param
            )

    def _custom_arguments(self, item: Json, param: str) -> str:
        if not isinstance(text := item.get("input"), str):
            raise ClientError(f"'{param}.input' must be a string.", f"{param}.input")
        kept = self._stored.get(f"arguments {item.get('call_id')}")
        if not kept or kept["input"] != text:
            return text_arguments(text)
        self._count_referenced(kept, param)
        return str(kept["arguments"])


def _call(item: Json, name: Any, arguments: Any, param: str) -> Message:
    if not isinstance(item.get("namespace"), str | None):
        raise ClientError(f"'{param}.namespace' must be a string.", f"{param}.namespace")
    call = parse_tool_call(item.get("call_id"), function_name(item.get("namespace"), name), arguments, param)
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _agent_content(content: Any, param: str) -> str | list[Json]:
    """What one of Codex's agents tells another. OpenAI would have encrypted it; Etude's stays as written."""
    if isinstance(content, list):
        content = [
            part.get("encrypted_content", part) if isinstance(part, dict) else part for part in content
        ]
    return parse_content(content, param)


def _reasoning(item: Json, param: str) -> str:
    carried = item.get("encrypted_content")
    if not item.get("content") and isinstance(carried, str) and carried.startswith(REASONING_MARK):
        return carried.removeprefix(REASONING_MARK)
    return parse_text(item.get("content") or item.get("summary"), f"{param}.content")


def _is_same_turn(last: Message, message: Message) -> bool:
    """A turn has at most one reasoning item, which comes first, and one message."""
    return (
        last["role"] == message["role"] == "assistant"
        and "reasoning_content" not in message
        and not (last["content"] and message["content"])
    )
