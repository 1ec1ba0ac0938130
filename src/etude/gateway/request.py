"""The one request that every dialect is parsed into."""

from dataclasses import dataclass, field
from typing import Any

from etude.records import EpisodeSpec, Message


@dataclass(frozen=True, slots=True)
class ModelRequest:
    role: str
    model: str
    messages: list[Message]
    prompt: str | list[int] | None = None  # a plain completion, which skips the chat template
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: dict[str, Any] = field(default_factory=dict)  # asked for by the agent, and never obeyed

    def token_limit(self, spec: EpisodeSpec) -> int:
        return min(self.max_tokens or spec.max_tokens, spec.max_tokens)

    def overridden(self, spec: EpisodeSpec) -> list[str]:
        """The settings for which the agent does not get what it asked."""
        names = [
            name
            for name, value in self.sampling.items()
            if name != "temperature" or value != spec.temperature
        ]
        if self.max_tokens is not None and self.max_tokens > spec.max_tokens:
            names.append("max_tokens")
        return sorted(names)
