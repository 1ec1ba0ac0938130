"""A session holds the API key and the recorded model calls of one attempt at an episode."""

import asyncio
import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_json

from etude.gateway.chat.sampled_turns import SampledTurn, TurnKey
from etude.gateway.chat.text_encoder import Ids
from etude.gateway.errors import ClientError
from etude.gateway.request import Choice, Json, ModelRequest
from etude.gateway.routing import RoutingRecord
from etude.records import Call, EpisodeSpec, Message, derive_seed
from etude.trie import Trie, token_array


def new_key() -> str:
    return f"etude-{secrets.token_urlsafe(24)}"


def invalid_key() -> ClientError:
    return ClientError(
        "The API key is missing, wrong, or belongs to an attempt that has ended. "
        "Make the client with the llm.api_key of the current episode.",
        code="invalid_api_key",
        status=401,
    )


class Session:
    """Use it on the gateway's event loop. Its attributes stay readable after `close`."""

    def __init__(
        self, spec: EpisodeSpec, max_calls: int, on_close: Callable[[str], object], key: str | None = None
    ) -> None:
        self.spec = spec
        self.key = key or new_key()
        self.calls: list[Call] = []  # in order of delivery, with cut streams
        self.replies: list[Call] = []  # the calls whose whole reply reached the agent
        self.server_error: str | None = None  # the first failure on our side
        self.client_error: str | None = None  # the last error caused by the agent's own request
        self.posted_reward: float | None = None  # from the last reward event
        self.sampled_turns: MutableMapping[TurnKey, SampledTurn] = {}  # the turns that had tool calls
        self.responses: MutableMapping[str, Any] = {}  # what later Responses requests may refer to
        self.encoded: MutableMapping[str, Ids] = {}  # the ids of its prompts' sections
        self.prompts = Trie(token_array())
        self.routing = RoutingRecord()
        self.closed = False
        self._messages: Trie[Message] = Trie([])
        self._toolsets: dict[bytes, list[Json]] = {}
        self._max_calls = max_calls
        self._on_close = on_close
        self._admitted = 0
        self._turns = 0
        self._times_sent: Counter[bytes] = Counter()
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._streams: dict[int, dict[int, Call]] = {}
        self._waiting_since = 0.0
        self._waited_s = 0.0
        self._replies_when_abandoned: int | None = None

    @property
    def waiting(self) -> bool:
        return bool(self._in_flight)

    @property
    def abandoned(self) -> bool:
        """Whether the client disconnected during a call and has received no reply since."""
        return self._replies_when_abandoned == len(self.replies)

    def settle_sampling(self, request: ModelRequest) -> list[str]:
        """Decides how the request is sampled, and names those of its settings that have no effect."""
        return request.overridden(self.spec)

    def mark_abandoned(self) -> None:
        if not self.closed:
            self._replies_when_abandoned = len(self.replies)

    def record(self, choices: list[Choice]) -> None:
        self._add_turn({index: choice.call for index, choice in enumerate(choices)})
        self.replies += (choice.call for choice in choices)

    def _add_turn(self, call_by_choice: dict[int, Call]) -> None:
        for index, call in call_by_choice.items():
            call.turn, call.choice = self._turns, index
            call.messages = self._messages.add(call.messages)
            if call.tools:
                call.tools = self._toolsets.setdefault(to_json(call.tools), call.tools)
            self.calls.append(call)
        self._turns += bool(call_by_choice)

    def waited_s(self) -> float:
        """Wall time, up to now, with at least one call in flight."""
        return self._waited_s + (time.monotonic() - self._waiting_since if self._in_flight else 0.0)

    def close(self) -> None:
        """Revokes the key and cancels the calls in flight, which are never trained."""
        if self.closed:
            return
        if any(task.cancelling() for task in self._in_flight):  # its client has only just left
            self.mark_abandoned()
        self.closed = True
        self._on_close(self.key)
        for cache in (self._times_sent, self.sampled_turns, self.responses, self.encoded):
            cache.clear()
        for stream in list(self._streams):
            self._end_stream(stream)
        self._waited_s = self.waited_s()
        while self._in_flight:
            self._in_flight.pop().cancel()

    def identify_call(self, prompt: bytes) -> tuple[str, int]:
        """Returns a call's id and seed, which do not depend on the arrival order of other prompts."""
        digest = hashlib.blake2b(prompt, digest_size=16).digest()
        seed = derive_seed(self.spec.seed, digest, self._times_sent[digest])
        self._times_sent[digest] += 1
        return f"cmpl-{derive_seed(self.spec.episode_id, seed):016x}", seed

    @contextmanager
    def streaming(self, calls: dict[int, Call]) -> Iterator[None]:
        """Records as aborted any call still in `calls` when the block or the session ends."""
        self._streams[id(calls)] = calls
        try:
            yield
        finally:
            self._end_stream(id(calls))

    def _end_stream(self, stream: int) -> None:
        calls = self._streams.pop(stream, {})
        for call in calls.values():
            call.aborted, call.trainable = True, False
        self._add_turn(calls)

    @contextmanager
    def call_in_flight(self, count: int = 1) -> Iterator[None]:
        """Counts the current task as `count` calls, and raises a 401 in it if the session closes."""
        if self.closed:
            raise invalid_key()
        # Abandoned calls count too: agent.timeout_s excludes waits, so nothing else ends a loop of them.
        if self._admitted + count > self._max_calls:
            raise ClientError(
                f"This episode may make no more than {self._max_calls} model calls; "
                "end the agent's loop sooner, or raise agent.max_calls.",
                code="call_limit_exceeded",
            )
        self._admitted += count
        task = asyncio.current_task()
        assert task is not None
        if not self._in_flight:
            self._waiting_since = time.monotonic()
        self._in_flight.add(task)
        try:
            yield
        except asyncio.CancelledError:
            self.mark_abandoned()
            if not self.closed or task.uncancel():
                raise
        finally:
            self._waited_s = self.waited_s() if self._in_flight == {task} else self._waited_s
            self._in_flight.discard(task)
        if self.closed:
            raise invalid_key()
