"""What the fast path needs to know about a model. `tracing` finds it out by running the model."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self

import numpy as np
from torch import Tensor

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    query_heads: int
    key_heads: int
    width: int  # narrower queries, keys or values are padded to this with zeros
    scale: float
    window: int | None  # a token sees this many positions, its own included
    softcap: float | None
    cache_index: int  # an earlier layer's index, if it reads that layer's keys and values

    @property
    def stores_keys(self) -> bool:
        return self.cache_index == self.index


@dataclass(frozen=True)
class RecurrentLayer:
    """A Gated DeltaNet layer. Its state is a matrix for each head, and its convolution's last inputs."""

    index: int
    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    conv_taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width


@dataclass(frozen=True)
class ExpertLayer:
    index: int
    experts: int
    top_k: int


@dataclass(frozen=True)
class Norm:
    """An RMS norm that multiplies by `offset + weight`."""

    eps: float
    offset: float


class Mixer(Protocol):
    """All that depends on other tokens than a row's own. The sampler and the learner each have theirs.

    The model runs on a flat batch, so the first dimension of every tensor here is its tokens.
    """

    def attend(
        self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Each is [tokens, heads, width]. A sink is a head's extra logit, which has no value."""

    def convolve(self, layer: RecurrentLayer, inputs: Tensor, weight: Tensor) -> Tensor:
        """A causal convolution of each channel with `weight`, of [channels, taps], and then SiLU."""

    def delta_rule(
        self, layer: RecurrentLayer, queries_keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
    ) -> Tensor:
        """`queries_keys` holds the query heads and then the key heads, all of unit length."""

    def route(self, layer: ExpertLayer, chosen: Tensor) -> Tensor:
        """Is given the router's choice of experts, and returns those to use."""


@dataclass(frozen=True)
class Architecture:
    """Layers are listed by their modules' names, so that it also describes a critic or a sharded copy."""

    attention: dict[str, AttentionLayer] = field(default_factory=dict)
    recurrent: dict[str, RecurrentLayer] = field(default_factory=dict)
    experts: dict[str, ExpertLayer] = field(default_factory=dict)
    replays_routing: bool = False
    # Modules that were seen to compute what a kernel does.
    norms: dict[str, Norm] = field(default_factory=dict)
    gated_mlps: dict[str, Activation] = field(default_factory=dict)
    rotary_sources: tuple[str, ...] = ()  # Python modules, whose `apply_rotary_pos_emb` is the usual one
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    @property
    def routing_shape(self) -> tuple[int, int]:
        """Of one token's routing: layers, and experts chosen in each. It is empty if none is replayed."""
        top_k = [layer.top_k for layer in self.experts.values() if self.replays_routing]
        return len(top_k), max(top_k, default=0)

    @property
    def routing_dtype(self) -> type[np.uint8] | type[np.int16]:
        return np.uint8 if all(layer.experts <= 256 for layer in self.experts.values()) else np.int16

    def finish_logits(self, logits: Tensor) -> Tensor:
        """What the model does to its head's output."""
        if cap := self.logit_softcap:
            return (logits * (self.logit_scale / cap)).tanh() * cap
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def for_kernels(self) -> Self:
        """Triton's blocks are powers of two."""
        padded = {
            name: replace(layer, width=max(16, 1 << (layer.width - 1).bit_length()))
            for name, layer in self.attention.items()
        }
        return replace(self, attention=padded)

    def summary(self) -> str:
        kinds = Counter(
            "sliding-window" if layer.window else "full attention" for layer in self.attention.values()
        )
        kinds.update({"Gated DeltaNet": len(self.recurrent), "expert": len(self.experts)})
        return ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count) + " layers"
