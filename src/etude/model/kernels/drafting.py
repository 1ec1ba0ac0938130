"""The kernel for `sampler.embedded.drafts.Drafts.propose`, which takes a dozen launches for each draft."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["width", "last_position"])
def _propose(
    text: tl.tensor,
    slots: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    ngrams: tl.tensor,
    out_ids: tl.tensor,
    out_positions: tl.tensor,
    out_slots: tl.tensor,
    out_seeds: tl.tensor,
    width: int,
    last_position: int,
    CONTEXT: tl.constexpr,
    MAX_GAIN: tl.constexpr,
    NGRAMS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    TOKEN_BITS: tl.constexpr,
    PLACE_BITS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    state += 4 * sequence
    position, seed, group, gained = tl.load(state), tl.load(state + 1), tl.load(state + 2), tl.load(state + 3)
    lags, kinds = tl.arange(0, CONTEXT), tl.arange(0, NGRAMS)
    last = text + sequence * (CONTEXT + MAX_GAIN) + gained + (CONTEXT - 1)
    token, recent = tl.load(last), tl.load(last - lags)
    in_suffix = lags[None, :] < tl.load(ngrams + kinds)[:, None]
    suffix_weights = tl.where(in_suffix, tl.load(weights + lags)[None, :], 0)
    salts = group * tl.load(ngrams + NGRAMS + kinds) + tl.load(ngrams + 2 * NGRAMS + kinds)
    ranks = (NGRAMS - kinds).to(tl.int64) << TOKEN_BITS
    for row in range(width):
        at, ahead = sequence * width + row, gained + row
        tl.store(out_ids + at, token)
        tl.store(out_positions + at, tl.minimum(position + ahead, last_position))
        tl.store(out_slots + at, tl.load(slots + sequence * MAX_GAIN + ahead))
        tl.store(out_seeds + at, seed + ahead)
        keys = (tl.sum(suffix_weights * recent[None, :], 1) + salts) & ((1 << KEY_BITS) - 1)
        entries = tl.load(table + (keys >> (KEY_BITS - PLACE_BITS)))
        found = tl.where(entries >> TOKEN_BITS == keys, ranks | (entries & ((1 << TOKEN_BITS) - 1)), 0)
        token = tl.max(found, 0) & ((1 << TOKEN_BITS) - 1)
        older = tl.sum(tl.where(lags[:, None] == lags[None, :] + 1, recent[None, :], 0), 1)
        recent = tl.where(lags == 0, token, older)


def propose(
    text: Tensor,
    slots: Tensor,
    state: Tensor,
    table: Tensor,
    weights: Tensor,
    ngrams: Tensor,
    width: int,
    last_position: int,
    *bits: int,
) -> list[Tensor]:
    """The ids, positions, slots and seeds of a pass. `bits` are those of a key, a token and a place."""
    rows = [torch.empty(len(text) * width, dtype=torch.int64, device=text.device) for _ in range(4)]
    _propose[(len(text),)](
        *(text, slots, state, table, weights, ngrams, *rows, width, last_position),
        *(len(weights), slots.shape[1], ngrams.shape[1], *bits),
        num_warps=1,
    )
    return rows
