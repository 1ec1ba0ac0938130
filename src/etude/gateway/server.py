"""The gateway's routes, and the API keys that tie each request to an episode's session."""

import hmac
import re
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from aiohttp import web

from etude.gateway.dialects import DIALECTS, AnthropicMessages, ChatCompletions, Dialect
from etude.gateway.dialects.fields import parse_body
from etude.gateway.errors import ApiError, ClientError
from etude.gateway.handler import ROLE_HEADER, Backend, ModelCallHandler, json_response, record_error
from etude.gateway.inline_images import read_request
from etude.gateway.listener import Listener, bind, read_body
from etude.gateway.session import Session, invalid_key
from etude.records import EpisodeSpec

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_SessionHandler = Callable[[web.BaseRequest, Session], Awaitable[web.StreamResponse]]
# The key may be in the URL, for clients whose own key cannot be set. Anthropic's add a /v1 to any base URL.
# Under /v2, online sessions open in AReaL's newer form.
_PREFIX = re.compile(r"(?:/key/(?P<key>[^/]+)(?:/mode/(?:train|val))?)?(?:/v2(?=/))?(?:/v1(?=/))*")
MAX_REWARD = 1e9  # far below what would overflow a float32 gradient's norm


class Gateway:
    def __init__(self, backend: Backend, max_calls: int) -> None:
        self._backend = backend
        self._max_calls = max_calls
        self._listener = Listener(self.handle)
        self.refuse_keys: Callable[[Sequence[str]], ApiError] = lambda keys: invalid_key()
        self._sessions: dict[str, Session] = {}
        self._added_routes: dict[tuple[str, str], Handler] = {}
        answer = ModelCallHandler(backend).answer
        self._routes: dict[tuple[str, str], _SessionHandler] = {
            **{("POST", path): partial(answer, dialect) for path, dialect in DIALECTS.items()},
            ("POST", "/messages/count_tokens"): self._count_tokens,
            ("POST", "/events"): self._post_event,
            ("GET", "/models"): self._list_models,
        }

    @property
    def root_url(self) -> str:
        """The URL without /v1, for Anthropic's clients, which add it themselves."""
        return self._listener.url

    @property
    def base_url(self) -> str:
        return f"{self._listener.url}/v1"

    async def start(self, host: str = "127.0.0.1") -> None:
        await self.start_on(bind(host))

    async def start_on(self, listening: socket.socket) -> None:
        await self._listener.start(listening)

    async def stop(self) -> None:
        """Closes every session. The backend stays open, for its owner to close."""
        for session in list(self._sessions.values()):
            session.close()
        await self._listener.stop()

    def open(self, spec: EpisodeSpec, key: str | None = None) -> Session:
        """Opens a session with a new key, or with `key`, in which case its previous session is closed."""
        if key and (holder := self._sessions.get(key)):
            holder.close()
        session = Session(spec, self._max_calls, self._sessions.pop, key)
        self._sessions[session.key] = session
        return session

    def add_route(self, method: str, path: str, handler: Handler) -> None:
        """Adds a route, with and without /v1. The handler checks keys itself, and may raise `ApiError`."""
        self._added_routes[method, path] = handler

    def find_session(self, http: web.BaseRequest) -> Session:
        """Returns the open session whose key the request carries, or raises a 401."""
        keys = episode_keys(http)
        for key in keys:
            if session := self._sessions.get(key):
                return session
        raise self.refuse_keys(keys)

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        route, session = (http.method, _split_path(http)[1]), None
        try:
            if added := self._added_routes.get(route):
                return await added(http)
            session = self.find_session(http)
            return await self._routes.get(route, self._other_route)(http, session)
        except Exception as error:
            return _error_response(http, record_error(session, error))

    async def _other_route(self, http: web.BaseRequest, session: Session) -> web.Response:
        _, path = _split_path(http)
        if http.method == "GET" and path.startswith("/models/"):
            return json_response(_client_dialect(http).model(path.removeprefix("/models/")))  # any role
        routes = ", ".join(f"{method} /v1{route}" for method, route in self._routes)
        raise ClientError(
            f"There is no route {http.method} {path[:80]!r}; use {routes}.",
            code="unknown_url",
            status=404,
        )

    async def _list_models(self, http: web.BaseRequest, session: Session) -> web.Response:
        return json_response(_client_dialect(http).model_list(self._backend.model_name))

    async def _post_event(self, http: web.BaseRequest, session: Session) -> web.Response:
        body = await read_body(http)
        if session.closed:  # while the body was on its way
            raise self.refuse_keys([session.key])
        return json_response(post_event(session, body))

    async def _count_tokens(self, http: web.BaseRequest, session: Session) -> web.Response:
        dialect = await read_request(AnthropicMessages, http, http.headers.get(ROLE_HEADER), session)
        return json_response({"input_tokens": await self._backend.count_tokens(dialect.request, session)})


def keys_in_headers(http: web.BaseRequest) -> tuple[str, str]:
    scheme, _, token = http.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")


def has_key(given: Sequence[str], key: str) -> bool:
    """Takes the same time however much of a key is right."""
    return any(hmac.compare_digest(each.encode(errors="replace"), key.encode()) for each in given)


def episode_keys(http: web.BaseRequest) -> Sequence[str]:
    key_in_url, _ = _split_path(http)
    return [key_in_url] if key_in_url else keys_in_headers(http)


def _split_path(http: web.BaseRequest) -> tuple[str | None, str]:
    """The key, if it is in the URL, and the route."""
    prefix = _PREFIX.match(http.path)
    assert prefix is not None
    return prefix["key"], http.path[prefix.end() :]


def _client_dialect(http: web.BaseRequest) -> type[Dialect]:
    is_anthropic = "anthropic-version" in http.headers or _split_path(http)[1].startswith("/messages")
    return AnthropicMessages if is_anthropic else ChatCompletions


def _error_response(http: web.BaseRequest, error: ApiError) -> web.Response:
    response = json_response(_client_dialect(http).error_body(error), error.status)
    response.headers["x-should-retry"] = "false"  # the run retries the whole attempt, if anything
    return response


def post_event(session: Session, body: bytes) -> dict[str, Any]:
    """Handles an event in Agent Lightning's format, and returns its echo. Only rewards are stored."""
    fields = parse_body(body)
    kind, data = fields.get("event_type"), fields.get("data", {})
    if not isinstance(kind, str) or not 0 < len(kind) <= 256:
        raise ClientError("'event_type' must be a short name, such as \"reward\".", "event_type")
    if not isinstance(data, dict):
        raise ClientError("'data' must be an object, such as {\"value\": 1.0}.", "data")
    if kind == "reward":
        session.posted_reward = _parse_reward(data.get("value"))
    return {
        "event_type": kind,
        "rollout_id": session.spec.episode_id,
        "attempt_id": "0",
        "timestamp": time.time(),
        "data": data,
    }


def _parse_reward(value: Any) -> float:
    if isinstance(value, int | float) and abs(value) <= MAX_REWARD:
        return float(value)
    raise ClientError(f"A reward's 'data.value' must be a number within ±{MAX_REWARD:g}.", "data.value")
