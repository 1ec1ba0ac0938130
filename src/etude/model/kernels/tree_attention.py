"""Attention over a prefix tree, forward and backward: `q` sees `k` when `k <= q < subtree_end[k]`.

Keys count from the tree's root. The queries are its last tokens, after `prefix` that only have keys.
With `lookahead`, a query also sees that many of the tokens after it, as within some models' images.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from etude.model.architecture import AttentionLayer
from etude.model.device import upload
from etude.model.kernels import softmax
from etude.model.kernels.tree_tiles import PADDING, Tiles, TreeLayout, choose_tiles, key_items, query_lists

_UNSPECIALIZED = ["tokens", "prefix"]


@triton.jit
def _store_rows(
    head: tl.tensor, rows: tl.tensor, stride: int, count: int, data: tl.tensor, WIDTH: tl.constexpr
) -> None:
    at = rows.to(tl.int64)[:, None] * stride + tl.arange(0, WIDTH)[None, :]
    tl.store(head + at, data, (rows < count)[:, None])


@triton.jit
def _hide(
    scores: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    lookahead: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    last_seen = query if lookahead is None else query + tl.load(lookahead + query)
    visible = (key <= last_seen) & (query < tl.load(ends + key))
    if WINDOW is not None:
        visible &= tl.load(positions + query) - tl.load(positions + key) < WINDOW
    return tl.where(visible, scores, float("-inf"))


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _forward(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    ends: tl.tensor,
    positions: tl.tensor,
    lookahead: tl.tensor,
    offsets: tl.tensor,
    key_blocks: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    tokens: int,
    prefix: int,
    padded_tokens: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # The last queries see the most keys, so they start first.
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    rows = block * QUERIES + tl.arange(0, QUERIES)
    query = queries.load([block * QUERIES, head * WIDTH])
    peak, mass, total = softmax.begin(QUERIES, WIDTH)
    if sinks is not None:
        peak, mass = softmax.begin_with_sink(tl.load(sinks + head), True, peak, mass)
    for MASKED in tl.static_range(2):
        for index in range(tl.load(offsets + 2 * block + MASKED), tl.load(offsets + 2 * block + MASKED + 1)):
            start = tl.multiple_of(tl.load(key_blocks + index) * KEYS, KEYS)
            key, value = (
                keys.load([start, head // GROUP * WIDTH]),
                values.load([start, head // GROUP * WIDTH]),
            )
            columns = start + tl.arange(0, KEYS)
            products = softmax.cap(tl.dot(query, tl.trans(key)), scale, SOFTCAP)
            if MASKED:
                products = _hide(
                    products, prefix + rows[:, None], columns[None, :], ends, positions, lookahead, WINDOW
                )
            peak, mass, total = softmax.absorb(products, scale, value, peak, mass, total)
    mean, log_mass = softmax.finish(peak, mass, total)
    _store_rows(out + head * WIDTH, rows, HEADS * WIDTH, tokens, mean, WIDTH)
    tl.store(log_masses + head * padded_tokens + rows, log_mass)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _query_gradient(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    ends: tl.tensor,
    positions: tl.tensor,
    lookahead: tl.tensor,
    offsets: tl.tensor,
    key_blocks: tl.tensor,
    out: tl.tensor_descriptor,
    d_out: tl.tensor_descriptor,
    log_masses: tl.tensor,
    deltas: tl.tensor,
    d_queries: tl.tensor,
    tokens: int,
    prefix: int,
    padded_tokens: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Also leaves each row's `out . d_out` in `deltas`, for `_key_value_gradient`."""
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    rows = block * QUERIES + tl.arange(0, QUERIES)
    query = queries.load([block * QUERIES, head * WIDTH])
    mean, d_mean = out.load([block * QUERIES, head * WIDTH]), d_out.load([block * QUERIES, head * WIDTH])
    delta = tl.sum(mean.to(tl.float32) * d_mean.to(tl.float32), 1)
    tl.store(deltas + head * padded_tokens + rows, delta)
    log_mass = tl.load(log_masses + head * padded_tokens + rows)
    d_query = tl.zeros([QUERIES, WIDTH], tl.float32)
    for MASKED in tl.static_range(2):
        for index in range(tl.load(offsets + 2 * block + MASKED), tl.load(offsets + 2 * block + MASKED + 1)):
            start = tl.multiple_of(tl.load(key_blocks + index) * KEYS, KEYS)
            key, value = (
                keys.load([start, head // GROUP * WIDTH]),
                values.load([start, head // GROUP * WIDTH]),
            )
            columns = start + tl.arange(0, KEYS)
            scores = softmax.scores(tl.dot(query, tl.trans(key)), scale, SOFTCAP)
            d_weights = tl.dot(d_mean, tl.trans(value))
            logs = scores - log_mass[:, None]
            if MASKED:
                logs = _hide(
                    logs, prefix + rows[:, None], columns[None, :], ends, positions, lookahead, WINDOW
                )
            d_scores = softmax.through_cap(tl.exp2(logs) * (d_weights - delta[:, None]), scores, SOFTCAP)
            d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
    _store_rows(d_queries + head * WIDTH, rows, HEADS * WIDTH, tokens, d_query * scale, WIDTH)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _key_value_gradient(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    ends: tl.tensor,
    positions: tl.tensor,
    lookahead: tl.tensor,
    items: tl.tensor,
    d_out: tl.tensor_descriptor,
    log_masses: tl.tensor,
    deltas: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    parts: tl.tensor,
    tokens: int,
    prefix: int,
    padded_tokens: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`items` is as `key_items` gives it."""
    kv_head, item = tl.program_id(0), items + tl.program_id(1) * 6
    block, part = tl.load(item), tl.load(item + 1)
    first, first_whole = tl.load(item + 2), tl.load(item + 3)
    wholes, blocks = tl.load(item + 4), tl.load(item + 5)
    columns, count = block * KEYS + tl.arange(0, KEYS), prefix + tokens
    key, value = keys.load([block * KEYS, kv_head * WIDTH]), values.load([block * KEYS, kv_head * WIDTH])
    d_key = tl.zeros([KEYS, WIDTH], tl.float32)
    d_value = tl.zeros([KEYS, WIDTH], tl.float32)
    for MASKED in tl.static_range(2):
        for turn in range((blocks - wholes if MASKED else wholes) * GROUP):
            head, query_block = (
                kv_head * GROUP + turn % GROUP,
                (first if MASKED else first_whole) + turn // GROUP,
            )
            if MASKED:
                query_block += tl.where(query_block >= first_whole, wholes, 0)
            rows = query_block * QUERIES + tl.arange(0, QUERIES)
            query = queries.load([query_block * QUERIES, head * WIDTH])
            d_mean = d_out.load([query_block * QUERIES, head * WIDTH])
            log_mass = tl.load(log_masses + head * padded_tokens + rows)
            delta = tl.load(deltas + head * padded_tokens + rows)
            scores = softmax.scores(tl.dot(key, tl.trans(query)), scale, SOFTCAP)
            logs = scores - log_mass[None, :]
            if MASKED:
                logs = _hide(
                    logs, prefix + rows[None, :], columns[:, None], ends, positions, lookahead, WINDOW
                )
            weights = tl.exp2(logs)
            d_value = tl.dot(weights.to(d_mean.dtype), d_mean, d_value)
            d_scores = weights * (tl.dot(value, tl.trans(d_mean)) - delta[None, :])
            d_key = tl.dot(softmax.through_cap(d_scores, scores, SOFTCAP).to(query.dtype), query, d_key)
    if part < 0:
        _store_rows(d_keys + kv_head * WIDTH, columns, HEADS // GROUP * WIDTH, count, d_key * scale, WIDTH)
        _store_rows(d_values + kv_head * WIDTH, columns, HEADS // GROUP * WIDTH, count, d_value, WIDTH)
    else:
        in_part = parts + (part.to(tl.int64) * 2 * KEYS * (HEADS // GROUP) + kv_head) * WIDTH
        _store_rows(in_part, tl.arange(0, KEYS), HEADS // GROUP * WIDTH, KEYS, d_key * scale, WIDTH)
        _store_rows(in_part, KEYS + tl.arange(0, KEYS), HEADS // GROUP * WIDTH, 2 * KEYS, d_value, WIDTH)


def _in_blocks(rows: int, *tensors: Tensor) -> list[TensorDescriptor]:
    """Hopper copies such blocks of one head without using registers. Rows past the end read as zeros."""
    return [
        TensorDescriptor(
            heads, [len(heads), heads.shape[1] * heads.shape[2]], [heads.stride(0), 1], [rows, heads.shape[2]]
        )
        for heads in tensors
    ]


def _aligned(heads: Tensor) -> Tensor:
    heads = softmax.with_packed_heads(heads)
    if heads.data_ptr() % 16 or heads.stride(0) * heads.itemsize % 16:
        return heads.clone(memory_format=torch.contiguous_format)
    return heads


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        layer: AttentionLayer,
        tree: "TreeAttention",
    ) -> Tensor:
        (tokens, heads, width), tiles = queries.shape, tree.tiles[0]
        out = queries.new_empty(queries.shape)
        log_masses = queries.new_zeros(heads, tokens + -tokens % PADDING, dtype=torch.float32)
        sizes = (heads, heads // layer.key_heads, width, layer.window, layer.softcap)
        ctx.constants, ctx.tree = (tokens, len(keys) - tokens, log_masses.shape[1], layer.scale, *sizes), tree
        inputs = (*_in_blocks(tiles.queries, queries), *_in_blocks(tiles.keys, keys, values))
        _forward[heads, triton.cdiv(tokens, tiles.queries)](
            *inputs, *tree.by_queries(tiles), sinks, out, log_masses, *ctx.constants, **tiles.options
        )
        ctx.save_for_backward(queries, keys, values, sinks, out, log_masses)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, sinks, out, log_masses = ctx.saved_tensors
        (tokens, heads, _), d_out = out.shape, _aligned(d_out)
        deltas, d_queries = torch.zeros_like(log_masses), torch.empty_like(out)

        tiles = ctx.tree.tiles[1]
        query_blocks, *out_blocks = _in_blocks(tiles.queries, queries, out, d_out)
        inputs = (
            query_blocks,
            *_in_blocks(tiles.keys, keys, values),
            *ctx.tree.by_queries(tiles),
            *out_blocks,
        )
        _query_gradient[heads, triton.cdiv(tokens, tiles.queries)](
            *inputs, log_masses, deltas, d_queries, *ctx.constants, **tiles.options
        )

        tiles = ctx.tree.tiles[2]
        *nodes, items, split_blocks, owners = ctx.tree.by_keys(tiles)
        block_shape = (tiles.keys, *keys.shape[1:])
        d_blocks = out.new_empty(2, triton.cdiv(len(keys), tiles.keys), *block_shape)
        parts = log_masses.new_empty(max(1, len(owners)), 2, *block_shape)
        query_blocks, d_out_blocks = _in_blocks(tiles.queries, queries, d_out)
        inputs = (query_blocks, *_in_blocks(tiles.keys, keys, values), *nodes, items, d_out_blocks)
        _key_value_gradient[keys.shape[1], len(items)](
            *inputs, log_masses, deltas, *d_blocks, parts, *ctx.constants, **tiles.options
        )
        if len(owners):
            sums = parts.new_zeros(len(split_blocks), 2, *block_shape).index_add_(0, owners, parts)
            d_blocks[:, split_blocks] = sums.transpose(0, 1).to(out.dtype)
        d_keys, d_values = d_blocks.flatten(1, 2)[:, : len(keys)]
        d_sinks = None
        if sinks is not None:  # a sink is a key whose value is zero
            shares = (sinks.float()[:, None] * softmax.LOG2_E.value - log_masses[:, :tokens]).exp2()
            d_sinks = -(shares * deltas[:, :tokens]).sum(1)
        return d_queries, d_keys, d_values, d_sinks, None, None


class TreeAttention:
    """Works out, once for all layers of one kind, which tiles of the tree's scores are visible."""

    def __init__(
        self,
        subtree_end: NDArray[np.int64],
        positions: NDArray[np.int64],
        layer: AttentionLayer,
        like: Tensor,
        lookahead: NDArray[np.int64] | None = None,
    ) -> None:
        """The arrays describe the keys. The last of those are the tokens of the queries, `like`."""
        self.tiles = choose_tiles(like, float(positions[-len(like) :].mean()))
        self._device = like.device
        ends, positions = np.pad(subtree_end, (0, PADDING)), np.pad(positions, (0, PADDING), "edge")
        ahead = np.zeros_like(ends) if lookahead is None else np.pad(lookahead, (0, PADDING))
        self._tree = TreeLayout(ends, positions, ahead, len(subtree_end) - len(like), layer.window)
        self._nodes = (*self._upload(ends, positions), None if lookahead is None else self._upload(ahead)[0])
        self._by_queries: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        self._by_keys: tuple[Tensor, ...] = ()

    def __call__(
        self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        out: Tensor = _Attend.apply(*map(_aligned, (queries, keys, values)), sinks, layer, self)
        return out

    def by_queries(self, tiles: Tiles) -> tuple[Tensor | None, ...]:
        if (shape := (tiles.queries, tiles.keys)) not in self._by_queries:
            self._by_queries[shape] = self._upload(*query_lists(tiles, self._tree))
        return *self._nodes, *self._by_queries[shape]

    def by_keys(self, tiles: Tiles) -> tuple[Tensor | None, ...]:
        self._by_keys = self._by_keys or self._upload(*key_items(tiles, self._tree))
        return *self._nodes, *self._by_keys

    def _upload(self, *arrays: NDArray[Any]) -> tuple[Tensor, ...]:
        return tuple(upload(array.astype(np.int32, order="C"), self._device) for array in arrays)
