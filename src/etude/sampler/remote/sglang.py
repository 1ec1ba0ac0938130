"""SGLang's HTTP API, as of 0.5.17 and 1.0."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar

from etude.sampler.protocol import SampleRequest
from etude.sampler.remote.api import EngineApi, EngineInfo, Tokens, neutral_sampling
from etude.sampler.remote.http_client import RemoteError
from etude.sampler.remote.transfer import VllmTransfer
from etude.sampler.remote.weights import Weights


class Sglang(EngineApi):
    name = "SGLang"
    # Or each health check would generate a token, and take a second.
    environment: ClassVar[dict[str, str]] = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    context_fix = "--context-length (and memory for as many tokens)"
    logprobs_fix = "without SGLANG_RETURN_ORIGINAL_LOGPROB in its environment"
    lora_fix = (
        "with --enable-lora, --lora-target-modules all, and a --max-lora-rank of at least model.lora_rank"
    )
    _adapter_routes = ""

    async def _read_info(self) -> EngineInfo:
        info = await self._http.call("GET", "/server_info")
        prompt = info["max_req_input_len"]
        if "max_req_len" in info:
            return EngineInfo(info["model_path"], info["max_req_len"], prompt)
        return EngineInfo(info["model_path"], prompt + 4, prompt - 1)  # 0.5's limits are exclusive

    async def _read_label(self) -> str:
        return str((await self._http.call("GET", "/model_info"))["weight_version"])

    async def _generate(self, request: SampleRequest, weights: Weights) -> AsyncGenerator[Tokens, None]:
        # Its ignore_eos would switch stop_token_ids off too, so a reply that it ends early is continued.
        sampling = {"max_new_tokens": request.max_tokens, "sampling_seed": request.seed, "ignore_eos": False}
        body = {
            "input_ids": request.prompt_ids,
            "sampling_params": neutral_sampling(request) | sampling,
            "return_logprob": True,
            "watermark": {"enabled": False},  # it would change the distribution
            "stream": True,
        } | ({"lora_path": weights.adapter_name} if weights.is_adapter else {})
        seen = 0
        async with aclosing(self._http.events("/generate", body)) as events:
            async for event in events:
                meta = event["meta_info"]
                if (finish := meta["finish_reason"]) and finish["type"] == "abort":
                    raise RemoteError(f"aborted a request: {finish.get('message')}.")
                # An event holds all tokens so far or, with --incremental-streaming-output, only the new.
                entries, total = meta["output_token_logprobs"], meta["output_token_logprobs_length"]
                new, seen = entries[len(entries) - (total - seen) :], total
                yield [entry[1] for entry in new], [entry[0] for entry in new]

    async def _abort_all(self) -> None:
        await self._http.call("POST", "/abort_request", {"abort_all": True})

    async def _load_model(self, weights: Weights, transfer: VllmTransfer | None) -> None:
        # Its own flush would fail the update if an aborted request lingered. Ours is tried again.
        body = {"model_path": str(weights.folder), "abort_all_requests": True, "flush_cache": False}
        await self._http.call("POST", "/update_weights_from_disk", body)

    async def _clear_cache(self) -> bool:
        try:
            await self._http.call("POST", "/flush_cache")
        except RemoteError as error:
            if error.status != 400:
                raise
            return False
        return True
