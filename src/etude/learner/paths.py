"""Sorts examples into the depth-first order of their prefix tree, in which each shared token stands once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.learner.batch import Example
from etude.trie import Delta, Trie, token_array

Ints = NDArray[np.int64]

_END = -(2**31)  # sorts before any token


@dataclass(frozen=True, eq=False)
class TokenPath:
    """An example's tokens from the root. Its reply's last token predicts nothing, so it is left out."""

    example: Example
    first_index: int  # of its reply's first token, counting through the examples in their given order
    shared: int  # tokens in common with the path before it
    new_ids: Ints  # those that follow the shared ones
    parent: "TokenPath | None" = field(repr=False)  # the path that added its last shared token

    @property
    def length(self) -> int:
        return self.shared + len(self.new_ids)

    @property
    def reply_start(self) -> int:
        """The position that predicts the reply's first token."""
        return self.length - len(self.example.completion_ids)

    def runs(self, start: int, stop: int) -> list[tuple["TokenPath", range]]:
        """These positions in order, each with the path that added it to the tree."""
        found = []
        path: TokenPath | None = self
        while path and start < stop:
            if path.shared < stop:
                found.append((path, range(max(start, path.shared), stop)))
            stop, path = min(stop, path.shared), path.parent
        return found[::-1]

    def ids(self, start: int, stop: int) -> Ints:
        parts = (p.new_ids[at.start - p.shared : at.stop - p.shared] for p, at in self.runs(start, stop))
        return np.concatenate([self.new_ids[:0], *parts])


def sorted_paths(examples: list[Example]) -> list[TokenPath]:
    """In the order of their tokens, as lists compare. A conversation's shared tokens are read only once."""
    trie, inputs = Trie(token_array()), {}
    digests = sorted({image.digest for example in examples for image in example.images})
    keys = {digest: -1 - number for number, digest in enumerate(digests)}
    first_index = 0
    for example in examples:
        prompt = trie.add(_keyed(example, keys) if example.images else example.prompt_ids)
        ids = trie.extend(prompt.number, len(prompt), example.completion_ids[:-1])
        inputs[ids.number] = example, first_index, ids
        first_index += len(example.completion_ids)
    paths: list[TokenPath] = []
    shared = 0
    for number, with_previous in _in_order(trie.deltas):
        shared = min(shared, with_previous)
        if number not in inputs:  # a prompt alone
            continue
        example, first_index, ids = inputs[number]
        parent = paths[-1] if paths else None
        while parent and parent.shared >= shared:
            parent = parent.parent
        paths.append(TokenPath(example, first_index, shared, np.array(ids.read(shared), np.int64), parent))
        shared = len(ids)
    return paths


def _keyed(example: Example, keys: dict[str, int]) -> Sequence[int]:
    """Each image's first token becomes a number that no id or other image has, so the tree forks there."""
    ids = token_array(example.prompt_ids[:])
    for image in example.images:
        ids[image.start] = keys[image.digest]
    return ids


class _Fork(NamedTuple):
    """Where a sequence ends on a delta's tokens, or leaves them. Forks sort as their sequences do."""

    is_later: bool  # it goes on with a higher token than the delta does
    rank: int  # its position, negated if it is later
    token: int  # or `_END`
    number: int


def _in_order(deltas: list[Delta]) -> Iterator[tuple[int, int]]:
    """Each sequence's number in sorted order, and the tokens that it shares with the one before it."""
    forks: defaultdict[int, list[_Fork]] = defaultdict(list)
    for number, (base, shared, rest) in enumerate(deltas):
        forks[number if rest else base].append(_Fork(False, shared + len(rest), _END, number))
        if rest:
            offset = shared - deltas[base].shared
            is_later = base >= 0 and offset < len(deltas[base].rest) and rest[0] > deltas[base].rest[offset]
            forks[base].append(_Fork(is_later, -shared if is_later else shared, rest[0], number))
    stack = [(-1, 0, True)]
    while stack:
        number, shared, has_forks = stack.pop()
        if not has_forks:
            yield number, shared
            continue
        below = sorted(forks[number])
        shares = [shared, *(min(abs(one.rank), abs(other.rank)) for one, other in pairwise(below))]
        stack += reversed(
            [(f.number, share, f.token != _END) for f, share in zip(below, shares, strict=False)]
        )
