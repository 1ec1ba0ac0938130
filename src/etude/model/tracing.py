"""Finds a model's `Architecture` by running it on a few tokens, so that no family is known by name."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu
from transformers import AttentionMaskInterface

from etude.model import delta_net, experts
from etude.model.architecture import (
    Activation,
    Architecture,
    AttentionLayer,
    ExpertLayer,
    Norm,
    RecurrentLayer,
)
from etude.model.decoder import Decoder, Patches, attention_patches, patched
from etude.model.policy import Model

_TOKENS = 6
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
}
_KNOWN_TENSOR_ARGUMENTS = {"s_aux", "position_ids", "cache_position"}


class NoFastPath(Exception):
    """Its message completes "The model takes the plain path because ..."."""


@torch.no_grad()
def trace(model: Model) -> Architecture:
    modules = dict(model.named_modules())
    inside = set(model.get_decoder().modules())
    modules = {name: module for name, module in modules.items() if module in inside}
    recurrent: dict[str, RecurrentLayer] = {}
    for name, module in modules.items():
        if layer := delta_net.describe(module, len(recurrent)):
            recurrent[name] = layer
    attention, expert_layers = _trace_layers(model, modules)
    architecture = Architecture(
        attention,
        recurrent,
        expert_layers,
        replays_routing=bool(expert_layers),
        norms={
            name: norm for name, module in modules.items() if (norm := _as_rms_norm(module, model.device))
        },
        gated_mlps={name: kind for name, module in modules.items() if (kind := _as_gated_mlp(module, model))},
        rotary_sources=tuple(
            filter(_has_usual_rotary, {type(modules[name]).__module__ for name in attention})
        ),
        **_trace_logits(model),
    )
    routed = _require_independent_tokens(Decoder(model, architecture))
    return dataclasses.replace(architecture, replays_routing=bool(routed) and routed == len(expert_layers))


def _window_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    """In place of a mask, a marker that holds its window, or 0 for none."""
    if local_size == 0:  # built though no layer has a window. A layer that takes this marker is refused
        return torch.zeros(1, 1, 1, 1)
    span = 2 * (local_size or 64) + 3
    keys, zero = torch.arange(span + 2), torch.tensor(0)
    for query in (span, span - 1):
        expected = (keys <= query) & (keys > query - (local_size or span + 1))
        if not torch.equal(mask_function(zero, zero, torch.tensor(query), keys), expected):
            raise NoFastPath("its attention mask is neither causal nor a sliding window")
    return torch.full((1, 1, 1, 1), local_size or 0)


AttentionMaskInterface.register("etude_tracing", _window_mask)


def _trace_layers(
    model: Model, modules: dict[str, Any]
) -> tuple[dict[str, AttentionLayer], dict[str, ExpertLayer]]:
    attention: dict[str, AttentionLayer] = {}
    expert_layers: dict[str, ExpertLayer] = {}
    keys_seen: list[Tensor] = []

    def attend(
        name: str, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **kwargs: Any
    ) -> Tensor:
        mask = attention_mask  # some models pass it by this name
        unknown = {key for key, value in kwargs.items() if torch.is_tensor(value)} - _KNOWN_TENSOR_ARGUMENTS
        if unknown or (mask is not None and (mask.numel() != 1 or mask.is_floating_point())):
            raise NoFastPath(f"its attention takes a {min(unknown, default='mask')} of its own")
        if name in attention:
            raise NoFastPath("it runs one attention layer several times")
        keys_seen.append(keys)
        attention[name] = AttentionLayer(
            index=len(attention),
            query_heads=queries.shape[1],
            key_heads=keys.shape[1],
            width=max(keys.shape[-1], values.shape[-1]),
            scale=kwargs.get("scaling") or queries.shape[-1] ** -0.5,
            window=None if mask is None else int(mask) or None,
            softcap=kwargs.get("softcap"),
            cache_index=next(index for index, seen in enumerate(keys_seen) if seen is keys),
        )
        return values.new_zeros(1, queries.shape[2], queries.shape[1], values.shape[-1])

    def run_experts(name: str, count: int, hidden_states: Tensor, chosen: Tensor, _: Tensor) -> Tensor:
        expert_layers[name] = ExpertLayer(len(expert_layers), count, chosen.shape[-1])
        return torch.zeros_like(hidden_states)

    body = model.get_decoder()
    patches: Patches = attention_patches(body, "etude_tracing")
    for name, module in modules.items():
        patches.append((module, "etude_attention", functools.partial(attend, name)))
        if experts.is_experts(module):
            outermost = name.replace(".base_layer", "")
            run = functools.partial(run_experts, outermost, len(module.down_proj))
            patches.append((modules[outermost], "forward", run))
    if "position_ids" not in inspect.signature(body.forward).parameters:
        raise NoFastPath("it cannot be told its tokens' positions")
    if not getattr(body, "_supports_attention_backend", False) and not body._can_set_attn_implementation():
        raise NoFastPath("it does not use transformers' attention interface")
    with patched(patches):
        body(input_ids=_some_ids(model)[None], use_cache=False)
    if not attention:
        raise NoFastPath("it does not use transformers' attention interface")
    return attention, expert_layers


def _some_ids(model: Model) -> Tensor:
    return (torch.arange(_TOKENS, device=model.device) * 37 + 11) % len(model.get_input_embeddings().weight)


def _trace_logits(model: Model) -> dict[str, Any]:
    """Makes the head return one tiny and one huge number, which show a scale and a soft cap."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        raise NoFastPath("its head is not one linear layer")
    probe = torch.zeros(1, 1, max(2, head.out_features), dtype=torch.float64, device=model.device)
    probe[..., :2] = probe.new_tensor([2.0**-20, 2.0**20])
    with patched([(head, "forward", lambda _: probe.clone())]):
        tiny, huge = model(input_ids=_some_ids(model)[None, :1], use_cache=False).logits[0, 0, :2].tolist()
    scale = float(f"{tiny * 2**20:.9g}")
    return {"logit_scale": scale, "logit_softcap": huge if huge < scale * 2**19 else None}


