"""Attention over the paged cache, for prefill and decode alike. `sampler.embedded.plan` lays out the work.

The cache is reached through a table of addresses, so that CUDA graphs stay valid when the learner
borrows its memory and it comes back somewhere else.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.model.architecture import AttentionLayer
from etude.model.kernels import softmax
from etude.model.kernels.launch import (
    HOPPER_MULTIPROCESSORS,
    early_launch,
    follow_previous_kernel,
    gpu_generation,
)

MAX_SPLITS = 16


class _Launch(NamedTuple):
    splits: int  # the programs that share each tile's pages, which fills a GPU from a few tokens
    keys: int
    warps: int
    stages: int


@triton.jit
def layer_cache(addresses: tl.tensor, layer: int, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(addresses + layer).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["layer"])
def _store(
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    addresses: tl.tensor,
    layer: int,
    key_stride: int,
    value_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    slot = layer_cache(addresses, layer, keys) + tl.load(slots + token) * 2 * WIDTH + columns
    tl.store(slot, tl.load(keys + token * key_stride + columns, inside), inside)
    tl.store(slot + WIDTH, tl.load(values + token * value_stride + columns, inside), inside)


def store(keys: Tensor, values: Tensor, slots: Tensor, addresses: Tensor, layer: int) -> None:
    tokens, heads, width = keys.shape
    keys, values = softmax.with_packed_heads(keys), softmax.with_packed_heads(values)
    block = 1 << (heads * width - 1).bit_length()
    sizes = (keys.stride(0), values.stride(0), heads * width, block)
    _store[(tokens,)](keys, values, slots, addresses, layer, *sizes, **early_launch(keys))


@triton.jit
def _wholly_visible(
    entries: tl.tensor, first: int, last: int, position: int, start: int, stop: int, PAGE: tl.constexpr
) -> tl.tensor:
    """How many entries in a row, from `first` on, tokens `start` to `stop` all see whole from `position`."""
    partial = last
    for chunk in range(first, last, 256):
        index = chunk + tl.arange(0, 256)
        entry, listed = entries + index * 4, index < last
        is_whole = tl.load(entry + 1, listed, 0) + PAGE - 1 <= position
        is_whole &= (tl.load(entry + 2, listed, 0) <= start) & (tl.load(entry + 3, listed, 0) >= stop)
        partial = tl.minimum(partial, tl.min(tl.where(is_whole, last, index)))
    return partial - first


@triton.jit(do_not_specialize=["layer", "tokens"])
def _attend(
    queries: tl.tensor,
    positions: tl.tensor,
    lookahead: tl.tensor,
    offsets: tl.tensor,
    entries: tl.tensor,
    addresses: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    layer: int,
    tokens: int,
    token_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    IS_PREFILL: tl.constexpr,
) -> None:
    follow_previous_kernel()
    kv_head, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # The query heads that share a key head are rows of one product, so that head is read once.
    rows = tl.arange(0, ROWS)
    token = tile * TILE + rows // GROUP
    head = kv_head * GROUP + rows % GROUP
    inside = (rows < TILE * GROUP) & (token < tokens)
    dims = tl.arange(0, WIDTH)[None, :]
    query_at = token.to(tl.int64) * token_stride + head * WIDTH
    query = tl.load(queries + query_at[:, None] + dims, inside[:, None], 0.0)
    position = tl.load(positions + token, inside, -1).to(tl.int32)[:, None]
    cache = layer_cache(addresses, layer, queries) + kv_head * WIDTH

    first, last = tl.load(offsets + tile), tl.load(offsets + tile + 1)
    share = tl.cdiv(last - first, tl.num_programs(2))
    first += split * share
    last = tl.minimum(last, first + share)
    columns = tl.arange(0, KEYS)
    peak, mass, total = softmax.begin(ROWS, WIDTH)
    if sinks is not None:
        peak, mass = softmax.begin_with_sink(tl.load(sinks + head), split == 0, peak, mass)
    if IS_PREFILL and WINDOW is None:  # a prefill is bound by arithmetic, so masks cost time
        earliest = tl.min(tl.where(inside[:, None], position, 2**30))
        stop = tl.minimum((tile + 1) * TILE, tokens)
        unmasked = _wholly_visible(entries, first, last, earliest, tile * TILE, stop, PAGE) // (KEYS // PAGE)
        for block in range(unmasked):
            slot = (
                tl.load(entries + (first + block * (KEYS // PAGE) + columns // PAGE) * 4).to(tl.int64) * PAGE
                + columns % PAGE
            )
            at = cache + slot[:, None] * (2 * KV_HEADS * WIDTH) + dims
            products = softmax.cap(tl.dot(query, tl.trans(tl.load(at))), scale, SOFTCAP)
            values = tl.load(at + KV_HEADS * WIDTH)
            peak, mass, total = softmax.absorb(products, scale, values, peak, mass, total)
        first += unmasked * (KEYS // PAGE)
    for start in range(first, last, KEYS // PAGE):
        index = start + columns // PAGE
        listed = index < last
        entry = entries + index * 4
        slot = tl.load(entry, listed, 0).to(tl.int64) * PAGE + columns % PAGE
        at = cache + slot[:, None] * (2 * KV_HEADS * WIDTH) + dims
        products = softmax.cap(tl.dot(query, tl.trans(tl.load(at))), scale, SOFTCAP)
        distance = position - (tl.load(entry + 1, listed, 0) + columns % PAGE)[None, :]
        if lookahead is None:
            visible = distance >= 0
        else:
            visible = distance >= -tl.load(lookahead + token, inside, 0).to(tl.int32)[:, None]
        if WINDOW is not None:
            visible &= distance < WINDOW
        visible &= token[:, None] >= tl.load(entry + 2, listed, 0)[None, :]
        visible &= token[:, None] < tl.load(entry + 3, listed, 0)[None, :]
        products = tl.where(visible, products, float("-inf"))
        peak, mass, total = softmax.absorb(products, scale, tl.load(at + KV_HEADS * WIDTH), peak, mass, total)

    mean, log_mass = softmax.finish(peak, mass, total)
    out_row = (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + split
    tl.store(out + out_row[:, None] * WIDTH + dims, mean, inside[:, None])
    if log_masses is not None:
        tl.store(log_masses + out_row, log_mass, inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    splits: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row = tl.program_id(0)
    split, dims = tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    part = row * splits + split
    log_mass = tl.load(log_masses + part, split < splits, float("-inf"))
    weights = tl.exp2(log_mass - tl.max(log_mass))
    means = tl.load(parts + part[:, None] * WIDTH + dims[None, :], (split < splits)[:, None], 0.0)
    tl.store(out + row * WIDTH + dims, tl.sum(means * weights[:, None], 0) / tl.sum(weights))


def largest_tile(layer: AttentionLayer) -> int:
    """The most tokens whose queries one program can hold, with all the heads that share a key head."""
    rows = min(64, 16384 // layer.width)
    return max(1, rows * layer.key_heads // layer.query_heads)


def _choose_launch(queries: Tensor, rows: int, programs: int, is_decode: bool) -> _Launch:
    """For `programs` before any split, each of which holds `rows` of queries."""
    width = queries.shape[2]
    keys, warps = max(16, min(64, 8192 // width)), min(8, max(2, rows // 16) * max(1, width // 128))
    is_tuned = gpu_generation(queries.device) == 9 and queries.itemsize == 2 and width <= 128
    # Finding a page takes stages of its own. With five, its keys load while those before are in use.
    if is_tuned and width == 128 and not is_decode:
        return _Launch(1, 32, warps, 5)
    if not is_decode:
        return _Launch(1, keys, warps, 2 if width > 128 else 3)
    if is_tuned:
        if programs > HOPPER_MULTIPROCESSORS:
            return _Launch(1, keys, warps, 5)
        return _Launch(min(MAX_SPLITS, HOPPER_MULTIPROCESSORS // programs), 128, 4, 5)
    return _Launch(min(MAX_SPLITS, triton.cdiv(256, programs)), keys, warps, 2 if width > 128 else 5)


def attend(
    layer: AttentionLayer,
    queries: Tensor,
    sinks: Tensor | None,
    positions: Tensor,
    offsets: Tensor,
    entries: Tensor,
    addresses: Tensor,
    *,
    page_size: int,
    tile: int,
    is_decode: bool,
    lookahead: Tensor | None = None,
) -> Tensor:
    """`lookahead` is how many later tokens each one sees, as within some models' images."""
    tokens, heads, width = queries.shape
    queries, kv_heads = softmax.with_packed_heads(queries), layer.key_heads
    group, tiles = heads // kv_heads, triton.cdiv(tokens, tile)
    rows = max(16, 1 << (tile * group - 1).bit_length())
    splits, keys, warps, stages = _choose_launch(queries, rows, kv_heads * tiles, is_decode)
    out = queries.new_empty(tokens, heads, width)
    parts, log_masses = out, None
    if splits > 1:
        parts = queries.new_empty(tokens, heads, splits, width, dtype=torch.float32)
        log_masses = queries.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[(kv_heads, tiles, splits)](
        *(queries, positions, lookahead, offsets, entries, addresses, sinks, parts, log_masses),
        *(layer.cache_index, tokens, queries.stride(0), layer.scale),
        *(kv_heads, group, width, page_size, tile, rows, keys, layer.window, layer.softcap, not is_decode),
        num_warps=warps,
        num_stages=stages,
        **early_launch(out),
    )
    if log_masses is not None:
        _merge[(tokens * heads,)](
            parts, log_masses, out, splits, width, MAX_SPLITS, num_warps=1, **early_launch(out)
        )
    return out
