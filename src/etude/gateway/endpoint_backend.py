"""Answers calls with an outside OpenAI-compatible endpoint, for evaluation."""

import asyncio
import io
import itertools
import logging
import re
from collections.abc import Mapping
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from etude.data.images import image_part, image_urls
from etude.errors import ConfigError
from etude.gateway.chat.message_parser import parse_message
from etude.gateway.chat.structured_output import ANY_OBJECT, format_instruction
from etude.gateway.errors import ApiError, ClientError, ServerError, unsupported
from etude.gateway.request import Choice, Json, ModelRequest, StreamCallback, choice_id, gather_choices
from etude.gateway.session import Session
from etude.records import Call, Message

logger = logging.getLogger(__name__)
_CONNECT_TIMEOUT_S = 10
_RETRIED_STATUSES = {408, 409, 429}
_AGENT_FIELDS = ("messages", "prompt", "stop", "tool", "response_format")  # the run chose the others
_MOVED_IMAGE = "[image in the next user message]"
_CONTEXT_OVERFLOW = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)


class EndpointBackend:
    def __init__(
        self,
        base_url: str,
        model: str,
        api_key: str | None,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        deadline_s: float = 600,  # for one call, with its retries
        retry_waits_s: tuple[float, ...] = (0.5, 2, 8),
    ) -> None:
        if not re.match(r"https?://[^/]", base_url):
            raise ConfigError("The endpoint must be a URL such as http://localhost:8000/v1.")
        self.model_name = model
        self._base_url = base_url.rstrip("/")
        self._api_key = (api_key or "").strip()
        self._template_kwargs = dict(template_kwargs or {})
        self._deadline_s = deadline_s
        self._retry_waits_s = retry_waits_s
        self._limit_field = "max_tokens"
        self._warned_of_ids = False
        self._client: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.close()

    async def complete(
        self, request: ModelRequest, session: Session, on_stream: StreamCallback | None = None
    ) -> list[Choice]:
        """Sends one unstreamed request for each choice, since not every endpoint supports `n`."""
        temperature, max_tokens = session.spec.temperature, request.token_limit(session.spec)
        is_chat = request.prompt is None
        fields = {"model": self.model_name, "temperature": temperature, **request_fields(request)}
        if is_chat and self._template_kwargs:
            fields["chat_template_kwargs"] = self._template_kwargs
        if request.returns_token_ids and not self._warned_of_ids:
            self._warned_of_ids = True
            logger.warning("The agent's return_token_ids gets empty lists from an outside endpoint.")
        request_id, _ = session.identify_call(to_json(fields))

        async def answer(index: int) -> Choice:
            body = await self._post_with_retries(fields, max_tokens, is_chat)
            call_id = choice_id(request_id, index)
            call = Call(call_id, request.role, request.messages, "", "stop", temperature, max_tokens)
            call.tools, call.instruction = request.toolset.tools, format_instruction(request)
            if not read_reply(body, request, call):
                raise _endpoint_error("did not answer with a completion; check that its URL ends in /v1")
            return Choice(call, call.reply)

        try:
            async with asyncio.timeout(self._deadline_s):
                return await gather_choices(request.n, answer)
        except TimeoutError:
            raise _endpoint_error(
                f"gave no reply in {self._deadline_s:g} s; lower agent.concurrency"
            ) from None

    async def count_tokens(self, request: ModelRequest, session: Session) -> int:
        raise unsupported("counting tokens for an outside endpoint", "messages", "evaluate a local model")

    async def _post_with_retries(self, fields: dict[str, Any], max_tokens: int, is_chat: bool) -> bytes:
        path = "/chat/completions" if is_chat else "/completions"
        waits = iter(self._retry_waits_s)
        while True:
            limit_field = self._limit_field if is_chat else "max_tokens"
            retry_after_s = 0
            try:
                status, body, retry_after_s = await self._post(path, fields | {limit_field: max_tokens})
            except aiohttp.ClientError as error:
                cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
                failure: ApiError = _endpoint_error(
                    f"cannot be reached ({cause}); check its URL and that it is up"
                )
            else:
                if status == 200:
                    return body
                failure = self._to_api_error(status, body)
                # OpenAI's newer models refuse the older name, and some other servers know no other.
                if is_chat and limit_field == "max_tokens" and _wants_newer_limit_field(body):
                    self._limit_field = "max_completion_tokens"
                    continue
                if status < 500 and status not in _RETRIED_STATUSES:
                    raise failure
            if isinstance(failure, ClientError) or (wait_s := next(waits, None)) is None:
                raise failure
            await asyncio.sleep(max(wait_s, min(retry_after_s, 60)))

    async def _post(self, path: str, fields: dict[str, Any]) -> tuple[int, bytes, int]:
        """The status, the body, and the seconds that the endpoint asks us to wait."""
        if self._client is None:
            self._client = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # agent.concurrency is the limit
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
                headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else None,
                trust_env=True,
            )
        body = aiohttp.BytesIOPayload(io.BytesIO(to_json(fields)), content_type="application/json")
        async with self._client.post(self._base_url + path, data=body, allow_redirects=False) as response:
            retry_after = response.headers.get("Retry-After", "")
            return response.status, await response.read(), int(retry_after) if retry_after.isdecimal() else 0

    def _to_api_error(self, status: int, body: bytes) -> ApiError:
        if status in (401, 403):  # their text often quotes part of the key
            return _endpoint_error(f"refused the API key (HTTP {status}); give it a valid one")
        error = _error_fields(body)
        message = str(error.get("message") or body.decode(errors="replace"))
        message = (message.replace(self._api_key, "***") if self._api_key else message)[:500]
        param = str(error.get("param"))
        if status in (400, 413, 422):
            if _CONTEXT_OVERFLOW.search(f"{error.get('code')} {message}"):
                return ClientError(message, "messages", code="context_length_exceeded")
            if param.startswith(_AGENT_FIELDS):
                return ClientError(message, param)
        return _endpoint_error(f"answered HTTP {status}: {message}")


