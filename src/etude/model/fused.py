"""Triton kernels in place of a model's own modules, on the same parameters.

Any model gets them for the norms, gated MLPs and rotary positions that tracing recognised. Llama's layout
is restated whole, as four products and a few kernels.
"""

import functools
import sys
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from etude.model.architecture import Activation, Architecture, AttentionLayer, Mixer, Norm
from etude.model.decoder import Decoder, ImageFeatures, Patches, patched, select_rows
from etude.model.kernels.glu import glu
from etude.model.kernels.norm import add_norm, rms_norm
from etude.model.kernels.rotary import apply_rotary, rotate
from etude.model.kernels.skinny_gemm import are_bare, is_skinny, skinny_linear
from etude.model.policy import Model
from etude.model.projections import Projections, make_contiguous, stacked

# By name, because a short trial cannot show that a layer does nothing more at any position or size.
_LLAMA_LAYOUTS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3")


@runtime_checkable
class RotatingMixer(Protocol):
    """A mixer that caches keys and values as it rotates them, which saves each layer a kernel."""

    def rotate_and_attend(
        self, layer: AttentionLayer, heads: Tensor, angles: Tensor, gains: Tensor | None, eps: float
    ) -> Tensor: ...


def fused_forwards(modules: dict[str, Any], architecture: Architecture) -> Patches:
    def norm(module: Any, kind: Norm, rows: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(rows, module.weight, kind.eps, kind.offset, gate)

    def rotary(own: Any, *args: Tensor, **kwargs: Any) -> Any:
        is_usual_call = not kwargs and [tensor.ndim for tensor in args if torch.is_tensor(tensor)] == [
            4,
            4,
            3,
            3,
        ]
        return apply_rotary(*args) if is_usual_call and len(args) == 4 else own(*args, **kwargs)

    def mlp(gate_up: Projections, down: Projections, activation: Activation, rows: Tensor) -> Tensor:
        return down(glu(gate_up(rows.flatten(0, -2)), activation)).view(rows.shape)

    forwards = {
        name: functools.partial(norm, modules[name], kind) for name, kind in architecture.norms.items()
    }
    for name, activation in architecture.gated_mlps.items():
        module = modules[name]
        projections = Projections(module.gate_proj, module.up_proj), Projections(module.down_proj)
        forwards[name] = functools.partial(mlp, *projections, activation)
    patches: Patches = [(modules[name], "forward", forward) for name, forward in forwards.items()]
    for source in (sys.modules[name] for name in architecture.rotary_sources):
        patches.append(
            (source, "apply_rotary_pos_emb", functools.partial(rotary, source.apply_rotary_pos_emb))
        )
    return patches


def _weight(*modules: Any) -> Tensor:
    return stacked([module.weight for module in modules])


class _FusedLayer:
    def __init__(
        self, layer: Any, attention: AttentionLayer, activation: Activation | None, eps: float
    ) -> None:
        """`activation` is that of its gated MLP, if it has one."""
        self._layer = layer
        self._activation = activation
        self._attention = attention
        self._eps = eps
        own = layer.self_attn
        self._qkv, self._out = Projections(own.q_proj, own.k_proj, own.v_proj), Projections(own.o_proj)
        self._head_norms = [own.q_norm, own.k_norm] if hasattr(own, "q_norm") else []
        if self._head_norms:
            make_contiguous([norm.weight for norm in self._head_norms])

    def __call__(
        self,
        update: Tensor,
        residual: Tensor,
        angles: Tensor,
        mixer: Mixer,
        patches: Patches,
        rows: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Leaves its last residual addition to the next norm, which does it in passing.

        With `rows`, all that follows attention is computed for those tokens alone.
        """
        layer, eps = self._layer, self._eps
        normed, residual = add_norm(update, residual, layer.input_layernorm.weight, eps)
        own, mlp, has_few_rows = layer.self_attn, layer.mlp, is_skinny(normed)
        if has_few_rows and are_bare(own.q_proj, own.k_proj, own.v_proj):
            heads = skinny_linear(normed, _weight(own.q_proj, own.k_proj, own.v_proj))
        else:
            heads = self._qkv(normed)
        heads = heads.view(len(normed), -1, self._attention.width)
        mixed = select_rows(self._attend(heads, angles, mixer).flatten(1), rows)
        if has_few_rows and are_bare(own.o_proj):
            update = skinny_linear(mixed, own.o_proj.weight, in_parts=True)
        else:
            update = self._out(mixed)
        normed, residual = add_norm(
            update, select_rows(residual, rows), layer.post_attention_layernorm.weight, eps
        )
        if has_few_rows and self._activation and are_bare(mlp.gate_proj, mlp.up_proj, mlp.down_proj):
            hidden = skinny_linear(normed, _weight(mlp.gate_proj, mlp.up_proj), self._activation)
            return skinny_linear(hidden, mlp.down_proj.weight, in_parts=True), residual
        with patched(patches):
            return mlp(normed[None]).squeeze(0), residual

    def _attend(self, heads: Tensor, angles: Tensor, mixer: Mixer) -> Tensor:
        attention = self._attention
        if getattr(self._layer.self_attn, "use_rope", True):
            gains = stacked([norm.weight for norm in self._head_norms]) if self._head_norms else None
            if isinstance(mixer, RotatingMixer):
                return mixer.rotate_and_attend(attention, heads, angles, gains, self._eps)
            queries, keys, values = rotate(heads, angles, gains, self._eps, attention.key_heads)
        else:
            queries, keys, values = heads.split([attention.query_heads, *2 * [attention.key_heads]], 1)
        return mixer.attend(attention, queries, keys, values, None)


class FusedDecoder(Decoder):
    def __init__(self, model: Model, architecture: Architecture, sharded: bool = False) -> None:
        super().__init__(model, architecture, uses_kernels=True)
        self._eps = self._body.config.rms_norm_eps
        layers = zip(self._body.layers, architecture.attention.values(), strict=True)
        activations = {self._modules[name]: kind for name, kind in architecture.gated_mlps.items()}
        self._layers = [
            _FusedLayer(layer, attention, activations.get(layer.mlp), self._eps)
            for layer, attention in layers
        ]
        self._mlp_modules = [{id(module) for module in layer.mlp.modules()} for layer in self._body.layers]
        if sharded:  # FSDP2 gathers a layer's weights when that module is called
            for layer, fused in zip(self._body.layers, self._layers, strict=True):
                layer.forward = fused
            self._layers = list(self._body.layers)

    def _for_model(self, model: Model, sharded: bool) -> Decoder:
        return FusedDecoder(model, self.architecture, sharded)

    def __call__(
        self,
        ids: Tensor,
        positions: Tensor,
        mixer: Mixer,
        rows: Tensor | None = None,
        images: ImageFeatures | None = None,
    ) -> Tensor:
        body = self._body
        # Routing is recorded and replayed for every token, and a kernel needs at least one.
        selects_early = rows is not None and len(rows) > 0 and not self.architecture.experts
        turns = positions[:, None] * body.rotary_emb.inv_freq
        angles = torch.cat([turns.cos(), turns.sin()], 1) * body.rotary_emb.attention_scaling
        update = images.replace(body.embed_tokens(ids)) if images else body.embed_tokens(ids)
        residual = torch.zeros_like(update)
        forwards = {id(patch[0]): patch for patch in self._patches(mixer)}
        for layer, mlp_modules in zip(self._layers, self._mlp_modules, strict=True):
            patches = [forwards[key] for key in mlp_modules & forwards.keys()]
            wanted = rows if selects_early and layer is self._layers[-1] else None
            update, residual = layer(update, residual, angles, mixer, patches, wanted)
        hidden, _ = add_norm(update, residual, body.norm.weight, self._eps)
        return hidden if selects_early else select_rows(hidden, rows)


def kernel_decoder(model: Model, architecture: Architecture) -> Decoder:
    needs_no_padding = architecture == architecture.for_kernels()
    if needs_no_padding and model.get_decoder().config.model_type in _LLAMA_LAYOUTS:
        return FusedDecoder(model, architecture)
    return Decoder(model, architecture, uses_kernels=True)
