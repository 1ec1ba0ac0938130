"""Frozen weights in 4 bits, for LoRA: bitsandbytes' NF4, with a scale for each block of 64.

Layers are replaced after the adapter is in place, and their codes are not parameters. So peft, FSDP2 and
checkpoints see an ordinary adapter, and every copy of the model shares the codes.
"""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm
from torch.utils.checkpoint import checkpoint

from etude.errors import ConfigError
from etude.model.device import compute_dtype
from etude.model.lora import bitsandbytes
from etude.model.lora_targets import target_names, weight_of
from etude.model.policy import Model
from etude.store.layout import QUANTIZATION_FILE

_BLOCK = 64
_FORMAT = {"quantization": "4bit", "type": "nf4", "block_size": _BLOCK}
_WEIGHTS_AT_ONCE = 2**24  # while quantizing, which takes several float32 copies on a CPU
BYTES_PER_WEIGHT = 1 / 2 + 4 / _BLOCK


def require_library() -> Any:
    if not (library := bitsandbytes()):
        raise ConfigError("4-bit weights need bitsandbytes. In Etude's folder, run: pip install '.[4bit]'")
    return library


@dataclass(frozen=True, eq=False)
class FourBitWeight:
    """No block spans two rows, so weights are stacked by stacking their codes and their scales."""

    codes: Tensor  # [..., rows, columns / 2]
    scales: Tensor  # [..., rows, columns / 64]

    @classmethod
    def of(cls, weight: Tensor, device: torch.device) -> Self:
        """Only a few rows of `weight` are on the device at a time."""
        *rows, columns = weight.shape
        codes = torch.empty(*rows, columns // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(*rows, columns // _BLOCK, dtype=torch.float32, device=device)
        count = max(1, _WEIGHTS_AT_ONCE // columns)
        parts = (tensor.flatten(0, -2).split(count) for tensor in (weight.detach(), codes, scales))
        for part, its_codes, its_scales in zip(*parts, strict=True):
            # From bfloat16, so that the codes do not depend on the type that the model was loaded in.
            packed, state = require_library().functional.quantize_4bit(
                part.to(device).bfloat16().contiguous(), blocksize=_BLOCK, quant_type="nf4"
            )
            its_codes.copy_(packed.view_as(its_codes))
            its_scales.copy_(state.absmax.view_as(its_scales))
        return cls(nn.Parameter(codes, requires_grad=False), nn.Parameter(scales, requires_grad=False))

    def __len__(self) -> int:
        return len(self.codes)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        plain: Tensor = require_library().functional.dequantize_4bit(*self._for_library(dtype))
        return plain.view(self.shape)

    def linear(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """The backward pass dequantizes again, so no 16-bit weight outlives its product."""
        out: Tensor = require_library().matmul_4bit(rows, *self._for_library(rows.dtype), bias=bias)
        return out

    def grouped_mm(self, rows: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
        """As `linear`, for a stack of experts and rows that are sorted by expert."""
        out: Tensor = _GroupedProduct.apply(rows, ends, self, is_transposed)
        return out

    def _for_library(self, dtype: torch.dtype) -> tuple[Tensor, Any]:
        shape = torch.Size((self.shape[:-1].numel(), self.shape[-1]))
        state = require_library().functional.QuantState(
            self.scales.view(-1), shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype
        )
        return self.codes.view(-1, 1), state


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, weight: FourBitWeight, is_transposed: bool) -> Tensor:
        ctx.ends, ctx.weight, ctx.is_transposed = ends, weight, is_transposed
        plain = weight.dequantize(rows.dtype)
        return grouped_mm(rows, plain if is_transposed else plain.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        plain = ctx.weight.dequantize(d_out.dtype)
        d_rows = grouped_mm(d_out.contiguous(), plain.mT if ctx.is_transposed else plain, offs=ctx.ends)
        return d_rows, None, None, None


class FourBitLinear(nn.Module):
    def __init__(self, quantized: FourBitWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.quantized, self.bias = quantized, bias
        self.out_features, self.in_features = quantized.shape

    @property
    def weight(self) -> Tensor:
        """For a model that multiplies by it itself."""
        return self.quantized.dequantize(compute_dtype(self.quantized.codes.device))

    def forward(self, rows: Tensor) -> Tensor:
        return self.quantized.linear(rows, self.bias)


def quantizable(model: Model) -> Iterator[tuple[str, Any, str]]:
    """LoRA's default targets whose rows are whole blocks: a module's name, it, and its weight's name."""
    for target in target_names(model):
        owner, weight = weight_of(model, target)
        module = model.get_submodule(owner)
        is_known = type(module) is nn.Linear or getattr(module, weight).ndim == 3
        if is_known and getattr(module, weight).shape[-1] % _BLOCK == 0:
            yield owner, module, weight


def quantize(model: Model, device: torch.device) -> None:
    """Moves these weights to the device as it goes. The model's adapter, if it has one, must be in place."""
    for name, module, weight in list(quantizable(model)):
        quantized = FourBitWeight.of(getattr(module, weight), device)
        delattr(module, weight)
        if isinstance(module, nn.Linear):
            model.set_submodule(name, FourBitLinear(quantized, module.bias))
        else:
            setattr(module, weight, quantized)
            outermost = model.get_submodule(name.replace(".base_layer", ""))
            outermost.forward = functools.partial(_experts_forward, outermost, module)


def simulate_quantization(model: Model) -> None:
    """Gives plain weights the values that they have in 4 bits, so that an adapter can be merged into them."""
    for _, module, name in quantizable(model):
        weight = getattr(module, name)
        weight.data = FourBitWeight.of(weight, weight.device).dequantize(weight.dtype)


def quantized_weights(model: Model) -> list[FourBitWeight]:
    held = (value for module in model.modules() for value in vars(module).values())
    return [value for value in held if isinstance(value, FourBitWeight)]


def _experts_forward(outermost: Any, experts: Any, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The model's own code and peft's need parameters. They exist for one call, and for its gradient."""
    quantized = {name: value for name, value in vars(experts).items() if isinstance(value, FourBitWeight)}

    def forward(rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            for name, weight in quantized.items():
                setattr(experts, name, nn.Parameter(weight.dequantize(rows.dtype), requires_grad=False))
            return type(outermost).forward(outermost, rows, *args, **kwargs)
        finally:
            for name, weight in quantized.items():
                delattr(experts, name)
                setattr(experts, name, weight)

    if torch.is_grad_enabled():
        return checkpoint(forward, rows, *args, use_reentrant=False, **kwargs)
    return forward(rows, *args, **kwargs)


def mark_adapter(folder: Path) -> None:
    """peft's config has no place to say what an adapter was trained on."""
    (folder / QUANTIZATION_FILE).write_text(json.dumps(_FORMAT, indent=2), encoding="utf-8")


def is_marked(folder: Path) -> bool:
    return (folder / QUANTIZATION_FILE).is_file()
