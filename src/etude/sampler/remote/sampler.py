"""A sampler that generates on vLLM or SGLang servers, and continues replies across failures and updates."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path

from etude.config import Config
from etude.errors import RunError
from etude.records import FinishReason, ModelInfo, derive_seed
from etude.sampler.protocol import SampledTokens, SampleRequest
from etude.sampler.remote.http_client import RemoteError
from etude.sampler.remote.pool import ServerPool
from etude.sampler.remote.probe import LogprobProbe
from etude.sampler.remote.server import SamplerServer
from etude.sampler.remote.weights import RemoteLearner, Weights, WeightsFolders, WholeModelNeeded

MAX_TRIES = 5
_BACKOFF_S = 0.05


class PartialReply:
    """A reply in progress, which may span several requests, servers and weight versions.

    It detects its own end, because the engines' end tokens and limits may differ from the run's.
    """

    def __init__(self, request: SampleRequest, end_ids: set[int]) -> None:
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._end_ids = end_ids
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._taken = 0

    def remaining_request(self) -> SampleRequest:
        request, sampled = self._request, len(self._ids)
        return dataclasses.replace(
            request,
            prompt_ids=request.prompt_ids + self._ids,
            max_tokens=request.max_tokens - sampled,
            # The same seed would use the random numbers that chose the first tokens again.
            seed=derive_seed(request.seed, sampled) if sampled else request.seed,
            end_ids=tuple(sorted(self._end_ids)),
        )

    def extend(self, piece: SampledTokens) -> int:
        """Appends tokens up to the reply's end, and returns how many were appended."""
        before = len(self._ids)
        for token, logprob, version in zip(piece.ids, piece.logprobs, piece.versions, strict=True):
            if self.finish_reason:
                break
            self._ids.append(token)
            self._logprobs.append(logprob)
            self._versions.append(version)
            if token in self._end_ids:
                self.finish_reason = "stop"
            elif len(self._ids) == self._request.max_tokens:
                self.finish_reason = "length"
        return len(self._ids) - before

    def take_new(self) -> SampledTokens:
        """Returns the tokens sampled since the last call."""
        start, self._taken = self._taken, len(self._ids)
        return SampledTokens(
            self._ids[start:], self._logprobs[start:], self._versions[start:], self.finish_reason
        )


def _local_feature(request: SampleRequest) -> str:
    if request.grammar:
        return "Structured output, a strict tool or a forced tool_choice"
    return (
        "An image" if request.images else "top_logprobs" if request.top_logprobs else "A filter such as top_p"
    )


class RemoteSampler:
    """Implements `Sampler`. Call `stop` whether or not `start` succeeds."""

    max_context: int
    vocab_size: int
    _weights: Weights

    def __init__(self, config: Config, log_dir: Path) -> None:
        self.tokens_sampled = 0
        self.sync_s = 0.0
        self._is_adapter = bool(config.model.lora)
        self._pool = ServerPool(config, log_dir)
        self._folders = WeightsFolders(config.run_dir)
        self._max_gap = config.train.max_logprob_gap
        self._in_flight = 0
        self._busy_since = self._busy_s = 0.0

    @property
    def sample_s(self) -> float:
        """Wall time with requests in flight."""
        return self._busy_s + (time.monotonic() - self._busy_since if self._in_flight else 0.0)

    async def launch(self) -> None:
        """Begins to start the servers, and does not wait for them."""
        self._pool.launch()

    async def start(self, info: ModelInfo, learner: RemoteLearner, version: int) -> None:
        """Returns once every server has the learner's weights and agrees with it."""
        self._learner, self._end_ids, self.vocab_size = learner, set(info.end_ids), info.vocab_size
        await self._pool.check_config(info.max_context)
        self.max_context = min(info.max_context, self._pool.max_prompt_tokens + 1)
        self._probe = LogprobProbe(learner, self.vocab_size, self.max_context, self._max_gap)
        self._weights = await self._folders.new(learner, version, self._is_adapter)
        await self._pool.start(self._weights, self._probe)

    def pause(self) -> None:
        """Makes new requests wait for the next `sync_weights`."""
        self._pool.pause()

    async def sync_weights(self, version: int) -> None:
        """Sends the learner's weights. Replies in progress go on from where they were, with the new ones."""
        self.pause()
        started, earlier = time.monotonic(), self._weights
        self._weights = await self._folders.new(self._learner, version, self._is_adapter)
        await self._pool.update(self._weights, self._probe)
        await self._folders.remove(earlier)
        self.sync_s += time.monotonic() - started

    def sample(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        # A server does not report its masks or how it resized an image, so the learner could not follow it.
        is_local = request.needs_logits or request.images
        return self._sample_locally(request) if is_local else self._sample_on_servers(request)

    async def _sample_locally(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        if self._learner.has_only_shards:
            refusal = WholeModelNeeded.by(_local_feature(request))
            if not self._learner.was_asked_for_whole:  # the run then starts again, and asks for it
                self._pool.fail(refusal)
            raise refusal
        with self._busy():
            async with contextlib.aclosing(self._learner.sample(request)) as pieces:
                async for piece in pieces:
                    self.tokens_sampled += len(piece.ids)
                    yield piece

    async def _sample_on_servers(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        reply = PartialReply(
            request, {end for end in (*self._end_ids, *request.end_ids) if end < self.vocab_size}
        )
        failed: list[SamplerServer] = []
        while not reply.finish_reason:
            server = await self._pool.choose(request.affinity, avoid=failed)
            try:
                with self._busy():
                    async with contextlib.aclosing(server.generate(reply.remaining_request())) as pieces:
                        async for piece in pieces:  # to the stream's end, so the connection can be used again
                            self.tokens_sampled += reply.extend(piece)
                            if request.stream and not reply.finish_reason:
                                yield reply.take_new()
            except RemoteError as error:
                if reply.finish_reason:
                    break
                failed.append(server)
                if len(failed) == MAX_TRIES:
                    raise RunError(f"{server.name} {error} The call was tried {MAX_TRIES} times.") from None
                await asyncio.sleep(_BACKOFF_S * len(failed) ** 2)
        yield reply.take_new()

    async def failure(self) -> Exception:
        """Waits until no server can be used or a call needs the whole model, and returns why."""
        return await self._pool.failure()

    def waiting_for(self) -> str | None:
        return self._pool.waiting_for()

    def describe(self) -> str:
        return self._pool.describe()

    async def stop(self) -> None:
        try:
            await self._pool.stop()
        finally:
            await self._folders.close()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        if not self._in_flight:
            self._busy_since = time.monotonic()
        self._in_flight += 1
        try:
            yield
        finally:
            self._busy_s = self.sample_s if self._in_flight == 1 else self._busy_s
            self._in_flight -= 1
