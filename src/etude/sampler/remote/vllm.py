"""vLLM's HTTP API, from 0.26 to 0.30."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, ClassVar

from etude.sampler.protocol import SampleRequest
from etude.sampler.remote.api import EngineApi, EngineInfo, Tokens, neutral_sampling
from etude.sampler.remote.http_client import Misconfigured, RemoteError
from etude.sampler.remote.transfer import BACKEND_FIX, VllmTransfer
from etude.sampler.remote.weights import TransferFailed, Weights, WeightsOutdated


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
    # 0.26 keeps no weight version. Its label is kept here, with the start time of the process that it is for.
    _kept_label: tuple[str, str] | None = None

    async def _read_info(self) -> EngineInfo:
        card = (await self._http.call("GET", "/v1/models"))["data"][0]
        if card["owned_by"] != "vllm":
            raise Misconfigured(f"calls itself {card['owned_by']!r}. Correct sampler.engine, or its URL.")
        return EngineInfo(card["root"], card["max_model_len"], card["max_model_len"] - 1)

    async def find_transfer(self) -> VllmTransfer | str:
        # Trying the routes would tell too, but after an error several workers' answers fall out of step.
        try:
            info = await self._http.call("GET", "/server_info?config_format=json")
        except RemoteError as error:
            if error.status is None:
                raise
            return f"it {error}"
        with self._parsing_response():
            backend = (info["vllm_config"]["weight_transfer_config"] or {}).get("backend")
            if backend not in ("ipc", "nccl"):
                return f"it has no transfer backend that Etude knows. To change that, {BACKEND_FIX}"
            workers = (await self._http.call("GET", "/get_world_size"))["world_size"]
            if backend == "ipc" and workers > 1:
                return 'IPC reaches only the learner\'s GPU, and it has several. Give it the backend "nccl"'
            if backend == "ipc" and not info["vllm_env"].get("VLLM_ALLOW_INSECURE_SERIALIZATION"):
                return "IPC needs VLLM_ALLOW_INSECURE_SERIALIZATION=1 in its environment"
        return VllmTransfer(self._http, backend, workers, is_0_26=bool(self._kept_label))

    async def _read_label(self) -> str:
        if self._kept_label:
            started, label = self._kept_label
            if started == await self._start_time():
                return label
            self._kept_label = None
        if info := await self._get_if_there("/weight_info"):
            return str(info["weight_version"])
        if not await self._get_if_there("/is_paused"):
            raise Misconfigured(
                "lacks the routes that replace its weights. Start it with VLLM_SERVER_DEV_MODE=1 in its "
                "environment. If it has that, upgrade it to 0.26 or later."
            )
        self._kept_label = (await self._start_time(), "default")
        return "default"

    @asynccontextmanager
    async def _labelling(self, label: str) -> AsyncIterator[None]:
        if kept := self._kept_label:
            yield
            self._kept_label = (kept[0], label)
        else:
            async with super()._labelling(label):
                yield

    async def _start_time(self) -> str:
        metrics = await self._get_if_there("/metrics/?name[]=process_start_time_seconds")
        if found := re.search(r"(?m)^process_start_time_seconds (\S+)", metrics or ""):
            return found[1]
        raise Misconfigured(
            "reports neither a weight version nor its start time, so a restart would go unnoticed. Upgrade "
            "it to 0.30, or start it with --api-server-count 1 and without PROMETHEUS_MULTIPROC_DIR."
        )

    async def _get_if_there(self, path: str) -> Any:
        try:
            return await self._http.call("GET", path)
        except RemoteError as error:
            if error.status != 404:
                raise
            return None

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

    async def _load_model(self, weights: Weights, transfer: VllmTransfer | None) -> None:
        """From 0.35, a reload may borrow the cache's memory, but only during a pause."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
        await self._http.call("POST", "/pause?mode=abort")
        try:
            await (transfer.send(weights) if transfer else self._http.call("POST", "/collective_rpc", body))
        except (RemoteError, TransferFailed, WeightsOutdated) as error:
            if not isinstance(error, RemoteError) or error.status:  # it answers, so it is not left paused
                await self._http.call("POST", "/resume")
            raise
        await self._http.call("POST", "/resume")

    async def _clear_cache(self) -> bool:
        with self._parsing_response():
            return bool((await self._http.call("POST", "/reset_prefix_cache?reset_external=true"))["success"])