def _endpoint_error(what_happened: str) -> ServerError:
    return ServerError(f"The endpoint {what_happened}", code="endpoint_failed", status=502)


def _error_fields(body: bytes) -> dict[str, Any]:
    try:
        parsed = from_json(body)
    except ValueError:
        return {}
    error = parsed.get("error", parsed) if isinstance(parsed, dict) else None
    return error if isinstance(error, dict) else {}


def _wants_newer_limit_field(body: bytes) -> bool:
    error = _error_fields(body)
    return error.get("param") == "max_tokens" and error.get("code") == "unsupported_parameter"


def request_fields(request: ModelRequest) -> Json:
    """Converts a request to the body that an OpenAI-compatible endpoint takes."""
    if request.logprobs:
        raise unsupported("log-probabilities from an outside endpoint", "logprobs", "leave them out")
    if request.continues_last_message:
        raise unsupported(
            "continuing a reply at an outside endpoint", "messages", "end with a user's message"
        )
    messages = _with_text_results(request.messages)
    fields: Json = {"messages": messages} if request.prompt is None else {"prompt": request.prompt}
    if request.stop:
        fields["stop"] = request.stop
    if (toolset := request.toolset).tools:
        fields["tools"] = toolset.tools
        if toolset.required:
            named = {"type": "function", "function": {"name": toolset.forced}}
            fields["tool_choice"] = named if toolset.forced else "required"
        if not toolset.parallel:
            fields["parallel_tool_calls"] = False
    if request.schema == ANY_OBJECT:
        fields["response_format"] = {"type": "json_object"}
    elif request.schema is not None:
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": request.schema},
        }
    elif request.regex is not None:
        fields["structured_outputs"] = {"regex": request.regex}
    elif request.one_of:
        fields["structured_outputs"] = {"choice": request.one_of}
    return fields


def _with_text_results(messages: list[Message]) -> list[Message]:
    """OpenAI's chat takes images only from the user, so those of a turn's results follow the last result."""
    sent: list[Message] = []
    for is_result, found in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(found)
        if is_result and (urls := image_urls(run)):
            run = [result | {"content": _without_images(result["content"])} for result in run]
            run.append({"role": "user", "content": list(map(image_part, urls))})
        sent += run
    return sent


def _without_images(content: str | list[Json]) -> str:
    return (
        content if isinstance(content, str) else "".join(part.get("text", _MOVED_IMAGE) for part in content)
    )


def read_reply(body: bytes, request: ModelRequest, call: Call) -> bool:
    """Fills in the call from the endpoint's response. Returns False if that is not a completion."""
    try:
        choice = from_json(body)["choices"][0]
        given = choice["message"] if request.prompt is None else {"content": choice["text"]}
        assistant = {
            "role": "assistant",
            "content": given.get("content"),
            "tool_calls": given.get("tool_calls"),
        }
        message = parse_message(assistant, "message")
    except (ValueError, LookupError, TypeError, AttributeError, ClientError):
        return False
    call.reply, call.tool_calls = message["content"], message.get("tool_calls", [])
    reasoning = given.get("reasoning_content") or given.get("reasoning")
    # A plain chat would send it back, which some endpoints refuse.
    if isinstance(reasoning, str) and not request.keeps_thinking:
        call.reasoning = reasoning
    call.finish_reason = "length" if choice.get("finish_reason") == "length" else "stop"
    return True
