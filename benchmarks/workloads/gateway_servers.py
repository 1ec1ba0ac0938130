"""The two gateways. Each sends every agent's URL and key down a pipe, and serves until it closes."""

import asyncio
import contextlib
import gc
import json
import socket
import subprocess

import aiohttp
from aiohttp import web

from etude.gateway import ChatTokenizer, Gateway, SamplerBackend
from etude.records import EpisodeSpec
from etude.sampler.protocol import SampledTokens
from workloads.models import SMOL

_REPLY_IDS = list(range(1000, 1064))
_PROMPT_TOKENS = 800  # about what 4 KB of the benchmark's text makes


class _InstantSampler:
    max_context, vocab_size = 8192, 49152

    async def sample(self, request):
        yield SampledTokens(_REPLY_IDS, [-1.0] * len(_REPLY_IDS), [0] * len(_REPLY_IDS), "length")


async def _until_closed(pipe):
    with contextlib.suppress(EOFError):
        await asyncio.to_thread(pipe.recv)


def serve_etude(pipe, agents):
    async def serve():
        gateway = Gateway(SamplerBackend(_InstantSampler(), ChatTokenizer.load(SMOL, {})), max_calls=10**9)
        await gateway.start()
        gc.freeze()  # as a run does
        sessions = [gateway.open(EpisodeSpec(f"e{n}", "g", "train", {}, n, 1.0, 64)) for n in range(agents)]
        pipe.send([(f"{gateway.base_url}/chat/completions", session.key) for session in sessions])
        await _until_closed(pipe)
        await gateway.stop()
        gc.unfreeze()

    asyncio.run(serve())


def serve_agent_lightning(pipe, agents, command, scratch):
    """Its model server answers with one ready-made reply, so unlike Etude it is spared all tokenizing."""
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "word " * len(_REPLY_IDS)},
        "finish_reason": "length",
        "token_ids": _REPLY_IDS,
    }
    reply = json.dumps({"choices": [choice], "prompt_token_ids": list(range(1000, 1000 + _PROMPT_TOKENS))})

    async def answer(request):
        await request.read()
        return web.Response(text=reply, content_type="application/json")

    async def register(url, model_url):
        async with aiohttp.ClientSession(url, raise_for_status=True) as client, asyncio.timeout(60):
            while True:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    await client.post("/api/models", json=[{"model": "m", "endpoint": model_url}])
                    break
                await asyncio.sleep(0.2)
            await client.post(
                "/api/rollouts", json=[{"input": {}, "rollout_id": f"r{n}"} for n in range(agents)]
            )

    async def serve():
        model = web.ServerRunner(web.Server(answer, access_log=None))
        await model.setup()
        await web.TCPSite(model, "127.0.0.1", 0, backlog=1024).start()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        settings = ["host=127.0.0.1", f"port={port}", "default_proxy.model_name=m"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([command, *settings], cwd=scratch, **quiet) as server:
            try:
                url = f"http://127.0.0.1:{port}"
                await register(url, f"http://127.0.0.1:{model.addresses[0][1]}/v1")
                route = "attempt/0/mode/train/openai/v1/chat/completions"
                pipe.send([(f"{url}/proxy/rollout/r{n}/{route}", "unused") for n in range(agents)])
                await _until_closed(pipe)
            finally:
                server.kill()
        await model.cleanup()

    asyncio.run(serve())
