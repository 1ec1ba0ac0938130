"""The same layers as `decoder.TorchDecoder`, on the same parameters, in four products and a few kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from etude.kernels.norm import add_norm
from etude.kernels.rotary import rotate
from etude.kernels.swiglu import swiglu
from etude.model.decoder import Attention, head_shape
from etude.model.policy import Model


class _Alias(torch.autograd.Function):
    """Concatenation at no cost, for parts that already lie side by side in `whole`."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, *parts: Tensor) -> Tensor:
        ctx.sizes = [len(part) for part in parts]
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.sizes)


class _Stack:
    """Moves parameters into one tensor. They stay the model's parameters, as views of it."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._parts = parts
        self._whole = torch.cat([part.data for part in parts])
        for part, view in zip(parts, self._whole.split([len(part) for part in parts]), strict=True):
            part.data = view

    def __call__(self) -> Tensor:
        return _Alias.apply(self._whole, *self._parts) if torch.is_grad_enabled() else self._whole


class _StackedLinear:
    def __init__(self, *projections: torch.nn.Linear) -> None:
        self._weight = _Stack([projection.weight for projection in projections])
        biases = [projection.bias for projection in projections if projection.bias is not None]
        self._bias = _Stack(biases) if biases else None

    def __call__(self, rows: Tensor) -> Tensor:
        return linear(rows, self._weight(), self._bias() if self._bias else None)


class _FusedLayer:
    def __init__(self, layer: Any, shape: tuple[int, int, int], eps: float) -> None:
        self._layer = layer
        self._shape = shape
        self._eps = eps
        mixer = layer.self_attn
        self._qkv = _StackedLinear(mixer.q_proj, mixer.k_proj, mixer.v_proj)
        self._gate_up = _StackedLinear(layer.mlp.gate_proj, layer.mlp.up_proj)
        self._gains = _Stack([mixer.q_norm.weight, mixer.k_norm.weight]) if hasattr(mixer, "q_norm") else None

    def __call__(
        self, update: Tensor, residual: Tensor, angles: Tensor, attention: Attention
    ) -> tuple[Tensor, Tensor]:
        """Leaves its last residual addition to the next norm, which does it in passing."""
        layer, eps = self._layer, self._eps
        query_heads, key_heads, width = self._shape
        normed, residual = add_norm(update, residual, layer.input_layernorm.weight, eps)
        heads = self._qkv(normed).view(len(normed), -1, width)
        heads = rotate(heads, angles, self._gains() if self._gains else None, eps, key_heads)
        mixed = attention(layer.self_attn.layer_idx, *heads.split([query_heads, key_heads, key_heads], 1))
        update = layer.self_attn.o_proj(mixed.flatten(1))
        normed, residual = add_norm(update, residual, layer.post_attention_layernorm.weight, eps)
        return layer.mlp.down_proj(swiglu(self._gate_up(normed))), residual


class FusedDecoder:
    uses_kernels = True

    def __init__(self, model: Model) -> None:
        if model.config.hidden_act != "silu":
            raise NotImplementedError(f"no kernel for the {model.config.hidden_act} activation")
        self.model = model
        self._eps = model.config.rms_norm_eps
        self._layers = [_FusedLayer(layer, head_shape(model), self._eps) for layer in model.model.layers]

    def __call__(
        self, ids: Tensor, positions: Tensor, attention: Attention, recompute: bool = False
    ) -> Tensor:
        body = self.model.model
        turns = positions[:, None] * body.rotary_emb.inv_freq
        angles = torch.cat([turns.cos(), turns.sin()], 1) * body.rotary_emb.attention_scaling
        update = body.embed_tokens(ids)
        residual = torch.zeros_like(update)
        for layer in self._layers:
            inputs = (update, residual, angles, attention)
            update, residual = (
                checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
            )
        return add_norm(update, residual, body.norm.weight, self._eps)[0]
