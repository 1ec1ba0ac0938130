"""Lays out a pass's drafts and accepts them, on the device, so that passes can run back to back.

A sequence has `width` rows in a pass: its last token and the drafts after it. Each row draws a token with
the seed of its position. A row's draw counts if every draft up to that row equals the draw before it, so
the tokens are those that one row a pass would give. The rows that do not count leave keys and values
beyond the sequence's end, where nothing reads them before they are written again.

The host reads a round's tokens while its last passes are still running. What those gain stays on the
device, and begins the next round.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.model.device import download, upload
from etude.sampler.embedded.base import PASSES_AHEAD, Sequence
from etude.sampler.embedded.drafter import (
    CONTEXT,
    KEY_BITS,
    PLACE_BITS,
    TOKEN_BITS,
    Drafter,
    group_key,
    with_context,
)

MAX_WIDTH = 8
MAX_PASSES = 4  # in a round
MAX_GAIN = MAX_WIDTH * (PASSES_AHEAD + MAX_PASSES)
MAX_ROWS = 1024  # in a pass


class Rows(NamedTuple):
    ids: Tensor
    positions: Tensor
    slots: Tensor
    seeds: Tensor


class Gain(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    rows: list[int]  # that drew each token, counted from the sequence's first in its pass


class Drafts:
    """Its buffers stay where they are, which is what a graph needs."""

    def __init__(self, drafter: Drafter, max_context: int, use_kernel: bool) -> None:
        self._drafter = drafter
        self._last_position = max_context - 1
        self._use_kernel = use_kernel

        def buffer(columns: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return drafter.table.new_zeros(MAX_ROWS // 2, columns, dtype=dtype)

        self._text = buffer(CONTEXT + MAX_GAIN)  # the last tokens that the host knows, then those gained
        self._slots = buffer(MAX_GAIN)
        self._state = buffer(4)  # the first position and seed, the group, and the tokens gained
        self._logprobs, self._rows = buffer(MAX_GAIN, torch.float32), buffer(MAX_GAIN)

    def clear(self) -> None:
        """Every row is then padding, which writes to the scratch page."""
        self._slots.zero_()
        self._state.zero_()

    def load(self, sequences: list[Sequence], slots: NDArray[np.int64], width: int) -> None:
        """`slots` is the plan's: for each pass, those of its rows if all earlier drafts are accepted."""
        count, device = len(sequences), self._text.device
        known = [
            [
                *with_context(one.tokens, len(one.tokens), len(one.tokens)),
                *(one.computed, one.next_seed, group_key(one)),
                *(one.ahead_with_drafts or (0, MAX_GAIN)),  # else as if it had taken all of some row's tokens
            ]
            for one in sequences
        ]
        packed = upload(np.hstack([known, *(of_pass.reshape(count, -1) for of_pass in slots)]), device)
        context, state, row, taken, own_slots = packed.split([CONTEXT, 3, 1, 1, slots.size // count], 1)
        gained = (self._state[row, 3] - taken).clamp(0, PASSES_AHEAD * width)
        columns = (taken + torch.arange(MAX_GAIN, device=device)).clamp(max=MAX_GAIN - 1)
        for buffer in (self._text[:, CONTEXT:], self._logprobs, self._rows):
            buffer[:count] = buffer[row, columns]
        self.clear()
        self._text[:count, :CONTEXT] = context
        self._state[:count] = torch.cat([state, gained], 1)
        self._slots[:count, : own_slots.shape[1]] = own_slots

    def propose(self, sequences: int, width: int) -> Rows:
        text, slots, state, drafter = self._text[:sequences], self._slots, self._state, self._drafter
        if self._use_kernel:
            from etude.model.kernels.drafting import propose

            tables = drafter.table, drafter.weights, drafter.ngrams
            bits = KEY_BITS, TOKEN_BITS, PLACE_BITS
            return Rows(*propose(text, slots, state, *tables, width, self._last_position, *bits))
        positions, seeds, groups, gained = state[:sequences].T[:, :, None]
        ids = text.gather(1, gained + torch.arange(CONTEXT, device=text.device))
        for _ in range(width - 1):
            ids = torch.column_stack([ids, drafter.guess(ids[:, -CONTEXT:], groups[:, 0])])
        ahead = gained + torch.arange(width, device=text.device)
        # A row past the reply's end is wasted, but must not run off a table of positions.
        positions = (positions + ahead).clamp(max=self._last_position)
        parts = ids[:, -width:], positions, slots[:sequences].gather(1, ahead), seeds + ahead
        return Rows(*(part.flatten() for part in parts))

    def accept(self, ids: Tensor, drawn: Tensor, logprobs: Tensor, width: int) -> None:
        ids, drawn, logprobs = (part.view(-1, width) for part in (ids, drawn, logprobs))
        sequences, rows = len(ids), torch.arange(width, device=ids.device)
        gained = self._state[:sequences, 3]
        ahead = gained[:, None] + rows
        self._text[:sequences].scatter_(1, ahead + CONTEXT, drawn)
        self._logprobs[:sequences].scatter_(1, ahead, logprobs)
        self._rows[:sequences].scatter_(1, ahead, rows.expand_as(ahead))
        gained += 1 + (ids[:, 1:] == drawn[:, :-1]).cumprod(1).sum(1)

    def read(self, sequences: int) -> Callable[[], list[Gain]]:
        """What has been gained by the passes that are queued so far."""
        buffers = (self._state, self._text, self._logprobs, self._rows)
        wait = download(*(buffer[:sequences] for buffer in buffers))

        def gains() -> list[Gain]:
            state, text, logprobs, rows = (part.numpy() for part in wait())
            return [
                Gain(*(part[:count].tolist() for part in parts))
                for count, *parts in zip(state[:, 3].tolist(), text[:, CONTEXT:], logprobs, rows, strict=True)
            ]

        return gains
