"""Cuts a mini-batch into micro-batches.

A tree that is too large for one pass is cut into pieces. The first piece holds a trunk, which is a run of
tokens from the root, with the branches that leave it. All other pieces hang from the trunk's end, and are
cut in the same way. The trunk's gradient is complete only after theirs, so it is computed twice: first
with no gradient, to store its keys and values for them, and last to learn.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from etude.learner.paths import TokenPath
from etude.learner.tree import Branch, PaddedRows, Tree, build_rows, build_tree

# A prefix no longer than this share of a pass is repeated on both sides of a cut. Passes of its own would
# cost more.
_REPEATED_SHARE = 1 / 16
# A pass takes as long to launch as this share of the largest takes to compute, so smaller ones are avoided.
_SMALLEST_SHARE = 1 / 8


def pack_rows(paths: list[TokenPath], tokens: int, logit_cost: float = 0.0) -> Iterator[PaddedRows]:
    """For models that cannot share tokens. Similar lengths go together, and a reply token costs more."""
    paths = sorted(paths, key=lambda path: -path.length)
    while paths:
        costs = np.cumsum([paths[0].length + logit_cost * len(p.example.completion_ids) for p in paths])
        count = max(1, int((costs <= tokens).sum()))
        yield build_rows(paths[:count])
        paths = paths[count:]


def pack_trees(
    paths: list[TokenPath],
    tokens: int,
    largest: int | None = None,
    with_gradient: bool = True,
    whole_images: bool = False,
) -> Iterator[Tree]:
    """Trees in the order of their passes. They have up to `tokens`, or `largest` if that saves a trunk.

    With `whole_images`, for models whose image tokens see later ones, a trunk goes on to its image's end.
    """
    largest = largest or tokens
    tokens = min(tokens, largest)
    # Each item is a tree to hand out, or paths to cut below a stored prefix of some length.
    stack: list[Tree | tuple[list[TokenPath], int]] = [(paths, 0)] if paths else []
    while stack:
        if isinstance(item := stack.pop(), Tree):
            yield item
            continue
        below, prefix = item
        subtrees = _split(below, prefix + int(_REPEATED_SHARE * tokens))
        large, small = _sort_by_size(subtrees, prefix, largest)
        if len(large) == 1 and not small:
            branches, trunk, rest = _cut_trunk(below, prefix, largest, whole_images)
            piece = build_tree(branches, trunk)
            if with_gradient:
                stack.append(piece)
                piece = dataclasses.replace(build_tree(branches[:1], trunk), forward_only=True)
            stack += [(rest, prefix + trunk), piece]
            continue
        stack += [(subtree, prefix) for subtree in large]
        for run in small:
            yield from _fill(run, prefix, tokens)


def _sort_by_size(
    subtrees: list[list[TokenPath]], prefix: int, largest: int
) -> tuple[list[list[TokenPath]], list[list[list[TokenPath]]]]:
    """The subtrees that outgrow a pass, and the runs of others between them.

    A run that is too small for a pass of its own joins a large neighbour, and leaves its trunk as a branch.
    """
    large: list[list[TokenPath]] = []
    small = []
    leading: list[TokenPath] = []
    has_large = any(_size(subtree, prefix) > largest for subtree in subtrees)
    for is_large, group in itertools.groupby(subtrees, lambda subtree: _size(subtree, prefix) > largest):
        run = list(group)
        paths = [path for subtree in run for path in subtree]
        if is_large:
            large += [leading + run[0], *run[1:]]
            leading = []
        elif not has_large or _size(paths, prefix) > _SMALLEST_SHARE * largest:
            small.append(run)
        elif large:
            large[-1] = large[-1] + paths
        else:
            leading = paths
    return large, small


def _split(paths: list[TokenPath], depth: int) -> list[list[TokenPath]]:
    """The runs of paths that have more than `depth` tokens in common."""
    starts = [index for index, path in enumerate(paths) if not index or path.shared <= depth]
    return [paths[start:stop] for start, stop in itertools.pairwise([*starts, len(paths)])]


def _size(paths: list[TokenPath], prefix: int) -> int:
    return paths[0].length - prefix + sum(len(path.new_ids) for path in paths[1:])


def _branches(paths: list[TokenPath], prefix: int) -> list[Branch]:
    return [Branch(path, path.shared if index else prefix, path.length) for index, path in enumerate(paths)]


def _fill(subtrees: list[list[TokenPath]], prefix: int, tokens: int) -> Iterator[Tree]:
    """A cut costs the tokens shared across it, so take the cheapest that leaves the tree mostly full."""
    start = 0
    while start < len(subtrees):
        size, cuts = _size(subtrees[start], prefix), []
        for stop in range(start + 1, len(subtrees)):
            if size >= 0.75 * tokens:
                cuts.append(stop)
            size += sum(len(path.new_ids) for path in subtrees[stop])
            if size > tokens:
                stop = min(reversed(cuts), key=lambda cut: subtrees[cut][0].shared, default=stop)
                break
        else:
            stop = len(subtrees)
        yield build_tree(_branches([path for subtree in subtrees[start:stop] for path in subtree], prefix))
        start = stop


def _cut_trunk(
    paths: list[TokenPath], prefix: int, largest: int, whole_images: bool
) -> tuple[list[Branch], int, list[TokenPath]]:
    """The first piece's branches, its trunk's length, and the paths that go on below the trunk.

    The trunk follows the largest subtree at each fork. It ends as soon as the rest fits in one pass, since
    each of its tokens is computed twice. If that takes several trunks, they get equal shares.
    """
    excess = _size(paths, prefix) - largest
    trunks = max(1, math.ceil(excess / largest))
    wanted = max(math.ceil(excess / trunks), int(_SMALLEST_SHARE * largest))
    depth, size = prefix, 0
    sides: list[Branch] = []
    while size < wanted:
        fork = min([paths[0].length, *(path.shared for path in paths[1:])])
        step = min(fork - depth, wanted - size)
        depth, size = depth + step, size + step
        if size == wanted:
            images = paths[0].example.images if whole_images else ()
            depth = next((image.stop for image in images if image.start < depth < image.stop), depth)
            break
        *others, heaviest = sorted(_split(paths, depth), key=lambda subtree: _size(subtree, depth))
        size += sum(_size(subtree, depth) for subtree in others)
        if size > largest:
            break
        # Deeper branches come first, so that the trunk's nodes stand together in depth-first order.
        sides = [branch for subtree in others for branch in _branches(subtree, depth)] + sides
        paths = heaviest
    on_trunk = [Branch(path, depth if index else prefix, depth) for index, path in enumerate(paths)]
    return on_trunk + sides, depth - prefix, [path for path in paths if path.length > depth]
