"""Which sequence holds which page of the cache, and which text a page holds. No tensors."""

import itertools
from collections import OrderedDict

from etude.sampler.embedded.base import Sequence

SCRATCH_PAGE = 0  # never lent: padding writes here

# A full page is known by the text before it and its own tokens, so a match is exact, not a hash.
_Key = tuple[int, tuple[int | str, ...]]


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._pages = pages
        self._prefix_names = itertools.count(1)
        self.clear()

    def clear(self) -> None:
        """Forgets all text. No sequence may hold a page."""
        self.unused_from = SCRATCH_PAGE + 1
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # reusable text, longest idle first
        self._holders: dict[int, int] = {}
        self._by_key: dict[_Key, tuple[int, int]] = {}  # page, and the name of the text through it
        self._keys: dict[int, _Key] = {}

    @property
    def available(self) -> int:
        return self._pages - self.unused_from + len(self._blank) + len(self._idle)

    def match(self, sequence: Sequence) -> list[tuple[int, int]]:
        """The pages that hold its start, and their prefixes. Its last token is left, for the logits."""
        found: list[tuple[int, int]] = []
        prefix = 0
        for tokens in zip(
            *[iter(sequence.cache_key(0, len(sequence.tokens) - 1))] * self.page_size, strict=False
        ):
            if (page := self._by_key.get((prefix, tokens))) is None:
                break
            found.append(page)
            prefix = page[1]
        return found

    def reuse(self, sequence: Sequence, matched: list[tuple[int, int]]) -> None:
        for page, prefix in matched:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
            sequence.pages.append(page)
            sequence.prefixes.append(prefix)
        sequence.computed += len(matched) * self.page_size

    def allocate(self, sequence: Sequence, tokens: int, spare: int = 0) -> bool:
        """Makes room for `tokens` in all, unless fewer than `spare` pages would be left."""
        needed = -(-tokens // self.page_size) - len(sequence.pages)
        if needed + spare > self.available:
            return False
        for _ in range(needed):
            page = self._take()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offers the full pages among its first `tokens` to other sequences."""
        for page in sequence.pages[len(sequence.prefixes) : tokens // self.page_size]:
            key = self._next_key(sequence)
            if key not in self._by_key:
                self._by_key[key] = (page, next(self._prefix_names))
                self._keys[page] = key
            sequence.prefixes.append(self._by_key[key][1])

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.pages):  # so that a text is evicted from its end
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)
        sequence.pages, sequence.prefixes, sequence.computed = [], [], 0

    def _next_key(self, sequence: Sequence) -> _Key:
        start = len(sequence.prefixes) * self.page_size
        before = sequence.prefixes[-1] if sequence.prefixes else 0
        return before, tuple(sequence.cache_key(start, start + self.page_size))

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self.unused_from < self._pages:
            self.unused_from += 1
            return self.unused_from - 1
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page
