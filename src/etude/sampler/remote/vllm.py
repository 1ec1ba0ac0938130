"""vLLM's HTTP API, as of 0.30."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar

from etude.sampler.protocol import SampleRequest
from etude.sampler.remote.api import EngineApi, EngineInfo, Tokens, neutral_sampling
from etude.sampler.remote.http_client import Misconfigured, RemoteError
from etude.sampler.remote.weights import Weights


class Vllm(EngineApi):
    name = "vLLM"
    environment: ClassVar[dict[str, str]] = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    context_fix = "--max-model-len"
    logprobs_fix = "with --logprobs-mode processed_logprobs"
    lora_fix = (
        "with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment, --enable-lora, and a --max-lora-rank of "
        "at least model.lora_rank"
    )
    _adapter_routes = "/v1"

    async def _read_info(self) -> EngineInfo:
        card = (await self._http.call("GET", "/v1/models"))["data"][0]
        if card["owned_by"] != "vllm":
            raise Misconfigured(f"calls itself {card['owned_by']!r}. Correct sampler.engine, or its URL.")
        return EngineInfo(card["root"], card["max_model_len"], card["max_model_len"] - 1)

    async def _read_label(self) -> str:
        try:
            return str((await self._http.call("GET", "/weight_info"))["weight_version"])
        except RemoteError as error:
            if error.status == 404:
                raise Misconfigured(
                    "lacks the routes that replace its weights. Start it with VLLM_SERVER_DEV_MODE=1 in its "
                    "environment. If it has that, upgrade it to 0.30 or later."
                ) from None
            raise

    async def _generate(self, request: SampleRequest, weights: Weights) -> AsyncGenerator[Tokens, None]:
        body = neutral_sampling(request) | {
            "model": weights.adapter_name if weights.is_adapter else None,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "ignore_eos": True,  # only its own end tokens; stop_token_ids still apply
            "watermarking": False,
            "logprobs": 0,
            "return_tokens_as_token_ids": True,  # return_token_ids would send the whole prompt back
            "stream": True,
        }
        async with aclosing(self._http.events("/v1/completions", body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    logprobs = choice["logprobs"]
                    ids = [int(token.removeprefix("token_id:")) for token in logprobs["tokens"]]
                    yield ids, logprobs["token_logprobs"]

    async def _abort_all(self) -> None:
        await self._http.call("POST", "/abort_requests", {})

    async def _load_model(self, weights: Weights) -> None:
        """From 0.35, a reload may borrow the cache's memory, but only during a pause."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
        await self._http.call("POST", "/pause?mode=abort")
        try:
            await self._http.call("POST", "/collective_rpc", body)
        except RemoteError as error:
            if error.status:  # it answers, so it is not left paused for its other users
                await self._http.call("POST", "/resume")
            raise
        await self._http.call("POST", "/resume")

    async def _clear_cache(self) -> bool:
        with self._parsing_response():
            return bool((await self._http.call("POST", "/reset_prefix_cache?reset_external=true"))["success"])
