"""Keeps one server on the run's latest weights across its restarts, and drops it if it keeps failing."""

import asyncio
import functools
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from etude.processes.clock import running_time
from etude.processes.services.replica import Replica
from etude.sampler.protocol import SampledTokens, SampleRequest
from etude.sampler.remote.api import EngineApi, EngineInfo
from etude.sampler.remote.http_client import EngineTimeout, Misconfigured, RemoteError
from etude.sampler.remote.loader import WeightLoader, raise_if_used_by_another_run
from etude.sampler.remote.probe import LogprobProbe
from etude.sampler.remote.weights import Weights, WeightsOutdated

logger = logging.getLogger(__name__)

MAX_FAILURES = 5  # in a row; any sampled token resets the count
_POLL_S = 0.1
_BACKOFF_S = 0.1


class SamplerServer:
    info: EngineInfo
    _target: Weights

    def __init__(self, service: Replica, connect: Callable[[str], EngineApi], timeout_s: float) -> None:
        self.name = service.name
        self.service = service
        self.gap: float | None = None  # the log-probability gap; None until probed after a (re)start
        self.loader = WeightLoader(self.name, timeout_s)
        self._connect = functools.lru_cache(1)(connect)
        self._timeout_s = timeout_s
        self._loaded: Weights | None = None
        self._streams = ActiveStreams()
        self._load_lock = asyncio.Lock()
        self._label_lock = asyncio.Lock()
        self._label = (float("-inf"), "")  # when it was asked for, and the answer
        self._consecutive_failures = 0
        self._failure: str | None = None

    @property
    def failure(self) -> str | None:
        """The reason why the server was dropped, or None while it is in use."""
        return self._failure or self.service.failure

    @property
    def is_ready(self) -> bool:
        return self._loaded is self._target and not self.failure

    @property
    def load(self) -> int:
        return len(self._streams)

    @property
    def _api(self) -> EngineApi:
        return self._connect(self.service.server.url)  # a restart may change the port

    async def check_config(self, max_context: int) -> None:
        self.info = await self._api.info()
        await self._api.label()
        if self.info.max_context < max_context:
            raise Misconfigured(
                f"takes {self.info.max_context} tokens, and a call may have {max_context}. Raise its "
                f"{self._api.context_fix}, or set model.max_context = {self.info.max_context}."
            )

    async def load_weights(self, weights: Weights) -> None:
        """Interrupts the requests in flight, which keep their tokens so far, and loads the weights."""
        self._target, self._loaded = weights, None
        await self._streams.interrupt()
        await self.loader.load(self._api, weights)
        self._loaded = weights

    async def probe(self, probe: LogprobProbe) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                self.gap = await probe.run(self._api, self._target, self.info.model)
        except TimeoutError:
            raise EngineTimeout(self._timeout_s) from None

    async def update(self, weights: Weights, probe: LogprobProbe) -> None:
        """Returns once the server has the weights, is dropped, or is down, in which case `watch` retries."""
        if self.is_ready:
            await self.loader.prepare(weights)
        async with self._load_lock:
            self._target = weights
            await self._catch_up(probe)

    async def watch(self) -> None:
        """Detects hangs and reloads the weights after restarts. Returns once the server is dropped."""
        while not self.failure:
            if self._streams.idle_s > self._timeout_s:
                self._record_failure(EngineTimeout(self._timeout_s))
            if not self.service.is_ready:
                self._loaded = self.gap = None
            async with self._load_lock:
                await self._catch_up(None)
            await asyncio.sleep(_POLL_S)
        await self._streams.interrupt()

    async def generate(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        """Yields a reply's tokens until it ends or is interrupted. The server must be ready."""
        weights = self._target
        try:
            async with aclosing(self._streams.relay(self._sample(request, weights))) as pieces:
                async for piece in pieces:
                    yield piece
        except RemoteError:
            await self._check_after_error(weights)
            raise

    async def interrupt(self) -> None:
        await self._streams.interrupt()

    async def _sample(self, request: SampleRequest, weights: Weights) -> AsyncGenerator[SampledTokens, None]:
        verified = False
        async with aclosing(self._api.generate(request, weights)) as pieces:
            async for ids, logprobs in pieces:
                if not verified:  # checked after the first tokens, so that a restart before them is seen
                    await self._verify_weights(weights)
                    verified = True
                yield SampledTokens(ids, logprobs, [weights.version] * len(ids))
                self._consecutive_failures = 0
                self.service.note_success(self.service.server)
        if not verified:
            raise RemoteError("ended a reply that had no tokens.")

    async def _verify_weights(self, weights: Weights) -> None:
        called = running_time()
        async with self._label_lock:
            if self._loaded is weights and self._label[0] <= called:  # callers that queued share one request
                self._label = (running_time(), await self._api.label())
        if self._loaded is not weights or self._label[1] != weights.label:
            raise_if_used_by_another_run(weights, self._label[1])
            raise RemoteError("no longer has the run's weights, so it has probably restarted.")

    async def _check_after_error(self, weights: Weights) -> None:
        """Counts a failed request against the server only if its weight version cannot be verified."""
        try:
            if self._loaded is weights:
                await self._verify_weights(weights)
        except RemoteError as error:
            if self._loaded is weights:
                self._record_failure(error)

    async def _catch_up(self, probe: LogprobProbe | None) -> None:
        """Once the learner has begun its next update, the server waits for that one's weights."""
        while not self.is_ready and not self.failure and self.service.is_ready and self._target.is_current:
            try:
                await self.load_weights(self._target)
                if probe and self.gap is None:
                    await self.probe(probe)
            except WeightsOutdated:
                return
            except RemoteError as error:
                self._record_failure(error)
                if not self.failure and not await self.service.server.check():
                    await asyncio.sleep(_BACKOFF_S * self._consecutive_failures**2)

    def _record_failure(self, error: RemoteError) -> None:
        self._loaded = self.gap = None
        self._consecutive_failures += 1
        if isinstance(error, Misconfigured | EngineTimeout):
            self._failure = f"{self.name} {error}"
        elif self._consecutive_failures >= MAX_FAILURES:
            self._failure = f"{self.name} {error}\nIt was given up after {MAX_FAILURES} failures in a row."
        elif self._consecutive_failures == 1:
            logger.warning("%s %s It will be sent the weights again.", self.name, error)


class ActiveStreams:
    """The requests in flight on one server. Each has a reader task, so all can be interrupted at once."""

    def __init__(self) -> None:
        self._readers: set[asyncio.Task[None]] = set()
        self._last_activity = 0.0

    def __len__(self) -> int:
        return len(self._readers)

    @property
    def idle_s(self) -> float:
        """Time since any request got tokens. A single request may queue for long on a healthy server."""
        return running_time() - self._last_activity if self._readers else 0.0

    async def relay(self, source: AsyncGenerator[SampledTokens, None]) -> AsyncGenerator[SampledTokens, None]:
        """Yields from `source` until it ends or `interrupt` is called."""
        pieces: asyncio.Queue[SampledTokens | None] = asyncio.Queue()

        async def read() -> None:
            async with aclosing(source):
                async for piece in source:
                    self._last_activity = running_time()
                    pieces.put_nowait(piece)

        def close(reader: asyncio.Task[None]) -> None:
            self._readers.discard(reader)
            pieces.put_nowait(None)
            if not reader.cancelled():
                reader.exception()  # marks it as seen, in case the consumer has left

        if not self._readers:
            self._last_activity = running_time()
        reader = asyncio.create_task(read())
        reader.add_done_callback(close)
        self._readers.add(reader)
        try:
            while piece := await pieces.get():
                yield piece
            if not reader.cancelled():
                reader.result()
        finally:
            reader.cancel()

    async def interrupt(self) -> None:
        for reader in self._readers:
            reader.cancel()
        if self._readers:
            await asyncio.wait(self._readers)
