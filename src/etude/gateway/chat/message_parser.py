"""Validates a request's messages, tools and tool calls, and normalizes them to OpenAI's chat format."""

import json
from collections.abc import Callable
from typing import Any

from etude.gateway.chat.content import parse_content
from etude.gateway.chat.reply_parser import ReplyParser
from etude.gateway.chat.structured_output import parse_schema
from etude.gateway.errors import ClientError, unsupported
from etude.gateway.request import NO_TOOLS, Json, Toolset
from etude.records import Message

MAX_MESSAGES = 4096
MAX_BLOCKS = 16_384  # tool calls, or content blocks, in all of a request's messages
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEMPLATE_FIELDS = ("name", "reasoning_content")
MAX_TOOLS = 512
_MAX_NAME_CHARS = 256


def parse_messages(messages: Any) -> list[Message]:
    parsed = [parse_message(message, param) for param, message in each_message(messages, "tool_calls")]
    for message in parsed:
        if (reasoning := message.get("reasoning_content")) and _contains_reasoning(
            message["content"], reasoning
        ):
            del message["reasoning_content"]  # or the template would write it twice
    return parsed


def each_object(items: Any, param: str) -> list[tuple[str, Json]]:
    """Validates a non-empty list of objects, and pairs each with its path for error messages."""
    if not isinstance(items, list) or not items:
        raise ClientError(f"'{param}' must be a list of at least one object.", param)
    if len(items) > MAX_MESSAGES:
        raise ClientError(f"'{param}' may hold {MAX_MESSAGES} items; shorten it.", param)
    named = [(f"{param}[{index}]", item) for index, item in enumerate(items)]
    for name, item in named:
        if not isinstance(item, dict):
            raise ClientError(f"'{name}' must be an object.", name)
    return named


def each_message(messages: Any, blocks: str) -> list[tuple[str, Json]]:
    """Limits the items of the field `blocks` over all messages, which are parsed on the event loop."""
    named = each_object(messages, "messages")
    if sum(len(items) for _, message in named if isinstance(items := message.get(blocks), list)) > MAX_BLOCKS:
        raise ClientError(
            f"The messages' '{blocks}' may hold {MAX_BLOCKS} items in all; shorten them.", "messages"
        )
    return named


def parse_message(message: Json, param: str) -> Message:
    role = message.get("role")
    if role == "function" or message.get("function_call"):
        raise unsupported("the deprecated function calls", param, "use tools and tool_calls")
    if message.get("audio"):
        raise unsupported("audio", f"{param}.audio", "send text")
    if not isinstance(role, str) or role not in _ROLES:
        raise ClientError(f"'{param}.role' must be one of {', '.join(_ROLES)}.", f"{param}.role")
    if role == "tool":
        return parse_tool_result(message.get("tool_call_id"), message.get("content"), param, "content")
    parsed: Message = {
        "role": _ROLES[role],
        "content": parse_content(message.get("content"), f"{param}.content", allows_images=role == "user"),
    }
    for name in _TEMPLATE_FIELDS:
        if (value := message.get(name)) is not None:
            if not isinstance(value, str):
                raise ClientError(f"'{param}.{name}' must be a string.", f"{param}.{name}")
            parsed[name] = value
    if role == "assistant" and isinstance(reasoning := message.get("reasoning"), str) and reasoning:
        parsed["reasoning_content"] = parsed.get("reasoning_content") or reasoning  # vLLM's newer name
    if calls := message.get("tool_calls"):
        if role != "assistant":
            raise ClientError("Only an assistant's message may have tool calls.", f"{param}.tool_calls")
        parsed["tool_calls"] = [
            _parse_call(call, at) for at, call in each_object(calls, f"{param}.tool_calls")
        ]
    return parsed


def parse_tool_result(call_id: Any, content: Any, param: str, content_field: str) -> Message:
    if not isinstance(call_id, str | None):
        raise ClientError(f"'{param}' must name its tool call by a string.", param)
    parsed = parse_content(content, f"{param}.{content_field}")
    return {"role": "tool", "tool_call_id": call_id or "", "content": parsed}


def _contains_reasoning(content: str | list[Json], reasoning: str) -> bool:
    return (
        isinstance(content, str)
        and ReplyParser("open").split_thinking(content)[0].strip() == reasoning.strip()
    )


def _parse_call(call: Json, param: str) -> Json:
    if not isinstance(function := call.get("function"), dict):
        raise ClientError(f"'{param}' must have a 'function' with a name and arguments.", param)
    return parse_tool_call(call.get("id"), function.get("name"), function.get("arguments"), param)


def _chat_function(tool: Json) -> Any:
    return tool.get("function") if tool.get("type", "function") == "function" else None


def parse_tools(tools: Any, function_of: Callable[[Json], Any] = _chat_function) -> list[Json]:
    """`function_of` finds a tool's name, description and parameters in a dialect's layout."""
    return [parse_tool(function_of(tool), f"tools[{i}]") for i, tool in enumerate(tool_list(tools, "tools"))]


def tool_list(tools: Any, param: str) -> list[Json]:
    if tools is None:
        return []
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS or not all(isinstance(t, dict) for t in tools):
        raise ClientError(f"'{param}' must be a list of up to {MAX_TOOLS} objects.", param)
    return tools


def make_toolset(tools: list[Json], choice: Any, parallel: Any) -> Toolset:
    """`choice` is None, "auto", "none", "required" or {"name": ...}."""
    if parallel is not None and not isinstance(parallel, bool):
        raise ClientError("'parallel_tool_calls' must be true or false.", "parallel_tool_calls")
    if choice in (None, "auto", "none"):
        return Toolset(tools, parallel=parallel is not False) if tools and choice != "none" else NO_TOOLS
    forced = choice.get("name") if isinstance(choice, dict) else None
    if choice != "required" and not isinstance(forced, str):
        raise unsupported("this 'tool_choice'", "tool_choice", "let the model choose, or name one function")
    if not any(forced in (None, tool["function"]["name"]) for tool in tools):
        raise ClientError(
            "'tool_choice' asks for a tool that is not in 'tools'; add it there.", "tool_choice"
        )
    return Toolset(tools, required=True, forced=forced, parallel=parallel is not False)


def parse_tool_call(call_id: Any, name: Any, arguments: Any, param: str) -> Json:
    if not isinstance(name, str) or not isinstance(call_id, str | None):
        raise ClientError(f"'{param}' must have strings for its id and its function's name.", param)
    if not isinstance(arguments, str | dict | None):
        raise ClientError(f"The arguments of '{param}' must be an object, or its JSON text.", param)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    return tool_call(call_id or "", name, text or "{}")


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_tool(function: Any, param: str) -> Json:
    if not isinstance(function, dict):
        raise unsupported(f"'{param}', which is no function", param, "offer a function that the agent runs")
    name, description, parameters = map(function.get, ("name", "description", "parameters"))
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_CHARS:
        raise ClientError(f"'{param}' needs a name of 1 to {_MAX_NAME_CHARS} characters.", param)
    if not isinstance(description, str | None) or not isinstance(parameters, dict | None):
        raise ClientError(
            f"'{param}' must have text as its description and a JSON Schema as its input.", param
        )
    parsed: Json = {"name": name, "description": description} if description else {"name": name}
    parsed["parameters"] = parameters or {"type": "object", "properties": {}}
    if function.get("strict"):
        parse_schema(parsed["parameters"], param)
        parsed["strict"] = True
    return {"type": "function", "function": parsed}
