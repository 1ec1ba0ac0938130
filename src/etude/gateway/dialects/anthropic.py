"""Anthropic's Messages API. Its turns and tools are converted to OpenAI's chat format."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from etude.data.images import join_parts, split_parts
from etude.gateway.chat.content import parse_part, parse_text
from etude.gateway.chat.message_parser import (
    each_message,
    each_object,
    make_toolset,
    parse_message,
    parse_tool_call,
    parse_tool_result,
    parse_tools,
)
from etude.gateway.chat.structured_output import parse_format
from etude.gateway.dialects.anthropic_tools import function_of
from etude.gateway.dialects.base import Block, BlockDialect, blocks_of
from etude.gateway.dialects.fields import parse_fields, parse_object
from etude.gateway.errors import ApiError, ClientError
from etude.gateway.request import Choice, Json, Toolset
from etude.gateway.session import Session
from etude.records import Call, Message

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_SIGNATURE = "etude"  # clients leave thinking that has none out of the history
# Claude Code starts its system prompt with a line for Anthropic's billing, which differs between tasks.
_BILLING_HEADER = "x-anthropic-billing-header:"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicMessages(BlockDialect):
    def __init__(self, fields: Json, role: str | None, session: Session) -> None:
        super().__init__()
        messages = parse_turns(fields.pop("messages", None))
        toolset, output = parse_toolset(fields), parse_object(fields, "output_config")
        schema = parse_format(
            output.get("format") or fields.pop("output_format", None), "output_config.format"
        )
        fields["reasoning_effort"] = output.get("effort")
        continues_last_message = messages[-1]["role"] == "assistant"
        if system := _parse_system(fields.pop("system", None)):
            messages.insert(0, {"role": "system", "content": system})
        self.request = parse_fields(
            fields,
            role,
            schema,
            messages=messages,
            continues_last_message=continues_last_message,
            toolset=toolset,
        )

    def reply(self, choices: list[Choice]) -> Json:
        [choice] = choices
        content = [_block(block) for block in blocks_of(choice)]
        return (
            self._message(choice.call, len(choice.call.completion_ids))
            | _stop_fields(choice)
            | {"content": content}
        )

    def start_events(self, index: int, call: Call) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(call, 0)}

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        # The API has no error codes, so clients look for these words.
        words = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{words}{error}"}}

    @staticmethod
    def model(name: str) -> Json:
        created_at = "1970-01-01T00:00:00Z"
        return {
            "type": "model",
            "id": name,
            "display_name": name,
            "created_at": created_at,
            "lifecycle": "active",
        }

    @classmethod
    def model_list(cls, name: str) -> Json:
        return {"data": [cls.model(name)], "has_more": False, "first_id": name, "last_id": name}

    def _block_started(self, position: int, block: Block) -> Iterator[Json]:
        started = _block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": position, "content_block": started}

    def _block_delta(self, position: int, block: Block, text: str) -> Iterator[Json]:
        kind, name = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": position, "delta": {"type": kind, name: text}}

    def _block_ended(self, position: int, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": position, "delta": delta}
        yield {"type": "content_block_stop", "index": position}

    def _reply_ended(self, choices: list[Choice]) -> Iterator[Json]:
        usage = {"output_tokens": len(choices[0].call.completion_ids)}
        yield {"type": "message_delta", "delta": _stop_fields(choices[0]), "usage": usage}
        yield {"type": "message_stop"}

    def _message(self, call: Call, output_tokens: int) -> Json:
        return {
            "id": call.id,
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(call.prompt_ids), "output_tokens": output_tokens},
        }


def _block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = from_json(block.text, allow_inf_nan=False)
    except ValueError:  # a block that has only begun, or an outside endpoint's broken call
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _stop_fields(choice: Choice) -> Json:
    if choice.call.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if choice.call.tool_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if choice.stop else "end_turn", "stop_sequence": choice.stop}


def parse_turns(turns: Any) -> list[Message]:
    return [message for param, turn in each_message(turns, "content") for message in _parse_turn(turn, param)]


def parse_toolset(fields: Json) -> Toolset:
    tools = parse_tools(fields.pop("tools", None), function_of)
    wanted = parse_object(fields, "tool_choice")
    choice = wanted.get("type")
    choice = "required" if choice == "any" else wanted if choice == "tool" else choice
    return make_toolset(tools, choice, not wanted.get("disable_parallel_tool_use"))


def _parse_system(system: Any) -> str:
    match system:
        case [{"text": str(first)}, *rest] if first.startswith(_BILLING_HEADER) and "\n" not in first:
            system = ["", *rest]
    return parse_text(system, "system")


def _parse_turn(turn: Json, param: str) -> list[Message]:
    role, content = turn.get("role"), turn.get("content")
    if role not in ("user", "assistant", "system"):
        raise ClientError(f"'{param}.role' must be user or assistant.", f"{param}.role")
    if not isinstance(content, list) or not content:
        return [parse_message({"role": role, "content": content}, param)]
    parts, thoughts, calls, results = [], [], [], []
    for at, block in each_object(content, f"{param}.content"):
        match role, block.get("type"):
            case "assistant", "tool_use":
                calls.append(parse_tool_call(block.get("id"), block.get("name"), block.get("input"), at))
            case "assistant", "thinking":
                thoughts.append(parse_text(block.get("thinking"), f"{at}.thinking"))
            case "user", "tool_result":
                results.append(_parse_result(block, at))
            case _:
                parts.append(parse_part(block, at, allows_images=role == "user"))
    message: Message = {"role": role, "content": join_parts(parts)}
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return results if results and not message["content"] else [*results, message]


def _parse_result(block: Json, param: str) -> Message:
    content = block.get("content")
    if isinstance(content, list):
        content = [_describe_reference(part) if isinstance(part, dict) else part for part in content]
    result = parse_tool_result(block.get("tool_use_id"), content, param, "content")
    if block.get("is_error"):  # templates have no flag for it
        result["content"] = join_parts(["Error: ", *split_parts(result["content"])])
    return result


def _describe_reference(part: Json) -> Json | str:
    """An agent's own tool search answers with references. The tools themselves are in `tools`."""
    match part:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"You can now call: {name}\n"
    return part
