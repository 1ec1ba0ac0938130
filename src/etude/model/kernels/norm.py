"""RMS norms: after a residual addition, in one pass, or on their own with an optional gate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.model.kernels.launch import early_launch, follow_previous_kernel

# Backward programs each take many rows, so that few partial weight gradients are left to add up.
BACKWARD_PROGRAMS = 512
_ELEMENTS_PER_PROGRAM = 2048


@triton.jit
def _forward(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    follow_previous_kernel()
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    change = tl.load(update + at, inside, 0.0)
    for part in tl.static_range(1, PARTS):
        change += tl.load(update + part * tl.num_programs(0) * WIDTH + at, inside, 0.0)
    total = change.to(summed.dtype.element_ty) + tl.load(residual + at, inside, 0.0)
    tl.store(summed + at, total, inside)
    x = total.to(tl.float32)
    unit = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normed + at, unit * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    d_normed: tl.tensor,
    d_summed: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    d_input: tl.tensor,
    d_weight_parts: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    d_gain = tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        x = tl.load(summed + at, inside, 0.0).to(tl.float32)
        d_out = tl.load(d_normed + at, inside, 0.0).to(tl.float32)
        d_skip = tl.load(d_summed + at, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        unit = x * inverse
        d_gain += d_out * unit
        d_unit = d_out * gain
        tl.store(d_input + at, d_skip + inverse * (d_unit - unit * tl.sum(d_unit * unit) / WIDTH), inside)
    tl.store(d_weight_parts + tl.program_id(0) * WIDTH + columns, d_gain, inside)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, update: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        (rows, width), parts = residual.shape, len(update) if update.ndim == 3 else 1
        normed, summed = torch.empty_like(residual), torch.empty_like(residual)
        ctx.constants = (eps, width, 1 << (width - 1).bit_length())
        tensors = (update, residual, weight, normed, summed)
        _forward[(rows,)](*tensors, *ctx.constants, parts, num_warps=8, **early_launch(update))
        ctx.save_for_backward(summed, weight)
        return normed, summed

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, d_summed: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        summed, weight = ctx.saved_tensors
        rows, width = summed.shape
        d_input = torch.empty_like(summed)
        parts = summed.new_empty(min(rows, BACKWARD_PROGRAMS), width, dtype=torch.float32)
        inputs = (d_normed.contiguous(), d_summed.contiguous(), summed, weight)
        _backward[(len(parts),)](*inputs, d_input, parts, rows, *ctx.constants, num_warps=8)
        return d_input, d_input, parts.sum(0), None


def add_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the norm of `update + residual`, and that sum.

    With no gradient, `update` may be parts to add up, along a first dimension.
    """
    normed, summed = _AddNorm.apply(update, residual, weight, eps)
    return normed, summed


@triton.jit
def _load_gain(weight: tl.tensor, offset: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    gain = tl.zeros([1, BLOCK], tl.float32) + offset
    if weight is not None:
        columns = tl.arange(0, BLOCK)[None, :]
        gain += tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    return gain


@triton.jit(do_not_specialize=["rows"])
def _rms_forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    rows: int,
    eps: float,
    offset: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + columns, (row < rows) & (columns < WIDTH)
    x = tl.load(inputs + at, inside, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * _load_gain(weight, offset, WIDTH, BLOCK)
    if gates is not None:
        gate = tl.load(gates + at, inside, 0.0).to(tl.float32)
        normed *= gate * tl.sigmoid(gate)
    tl.store(out + at, normed, inside)


@triton.jit(do_not_specialize=["rows"])
def _rms_backward(
    d_out: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    d_inputs: tl.tensor,
    d_weight_parts: tl.tensor,
    d_gates: tl.tensor,
    rows: int,
    eps: float,
    offset: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    gain = _load_gain(weight, offset, WIDTH, BLOCK)
    d_gain = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = tl.cast(first, tl.int64) + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + columns, (row < rows) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, 0.0).to(tl.float32)
        d_normed = tl.load(d_out + at, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        unit = x * inverse
        if gates is not None:
            gate = tl.load(gates + at, inside, 0.0).to(tl.float32)
            opening = tl.sigmoid(gate)
            tl.store(d_gates + at, d_normed * unit * gain * opening * (1 + gate * (1 - opening)), inside)
            d_normed *= gate * opening
        d_gain += d_normed * unit
        d_unit = d_normed * gain
        tl.store(d_inputs + at, inverse * (d_unit - unit * tl.sum(d_unit * unit, 1)[:, None] / WIDTH), inside)
    tl.store(d_weight_parts + tl.program_id(0) * WIDTH + columns, tl.sum(d_gain, 0)[None, :], columns < WIDTH)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor | None, gates: Tensor | None, eps: float, offset: float
    ) -> Tensor:
        width = inputs.shape[-1]
        rows, block = inputs.numel() // width, 1 << (width - 1).bit_length()
        rows_per_program = max(1, _ELEMENTS_PER_PROGRAM // block)
        ctx.programs = -(-rows // rows_per_program)
        ctx.constants = (rows, eps, offset, width, block, rows_per_program)
        out = torch.empty_like(inputs)
        _rms_forward[(ctx.programs,)](
            inputs, weight, gates, out, *ctx.constants, num_warps=8, **early_launch(out)
        )
        ctx.save_for_backward(inputs, weight, gates)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None, None]:
        inputs, weight, gates = ctx.saved_tensors
        d_inputs, d_gates = torch.empty_like(inputs), None if gates is None else torch.empty_like(gates)
        parts = inputs.new_empty(min(ctx.programs, BACKWARD_PROGRAMS), inputs.shape[-1], dtype=torch.float32)
        tensors = (d_out.contiguous(), inputs, weight, gates, d_inputs, parts, d_gates)
        _rms_backward[(len(parts),)](*tensors, *ctx.constants, num_warps=8)
        return d_inputs, None if weight is None else parts.sum(0), d_gates, None, None


def rms_norm(
    inputs: Tensor, weight: Tensor | None, eps: float, offset: float, gates: Tensor | None = None
) -> Tensor:
    """Norms the last dimension, and multiplies by `offset + weight` and by `silu(gates)`."""
    out: Tensor = _RmsNorm.apply(
        inputs.contiguous(), weight, None if gates is None else gates.contiguous(), eps, offset
    )
    return out
