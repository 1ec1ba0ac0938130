"""What the two stand-ins have in common: sampling, and the attributes with which a test injects failures."""

import argparse
import asyncio
import json
from pathlib import Path

import numpy as np
from aiohttp import web

from support.engines.llama import Llama, log_softmax
from support.processes import until


class StandIn:
    def __init__(self, parser: argparse.ArgumentParser, arguments):
        parser.add_argument("model")
        parser.add_argument("--host", choices=["127.0.0.1"])
        parser.add_argument("--port", type=int, default=0)
        parser.add_argument("--api-key")
        parser.add_argument("--enable-lora", action="store_true")
        parser.add_argument("--max-lora-rank", type=int, default=16)
        self.flags = parser.parse_args(arguments)
        self.model = Llama(self.flags.model)
        self.context = self.flags.context or self.model.config["max_position_embeddings"]
        self.generation_config = json.loads((Path(self.flags.model) / "generation_config.json").read_text())
        self.end_ids = set(np.atleast_1d(self.generation_config["eos_token_id"]).tolist())
        self.version = "default"
        self.adapters = {}
        self.running = 0

        self.prompts = []
        self.stall_at = None  # requests stop at this many new tokens, while it is set
        self.stalled = 0
        self.failures = {}  # by path: how many more requests get `failure_status`
        self.failure_status = 500
        self.cache_holders = 0  # how many more attempts to clear the cache are refused
        self.sees_folders = True

    async def crash(self):
        if self.runner.server:
            for connection in self.runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self.runner.cleanup()

    @web.middleware
    async def guard(self, request, handler):
        key = self.flags.api_key
        if key and self.needs_key(request.path) and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if self.failures.get(request.path):
            self.failures[request.path] -= 1
            return error(self.failure_status, "Internal Server Error")
        return await handler(request)

    async def health(self, request):
        return web.Response()

    def cards(self, owner):
        base = {"id": self.flags.model, "root": self.flags.model, "max_model_len": self.context}
        adapters = [{"id": name, "parent": base["id"]} for name in self.adapters]
        return web.json_response({"data": [card | {"owned_by": owner} for card in (base, *adapters)]})

    def can_read(self, folder):
        return self.sees_folders and Path(folder).is_dir()

    def clear_cache(self):
        if self.running or self.cache_holders:
            self.cache_holders = max(0, self.cache_holders - 1)
            return False
        self.model.cache.clear()
        return True

    async def stream(self, request, prompt, settings, end_ids, scaled, adapter, as_event):
        """Sends `as_event(all pairs of log-probability and token, the count already sent, the ending)`."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.prompts.append(prompt)
        random, past, sampled, sent, ending = np.random.default_rng(settings["seed"]), [], [], 0, None
        self.running += 1
        try:
            while not ending:
                await self._wait_while_stalled(len(sampled))
                tokens = prompt + [token for _, token in sampled]
                logits = self.model.logits(tokens, past, adapter, self.adapters.get(adapter))
                sampled.append(_sample(logits, settings, scaled, random))
                if sampled[-1][1] in end_ids:
                    ending = "stop"
                elif len(sampled) == settings["max_tokens"]:
                    ending = "length"
                if ending or not sent or len(sampled) - sent >= settings.get("stream_interval", 1):
                    await response.write(f"data: {json.dumps(as_event(sampled, sent, ending))}\n\n".encode())
                    sent = len(sampled)
        finally:
            self.running -= 1
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _wait_while_stalled(self, sampled):
        self.stalled += 1
        try:
            await asyncio.sleep(0)
            await until(lambda: sampled != self.stall_at, deadline_s=None)
        finally:
            self.stalled -= 1


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def _sample(logits, settings, scaled, random):
    logprobs = log_softmax(logits / (settings["temperature"] or 1))
    order = np.argsort(-logprobs)
    kept = np.searchsorted(np.exp(logprobs[order]).cumsum(), settings.get("top_p", 1)) + 1
    logprobs[order[min(kept, settings["top_k"]) if settings.get("top_k", 0) > 0 else kept :]] = -np.inf
    token = int((logprobs + bool(settings["temperature"]) * random.gumbel(size=len(logits))).argmax())
    return float(log_softmax(logprobs if scaled else logits)[token]), token
