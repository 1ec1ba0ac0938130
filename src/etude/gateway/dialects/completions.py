"""OpenAI's chat completions and legacy completions APIs, which both reply with a list of choices."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from etude.gateway.chat.message_parser import make_toolset, parse_messages, parse_tools
from etude.gateway.chat.structured_output import parse_format
from etude.gateway.dialects.base import Dialect
from etude.gateway.dialects.fields import parse_fields, parse_flag, parse_object
from etude.gateway.dialects.logprobs import chat_logprobs, completion_logprobs, parse_top_logprobs
from etude.gateway.errors import ClientError, unsupported
from etude.gateway.request import Choice, Json, choice_id
from etude.gateway.session import Session
from etude.records import Call, Message

MAX_CHOICES = 128


class ChoiceDialect(Dialect):
    stream_terminator = b"data: [DONE]\n\n"
    reply_kind: str
    chunk_kind: str

    def __init__(self, fields: Json) -> None:
        self._created = int(time.time())
        self._streams_usage = parse_object(fields, "stream_options").get("include_usage")
        self._id = ""

    @abstractmethod
    def _choice_body(self, choice: Choice) -> Json:
        """Returns one choice of an unstreamed reply, without its index."""

    @abstractmethod
    def _last_chunks(self, choice: Choice) -> Iterator[Json]:
        """Yields the chunks that follow a streamed choice's text."""

    def reply(self, choices: list[Choice]) -> Json:
        self._id = choices[0].call.id
        listed = [{"index": index, **self._choice_body(choice)} for index, choice in enumerate(choices)]
        return self._envelope(self.reply_kind, listed) | {"usage": _usage(choices)}

    def start_events(self, index: int, call: Call) -> Iterator[Json]:
        self._id = call.id.removesuffix(choice_id("", index))
        return iter(())

    def end_events(self, choices: list[Choice]) -> Iterator[Json]:
        for index, choice in enumerate(choices):
            for fields in self._last_chunks(choice):
                yield self._chunk(index, fields)
        if self._streams_usage:
            yield self._envelope(self.chunk_kind, []) | {"usage": _usage(choices)}

    def _chunk(self, index: int, fields: Json) -> Json:
        return self._envelope(
            self.chunk_kind, [{"index": index, "logprobs": None, "finish_reason": None} | fields]
        )

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        model = self.request.model
        return {"id": self._id, "object": kind, "created": self._created, "model": model, "choices": choices}


def parse_n(fields: Json) -> int:
    n = fields.pop("n", None)
    if n is not None and (type(n) is not int or not 1 <= n <= MAX_CHOICES):
        raise ClientError(f"'n' must be an integer from 1 to {MAX_CHOICES}.", "n")
    return n or 1


