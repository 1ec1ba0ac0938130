"""Linear layers that read the same input, as one product, with their LoRA adapters if they have any."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from etude.model.four_bit import FourBitLinear, FourBitWeight
from etude.model.lora import ADAPTER, is_adapted

# The attribute of a 16-bit weight on a GPU that holds its float32 gradient, summed over a step's passes.
TOTAL_GRADIENT = "total_gradient"
_APART = "etude_weights_apart"


def keep_weights_apart(model: torch.nn.Module) -> None:
    """Gives each weight a product of its own.

    Stacking weights that FSDP2 has gathered copies them, and the backward pass would keep every layer's copy.
    """
    for module in model.modules():
        setattr(module, _APART, True)


def _are_contiguous(parts: Sequence[Tensor]) -> bool:
    storage = parts[0].untyped_storage().data_ptr()
    return all(
        after.untyped_storage().data_ptr() == storage
        and before.data_ptr() + before.nbytes == after.data_ptr()
        for before, after in itertools.pairwise(parts)
    )


def make_contiguous(parts: Sequence[Tensor]) -> None:
    """Moves parameters into one tensor. They stay the model's parameters, as views of it."""
    if all(type(part) is torch.nn.Parameter for part in parts) and not _are_contiguous(parts):
        whole = torch.cat([part.data for part in parts])
        for part, view in zip(parts, whole.split([len(part) for part in parts]), strict=True):
            part.data = view


class _Alias(torch.autograd.Function):
    """Concatenation at no cost, for parts that already lie side by side."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.sizes = [len(part) for part in parts]
        return parts[0].detach().as_strided((sum(ctx.sizes), *parts[0].shape[1:]), parts[0].stride())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.split(ctx.sizes))


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Weights that FSDP2 has just gathered lie apart, and are copied."""
    if len(parts) == 1:
        return parts[0]
    return _Alias.apply(*parts) if _are_contiguous(parts) else torch.cat(list(parts))


def _stack_quantized(parts: Sequence[FourBitWeight]) -> FourBitWeight:
    codes, scales = [part.codes for part in parts], [part.scales for part in parts]
    make_contiguous(codes)
    make_contiguous(scales)
    return FourBitWeight(stacked(codes), stacked(scales))


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.total = total
        return linear(rows, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        rows, weight = ctx.saved_tensors
        total = ctx.total[None]  # `addmm` takes no float32 sum beside 16-bit factors in torch 2.11
        torch.baddbmm(total, d_out.T[None], rows[None], out_dtype=torch.float32, out=total)
        return d_out @ weight, None, None


def accumulating_linear(rows: Tensor, weights: Sequence[Tensor]) -> Tensor | None:
    """A product whose backward pass adds straight to the weights' float32 gradients, if they have such.

    Autograd would write the gradient in 16 bits, and the optimiser would read it back to add it.
    """
    totals: list[Any] = [getattr(weight, TOTAL_GRADIENT, None) for weight in weights]
    if not rows.requires_grad or any(total is None for total in totals) or not _are_contiguous(totals):
        return None
    out: Tensor = _AccumulatingLinear.apply(rows, stacked(weights).detach(), stacked(totals))
    return out


class Projections:
    """Looks its weights up at each call, because FSDP2 swaps them."""

    def __init__(self, *modules: Any) -> None:
        self._modules = modules
        # `model.lora_targets` may name only some of them, and then each runs by itself.
        self._is_mixed = len(set(map(is_adapted, modules))) > 1
        if self._is_mixed:
            return
        self._adapted = modules if is_adapted(modules[0]) else ()
        self._bases = [module.base_layer for module in modules] if self._adapted else modules
        self._has_bias = self._bases[0].bias is not None
        self._quantized = None
        self._are_apart = len(modules) > 1 and hasattr(modules[0], _APART)
        if isinstance(self._bases[0], FourBitLinear):  # frozen, so FSDP2 leaves them alone
            self._quantized = _stack_quantized([base.quantized for base in self._bases])
        elif not self._are_apart:
            make_contiguous([base.weight for base in self._bases])
        if self._has_bias:
            make_contiguous([base.bias for base in self._bases])
        if self._adapted:
            make_contiguous([module.lora_A[ADAPTER].weight for module in modules])

    def __call__(self, rows: Tensor) -> Tensor:
        if self._is_mixed:
            return torch.cat([module(rows) for module in self._modules], 1)
        bias = stacked([base.bias for base in self._bases]) if self._has_bias else None
        out = self._base_product(rows, bias)
        if self._adapted and (scale := self._adapted[0].scaling[ADAPTER]):
            low = linear(rows, stacked([module.lora_A[ADAPTER].weight for module in self._adapted]))
            ups = [module.lora_B[ADAPTER].weight for module in self._adapted]
            out.addmm_(low, (torch.block_diag(*ups) if len(ups) > 1 else ups[0]).T, alpha=scale)
        return out

    def _base_product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if self._quantized is not None:
            return self._quantized.linear(rows, bias)
        if self._are_apart:
            return torch.cat([linear(rows, base.weight, base.bias) for base in self._bases], 1)
        weights = [base.weight for base in self._bases]
        if self._has_bias or (out := accumulating_linear(rows, weights)) is None:
            out = linear(rows, stacked(weights), bias)
        return out
