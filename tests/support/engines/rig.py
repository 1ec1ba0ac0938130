"""The fixture for tests of the remote sampler."""

import asyncio
import contextlib
import functools
from types import SimpleNamespace

from etude.config import Config
from etude.sampler.protocol import SampledTokens, SampleRequest
from etude.sampler.remote import RemoteSampler
from support.engines import serve
from support.engines.learner import Learner
from support.models import VOCAB_SIZE, tiny_model
from support.processes import async_test

FLAGS = {"vllm": ["--logprobs-mode", "processed_logprobs"], "sglang": []}
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
PROMPT = list(range(10, 60))  # long enough to be cached


def rig_test(test):
    """An `async_test` whose `rig` is closed on the loop that it ran on."""

    @async_test
    @functools.wraps(test)
    async def run(rig, **fixtures):
        async with contextlib.aclosing(rig), asyncio.timeout(120):
            await test(rig=rig, **fixtures)

    return run


class Rig:
    """Stand-in servers, a learner, and the sampler between them."""

    def __init__(self, folder, model_dir):
        self.folder, self.model_dir = folder, model_dir
        self.engine, self.release = "vllm", ""
        self.is_on_gpu = False
        self.servers, self._samplers = [], []

    async def serve(self, *flags, model=None, environment=ENVIRONMENT):
        engine, flags = f"{self.engine}-{self.release}", [*FLAGS[self.engine], *flags]
        server = await serve(engine, model or self.model_dir, *flags, environment=environment)
        self.servers.append(server)
        return server

    async def start(self, lora_rank=None, end_ids=(), services=(), run_dir="run", **settings):
        if not services:
            settings.setdefault("urls", [server.url for server in self.servers])
        config = {
            "run_dir": self.folder / run_dir,
            "model": {"path": str(self.model_dir), "lora_rank": lora_rank},
            "data": {"train": "train.jsonl"},
            "agent": {"function": "agent.py:solve"},
            "sampler": {"engine": self.engine} | settings,
            "services": list(services),
        }
        self.learner = Learner(tiny_model(), lora_rank, self.is_on_gpu)
        sampler = RemoteSampler(Config.model_validate(config), self.folder / "logs")
        self._samplers.append(sampler)
        info = SimpleNamespace(max_context=2048, vocab_size=VOCAB_SIZE, end_ids=end_ids)
        await sampler.start(info, self.learner, 0)
        self.sampler = sampler
        return sampler

    async def update(self):
        await self.sampler.sync_weights(self.learner.update())

    def request(self, **changes):
        defaults = {"prompt_ids": PROMPT, "max_tokens": 12, "temperature": 0.7, "seed": 1}
        return SampleRequest(**defaults | changes)

    async def sample(self, **changes):
        """Samples a whole reply, and checks each log-probability against its token's weight version."""
        request = self.request(**changes)
        pieces = [piece async for piece in self.sampler.sample(request)]
        assert [bool(piece.finish_reason) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        joined = ([x for p in pieces for x in getattr(p, field)] for field in ("ids", "logprobs", "versions"))
        reply = SampledTokens(*joined, pieces[-1].finish_reason)
        assert self.learner.gap(request, reply) < 1e-4
        return reply

    async def aclose(self):
        for sampler in self._samplers:
            await sampler.stop()
        for server in self.servers:
            await server.crash()
