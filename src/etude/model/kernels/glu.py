"""The gated activation of a feed-forward block: SwiGLU, or GeGLU with the tanh approximation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.model.architecture import Activation
from etude.model.kernels.launch import early_launch, follow_previous_kernel

_BLOCK = 1024


@triton.jit
def _gate_logit(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both activations are `gate * sigmoid(logit)`. Returns that logit and its derivative."""
    if GELU:
        logit = 1.5957691216 * gate * (1 + 0.044715 * gate * gate)
        slope = 1.5957691216 * (1 + 0.134145 * gate * gate)
    else:
        logit, slope = gate, tl.full(gate.shape, 1, tl.float32)
    return logit, slope


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    logit, _ = _gate_logit(gate, GELU)
    return gate * tl.sigmoid(logit) * up


@triton.jit
def _forward(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr
) -> None:
    follow_previous_kernel()
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, BLOCK)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gated(gate, up, GELU), inside)


@triton.jit
def _backward(
    d_out: tl.tensor,
    gate_up: tl.tensor,
    d_gate_up: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, BLOCK)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = row * 2 * WIDTH + columns
    gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
    logit, slope = _gate_logit(gate, GELU)
    opening = tl.sigmoid(logit)
    flow = tl.load(d_out + row * WIDTH + columns, inside, 0.0).to(tl.float32) * opening
    tl.store(d_gate_up + at, flow * up * (1 + gate * slope * (1 - opening)), inside)
    tl.store(d_gate_up + at + WIDTH, flow * gate, inside)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        ctx.grid, ctx.constants = (rows * -(-width // _BLOCK),), (width, _BLOCK, activation == "gelu_tanh")
        _forward[ctx.grid](gate_up, out, *ctx.constants, **early_launch(out))
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        _backward[ctx.grid](d_out.contiguous(), gate_up, d_gate_up, *ctx.constants)
        return d_gate_up, None


def glu(gate_up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, for rows that hold the gate and then the up projection."""
    out: Tensor = _Glu.apply(gate_up.contiguous(), activation)
    return out
