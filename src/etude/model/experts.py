"""Mixtures of experts: grouped matrix products, LoRA on the experts, and a hook on the router's choice."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad
from torch.overrides import TorchFunctionMode

from etude.model.architecture import ExpertLayer, Mixer
from etude.model.four_bit import FourBitWeight
from etude.model.lora import ADAPTER

_ALIGNMENT = 8  # of a grouped product's rows, in elements


def is_experts(module: Any) -> bool:
    """Whether it keeps its weights in the stacked form of transformers' experts interface."""
    own = vars(module)
    return bool(own.get("has_gate")) and "is_transposed" in own and not own.get("has_post_expert_norm")


class _Permute(torch.autograd.Function):
    """Gathers each row `copies` times. Knowing the inverse makes the gradient a gather too, not a scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.inverse, ctx.copies = inverse, copies
        return rows.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        rows = gradient.index_select(0, ctx.inverse)
        return rows.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else rows, None, None, None


def forward(module: Any, use_kernels: bool, hidden_states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Sorts the tokens by expert, so that each projection is one grouped product."""
    adapters = {}
    while hasattr(module, "base_layer"):  # peft wraps the experts once for each adapted weight
        adapters[module.parameter_name] = module
        module = module.base_layer
    top_k = chosen.shape[-1]
    expert_of_row, order = chosen.flatten().int().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    each_expert = torch.arange(len(module.down_proj), device=order.device, dtype=torch.int32)
    ends = torch.searchsorted(expert_of_row, each_expert, right=True, out_int32=True)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        if isinstance(weight, FourBitWeight):
            out = weight.grouped_mm(rows, ends, module.is_transposed)
        else:
            out = grouped_mm(rows, weight if module.is_transposed else weight.mT, offs=ends)
        if (adapter := adapters.get(name)) and (scale := adapter.scaling[ADAPTER]):
            down, up = _low_rank_factors(adapter, len(weight))
            out = out.add(grouped_mm(grouped_mm(rows, down, offs=ends), up, offs=ends), alpha=scale)
        if module.has_bias:
            out = out + torch.nn.functional.embedding(expert_of_row, getattr(module, f"{name}_bias"))
        return out

    gate_up = project(_Permute.apply(hidden_states, order, inverse, top_k), "gate_up_proj")
    outputs = _Permute.apply(project(_gate(module, gate_up, use_kernels), "down_proj"), inverse, order, 1)
    mixed: Tensor = weights.to(outputs.dtype)[:, None] @ outputs.unflatten(0, (-1, top_k))
    return mixed.squeeze(1)


def _gate(module: Any, gate_up: Tensor, use_kernels: bool) -> Tensor:
    is_usual = module._apply_gate.__name__ == "_default_apply_gate"
    if use_kernels and is_usual and type(module.act_fn).__name__.startswith("SiLU"):
        from etude.model.kernels.glu import glu

        return glu(gate_up, "silu")
    gated: Tensor = module._apply_gate(gate_up)
    return gated.contiguous()


def _low_rank_factors(adapter: Any, experts: int) -> tuple[Tensor, Tensor]:
    """[experts, inputs, rank] and [experts, rank, outputs]. peft would build every expert's whole update."""
    down = adapter.lora_A[ADAPTER].weight.unflatten(0, (experts, -1))
    up = adapter.lora_B[ADAPTER].weight.unflatten(1, (-1, experts)).permute(2, 1, 0)
    padding = (0, 0, 0, -down.shape[1] % _ALIGNMENT)
    return pad(down, padding).mT, pad(up, padding).contiguous()


class _RoutingHook(TorchFunctionMode):
    """Routers differ in how they score and weigh experts, but all choose by `topk`.

    Changing only that call's result leaves the weights, and their gradient, to the model's own code.
    """

    def __init__(self, mixer: Mixer, layer: ExpertLayer) -> None:
        super().__init__()
        self._mixer = mixer
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.topk or func is Tensor.topk:
            scores, layer = args[0], self._layer
            if scores.shape[1:] == (layer.experts,) and result.indices.shape[1:] == (layer.top_k,):
                chosen = self._mixer.route(layer, result.indices)
                if chosen is not result.indices:
                    return type(result)((scores.gather(1, chosen), chosen))
        return result


def routed_forward(block: Any, mixer: Mixer, layer: ExpertLayer, *args: Any, **kwargs: Any) -> Any:
    """Runs the block that holds a router and its experts, with the choice going through `mixer.route`."""
    with _RoutingHook(mixer, layer):
        return type(block).forward(block, *args, **kwargs)
