"""OpenAI's Responses API. Its input items and tools are converted to chat messages and tools."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from etude.gateway.chat.content import parse_text
from etude.gateway.chat.structured_output import parse_format
from etude.gateway.dialects.base import Block, BlockDialect, blocks_of
from etude.gateway.dialects.fields import parse_fields, parse_object
from etude.gateway.dialects.logprobs import parse_top_logprobs, token_entries
from etude.gateway.dialects.responses_input import REASONING_MARK, ResponsesInput
from etude.gateway.dialects.responses_tools import ResponsesTools
from etude.gateway.errors import ApiError, ClientError, unsupported
from etude.gateway.request import Choice, Json
from etude.gateway.session import Session
from etude.records import Call

_ECHOED = ("instructions", "max_output_tokens", "metadata", "previous_response_id", "text")
_DEFAULTS: Json = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}
_CALL_EVENTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_REASONING, _LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"
# These add to input items, which no response holds, and to web search, which is never offered to the model.
_NO_EFFECT = ("message.input_image.image_url", "web_search_call.action.sources", "web_search_call.results")


class Responses(BlockDialect):
    def __init__(self, fields: Json, role: str | None, session: Session) -> None:
        super().__init__()
        self._session = session
        self._id, self._created, self._sequence = "", int(time.time()), itertools.count()
        self._echo = _DEFAULTS | {n: fields[n] for n in (*_ECHOED, *_DEFAULTS) if fields.get(n) is not None}
        self._stores = fields.get("store") is not False
        self._include = _parse_include(fields.pop("include", None))
        self._logprobs: list[Json] = []
        self._tools = ResponsesTools()
        self._tools.add(fields.pop("tools", None), "tools")
        self._input = ResponsesInput(session.responses, self._tools)
        if (previous := fields.pop("previous_response_id", None)) is not None:
            self._input.load(previous)
        if (items := fields.pop("input", None)) or previous is None:
            self._input.read(items)
        if not self._input.messages:
            raise ClientError("'input' must hold a message.", "input")
        instructions = parse_text(fields.pop("instructions", None), "instructions")
        system = [{"role": "system", "content": instructions}] if instructions else []
        text = parse_object(fields, "text")
        fields["verbosity"] = text.get("verbosity")
        top_logprobs = parse_top_logprobs(fields.pop("top_logprobs", None), "top_logprobs")
        self.request = parse_fields(
            fields,
            role,
            parse_format(text.get("format"), "text.format"),
            messages=system + self._input.messages,
            toolset=self._tools.toolset(
                fields.pop("tool_choice", None), fields.pop("parallel_tool_calls", None)
            ),
            logprobs=_LOGPROBS in self._include or top_logprobs > 0,
            top_logprobs=top_logprobs,
        )
        self.request.sampling |= dict.fromkeys(self._tools.overridden, True)

    def reply(self, choices: list[Choice]) -> Json:
        [choice] = choices
        call, self._id = choice.call, choice.call.id
        blocks = blocks_of(choice)
        self._logprobs = self._logprobs or token_entries(choice, unknown_bytes=[])
        items = [self._item(position, block) for position, block in enumerate(blocks)]
        for block, item in zip(blocks, items, strict=True):
            if item["type"] == "custom_tool_call":
                self._input.keep_arguments(block.call_id, item["input"], block.text)
        if self._stores:
            turn = {"reasoning_content": call.reasoning, "tool_calls": call.tool_calls}
            message = {"role": "assistant", "content": choice.content} | {k: v for k, v in turn.items() if v}
            self._input.store(call.id, message, list(map(_without_logprobs, items)))
        is_truncated = call.finish_reason == "length"
        return self._response("incomplete" if is_truncated else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": items,
            "usage": {
                "input_tokens": len(call.prompt_ids),
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": len(call.completion_ids),
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": len(call.prompt_ids) + len(call.completion_ids),
            },
        }

    def start_events(self, index: int, call: Call) -> Iterator[Json]:
        self._id = call.id
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def end_events(self, choices: list[Choice]) -> Iterator[Json]:
        self._logprobs = token_entries(choices[0], unknown_bytes=[])
        return super().end_events(choices)

    def error_event(self, error: ApiError) -> Json:
        body = self.error_body(error)  # the SDK raises only for a nested "error"
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._sequence)}

    def _block_started(self, position: int, block: Block) -> Iterator[Json]:
        item = self._item(position, block) | {"status": "in_progress"}
        is_call = block.kind == "call"
        yield self._event(
            "output_item.added", output_index=position, item=item if is_call else item | {"content": []}
        )
        if not is_call:
            part = _part(block, [])
            yield self._event("content_part.added", **self._location(position, block), part=part)

    def _block_delta(self, position: int, block: Block, text: str) -> Iterator[Json]:
        location = self._location(position, block)
        if block.kind != "call":
            logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
            yield self._event(f"{_TEXT_EVENTS[block.kind]}.delta", **location, delta=text, **logprobs)
        elif (item := self._item(position, block))["type"] in _CALL_EVENTS:  # a call comes in one piece
            name, field = _CALL_EVENTS[item["type"]]
            yield self._event(f"{name}.delta", **location, delta=item[field])
            yield self._event(f"{name}.done", **location, name=item["name"], **{field: item[field]})

    def _block_ended(self, position: int, block: Block) -> Iterator[Json]:
        item, location = self._item(position, block), self._location(position, block)
        if block.kind != "call":
            logprobs = {"logprobs": self._logprobs} if block.kind == "text" else {}
            yield self._event(f"{_TEXT_EVENTS[block.kind]}.done", **location, text=block.text, **logprobs)
            yield self._event("content_part.done", **location, part=item["content"][0])
        yield self._event("output_item.done", output_index=position, item=item)

    def _reply_ended(self, choices: list[Choice]) -> Iterator[Json]:
        response = self.reply(choices)
        yield self._event(response["status"], response=response)

    def _response(self, status: str) -> Json:
        own = {"id": self._id, "object": "response", "created_at": self._created, "model": self.request.model}
        state: Json = {
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        return own | state | self._echo | {"temperature": self._session.spec.temperature, "top_p": 1.0}

    def _item(self, position: int, block: Block) -> Json:
        item = {"id": f"{self._id}-item{position}", "status": "completed"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._tools.call_item(block.name, block.text)
        content = [_part(block, self._logprobs)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        if _REASONING in self._include:
            item["encrypted_content"] = REASONING_MARK + block.text
        return item | {"type": "reasoning", "summary": [], "content": content}

    def _location(self, position: int, block: Block) -> Json:
        location = {"item_id": f"{self._id}-item{position}", "output_index": position}
        return location if block.kind == "call" else location | {"content_index": 0}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence), **fields}


def _part(block: Block, logprobs: list[Json]) -> Json:
    part: Json = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": logprobs} if block.kind == "text" else part


def _without_logprobs(item: Json) -> Json:
    return item | {"content": item["content"][0]["text"]} if item["type"] == "message" else item


def _parse_include(include: Any) -> list[str]:
    known = (_REASONING, _LOGPROBS, *_NO_EFFECT)
    if include is not None and not (isinstance(include, list) and all(name in known for name in include)):
        raise unsupported("this 'include'", "include", f"list only {_REASONING} and {_LOGPROBS}")
    return [name for name in known if name in (include or ())]