class _TokenwiseMixer:
    """Mixes nothing: each output depends on every input of its own token, and on no other token."""

    def __init__(self) -> None:
        self.routed: list[int] = []

    def attend(
        self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        return queries + (keys + values).repeat_interleave(layer.query_heads // layer.key_heads, 1)

    def convolve(self, layer: RecurrentLayer, inputs: Tensor, weight: Tensor) -> Tensor:
        return inputs

    def delta_rule(
        self, layer: RecurrentLayer, queries_keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
    ) -> Tensor:
        return values

    def route(self, layer: ExpertLayer, chosen: Tensor) -> Tensor:
        self.routed.append(layer.index)
        return chosen


def _require_independent_tokens(decoder: Decoder) -> int:
    """A flat batch is right only if the mixer is the one way from a token to another, and if nothing
    depends on a token's row. Then reversing the rows reverses the outputs. Returns the routers that it saw.
    """
    ids, mixer = _some_ids(decoder.model), _TokenwiseMixer()
    positions = torch.arange(len(ids), device=ids.device)
    forwards = decoder(ids, positions, mixer).float()
    backwards = decoder(ids.flip(0), positions.flip(0), _TokenwiseMixer()).flip(0).float()
    if not (forwards - backwards).norm() <= 1e-3 * forwards.norm():
        raise NoFastPath("it has layers that mix tokens, other than attention and Gated DeltaNet")
    return len(mixer.routed)


def _as_rms_norm(module: Any, device: torch.device) -> Norm | None:
    """Tries it in float32 with other weights. A second argument must be a SiLU gate."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weights = dict(module.named_parameters())
    if "RMSNorm" not in type(module).__name__ or not eps or weights.keys() != {"weight"}:
        return None
    arguments = len(inspect.signature(module.forward).parameters)
    if weights["weight"].ndim != 1 or arguments > 2:
        return None
    shape = (4, len(weights["weight"]))
    weight, gate, *rows = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    inputs = torch.stack([rows[0], rows[1] * eps**0.5])
    unit = (
        inputs * (inputs.square().mean(1, keepdim=True) + eps).rsqrt() * (silu(gate) if arguments > 1 else 1)
    )
    own = torch.func.functional_call(module, {"weight": weight}, (inputs, gate.expand(2, -1))[:arguments])
    offsets = (offset for offset in (0.0, 1.0) if torch.allclose(own, unit * (offset + weight), 1e-4, 1e-5))
    return next((Norm(eps, offset) for offset in offsets), None)


def _as_gated_mlp(module: Any, model: Model) -> Activation | None:
    if {name for name, _ in module.named_children()} != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    ramp = torch.linspace(-8, 8, module.gate_proj.in_features, device=model.device)
    rows = torch.stack([ramp / 8, ramp.flip(0) * 8])[None].to(model.dtype)  # a large row finds any clamp
    if not torch.equal(
        module(rows), module.down_proj(module.act_fn(module.gate_proj(rows)) * module.up_proj(rows))
    ):
        return None
    return next(
        (k for k, f in _ACTIVATIONS.items() if torch.allclose(module.act_fn(ramp), f(ramp), atol=1e-5)), None
    )


def _has_usual_rotary(source: str) -> bool:
    """It pairs the two halves of a head, or of as much of a head as there are angles for."""
    own = getattr(sys.modules[source], "apply_rotary_pos_emb", None)
    heads, (cos, sin) = torch.randn(2, 2, 1, 3, 8, generator=torch.Generator().manual_seed(0))
    for turned in (8, 4):
        low, high = heads[..., :turned].chunk(2, -1)
        angles = cos[..., :turned], sin[..., :turned]
        expected = torch.cat([low, high], -1) * angles[0] + torch.cat([-high, low], -1) * angles[1]
        try:
            _, keys = own(heads.transpose(0, 1), heads.transpose(0, 1), *angles)  # type: ignore[misc]
        except (TypeError, ValueError, RuntimeError, IndexError):
            return turned < 8  # a model that turns whole heads need not take fewer angles
        if not torch.allclose(
            keys.transpose(0, 1), torch.cat([expected, heads[..., turned:]], -1), atol=1e-6
        ):
            return False
    return True
