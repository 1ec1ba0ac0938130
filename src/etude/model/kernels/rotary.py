"""Rotary positions: on stacked heads after Qwen3's per-head norm, or on a model's own queries and keys."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.model.architecture import AttentionLayer
from etude.model.kernels.launch import early_launch, follow_previous_kernel
from etude.model.kernels.norm import BACKWARD_PROGRAMS
from etude.model.kernels.paged_attention import layer_cache


@triton.jit
def _head_gains(gains: tl.tensor, is_query: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    at = tl.where(is_query, 0, 2 * HALF) + tl.arange(0, HALF)[None, :]
    return tl.load(gains + at).to(tl.float32), tl.load(gains + at + HALF).to(tl.float32)


@triton.jit
def _inverse_rms(low: tl.tensor, high: tl.tensor, eps: float, HALF: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]


@triton.jit(do_not_specialize=["layer"])
def _forward(
    heads: tl.tensor,
    angles: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    addresses: tl.tensor,
    layer: int,
    eps: float,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, HALF)[None, :]
    inside = head < QUERIES + 2 * KEYS
    at = (token * (QUERIES + 2 * KEYS) + head) * 2 * HALF + dims
    raw_low = tl.load(heads + at, inside, 0.0).to(tl.float32)
    raw_high = tl.load(heads + at + HALF, inside, 0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if gains is not None:
        gain_low, gain_high = _head_gains(gains, head < QUERIES, HALF)
        inverse = _inverse_rms(low, high, eps, HALF)
        low, high = low * inverse * gain_low, high * inverse * gain_high
    cos = tl.load(angles + token * 2 * HALF + dims)
    sin = tl.load(angles + token * 2 * HALF + HALF + dims)
    is_value = head >= QUERIES + KEYS
    low, high = (
        tl.where(is_value, raw_low, low * cos - high * sin),
        tl.where(is_value, raw_high, high * cos + low * sin),
    )
    if slots is not None:
        row = tl.load(slots + token) * 2 * KEYS + head - QUERIES
        cached = layer_cache(addresses, layer, heads) + row * 2 * HALF + dims
        tl.store(cached, low, inside & (head >= QUERIES))
        tl.store(cached + HALF, high, inside & (head >= QUERIES))
        inside = head < QUERIES
    tl.store(out + at, low, inside)
    tl.store(out + at + HALF, high, inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    d_queries: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    heads: tl.tensor,
    angles: tl.tensor,
    gains: tl.tensor,
    d_heads: tl.tensor,
    d_gain_parts: tl.tensor,
    tokens: int,
    eps: float,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head = tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, HALF)[None, :]
    inside = head < QUERIES + 2 * KEYS
    is_value = head >= QUERIES + KEYS
    own_kind = tl.where(head < QUERIES, d_queries, tl.where(is_value, d_values, d_keys))
    heads_of_kind = tl.where(head < QUERIES, QUERIES, KEYS)
    first_of_kind = tl.where(head < QUERIES, 0, tl.where(is_value, QUERIES + KEYS, QUERIES))
    d_gain_low = tl.zeros([BLOCK, HALF], tl.float32)
    d_gain_high = tl.zeros([BLOCK, HALF], tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        at = (token * (QUERIES + 2 * KEYS) + head) * 2 * HALF + dims
        d_out = own_kind + (token * heads_of_kind + head - first_of_kind) * 2 * HALF + dims
        d_out_low = tl.load(d_out, inside, 0.0).to(tl.float32)
        d_out_high = tl.load(d_out + HALF, inside, 0.0).to(tl.float32)
        cos = tl.load(angles + token * 2 * HALF + dims)
        sin = tl.load(angles + token * 2 * HALF + HALF + dims)
        d_low, d_high = d_out_low * cos + d_out_high * sin, d_out_high * cos - d_out_low * sin
        if gains is not None:
            gain_low, gain_high = _head_gains(gains, head < QUERIES, HALF)
            low = tl.load(heads + at, ~is_value, 0.0).to(tl.float32)
            high = tl.load(heads + at + HALF, ~is_value, 0.0).to(tl.float32)
            inverse = _inverse_rms(low, high, eps, HALF)
            low, high = low * inverse, high * inverse
            d_gain_low += d_low * low
            d_gain_high += d_high * high
            d_low, d_high = d_low * gain_low, d_high * gain_high
            along = tl.sum(d_low * low + d_high * high, 1)[:, None] / (2 * HALF)
            d_low, d_high = inverse * (d_low - low * along), inverse * (d_high - high * along)
        tl.store(d_heads + at, tl.where(is_value, d_out_low, d_low), inside)
        tl.store(d_heads + at + HALF, tl.where(is_value, d_out_high, d_high), inside)
    if gains is not None:
        for kind in tl.static_range(2):
            chosen = (head < QUERIES) if kind == 0 else ((head >= QUERIES) & ~is_value)
            part = d_gain_parts + (tl.program_id(0) * 2 + kind) * 2 * HALF + tl.arange(0, HALF)
            tl.store(part, tl.sum(tl.where(chosen, d_gain_low, 0.0), 0))
            tl.store(part + HALF, tl.sum(tl.where(chosen, d_gain_high, 0.0), 0))


def _constants(heads: Tensor, eps: float, keys: int) -> tuple[float, int, int, int, int]:
    _, count, width = heads.shape
    return eps, count - 2 * keys, keys, width // 2, 1 << (count - 1).bit_length()


class _Rotate(torch.autograd.Function):
    """It splits the heads itself, so that their three gradients need not be joined."""

    @staticmethod
    def forward(
        ctx: Any, heads: Tensor, angles: Tensor, gains: Tensor | None, eps: float, keys: int
    ) -> tuple[Tensor, ...]:
        tokens, count, _ = ctx.shape = heads.shape
        out, ctx.constants = torch.empty_like(heads), _constants(heads, eps, keys)
        _forward[(tokens,)](
            heads, angles, gains, out, None, None, 0, *ctx.constants, num_warps=8, **early_launch(out)
        )
        ctx.save_for_backward(None if gains is None else heads, angles, gains)
        return tuple(out.split([count - 2 * keys, keys, keys], 1))

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, None, Tensor | None, None, None]:
        heads, angles, gains = ctx.saved_tensors
        tokens, _, width = ctx.shape
        d_heads = d_out[0].new_empty(ctx.shape)
        parts = d_heads.new_empty(min(tokens, BACKWARD_PROGRAMS), 2 * width, dtype=torch.float32)
        inputs = (*(gradient.contiguous() for gradient in d_out), heads, angles, gains)
        _backward[(len(parts),)](*inputs, d_heads, parts, tokens, *ctx.constants, num_warps=8)
        return d_heads, None, None if gains is None else parts.sum(0), None, None


def rotate(heads: Tensor, angles: Tensor, gains: Tensor | None, eps: float, key_heads: int) -> list[Tensor]:
    """Splits `heads`, of shape [tokens, query + key + value heads, width], and rotates all but the values.

    A row of `angles` is the cosines, then the sines. `gains` is the query norm's weight, then the key norm's.
    """
    return list(_Rotate.apply(heads, angles, gains, eps, key_heads))


def rotate_into_cache(
    heads: Tensor,
    angles: Tensor,
    gains: Tensor | None,
    eps: float,
    layer: AttentionLayer,
    slots: Tensor,
    addresses: Tensor,
) -> Tensor:
    """`rotate` and then `paged_attention.store`, in one kernel. Returns the queries."""
    out, constants = torch.empty_like(heads), _constants(heads, eps, layer.key_heads)
    _forward[(len(heads),)](
        heads, angles, gains, out, slots, addresses, layer.index, *constants, num_warps=8, **early_launch(out)
    )
    return out[:, : layer.query_heads]


@triton.jit(do_not_specialize=["head_stride"])
def _turn(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    row = heads + token * token_stride + head.to(tl.int64) * head_stride * WIDTH
    dims = tl.arange(0, BLOCK)[None, :]
    inside, is_turned, is_low = (head < HEADS) & (dims < WIDTH), dims < TURNED, dims < TURNED // 2
    own = tl.load(row + dims, inside, 0.0).to(tl.float32)
    partners = tl.where(is_low, dims + TURNED // 2, dims - TURNED // 2)
    other = tl.load(row + partners, inside & is_turned, 0.0).to(tl.float32)
    if BACKWARD:
        sines = -tl.load(sin + token * TURNED + partners, is_turned, 0.0).to(tl.float32)
    else:
        sines = tl.load(sin + token * TURNED + dims, is_turned, 0.0).to(tl.float32)
    cosines = tl.load(cos + token * TURNED + dims, is_turned, 1.0).to(tl.float32)
    tl.store(
        out + (token * HEADS + head) * WIDTH + dims,
        own * cosines + tl.where(is_low, -other, other) * sines,
        inside,
    )


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    tokens, count, width = heads.shape
    if heads.stride(2) != 1 or heads.stride(1) % width:
        heads = heads.contiguous()
    out = heads.new_empty(heads.shape)
    blocks = (triton.next_power_of_2(count), triton.next_power_of_2(width))
    _turn[(tokens,)](
        heads,
        cos,
        sin,
        out,
        heads.stride(0),
        heads.stride(1) // width,
        count,
        width,
        cos.shape[-1],
        backward,
        *blocks,
        **early_launch(out),
    )
    return out


class _Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = (cos, sin)
        return _turned(heads, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _turned(d_out, cos, sin, backward=True), None, None


def apply_rotary(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """With transformers' arguments: [1, heads, tokens, width], and [1, tokens, the width that is turned]."""
    cos, sin = cos.contiguous(), sin.contiguous()
    queries, keys = (
        _Turn.apply(heads.squeeze(0).transpose(0, 1), cos, sin).transpose(0, 1)[None]
        for heads in (queries, keys)
    )
    return queries, keys
