"""Lays out a pass's attention as tiles of tokens, each with the pages that it reads.

A page that neighbouring sequences share is listed once for the tile, so a group reads its prompt once.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from etude.model.image_inputs import FlatBatch, flat_batch, shift_at
from etude.sampler.embedded.base import Sequence
from etude.sampler.embedded.drafts import Drafts, Gain
from etude.sampler.embedded.pages import SCRATCH_PAGE
from etude.sampler.embedded.scheduler import Span


@dataclass(frozen=True)
class Plan:
    """Tile `t` holds tokens `t * tile` onwards, and reads `entries[offsets[t]:offsets[t + 1]]`."""

    tile: int
    positions: NDArray[np.int64]  # of each token in its sequence
    slots: NDArray[np.int64]  # [steps, tokens]: where each token's key and value go
    offsets: NDArray[np.int32]
    entries: NDArray[np.int32]  # page, its first position, and the range of tokens that see it


def make_plan(
    spans: list[Span],
    page_size: int,
    tile: int,
    steps: int = 1,
    window: int | None = None,
    lookahead: NDArray[np.int64] | None = None,
) -> Plan:
    """With `steps`, the plan also holds while each span moves on by up to its length between steps.

    `lookahead` is how many later tokens each one sees.
    """
    lengths = np.array([span.stop - span.start for span in spans])
    owner = np.repeat(np.arange(len(spans)), lengths)
    tokens = np.arange(len(owner))
    positions = span_positions(spans)

    ahead = positions + np.arange(steps)[:, None] * lengths[owner]
    # What is computed past a reply's end goes to the scratch page.
    columns = max(ahead[-1].max() // page_size + 1, *(len(span.sequence.pages) for span in spans))
    tables = np.full((len(spans), columns), SCRATCH_PAGE, np.int32)
    for table, span in zip(tables, spans, strict=True):
        table[: len(span.sequence.pages)] = span.sequence.pages
    slots = tables[owner, ahead // page_size].astype(np.int64) * page_size + ahead % page_size

    # A piece is the part of one span that falls in one tile.
    first = np.flatnonzero((tokens % tile == 0) | (np.diff(owner, prepend=-1) != 0))
    stop = np.append(first[1:], len(tokens))
    last_seen = ahead[-1] if lookahead is None else ahead[-1] + lookahead
    reached = np.arange(tables.shape[1]) * page_size <= last_seen[stop - 1, None]
    if window:
        reached &= np.arange(1, tables.shape[1] + 1) * page_size > positions[first, None] - window + 1
    pages = np.where(reached, tables[owner[first]], -1)
    fresh = np.ones(pages.shape, bool)
    fresh[1:] = (pages[1:] != pages[:-1]) | (first[1:, None] % tile == 0)
    # The readers of a page end where the next piece with another page in that column begins.
    begins = np.where(fresh, first[:, None], len(tokens))
    ends = np.full(pages.shape, len(tokens))
    ends[:-1] = np.minimum.accumulate(begins[:0:-1])[::-1]

    piece, column = np.nonzero(fresh & reached)
    entries = np.stack([pages[piece, column], column * page_size, first[piece], ends[piece, column]], 1)
    offsets = np.searchsorted(first[piece], np.arange(0, len(tokens) + tile, tile))
    return Plan(tile, positions, slots, offsets.astype(np.int32), entries.astype(np.int32))


# For each sequence, its new tokens and their log-probabilities.
Sampled = list[tuple[list[int], list[float]]]


class ModelRunner(Protocol):
    @property
    def uses_graphs(self) -> bool: ...

    def prefill(self, spans: list[Span]) -> Callable[[], Sampled]:
        """Starts to cache the spans. Its result waits for a token of each sequence that they complete.

        It may mark those sequences as `ahead`, and then `decode` can go on from there with no wait.
        """

    def decode(self, spans: list[Span], steps: int) -> Sampled:
        """Samples up to `steps` tokens for each sequence. It may leave the last passes running."""

    def speculate(self, spans: list[Span], steps: int, drafts: Drafts) -> list[Gain]:
        """Takes up to `steps` passes over spans of one length. It may leave the last ones running."""

    def batch_size(self, sequences: int) -> int:
        """Rounds up. Decoding costs much the same for all numbers of sequences that round alike."""


def completing(spans: list[Span]) -> tuple[list[Sequence], list[int]]:
    """The sequences whose prompts end in this pass, and the rows of their last tokens."""
    stops = itertools.accumulate(span.stop - span.start for span in spans)
    rows = {
        s.sequence: stop - 1 for s, stop in zip(spans, stops, strict=True) if s.stop == len(s.sequence.tokens)
    }
    return list(rows), list(rows.values())


def span_ids(spans: list[Span]) -> list[int]:
    return list(itertools.chain.from_iterable(span.sequence.tokens[span.start : span.stop] for span in spans))


def span_batch(spans: list[Span], device: torch.device) -> FlatBatch:
    runs = [(span.sequence.images, range(span.start, span.stop)) for span in spans]
    return flat_batch(np.array(span_ids(spans)), span_positions(spans), runs, device)


def span_shifts(spans: list[Span]) -> NDArray[np.int64]:
    """For spans of text: what the images before them add to each token's rotary position."""
    shifts = [shift_at(span.sequence.images, span.start) for span in spans]
    return np.repeat(shifts, [span.stop - span.start for span in spans])


def span_positions(spans: list[Span]) -> NDArray[np.int64]:
    lengths = np.array([span.stop - span.start for span in spans])
    starts = np.array([span.start for span in spans])
    positions: NDArray[np.int64] = np.arange(lengths.sum()) + np.repeat(
        starts - lengths.cumsum() + lengths, lengths
    )
    return positions


def span_segments(spans: list[Span]) -> NDArray[np.int64]:
    """A row for each span, with the fields of `delta_net.Segment`."""
    starts = itertools.accumulate((span.stop - span.start for span in spans), initial=0)
    return np.array(
        [(start, s.stop - s.start, s.source, s.target) for start, s in zip(starts, spans, strict=False)]
    )
