"""The gated delta rule of `model.delta_net`, a token at a time, with each head's state in registers.

A program owns some columns of one head's state through one segment. It computes in float32 and uses no
tensor cores, so prefill, decoding and learning round alike. The backward pass stores no states: one sweep
from the leaves carries the state's gradient, and one from the roots computes the states again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.model.architecture import RecurrentLayer
from etude.model.delta_net import Segment

_COLUMNS = 16
_WARPS = 1  # with more, every token's sums would go through shared memory


@triton.jit
def _locate(
    segments: tl.tensor,
    first: int,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's segment, its head, its block of columns, and those columns' place in a state."""
    block = tl.program_id(0) % (V // COLUMNS)
    head = tl.program_id(0) // (V // COLUMNS) % HEADS
    segment = segments + (first + tl.program_id(0) // (V // COLUMNS * HEADS)) * 4
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    in_state = (head * K + tl.arange(0, K)[:, None]) * V + columns[None, :]
    source, target = tl.load(segment + 2).to(tl.int64), tl.load(segment + 3).to(tl.int64)
    return tl.load(segment).to(tl.int64), tl.load(segment + 1), source, target, head, block, columns, in_state


@triton.jit
def _load_state(in_first_slot: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A sequence starts from zeros."""
    return tl.load(in_first_slot + slot * SIZE, tl.full(in_first_slot.shape, 0, tl.int64) <= slot, 0.0)


@triton.jit
def _load_token(
    queries_keys: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    at = queries_keys + (token * 2 * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + tl.arange(0, K)[:, None]
    decay, beta = tl.exp(tl.load(log_decays + token * HEADS + head)), tl.load(betas + token * HEADS + head)
    return tl.load(at).to(tl.float32), tl.load(at + KEY_HEADS * K).to(tl.float32), decay, beta.to(tl.float32)


@triton.jit(do_not_specialize=["layer", "first"])
def _forward(
    queries_keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    segments: tl.tensor,
    states: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    errors: tl.tensor,
    layer: int,
    first: int,
    value_stride: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, length, source, target, head, _, columns, in_state = _locate(segments, first, HEADS, K, V, COLUMNS)
    if addresses is not None:
        pool = tl.multiple_of(tl.load(addresses + layer).to(tl.pointer_type(tl.float32)), 16)
    else:
        pool = states
    if length > 0:
        state = _load_state(pool + in_state, source, HEADS * K * V)
        for step in range(length):
            token = start + step
            query, key, decay, beta = _load_token(
                queries_keys, log_decays, betas, token, head, KEY_HEADS, HEADS, K
            )
            value = tl.load(values + token * value_stride + head * V + columns).to(tl.float32)
            state *= decay
            error = value - tl.sum(state * key, 0)
            state += key * (beta * error)[None, :]
            at = (token * HEADS + head) * V + columns
            tl.store(out + at, tl.sum(state * query, 0) * K**-0.5)
            if errors is not None:
                tl.store(errors + at, error)
        tl.store(pool + target * (HEADS * K * V) + in_state, state)


@triton.jit(do_not_specialize=["first"])
def _sweep_up(
    queries_keys: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    segments: tl.tensor,
    errors: tl.tensor,
    d_out: tl.tensor,
    d_values: tl.tensor,
    d_keys: tl.tensor,
    d_betas: tl.tensor,
    d_states: tl.tensor,
    first: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Finds the gradients that depend on the state's gradient, and adds what is left to the parent's."""
    start, length, source, target, head, block, columns, in_state = _locate(
        segments, first, HEADS, K, V, COLUMNS
    )
    d_state = tl.load(d_states + target * (HEADS * K * V) + in_state)
    for step in range(length):
        token = start + length - 1 - step
        query, key, decay, beta = _load_token(
            queries_keys, log_decays, betas, token, head, KEY_HEADS, HEADS, K
        )
        at, part = (token * HEADS + head) * V + columns, (token * HEADS + head) * (V // COLUMNS) + block
        error = tl.load(errors + at)
        d_state += query * (tl.load(d_out + at).to(tl.float32) * K**-0.5)[None, :]
        d_correction = tl.sum(d_state * key, 0)
        tl.store(d_keys + part * K + tl.arange(0, K), tl.sum(d_state * (beta * error)[None, :], 1))
        tl.store(d_betas + part, tl.sum(d_correction * error))
        tl.store(d_values + at, beta * d_correction)
        d_state = (d_state - key * (beta * d_correction)[None, :]) * decay
    if source >= 0:
        tl.atomic_add(d_states + source * (HEADS * K * V) + in_state, d_state, sem="relaxed")


@triton.jit(do_not_specialize=["first"])
def _sweep_down(
    queries_keys: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    segments: tl.tensor,
    errors: tl.tensor,
    d_out: tl.tensor,
    d_values: tl.tensor,
    d_keys: tl.tensor,
    d_queries: tl.tensor,
    states: tl.tensor,
    first: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Finds the gradients that depend on the state itself."""
    start, length, source, target, head, block, columns, in_state = _locate(
        segments, first, HEADS, K, V, COLUMNS
    )
    state = _load_state(states + in_state, source, HEADS * K * V)
    for step in range(length):
        token = start + step
        _, key, decay, beta = _load_token(queries_keys, log_decays, betas, token, head, KEY_HEADS, HEADS, K)
        at = (token * HEADS + head) * V + columns
        part = ((token * HEADS + head) * (V // COLUMNS) + block) * K + tl.arange(0, K)
        error, d_value, d_output = tl.load(errors + at), tl.load(d_values + at), tl.load(d_out + at)
        state *= decay
        tl.store(d_keys + part, -tl.sum(state * d_value[None, :], 1))
        state += key * (beta * error)[None, :]
        tl.store(d_queries + part, tl.sum(state * (d_output.to(tl.float32) * K**-0.5)[None, :], 1))
    tl.store(states + target * (HEADS * K * V) + in_state, state)


def _shape(layer: RecurrentLayer) -> tuple[int, tuple[int, ...]]:
    """The programs for one segment, and the kernels' constants."""
    columns = min(_COLUMNS, layer.value_width)
    constants = (layer.key_heads, layer.value_heads, layer.key_width, layer.value_width, columns)
    return layer.value_heads * layer.value_width // columns, constants


def advance_states(
    layer: RecurrentLayer,
    queries_keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    segments: Tensor,
    addresses: Tensor,
) -> Tensor:
    """For the sampler, whose states are at `addresses[layer.index]`. Rows in no segment are zero."""
    programs, constants = _shape(layer)
    out = values.new_zeros(values.shape)
    _forward[(len(segments) * programs,)](
        *(
            queries_keys,
            values,
            log_decays.contiguous(),
            betas.contiguous(),
            segments,
            None,
            addresses,
            out,
            None,
        ),
        *(layer.index, 0, values.stride(0), *constants),
        num_warps=_WARPS,
    )
    return out


# The segments, the ranges of them that have one depth, each token's subtree's end, and one segment whose
# last state is wanted.
TreeSegments = tuple[Tensor, list[range], Tensor, Segment]


class _TreeDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries_keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        betas: Tensor,
        first: Tensor,
        layer: RecurrentLayer,
        tree: TreeSegments,
    ) -> tuple[Tensor, Tensor]:
        segments, levels, _, wanted = ctx.tree = tree
        programs, constants = ctx.shape = _shape(layer)
        states = first.new_empty(len(segments) + 1, *first.shape)
        states[-1] = first
        out = values.new_empty(values.shape)
        errors = log_decays.new_empty(values.shape) if any(ctx.needs_input_grad) else None
        tensors = (queries_keys, values, log_decays, betas, segments, states, None, out, errors)
        for level in levels:
            _forward[(len(level) * programs,)](
                *tensors, 0, level.start, values.stride(0), *constants, num_warps=_WARPS
            )
        last = states[wanted.target].clone()
        ctx.save_for_backward(queries_keys, values, log_decays, betas, errors, first, last)
        return out, last

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        queries_keys, values, log_decays, betas, errors, first, last = ctx.saved_tensors
        (segments, levels, subtree_end, wanted), (programs, constants) = ctx.tree, ctx.shape
        (tokens, heads, _), (key_heads, _, key_width, _, _) = values.shape, constants
        # Each block of columns leaves its own part of a sum: the queries', then the keys' from each sweep.
        parts = errors.new_empty(3, tokens, heads, programs // heads, key_width)
        d_values, d_betas = torch.empty_like(errors), errors.new_empty(parts.shape[1:4])
        states = first.new_zeros(len(segments) + 1, *first.shape)
        states[wanted.target] = d_last
        tensors = (queries_keys, log_decays, betas, segments, errors, d_out.contiguous(), d_values)
        for level in reversed(levels):
            _sweep_up[(len(level) * programs,)](
                *tensors, parts[1], d_betas, states, level.start, *constants, num_warps=_WARPS
            )
        d_first = states[-1].clone()
        states[-1] = first
        for level in levels:
            _sweep_down[(len(level) * programs,)](
                *tensors, parts[2], parts[0], states, level.start, *constants, num_warps=_WARPS
            )
        d_queries, d_keys = (
            parts[0].sum(2).unflatten(1, (key_heads, -1)),
            parts[1:].view(2, tokens, key_heads, -1, key_width).sum((0, 3)),
        )
        # Scaling a state scales every output below it, less what later values wrote. So a log-decay's
        # gradient is the sum of `output . d_output - value . d_value` over its token's subtree.
        own = (d_queries * queries_keys[:, :key_heads, None]).sum(3).flatten(1) - (d_values * values).sum(2)
        own[wanted.start + wanted.length - 1] += (last * d_last).sum((1, 2))  # that state is an output too
        sums = torch.nn.functional.pad(own.T.double().contiguous().cumsum(1), (1, 0))
        d_log_decays = (sums[:, subtree_end] - sums[:, :-1]).T.float()
        d_queries_keys = torch.cat([d_queries.sum(2), d_keys], 1)
        return d_queries_keys, d_values, d_log_decays, d_betas.sum(2), d_first, None, None


def tree_delta_rule(
    layer: RecurrentLayer,
    queries_keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    first: Tensor,
    tree: TreeSegments,
) -> tuple[Tensor, Tensor]:
    """The outputs, and the wanted state. `first` is the state that the roots start from."""
    out, last = _TreeDeltaRule.apply(
        queries_keys, values, log_decays.contiguous(), betas.contiguous(), first, layer, tree
    )
    return out, last
