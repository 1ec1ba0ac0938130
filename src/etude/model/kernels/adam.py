"""An AdamW step in one pass over memory, from clipping the gradient to rounding the working weights."""

from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _round(master: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`round_into` of `model/rounding.py`, bit for bit."""
    mixed = (index.to(tl.int32) + 1) * 0x61C88647
    mixed = (mixed ^ (mixed >> 16)) * 0x21F0AAAD
    mixed = (mixed ^ (mixed >> 15)) * 0x735A2D97
    bits = master.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    bits += tl.where(size < 0x7F7F0000, (mixed >> 16) & 0xFFFF, 0)
    return tl.where(size > 0x7F800000, 0x7FC0, bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["start"])
def _round_all(
    weights: tl.tensor, masters: tl.tensor, start: tl.int64, count: int, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(weights + at, _round(tl.load(masters + at, inside), start + at), inside)


def round_into(weight: Tensor, master: Tensor, start: int) -> None:
    """The rounding alone, from float32 to bfloat16. Both are contiguous."""
    count = master.numel()
    _round_all[(triton.cdiv(count, _BLOCK),)](weight, master, start, count, _BLOCK)


@triton.jit
def _step(
    masters: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    weights: tl.tensor,
    start: tl.int64,
    count: int,
    clip: float,
    decay: float,
    rate: float,
    unbias: float,
    mean_share: float,
    square_share: float,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gradient = tl.load(gradients + at, inside) * clip
    mean, square = tl.load(means + at, inside), tl.load(squares + at, inside)
    master = tl.load(masters + at, inside)
    mean += (gradient - mean) * mean_share
    square += (gradient * gradient - square) * square_share
    master = master * decay - rate * mean / (tl.sqrt(square * unbias) + eps)
    tl.debug_barrier()  # where tensors are aligned differently, another thread zeroes this one's gradient
    tl.store(masters + at, master, inside)
    tl.store(gradients + at, 0.0, inside)
    tl.store(means + at, mean, inside)
    tl.store(squares + at, square, inside)
    tl.store(weights + at, _round(master, start + at), inside)


def adam_step(
    chunks: Iterable[tuple[int, tuple[Tensor, ...]]], settings: dict[str, Any], step: int, clip: float
) -> None:
    """`settings` is a parameter group of PyTorch's AdamW. Gradients are multiplied by `clip`, and zeroed.

    Each chunk is the index where it starts in its weight, and its part of the master, the gradient, Adam's
    two averages and the working weight, all contiguous.
    """
    (beta1, beta2), lr = settings["betas"], settings["lr"]
    rates = (1.0 - lr * settings["weight_decay"], lr / (1 - beta1**step), 1 / (1 - beta2**step))
    for start, own in chunks:
        count = own[0].numel()
        _step[(triton.cdiv(count, _BLOCK),)](
            *own, start, count, clip, *rates, 1 - beta1, 1 - beta2, settings["eps"], _BLOCK
        )
