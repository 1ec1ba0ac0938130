"""Sequences that share their starts, as the prompts of one conversation do. Each shared item is held once."""

from array import array
from collections.abc import Hashable, Iterator, MutableSequence, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

Item = TypeVar("Item")
NO_BASE = (-1, 0)  # the `base` and `shared` of a sequence that shares nothing


class Delta(NamedTuple):
    """A sequence, as the first `shared` items of the earlier one numbered `base`, and then `rest`."""

    base: int
    shared: int
    rest: Any  # a list, an array or a bytearray


class Trie(Generic[Item]):
    """Numbers sequences from 0 as they are added, and keeps of each what no earlier one starts with.

    After "abc", "abde" and "abdf", the deltas are (-1, 0, "abc"), (0, 2, "de") and (1, 3, "f").
    """

    def __init__(self, empty: MutableSequence[Item], deltas: Sequence[Delta] = ()) -> None:
        """`empty` is the kind of container that holds the items."""
        self.empty = empty
        self.deltas = list(deltas)
        self._children: dict[tuple[int, int, Hashable], int] = {}  # by base, shared count and first item
        self._indexed = 0
        self._identity = object()  # names this trie to others, without keeping it alive
        self._copies: dict[tuple[object, int], int] = {}  # the numbers here of other tries' sequences

    def __reduce__(self) -> tuple[Any, ...]:
        return Trie, (self.empty, self.deltas)

    def add(self, items: Sequence[Item]) -> "SharedSequence[Item]":
        """Of another trie's sequence, it reads only what follows those that were added before."""
        if not isinstance(items, SharedSequence):
            return self.extend(*NO_BASE, items)
        source, (base, shared) = items.trie._identity, NO_BASE
        for number, length in items.ancestors():
            if (source, number) in self._copies:
                base, shared = self._copies[source, number], length
                break
        self._copies[source, items.number] = len(self.deltas)
        return self.extend(base, shared, items.read(shared))

    def extend(self, base: int, shared: int, rest: Sequence[Item]) -> "SharedSequence[Item]":
        """Adds the sequence that these describe, as a `Delta` does. More of it may turn out to be shared."""
        self._index()
        items, used = self.empty[:], 0
        items.extend(rest)
        while base >= 0 and shared <= self.deltas[base].shared:
            base = self.deltas[base].base
        while self._children and used < len(items):
            if base >= 0:
                held = self.deltas[base].rest[shared - self.deltas[base].shared :]
                common = _common_length(held, items[used : used + len(held)])
                shared, used = shared + common, used + common
            if used == len(items) or (child := self._children.get((base, shared, _key(items[used])))) is None:
                break
            base = child
        self.deltas.append(Delta(base, shared, items[used:]))
        return SharedSequence(self, len(self.deltas) - 1)

    def _index(self) -> None:
        """Late, because a trie that was sent to another process is only read."""
        for number in range(self._indexed, len(self.deltas)):
            base, shared, rest = self.deltas[number]
            if rest:
                self._children[base, shared, _key(rest[0])] = number
        self._indexed = len(self.deltas)


class SharedSequence(Sequence[Item]):
    """One of a trie's sequences. It cannot be changed, and otherwise stands in for a list."""

    __slots__ = ("number", "trie")

    def __init__(self, trie: Trie[Item], number: int) -> None:
        self.trie = trie
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedSequence, (self.trie, self.number)

    @property
    def delta(self) -> Delta:
        return self.trie.deltas[self.number]

    def ancestors(self) -> Iterator[tuple[int, int]]:
        """Itself, its base and so on: the number of each, and how many first items the two have in common."""
        number, length = self.number, len(self)
        while number >= 0:
            yield number, length
            number, length, _ = self.trie.deltas[number]

    def read(self, start: int = 0, stop: int | None = None) -> Any:
        """A slice, in the trie's kind of container. It visits only the deltas from `start` on."""
        start, stop, _ = slice(start, stop).indices(len(self))
        parts = []
        for number, length in self.ancestors():
            if length <= start:
                break
            _, shared, rest = self.trie.deltas[number]
            if shared < stop:
                parts.append(rest[max(0, start - shared) : min(length, stop) - shared])
        items = self.trie.empty[:]
        for part in reversed(parts):
            items.extend(part)
        return items

    def __len__(self) -> int:
        _, shared, rest = self.delta
        return shared + len(rest)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            position = range(len(self))[index]
            return self.read(position, position + 1)[0]
        items = self.read(index.start, index.stop) if index.step is None else self.read()[index]
        return items.tolist() if isinstance(items, array) else items

    def __iter__(self) -> Iterator[Item]:
        items: Sequence[Item] = self.read()
        return iter(items)

    def __add__(self, other: list[Item]) -> list[Item]:
        return self[:] + other

    def __eq__(self, other: object) -> bool:
        return self[:] == (other[:] if isinstance(other, SharedSequence) else other)

    def __repr__(self) -> str:
        return repr(self[:])


def token_array(ids: Sequence[int] | bytes = ()) -> "array[int]":
    """Four bytes an id, which are copied, compared, hashed and pickled without an object for each.

    Bytes are taken as such an array's contents.
    """
    return array("i", ids)


def _key(item: Any) -> Hashable:
    """Copies no text, since a message may hold an image of megabytes."""
    if isinstance(item, dict):
        return dict, *((name, _key(value)) for name, value in item.items())
    if isinstance(item, list):
        return list, *map(_key, item)
    return item if isinstance(item, str) else (repr(item),)


def _common_length(some: Sequence[Any], others: Sequence[Any]) -> int:
    """Bisects with slices, which are compared in C."""
    low, high = 0, min(len(some), len(others))
    if some[:high] == others[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if some[low:middle] == others[low:middle] else (low, middle)
    return low