def _usage(choices: list[Choice]) -> Json:
    prompt = len(choices[0].call.prompt_ids)
    completion = sum(len(choice.call.completion_ids) for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatCompletions(ChoiceDialect):
    reply_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Json, role: str | None, session: Session) -> None:
        super().__init__(fields)
        tools, choice = parse_tools(fields.pop("tools", None)), fields.pop("tool_choice", None)
        if isinstance(choice, dict):
            choice = choice.get("function") or {}
        toolset = make_toolset(tools, choice, fields.pop("parallel_tool_calls", None))
        schema = parse_format(fields.pop("response_format", None), "response_format")
        messages, n = parse_messages(fields.pop("messages", None)), parse_n(fields)
        top_logprobs = parse_top_logprobs(fields.pop("top_logprobs", None), "top_logprobs", n)
        self.request = request = parse_fields(
            fields,
            role,
            schema,
            messages=messages,
            continues_last_message=_parse_continuation(fields, messages[-1]),
            toolset=toolset,
            n=n,
            logprobs=parse_flag(fields, "logprobs") or top_logprobs > 0,
            top_logprobs=top_logprobs,
            returns_token_ids=parse_flag(fields, "return_token_ids"),
        )
        request.keeps_thinking = not (tools or request.has_format)  # such an agent reads the tags itself

    def reply(self, choices: list[Choice]) -> Json:
        return super().reply(choices) | self._ids("prompt_token_ids", choices[0].call.prompt_ids)

    def start_events(self, index: int, call: Call) -> Iterator[Json]:
        yield from super().start_events(index, call)
        first = self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
        yield first | self._ids("prompt_token_ids", call.prompt_ids)

    def delta(self, index: int, reasoning: str, content: str) -> Iterator[Json]:
        for name, text in (("reasoning_content", reasoning), ("content", content)):
            if text:
                yield self._chunk(index, {"delta": {name: text}})

    def _choice_body(self, choice: Choice) -> Json:
        call = choice.call
        message: Json = {"role": "assistant", "content": choice.content, "refusal": None}
        if call.reasoning:
            message["reasoning_content"] = call.reasoning
        if call.tool_calls:
            message |= {"content": choice.content or None, "tool_calls": call.tool_calls}
        return {"message": message, **self._ending(choice)}

    def _last_chunks(self, choice: Choice) -> Iterator[Json]:
        for position, tool_call in enumerate(choice.call.tool_calls):
            yield {"delta": {"tool_calls": [{"index": position, **tool_call}]}}
        yield {"delta": {}, **self._ending(choice)}

    def _ending(self, choice: Choice) -> Json:
        call = choice.call
        reason = "tool_calls" if call.tool_calls and call.finish_reason == "stop" else call.finish_reason
        ids = self._ids("token_ids", call.completion_ids)
        return {"logprobs": chat_logprobs(choice), "finish_reason": reason, **ids}

    def _ids(self, name: str, ids: Sequence[int]) -> Json:
        return {name: list(ids)} if self.request.returns_token_ids else {}


def _parse_continuation(fields: Json, last: Message) -> bool:
    """vLLM's way to ask for a prefill."""
    if not parse_flag(fields, "continue_final_message"):
        return False
    if parse_flag(fields, "add_generation_prompt"):
        raise ClientError(
            "'continue_final_message' starts no new turn; set 'add_generation_prompt' to false.",
            "add_generation_prompt",
        )
    if last.get("reasoning_content"):
        raise unsupported("continuing a message that has reasoning", "messages", "put it in the content")
    return True


class Completions(ChoiceDialect):
    """Takes one prompt, as text or token ids, and applies no chat template."""

    reply_kind = chunk_kind = "text_completion"

    def __init__(self, fields: Json, role: str | None, session: Session) -> None:
        super().__init__(fields)
        prompt = _parse_prompt(fields.pop("prompt", None))
        messages = [{"role": "prompt", "content": prompt}] if isinstance(prompt, str) else []
        alternatives, n = fields.pop("logprobs", None), parse_n(fields)
        self.request = parse_fields(
            fields,
            role,
            parse_format(fields.pop("response_format", None), "response_format"),
            messages=messages,
            prompt=prompt,
            n=n,
            logprobs=type(alternatives) is int,
            top_logprobs=parse_top_logprobs(alternatives, "logprobs", n),
            returns_token_ids=parse_flag(fields, "return_token_ids") or isinstance(prompt, list),
        )

    def delta(self, index: int, reasoning: str, content: str) -> Iterator[Json]:
        if content:
            yield self._chunk(index, {"text": content})

    def _choice_body(self, choice: Choice) -> Json:
        call = choice.call
        body: Json = {
            "text": choice.content,
            "logprobs": completion_logprobs(choice),
            "finish_reason": call.finish_reason,
        }
        if self.request.returns_token_ids:
            body |= {"prompt_token_ids": list(call.prompt_ids), "token_ids": call.completion_ids}
        return body

    def _last_chunks(self, choice: Choice) -> Iterator[Json]:
        yield self._choice_body(choice) | {"text": ""}


def _parse_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise unsupported("several prompts in one request", "prompt", "send one request for each")
        prompt = prompt[0]
    if isinstance(prompt, str) and prompt:
        return prompt
    if isinstance(prompt, list) and set(map(type, prompt)) == {int}:
        return prompt
    raise ClientError("'prompt' must be a string or a list of token ids, and not empty.", "prompt")
