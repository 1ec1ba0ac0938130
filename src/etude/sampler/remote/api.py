"""What Etude needs from an engine's HTTP API, and the parts that the engines share."""

import asyncio
import contextlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from etude.processes.clock import running_time
from etude.sampler.protocol import SampleRequest
from etude.sampler.remote.http_client import ConnectionFailed, EngineHttpClient, Misconfigured, RemoteError
from etude.sampler.remote.transfer import VllmTransfer
from etude.sampler.remote.weights import ADAPTER_PREFIX, Weights

Tokens = tuple[list[int], list[float]]

CACHE_CLEAR_TIMEOUT_S = 10.0
_UNREADABLE = re.compile(r"repo id|no such file|no adapter found|cannot find|not exist|permission", re.I)


@dataclass(frozen=True)
class EngineInfo:
    model: str
    max_context: int  # most tokens in a prompt and its reply
    max_prompt_tokens: int


class EngineApi(ABC):
    name: ClassVar[str]
    environment: ClassVar[dict[str, str]] = {}  # for a server that Etude starts
    context_fix: ClassVar[str]
    logprobs_fix: ClassVar[str]
    lora_fix: ClassVar[str]
    _adapter_routes: ClassVar[str]

    def __init__(self, http: EngineHttpClient) -> None:
        self._http = http

    @abstractmethod
    async def _read_info(self) -> EngineInfo: ...

    @abstractmethod
    async def _read_label(self) -> str: ...

    @abstractmethod
    def _generate(self, request: SampleRequest, weights: Weights) -> AsyncGenerator[Tokens, None]: ...

    @abstractmethod
    async def _abort_all(self) -> None: ...

    @abstractmethod
    async def _load_model(self, weights: Weights, transfer: VllmTransfer | None) -> None: ...

    @abstractmethod
    async def _clear_cache(self) -> bool:
        """Clears the prefix cache. Returns False while requests are still using it."""

    async def find_transfer(self) -> VllmTransfer | str:
        """A direct transfer of whole weights that the server offers, or why there is none."""
        return f"Etude has no direct transfer to {self.name}"

    async def info(self) -> EngineInfo:
        try:
            with self._parsing_response(Misconfigured):
                return await self._read_info()
        except ConnectionFailed as error:
            raise ConnectionFailed(f"{error} Start it first, or correct its URL.") from None
        except RemoteError as error:
            if error.status in (404, 405):
                raise Misconfigured(f"{error} Check its URL, and sampler.engine.") from None
            raise

    async def label(self) -> str:
        """Returns the server's weight version, which `load` sets and a restart resets."""
        with self._parsing_response():
            return await self._read_label()

    async def generate(self, request: SampleRequest, weights: Weights) -> AsyncGenerator[Tokens, None]:
        """Samples from the whole distribution at the request's temperature."""
        with self._parsing_response():
            async with contextlib.aclosing(self._generate(request, weights)) as pieces:
                async for ids, logprobs in pieces:
                    if None in logprobs or not math.isfinite(sum(logprobs)):
                        raise RemoteError(
                            "gave log-probabilities that are not finite, so its weights are damaged or "
                            "training diverged. Lower the learning rate and start a new run."
                        )
                    if ids:
                        yield ids, logprobs

    async def load(self, weights: Weights, transfer: VllmTransfer | None) -> None:
        """Loads the weights and clears the prefix cache, so that no output depends on earlier weights."""
        if not transfer:
            await weights.write()
        async with self._labelling(weights.label):
            await self._replace_weights(weights, transfer)
        if (label := await self.label()) != weights.label:
            raise RemoteError(
                f"reports the weight version {label!r} just after another was set. If its URL is that of a "
                "load balancer, give each server's own in sampler.urls."
            )

    async def _replace_weights(self, weights: Weights, transfer: VllmTransfer | None) -> None:
        await self._abort_all()  # it may not have noticed yet that their clients hung up
        try:
            with self._parsing_response():
                if weights.is_adapter:
                    await self._load_adapter(weights)
                else:
                    await self._load_model(weights, transfer)
        except RemoteError as error:
            if error.status is None:
                raise
            raise RemoteError(f"{error} {self._loading_fix(error, weights)}", error.status) from None
        deadline = running_time() + CACHE_CLEAR_TIMEOUT_S
        while not await self._clear_cache():
            if running_time() > deadline:
                raise RemoteError(
                    "could not clear its prefix cache, which is in use. Stop its other clients."
                )
            await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def _labelling(self, label: str) -> AsyncIterator[None]:
        """Around a load."""
        yield
        await self._http.call("POST", "/update_weight_version", {"new_version": label})

    async def _load_adapter(self, weights: Weights) -> None:
        for card in (await self._http.call("GET", "/v1/models"))["data"]:
            if card.get("parent") and card["id"].startswith(ADAPTER_PREFIX):
                body = {"lora_name": card["id"]}
                await self._http.call("POST", f"{self._adapter_routes}/unload_lora_adapter", body)
        body = {"lora_name": weights.adapter_name, "lora_path": str(weights.folder)}
        await self._http.call("POST", f"{self._adapter_routes}/load_lora_adapter", body)

    def _loading_fix(self, error: RemoteError, weights: Weights) -> str:
        if _UNREADABLE.search(str(error)):
            return f"It must be able to read {weights.folder}: put run_dir on a disk that both share."
        if weights.is_adapter:
            return f"Start it on model.path, {self.lora_fix}."
        return "Restart it, on model.path and unquantized: a failed load can leave its weights damaged."

    @contextlib.contextmanager
    def _parsing_response(self, kind: type[RemoteError] = RemoteError) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            raise kind(
                f"gave an answer that is not {self.name}'s ({error!r}). Check sampler.engine, and the "
                "server's version."
            ) from error


def neutral_sampling(request: SampleRequest) -> dict[str, Any]:
    """Turns off every filter explicitly, or the server would use the model's generation config."""
    return {
        "temperature": request.temperature,
        "top_k": -1,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": list(request.end_ids),
        # Every reply is streamed, so that an update or a crash costs few tokens. Each event costs CPU time.
        "stream_interval": 4 if request.stream else 32,
    }
