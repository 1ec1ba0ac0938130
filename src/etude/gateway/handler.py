"""Answers one model call, whole or streamed. A reply is trained on only if the agent received all of it."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from aiohttp import web
from pydantic_core import to_json

from etude.gateway.dialects import Dialect
from etude.gateway.errors import ApiError, ServerError
from etude.gateway.inline_images import read_request
from etude.gateway.listener import is_connected
from etude.gateway.request import Choice, Json, ModelRequest, StreamCallback
from etude.gateway.session import Session
from etude.records import Call

logger = logging.getLogger(__name__)
ROLE_HEADER = "X-Etude-Role"
OVERRIDDEN_HEADER = "X-Etude-Overridden"
UNMET_HEADER = "X-Etude-Unmet"
UNENFORCED_HEADER = "X-Etude-Unenforced"
_WARNINGS = {
    OVERRIDDEN_HEADER: "The agent's %s is overridden or has no effect. The config decides how Etude samples.",
    UNMET_HEADER: "A reply was cut short before it met the agent's %s. A higher token limit may help.",
    UNENFORCED_HEADER: "The agent's %s cannot be enforced while sampling, and is left to the model.",
}
_UNLIMITED_BUFFER = 2**31


class Backend(Protocol):
    """What generates the replies: the model in training, or an outside endpoint."""

    @property
    def model_name(self) -> str: ...

    async def complete(
        self, request: ModelRequest, session: Session, on_stream: StreamCallback | None = None
    ) -> list[Choice]:
        """Raises `ClientError` or `ServerError`. Calling `on_stream` is optional."""

    async def count_tokens(self, request: ModelRequest, session: Session) -> int:
        """The length of the request's prompt."""


class EventStream:
    """Server-sent events. Headers go out with the first tokens, so an earlier error keeps its status."""

    def __init__(self, http: web.BaseRequest, dialect: Dialect, headers: dict[str, str]) -> None:
        self.response = web.StreamResponse(headers=headers | {"Cache-Control": "no-cache"})
        self.response.content_type = "text/event-stream"
        self.calls: dict[int, Call] = {}  # of the choices that have begun
        self._http = http
        self._dialect = dialect
        self._sent: dict[int, tuple[int, int]] = {}  # characters of reasoning and of content

    async def send(self, index: int, call: Call, reasoning: str, content: str) -> None:
        await self.write(self._encode(self._new_events(index, call, reasoning, content)))

    def final_events(self, choices: list[Choice]) -> bytes:
        events = []
        for index, choice in enumerate(choices):
            events += self._new_events(index, choice.call, choice.call.reasoning, choice.content)
        return self._encode([*events, *self._dialect.end_events(choices)]) + self._dialect.stream_terminator

    async def fail(self, error: ApiError) -> None:
        await self.write(self._encode([self._dialect.error_event(error)]))

    async def write(self, data: bytes) -> None:
        """Never waits for a slow reader, because time in a call does not count towards agent.timeout_s."""
        if not is_connected(self._http):
            return
        with suppress(ConnectionError):  # the handler is about to be cancelled
            if not self.response.prepared and self._http.transport:
                self._http.transport.set_write_buffer_limits(_UNLIMITED_BUFFER)
                await self.response.prepare(self._http)
            if data:
                await self.response.write(data)

    def _new_events(self, index: int, call: Call, reasoning: str, content: str) -> list[Json]:
        events = [] if index in self.calls else list(self._dialect.start_events(index, call))
        self.calls[index] = call
        reasoning_sent, content_sent = self._sent.get(index, (0, 0))
        self._sent[index] = max(reasoning_sent, len(reasoning)), max(content_sent, len(content))
        return [*events, *self._dialect.delta(index, reasoning[reasoning_sent:], content[content_sent:])]

    @staticmethod
    def _encode(events: Iterable[Json]) -> bytes:
        return b"".join(
            b"%sdata: %s\n\n"
            % (f"event: {event['type']}\n".encode() if "type" in event else b"", to_json(event))
            for event in events
        )


class ModelCallHandler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._warned: set[str] = set()

    async def answer(
        self, kind: type[Dialect], http: web.BaseRequest, session: Session
    ) -> web.StreamResponse:
        dialect = await read_request(kind, http, http.headers.get(ROLE_HEADER), session)
        request = dialect.request
        headers = self._report(OVERRIDDEN_HEADER, session.settle_sampling(request))
        if request.stream:
            return await self._stream(http, session, dialect, EventStream(http, dialect, headers))
        with session.call_in_flight(request.n):
            choices = await self._backend.complete(request, session)
        response = json_response(dialect.reply(choices))
        if headers := headers | self._report_unmet(choices):
            response.headers.update(headers)
        # Nothing is awaited between here and the write, so a reply is always recorded before it is received.
        if is_connected(http):
            session.record(choices)
        else:
            session.mark_abandoned()
        return response

    async def _stream(
        self, http: web.BaseRequest, session: Session, dialect: Dialect, stream: EventStream
    ) -> web.StreamResponse:
        try:
            with session.call_in_flight(dialect.request.n), session.streaming(stream.calls):
                choices = await self._backend.complete(dialect.request, session, stream.send)
                stream.response.headers.update(self._report_unmet(choices))
                final_events = stream.final_events(choices)
                if is_connected(http):
                    session.record(choices)
                    stream.calls.clear()
                else:
                    session.mark_abandoned()
        except Exception as error:
            if not stream.response.prepared:
                raise
            await stream.fail(record_error(session, error))
        else:
            await stream.write(final_events)
        return stream.response

    def _report_unmet(self, choices: list[Choice]) -> dict[str, str]:
        unmet = self._report(UNMET_HEADER, sorted({choice.unmet for choice in choices if choice.unmet}))
        return unmet | self._report(UNENFORCED_HEADER, sorted(choices[0].unenforced))

    def _report(self, header: str, names: list[str]) -> dict[str, str]:
        for name in names:
            if name not in self._warned:
                self._warned.add(name)
                logger.warning(_WARNINGS[header], name)
        return {header: ", ".join(names)} if names else {}


def record_error(session: Session | None, error: Exception) -> ApiError:
    """Records a failure on the session as a server or a client error, and returns the error to send."""
    if not isinstance(error, ApiError):
        logger.error("The gateway failed a request", exc_info=error)
        error = ServerError(
            f"The gateway failed: {type(error).__name__}: {error}", code="internal_error", status=500
        )
    if session and not session.closed:
        if isinstance(error, ServerError):
            session.server_error = session.server_error or str(error)
        else:
            session.client_error = str(error)
    return error


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")
