"""Runs transformers' own layers on a flat batch of tokens, with Etude's attention plugged in."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from etude.model.policy import Model

# (layer, queries, keys, values) to outputs, each of shape [tokens, heads, head width].
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_FAST_MODEL_TYPES = ("llama", "qwen2", "qwen3")
_LENGTH_FREE_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Decoder(Protocol):
    model: Model
    uses_kernels: bool

    def __call__(
        self, ids: Tensor, positions: Tensor, attention: Attention, recompute: bool = False
    ) -> Tensor:
        """The final hidden states. `recompute` keeps only each layer's input for the backward pass."""


def fast_path_obstacle(model: Model) -> str | None:
    """Why a prefix tree or a paged cache might be wrong for this model, if it might."""
    config = model.config
    if config.model_type not in _FAST_MODEL_TYPES:
        return f"the fast path covers Llama, Qwen2 and Qwen3, not {config.model_type}"
    if set(getattr(config, "layer_types", None) or []) - {"full_attention"}:
        return "the model has sliding-window layers"
    if (rope := config.rope_parameters["rope_type"]) not in _LENGTH_FREE_ROPE_TYPES:
        return f"the model's {rope} rotary scaling depends on a sequence's length"
    return None


def head_shape(model: Model) -> tuple[int, int, int]:
    """Query heads, key heads, and the width of one."""
    config = model.config
    return config.num_attention_heads, config.num_key_value_heads, model.model.layers[0].self_attn.head_dim


def _dispatch_attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    etude_attention: Attention | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if etude_attention is None:  # the model's own forward pass goes on working
        return sdpa_attention_forward(module, queries, keys, values, mask, **kwargs)
    by_token = (heads[0].transpose(0, 1) for heads in (queries, keys, values))
    return etude_attention(module.layer_idx, *by_token)[None], None


AttentionInterface.register("etude", _dispatch_attention)
AttentionMaskInterface.register("etude", sdpa_mask)


class _FewRowsLinear(torch.nn.Linear):
    """On a CPU, PyTorch's default product is up to twice as slow as these two for a decode step's rows."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if torch.is_grad_enabled() or not 2 < len(rows) <= 256:
            return super().forward(input)
        if len(rows) > 8 and torch.backends.mkldnn.is_available():
            direct: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
            return direct
        out = (self.weight @ rows.T).T.contiguous().view(*input.shape[:-1], -1)
        return out if self.bias is None else out + self.bias


class TorchDecoder:
    uses_kernels = False

    def __init__(self, model: Model) -> None:
        self.model = model
        model.set_attn_implementation("etude")
        if model.device.type == "cpu":
            for module in model.modules():
                if type(module) is torch.nn.Linear:
                    module.__class__ = _FewRowsLinear

    def __call__(
        self, ids: Tensor, positions: Tensor, attention: Attention, recompute: bool = False
    ) -> Tensor:
        body = self.model.model
        hidden = body.embed_tokens(ids[None])
        inputs = {
            "position_embeddings": body.rotary_emb(hidden, positions[None]),
            "etude_attention": attention,
        }
        for layer in body.layers:
            hidden = (
                checkpoint(layer, hidden, use_reentrant=False, **inputs)
                if recompute
                else layer(hidden, **inputs)
            )
        final: Tensor = body.norm(hidden)[0]
        return final
