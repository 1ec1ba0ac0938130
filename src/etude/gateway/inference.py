"""The gateway as `etude infer` runs it: one key, no episodes, and each request's own sampling settings."""

import secrets
from collections.abc import MutableMapping
from dataclasses import fields, replace
from typing import Any

from aiohttp import web
from cachetools import LRUCache
from pydantic_core import to_json

from etude.data.images import replace_data_urls
from etude.gateway.chat.tokenizer import ChatTokenizer
from etude.gateway.errors import ClientError
from etude.gateway.request import Json, ModelRequest
from etude.gateway.sampler_backend import SamplerBackend
from etude.gateway.server import Gateway, episode_keys, has_key
from etude.gateway.session import Session
from etude.records import EpisodeSpec, derive_seed
from etude.sampler.protocol import Filters, Sampler

MEMORY_BYTES = 128 * 2**20  # each for earlier responses, for turns as they were sampled, and for prompts' ids
_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow
_MAX_VARIABLE_CHARS = 4096
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


class InferenceGateway(Gateway):
    def __init__(self, sampler: Sampler, tokenizer: ChatTokenizer, key: str) -> None:
        super().__init__(SamplerBackend(sampler, tokenizer), max_calls=2**31)
        del self._routes["POST", "/events"]
        self._key = key
        self._max_context = sampler.max_context
        self._variables = tokenizer.template.settable_variables
        self._responses, self._sampled_turns = _bounded_memory(), _bounded_memory()
        self._encoded = _bounded_memory()

    def find_session(self, http: web.BaseRequest) -> Session:
        """Each request has a session of its own, which nothing keeps."""
        if not has_key(episode_keys(http), self._key):
            raise ClientError(
                "The API key is missing or wrong. Use ETUDE_API_KEY, or the key that `etude infer` printed.",
                code="invalid_api_key",
                status=401,
            )
        name = secrets.token_hex(16)
        spec = EpisodeSpec(name, name, "val", {}, secrets.randbits(63), 1.0, self._max_context)
        session = _RequestSession(spec, self._max_calls, on_close=lambda key: None)
        session.responses, session.sampled_turns = self._responses, self._sampled_turns
        session.encoded, session.settable_variables = self._encoded, self._variables
        return session


def _bounded_memory() -> MutableMapping[Any, Any]:
    return LRUCache(MEMORY_BYTES, _memory_size)


def _memory_size(value: Any) -> int:
    """An entry counts twice for its key, which may be as long. An image is in no key, and is not copied."""
    images: list[str] = []
    rest = to_json(replace_data_urls(value, images.append), bytes_mode="hex")
    return min(MEMORY_BYTES, 2 * len(rest) + sum(map(len, images)) + 512)  # and Python's objects


class _RequestSession(Session):
    settable_variables: frozenset[str]

    def settle_sampling(self, request: ModelRequest) -> list[str]:
        asked = dict(request.sampling)
        for name, (lowest, highest) in _RANGES.items():
            if name in asked and not lowest <= asked[name] <= highest:
                raise ClientError(f"'{name}' must be from {lowest} to {highest}.", name)
        if asked.get("top_k", 0) % 1:
            raise ClientError("'top_k' must be an integer.", "top_k")
        temperature = float(asked.pop("temperature", self.spec.temperature))
        seed = derive_seed(asked.pop("seed")) if "seed" in asked else self.spec.seed
        self.spec = replace(self.spec, temperature=temperature * (temperature >= _GREEDY_BELOW), seed=seed)
        filters = {field.name: asked.pop(field.name) for field in fields(Filters) if field.name in asked}
        request.filters = Filters(**filters) if filters else None
        for name, value in list(asked.items()):
            wanted = _as_template_variables(name, value)
            usable = {key: value for key, value in wanted.items() if key in self.settable_variables}
            request.template_variables |= usable
            if usable and (name != "chat_template_kwargs" or usable == wanted):
                del asked[name]
        return sorted(asked)


def _as_template_variables(name: str, value: Any) -> Json:
    """Each API has its own way to ask for reasoning, and each template its own variable for it."""
    match name, value:
        case "chat_template_kwargs", dict(variables):
            if all(map(_is_small_scalar, variables.values())):
                return variables
            raise ClientError(
                f"Each of '{name}' must be a boolean, a number or up to {_MAX_VARIABLE_CHARS} characters.",
                name,
            )
        case ("reasoning_effort", str(effort)) | ("reasoning", {"effort": str(effort)}):
            thinks = effort != "none"
            return {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": effort[:16]}
        case "thinking", {"type": str(kind)}:
            return dict.fromkeys(("enable_thinking", "thinking"), kind != "disabled")
    return {}


def _is_small_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list) and len(str(value)) <= _MAX_VARIABLE_CHARS
