"""Decides what the next forward pass computes. No tensors."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from etude.model.delta_net import NO_STATE
from etude.sampler.embedded.base import Sequence
from etude.sampler.embedded.pages import PagePool
from etude.sampler.embedded.states import StatePool


@dataclass(frozen=True)
class SchedulerLimits:
    pages: int
    page_size: int
    sequences: int  # running at once
    prefill_tokens: int  # in one pass
    decode_steps: int  # run back to back, with no look at their results
    state_slots: int = 0  # for a model with recurrent layers, which needs at least two

    @property
    def max_context(self) -> int:
        """The longest sequence that fits alone, beside the scratch page."""
        return (self.pages - 1) * self.page_size - self.decode_steps


class Span(NamedTuple):
    sequence: Sequence
    start: int
    stop: int
    # The slots of the recurrent state before it and after it.
    source: int = NO_STATE
    target: int = NO_STATE


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.preemptions = 0
        self._pool = PagePool(limits.pages, limits.page_size)
        self._states = StatePool(limits.state_slots) if limits.state_slots else None
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, None] = {}  # oldest first

    @property
    def running(self) -> Collection[Sequence]:
        return self._running.keys()

    @property
    def pages_touched(self) -> int:
        return self._pool.unused_from

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            del self._running[sequence]
            self._release(sequence)
        else:
            self._waiting.remove(sequence)

    def schedule_prefill(self) -> list[Span]:
        """Begins a pass, with the prompt tokens that it must compute. Empty when there are none."""
        if self._states:
            self._states.begin_pass()
        spans = []
        budget = self.limits.prefill_tokens
        unfinished = [sequence for sequence in self._running if sequence.computed < len(sequence.tokens) - 1]
        admitted = self._admit()
        while budget > 0 and (sequence := unfinished.pop() if unfinished else next(admitted, None)):
            start = sequence.computed
            stop = min(len(sequence.tokens), start + budget, *(at for at in sequence.snapshots if at > start))
            for first, image in sequence.images:  # tokens that see later ones must share their pass
                if image.lookahead and first < stop < first + len(image.ids):
                    stop = first + len(image.ids)
            # Each layer stores all of a pass's keys before it attends, so this very pass may share them.
            self.advance(sequence, stop)
            budget -= stop - start
            spans.append(self._span(sequence, start, stop, snapshot=stop in sequence.snapshots))
        return spans

    def schedule_piggyback_decodes(self, prefill: list[Span]) -> list[Span]:
        """Decode steps that can join a prefill, without pre-empting anything."""
        unfinished_states = {span.sequence for span in prefill if self._states}
        return [
            self._span(sequence, sequence.computed, len(sequence.tokens))
            for sequence in sorted(self._running, key=lambda sequence: sequence.pages)
            if sequence.computed == len(sequence.tokens) - 1
            and sequence not in unfinished_states
            and self._pool.allocate(sequence, len(sequence.tokens))
        ]

    def schedule_decode(self, steps: int, width: int = 1) -> list[Span]:
        """Each sequence's last token and `width - 1` drafts, those with a common prefix side by side."""
        for sequence in list(self._running):
            tokens = sequence.computed + min(steps * width + sequence.ahead, sequence.tokens_left)
            while sequence in self._running and not self._pool.allocate(sequence, tokens):
                self._preempt()
                self.preemptions += 1
        in_order = sorted(self._running, key=lambda sequence: sequence.pages)
        return [self._span(sequence, sequence.computed, sequence.computed + width) for sequence in in_order]

    def advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        self._pool.publish(sequence, computed)

    def clear_cache(self) -> None:
        """Unfinished sequences keep their tokens, and are prefilled again."""
        while self._running:
            self._preempt()
        self._pool.clear()
        if self._states:
            self._states.clear()

    def resize(self, pages: int) -> None:
        self.clear_cache()
        self.limits = replace(self.limits, pages=pages)
        self._pool = PagePool(pages, self.limits.page_size)

    def _span(self, sequence: Sequence, start: int, stop: int, snapshot: bool = False) -> Span:
        return Span(
            sequence, start, stop, *(self._states.advance(sequence, snapshot) if self._states else ())
        )

    def _admit(self) -> Iterator[Sequence]:
        """In order of arrival, passing over those that can start from a snapshot after this pass."""
        index, page_size = 0, self.limits.page_size
        while index < len(self._waiting) and len(self._running) < self.limits.sequences:
            sequence = self._waiting[index]
            cached = self._pool.match(sequence)
            usable = (
                self._states.pages_covered([prefix for _, prefix in cached]) if self._states else len(cached)
            )
            if usable is None:
                index += 1
                continue
            self._pool.reuse(sequence, cached[:usable])
            # A spare page for each running sequence keeps a newcomer from being pre-empted at once.
            has_pages = self._pool.allocate(sequence, len(sequence.tokens), spare=len(self._running))
            if not has_pages or (self._states and not self._states.admit(sequence)):
                self._release(sequence)
                return
            if self._states:  # where it leaves cached text, and the last full page of its prompt
                sequence.snapshots = (
                    len(cached) * page_size,
                    (len(sequence.tokens) - 1) // page_size * page_size,
                )
            del self._waiting[index]
            self._running[sequence] = None
            yield sequence

    def _release(self, sequence: Sequence) -> None:
        sequence.ahead, sequence.ahead_with_drafts = 0, None
        self._pool.release(sequence)
        if self._states:
            self._states.release(sequence)

    def _preempt(self) -> None:
        newest, _ = self._running.popitem()
        self._release(newest)
        self._waiting.appendleft(newest)
