import asyncio
import inspect
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import pytest
from openai import AsyncOpenAI
from support import models
from support.models import tiny_tokenizer
from support.samplers import ScriptedSampler

from etude.gateway import ChatTokenizer, Gateway, SamplerBackend, Session
from etude.records import EpisodeSpec


def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    asyncio.run(asyncio.wait_for(test(**arguments), 120))
    return True


@dataclass
class Served:
    """A running gateway, with one open attempt and two kinds of client for it."""

    gateway: Gateway
    sampler: ScriptedSampler | None
    session: Session
    client: AsyncOpenAI
    http: aiohttp.ClientSession

    async def chat(self, content="hi", **fields):
        fields = {"model": "solver", "messages": [{"role": "user", "content": content}]} | fields
        return await self.client.chat.completions.create(**fields)

    async def post(self, route="/chat/completions", key=None, **options):
        headers = {"Authorization": f"Bearer {key or self.session.key}"}
        async with self.http.post(self.gateway.base_url + route, headers=headers, **options) as response:
            return response.status, await response.json()

    @staticmethod
    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.005)


@pytest.fixture(scope="session")
def reference():
    """transformers' own tokenizer, to check the gateway's ids against."""
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def tokenizer():
    return ChatTokenizer(tiny_tokenizer(), {})


@pytest.fixture(scope="session")
def qwen3_template():
    return models.qwen3_template()


@pytest.fixture(scope="session")
def serve(tokenizer, reference):
    @asynccontextmanager
    async def serve(
        script="ok", *, backend=None, tokenizer=tokenizer, max_calls=256, seed=7, temperature=0.7, **options
    ):
        sampler = None
        if backend is None:
            ids = reference.encode(script) if isinstance(script, str) else script
            sampler = ScriptedSampler(ids, **options)
            backend = SamplerBackend(sampler, tokenizer)
        gateway = Gateway(backend, max_calls)
        await gateway.start()
        try:
            session = gateway.open(EpisodeSpec("e1", "g1", "train", {}, seed, temperature, max_tokens=64))
            async with (
                AsyncOpenAI(base_url=gateway.base_url, api_key=session.key) as client,
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
            ):
                yield Served(gateway, sampler, session, client, http)
        finally:
            await gateway.stop()

    return serve
