"""A run's model processes, one for each device, as one sampler and one learner."""

import asyncio
import contextlib
import dataclasses
import os
from collections import OrderedDict
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from etude.learner.batch import TrainBatch, TrainStats
from etude.learner.partition import merge_stats, partition_batch
from etude.processes.machine import usable_cores
from etude.records import ModelInfo
from etude.runtime.model_process.client import ModelClient
from etude.runtime.model_process.protocol import ContactLost, Counters, LoadRequest, Rendezvous
from etude.runtime.placement import LOOPBACK, RankPlacement
from etude.sampler.protocol import SampledTokens, SampleRequest
from etude.sampler.remote.weights import SenderRequest, WholeModelNeeded

_AFFINITIES_KEPT = 2**16
_CAUSE_WAIT_S = 10.0


def is_sharded(ranks: int) -> bool:
    return ranks > 1


class WorkerGroup:
    """Implements `Sampler` and `RemoteLearner`."""

    info: ModelInfo

    def __init__(self, placements: list[RankPlacement]) -> None:
        self.updates_begun = 0
        self.is_on_gpu = False
        self.was_asked_for_whole = False
        self._placements = placements
        self._clients: list[ModelClient] = []
        self._affinity: OrderedDict[str, int] = OrderedDict()
        self._calls_in_flight = [0] * len(placements)
        self._next_rank = 0
        self._have_joined = False

    @property
    def has_only_shards(self) -> bool:
        return self.info.has_only_shards

    async def start(self, log_dir: Path) -> None:
        size = len(self._placements)
        for rank, placement in enumerate(self._placements):
            name, log = ("The model process", "model") if size == 1 else (f"Rank {rank}", f"model-{rank}")
            shares_cores = size > 1 and placement.host == LOOPBACK and "OMP_NUM_THREADS" not in os.environ
            threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // size))} if shares_cores else {}
            self._clients.append(
                await ModelClient.start(placement.launch, name, log_dir / f"{log}.log", threads)
            )

    async def stop(self) -> None:
        await asyncio.gather(*(client.stop() for client in self._clients))

    async def failure(self) -> Exception:
        """Waits until a process can no longer be used, and returns why."""
        failures = [client.failure for client in self._clients]
        done, _ = await asyncio.wait(failures, return_when=asyncio.FIRST_COMPLETED)
        # The ranks that outlive another fail in their collectives, and are often heard from first.
        with contextlib.suppress(TimeoutError):
            for failure in asyncio.as_completed(failures, timeout=_CAUSE_WAIT_S):
                if not isinstance(cause := await failure, ContactLost):
                    return cause
        return done.pop().result()

    @property
    def has_failed(self) -> bool:
        return any(client.failure.done() for client in self._clients)

    @property
    def max_context(self) -> int:
        return self.info.max_context

    @property
    def vocab_size(self) -> int:
        return self.info.vocab_size

    @property
    def counters(self) -> Counters:
        """Tokens in all, times on average, and the highest memory."""
        each = [client.counters for client in self._clients] or [Counters()]
        return Counters(
            sum(one.tokens_sampled for one in each),
            sum(one.sample_s for one in each) / len(each),
            sum(one.learn_s for one in each) / len(each),
            sum(one.save_s for one in each) / len(each),
            max(one.peak_memory_bytes for one in each),
            sum(one.tokens_decoded for one in each),
            sum(one.drafts_accepted for one in each),
        )

    async def load(self, request: LoadRequest) -> None:
        hosts = [placement.host for placement in self._placements]
        requests = {
            client: dataclasses.replace(request, gpu=place.gpu, ranks_on_machine=hosts.count(place.host))
            for client, place in zip(self._clients, self._placements, strict=True)
        }
        if request.trainable and is_sharded(size := len(hosts)) and not self._have_joined:
            self._have_joined = True
            port = await self._clients[0].call("open_store", hosts[0])
            await asyncio.gather(
                *(
                    client.call("join", own, Rendezvous(hosts[0], port, rank, size))
                    for rank, (client, own) in enumerate(requests.items())
                )
            )
        infos = await asyncio.gather(*(client.call("load", own) for client, own in requests.items()))
        self.info = min(infos, key=lambda info: info.max_context)
        self.was_asked_for_whole = request.keep_whole
        self.is_on_gpu = await self._clients[0].call("is_on_gpu")

    async def sample(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        rank = self._route(request.affinity)
        self._calls_in_flight[rank] += 1
        try:
            async with contextlib.aclosing(self._clients[rank].sample(request)) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            self._calls_in_flight[rank] -= 1

    async def learn(self, batch: TrainBatch, update: bool = True) -> TrainStats:
        if self.has_only_shards and any(e.images for part in batch.mini_batches for e in part.examples):
            raise WholeModelNeeded.by("An image")
        self.updates_begun += update
        parts = zip(self._clients, partition_batch(batch, len(self._clients)), strict=True)
        return merge_stats(
            await asyncio.gather(*(client.call("learn", part, update) for client, part in parts))
        )

    async def reset_optimizer(self) -> None:
        await asyncio.gather(*(client.call("reset_optimizer") for client in self._clients))

    async def save(self, folder: Path) -> None:
        """Writes the weights and the optimiser as they are when this starts. Later commands may overlap."""
        if self.has_failed:  # the others would wait for its part
            raise await self.failure()
        await asyncio.gather(*(client.call("save", folder) for client in self._clients))

    async def write_weights(self, folder: Path) -> None:
        await self._with_gathering("write_weights", folder)

    async def sample_weights(self) -> list[float]:
        values: list[float] = await self._clients[0].call("sample_weights")
        return values

    async def open_sender(self, sender: int, request: SenderRequest) -> dict[str, Any]:
        if (host := self._placements[0].host) != LOOPBACK:
            request = dataclasses.replace(request, host=host)
        info: dict[str, Any] = await self._clients[0].call("open_sender", sender, request)
        return info

    async def step_sender(self, sender: int, step: str) -> Any:
        if step == "stage":
            return await self._with_gathering("step_sender", sender, step)
        return await self._clients[0].call("step_sender", sender, step)

    def close_sender(self, sender: int) -> None:
        self._clients[0].tell("close_sender", sender)

    async def score(
        self, prompt_ids: list[int], completion_ids: list[int], temperature: float
    ) -> list[float]:
        ranks = self._clients if self.has_only_shards else self._clients[:1]
        calls = (client.call("score", prompt_ids, completion_ids, temperature) for client in ranks)
        logprobs: list[float] = (await asyncio.gather(*calls))[0]
        return logprobs

    async def _with_gathering(self, method: str, *arguments: Any) -> Any:
        """Calls the first rank. All are asked before any is awaited, so their collectives keep one order."""
        helpers = self._clients[1:] if self.has_only_shards else []
        calls = [self._clients[0].call(method, *arguments), *(one.call("help_gather") for one in helpers)]
        return (await asyncio.gather(*calls))[0]

    def _route(self, affinity: str) -> int:
        """A new group goes to the least busy rank, by turns on a tie, and stays with its cached prefix."""
        size = len(self._clients)
        if size > 1 and affinity not in self._affinity:
            turns = [(self._next_rank + offset) % size for offset in range(size)]
            self._affinity[affinity] = rank = min(turns, key=self._calls_in_flight.__getitem__)
            self._next_rank = rank + 1
            if len(self._affinity) > _AFFINITIES_KEPT:
                self._affinity.popitem(last=False)
        return self._affinity.get(affinity, 0)
