"""What the run and the model process say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from etude.sampler.protocol import SampledTokens


@dataclass(frozen=True)
class LoadRequest:
    path: str
    device: str
    max_context: int | None
    trainable: bool
    micro_batch_tokens: int | None = None
    optimizer_from: Path | None = None  # a checkpoint's folder
    version: int = 0


@dataclass(frozen=True)
class ModelInfo:
    device: str
    path: str  # how it runs, in words
    max_context: int
    vocab_size: int
    checkpoint_bytes: int
    warnings: list[str]


@dataclass
class Counters:
    """Totals since the model was loaded."""

    tokens_drawn: int = 0
    sample_s: float = 0.0
    learn_s: float = 0.0
    save_s: float = 0.0
    peak_memory_bytes: int = 0


class Command(NamedTuple):
    id: int
    method: str
    arguments: tuple[Any, ...]


class Update(NamedTuple):
    """Every message from the model process. An empty one shows that work is moving."""

    counters: Counters
    tokens: list[tuple[int, SampledTokens]]
    results: list[tuple[int, Any]]  # an exception, for a command that failed
    fatal: Exception | None = None
