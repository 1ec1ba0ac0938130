"""Wire formats. A dialect turns a body into a `ModelRequest`, and a `Call` into a reply."""

import time
from typing import Any, Protocol

from etude.gateway.errors import ApiError, Fault, Refusal, unsupported
from etude.gateway.messages import parse_messages
from etude.gateway.openai_fields import parse_body, parse_fields
from etude.gateway.request import ModelRequest
from etude.records import Call

Json = dict[str, Any]


class Dialect(Protocol):
    def parse(self, body: bytes, role: str | None) -> ModelRequest:
        """`role` is the role header, if one was sent. Raises `Refusal` and nothing else."""

    def reply(self, request: ModelRequest, call: Call) -> Json: ...


class ChatCompletions:
    def parse(self, body: bytes, role: str | None) -> ModelRequest:
        fields = parse_body(body)
        return parse_fields(fields, role, parse_messages(fields.pop("messages", None)))

    def reply(self, request: ModelRequest, call: Call) -> Json:
        message = {"role": "assistant", "content": call.reply, "refusal": None}
        return _completion("chat.completion", request, call, {"message": message})


class Completions:
    def parse(self, body: bytes, role: str | None) -> ModelRequest:
        fields = parse_body(body)
        prompt = _parse_prompt(fields.pop("prompt", None))
        messages = [{"role": "prompt", "content": prompt}] if isinstance(prompt, str) else []
        return parse_fields(fields, role, messages, prompt)

    def reply(self, request: ModelRequest, call: Call) -> Json:
        return _completion("text_completion", request, call, {"text": call.reply})


DIALECTS: dict[str, Dialect] = {"/v1/chat/completions": ChatCompletions(), "/v1/completions": Completions()}


def model_list(name: str) -> Json:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "etude"}]}


def error_body(error: ApiError) -> Json:
    kind = "server_error" if isinstance(error, Fault) else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _parse_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise unsupported("several prompts in one request", "prompt", "send one request for each")
        prompt = prompt[0]
    if isinstance(prompt, str) and prompt:
        return prompt
    if isinstance(prompt, list) and set(map(type, prompt)) == {int}:
        return prompt
    raise Refusal("'prompt' must be a string or a list of token ids, and not empty.", "prompt")


def _completion(kind: str, request: ModelRequest, call: Call, content: Json) -> Json:
    prompt_tokens, completion_tokens = len(call.prompt_ids), len(call.completion_ids)
    return {
        "id": call.id,
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": call.finish_reason}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }
