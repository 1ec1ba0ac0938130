"""Cuts a prefix tree's attention scores into tiles, and finds those that are visible in whole or in part.

Most tiles of a long conversation are visible in whole, and the kernels spend no mask on them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from etude.model.kernels.launch import gpu_generation

Ints = NDArray[np.int64]

PADDING = 128  # after the last node, so that any tile can be read whole. Every tile's sides divide it
_FEWEST_BLOCKS_IN_A_PART = 4
_DEEP = 8192  # where queries see more keys than this on average, larger tiles are faster


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {
            "QUERIES": self.queries,
            "KEYS": self.keys,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class TreeLayout(NamedTuple):
    """Each array has an item for each node, and then the padding."""

    ends: Ints
    positions: Ints
    lookahead: Ints
    prefix: int
    window: int | None


def choose_tiles(queries: Tensor, mean_depth: float) -> tuple[Tiles, Tiles, Tiles]:
    """For the forward pass, the queries' gradient, and the keys' and values' gradient."""
    width = queries.shape[2]
    if gpu_generation(queries.device) == 9 and queries.itemsize == 2 and width == 128:
        forward = Tiles(128, 64, 8, 5) if mean_depth > _DEEP else Tiles(64, 64, 4, 3)
        return forward, Tiles(128, 64, 8, 5), Tiles(64, 64, 4, 2)
    # Wider heads take fewer tokens at a time, to fit in registers and in any card's shared memory.
    side = max(16, min(64, 8192 // width))
    return Tiles(side, side, 4, 3), Tiles(side, side, 4, 2), Tiles(side, side, 4, 2)


def _visible(tiles: Tiles, tree: TreeLayout) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """By block of queries and block of keys: whether any score may be visible, and whether all are."""
    ends, positions, lookahead, prefix, window = tree
    nodes = len(ends) - PADDING
    queries = np.arange(prefix, nodes, tiles.queries)[:, None] + np.arange(tiles.queries)
    keys = np.arange(0, nodes, tiles.keys)[:, None] + np.arange(tiles.keys)
    first, last = queries[:, :1], queries[:, -1:]
    seen = (keys[:, 0] <= (queries + lookahead[queries]).max(1)[:, None]) & (first < ends[keys].max(1))
    whole = (keys[:, -1] <= first) & (last < ends[keys].min(1))
    if window:
        seen &= positions[queries].min(1)[:, None] - positions[keys].max(1) < window
        whole &= positions[queries].max(1)[:, None] - positions[keys].min(1) < window
    return seen, whole


def query_lists(tiles: Tiles, tree: TreeLayout) -> list[Ints]:
    """Two lists of key blocks for each block of queries, as their offsets and their joined items.

    The first has those that it sees whole, and the second those that need a mask.
    """
    seen, whole = _visible(tiles, tree)
    lists = np.stack([whole, seen & ~whole], 1).reshape(-1, seen.shape[1])
    return [np.append(0, lists.sum(1).cumsum()), np.flatnonzero(lists) % seen.shape[1]]


def key_items(tiles: Tiles, tree: TreeLayout) -> list[Ints]:
    """The work for the keys' gradient, the key blocks that take several items, and each part's among those.

    An item is a block of keys, its place among the parts or -1, the first block of queries in a run that
    sees it, the first in a run within that which sees it whole, and the lengths of the inner and outer run.
    The whole tree sees its first keys. Left to one program, they would keep the GPU waiting for it.
    """
    seen, whole = _visible(tiles, tree)
    # Depth-first order puts the queries that see a key in one run. A window can cut that into several.
    blocks, firsts, stops = _runs(seen)
    unseen = np.flatnonzero(~seen.any(0))  # they still need their zeros
    blocks = np.append(blocks, unseen)
    firsts, stops = (np.pad(edges, (0, len(unseen))) for edges in (firsts, stops))
    most = max(_FEWEST_BLOCKS_IN_A_PART, 2 * int((stops - firsts).mean()), int((stops - firsts).sum()) // 64)
    pieces = np.maximum(1, -((firsts - stops) // most))
    run = np.repeat(np.arange(len(blocks)), pieces)
    blocks, firsts = blocks[run], firsts[run] + (np.arange(len(run)) - (pieces.cumsum() - pieces)[run]) * most
    stops = np.minimum(firsts + most, stops[run])

    whole_firsts, whole_stops = np.zeros((2, seen.shape[1]), np.int64)
    of_block, run_firsts, run_stops = (edges[::-1] for edges in _runs(whole))
    whole_firsts[of_block], whole_stops[of_block] = run_firsts, run_stops
    inner_firsts, inner_stops = (
        np.clip(edges[blocks], firsts, stops) for edges in (whole_firsts, whole_stops)
    )

    is_part = np.bincount(blocks)[blocks] > 1
    places = np.where(is_part, is_part.cumsum() - 1, -1)
    items = np.stack([blocks, places, firsts, inner_firsts, inner_stops - inner_firsts, stops - firsts], 1)
    longest_first = np.argsort(firsts - stops, kind="stable")
    return [items[longest_first], *np.unique(blocks[is_part], return_inverse=True)]


def _runs(marked: NDArray[np.bool_]) -> tuple[Ints, Ints, Ints]:
    """Each run of marked rows, as its column, its first row and the row after its last."""
    columns, rows = np.diff(marked.T, axis=1, prepend=False, append=False).nonzero()
    return columns[::2], rows[::2], rows[1::2]
