"""The two layouts of a micro-batch: a prefix tree, in which each shared token stands once, or padded rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from etude.learner.batch import Example
from etude.learner.paths import Ints, TokenPath


@dataclass(frozen=True)
class Replies:
    """The reply tokens that a micro-batch predicts. Each array has an item for each of them."""

    indices: Ints  # counts reply tokens through the examples in their given order
    nodes: Ints  # where it is predicted
    targets: Ints
    parts: list[tuple[Example, slice]]  # the same tokens, as parts of each example's reply


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order: `q` sees `k` when `k <= q < subtree_end[k]`.

    A piece of a larger tree also sees the `prefix` tokens before its roots, which earlier passes stored.
    Its first `trunk` nodes follow each other in one sequence, and are stored for the pieces below it.
    """

    ids: Ints
    positions: Ints
    subtree_end: Ints
    parents: Ints  # -1 for a root
    runs: list[tuple[Example, range]]  # the nodes, as positions of the first example that holds each
    replies: Replies
    prefix: int = 0
    trunk: int = 0
    forward_only: bool = False  # it only stores its trunk, which a later piece computes again to learn

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def is_piece(self) -> bool:
        return bool(self.prefix or self.trunk)


@dataclass(frozen=True)
class PaddedRows:
    """A row of `ids` for each example, padded at its end. Nodes count through the joined rows."""

    ids: Ints
    replies: Replies
    forward_only = False

    @property
    def size(self) -> int:
        return self.ids.size


class Branch(NamedTuple):
    """A path in one tree: it leaves the branch before it at position `start`, and goes on until `stop`."""

    path: TokenPath
    start: int
    stop: int


def build_tree(branches: list[Branch], trunk: int = 0) -> Tree:
    prefix = branches[0].start
    size = sum(stop - start for _, start, stop in branches)
    ids, positions, subtree_end = np.empty(size, np.int64), np.empty(size, np.int64), np.full(size, size)
    line = np.empty(size, np.int64)  # the nodes from a root to the latest leaf, by their depth in this tree
    parents, runs, predicted = np.arange(size) - 1, [], []
    used = depth = 0
    for path, start, stop in branches:
        fork = start - prefix
        subtree_end[line[fork:depth]] = used
        new = np.arange(used, used + stop - start)
        ids[new], positions[new] = path.ids(start, stop), np.arange(start, stop)
        parents[new[:1]] = line[fork - 1] if fork else -1
        runs += [(owner.example, held) for owner, held in path.runs(start, stop)]
        used, depth = used + len(new), stop - prefix
        line[fork:depth] = new
        if (first := max(prefix, path.reply_start)) < stop:
            predicted.append((path, first - path.reply_start, line[first - prefix : depth].copy()))
    return Tree(ids, positions, subtree_end, parents, runs, _replies(predicted), prefix, trunk)


def build_rows(paths: list[TokenPath]) -> PaddedRows:
    width = max(path.length for path in paths)
    ids = np.stack([np.pad(path.ids(0, path.length), (0, width - path.length)) for path in paths])
    predicted = [
        (path, 0, row * width + np.arange(path.reply_start, path.length)) for row, path in enumerate(paths)
    ]
    return PaddedRows(ids, _replies(predicted))


def _replies(predicted: list[tuple[TokenPath, int, Ints]]) -> Replies:
    """Each item is a path, a place in its reply, and the nodes that predict the tokens from there on."""
    columns, parts = [np.empty((3, 0), np.int64)], []
    for path, first, nodes in predicted:
        part = slice(first, first + len(nodes))
        indices = path.first_index + np.arange(part.start, part.stop)
        columns.append(np.stack([indices, nodes, np.array(path.example.completion_ids[part], np.int64)]))
        parts.append((path.example, part))
    indices, nodes, targets = np.concatenate(columns, 1)
    return Replies(indices, nodes, targets, parts)
