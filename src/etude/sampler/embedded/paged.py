"""Continuous batching over a paged cache."""

import time
from collections.abc import Callable, Collection

import numpy as np
import torch

from etude.model.decoder import Decoder
from etude.model.device import free_memory
from etude.records import ROUTING, TokenValues
from etude.sampler.embedded.base import PASSES_AHEAD, EmbeddedSampler, Sequence
from etude.sampler.embedded.cache import KVCache, bytes_per_state, bytes_per_token
from etude.sampler.embedded.drafter import Drafter
from etude.sampler.embedded.drafts import MAX_PASSES, MAX_ROWS, Drafts
from etude.sampler.embedded.plan import ModelRunner, Sampled, completing
from etude.sampler.embedded.scheduler import Scheduler, SchedulerLimits, Span
from etude.sampler.embedded.torch_runner import TorchRunner
from etude.sampler.embedded.widths import NO_DRAFTS, WidthChooser

_CPU_CACHE_BYTES = 2 * 2**30
_GPU_WORKSPACE_BYTES = 2 * 2**30  # for a prefill's activations, logits and the graphs
_PREFILLS_AT_ONCE = 4  # new requests and cancellations wait for them
_TOKENS_MEASURED = 16  # of each reply


def cache_room(device: torch.device, free: int, longest_call_bytes: int) -> int:
    """The most bytes that the cache may take."""
    if device.type == "cuda":
        return max(free // 4, int(0.85 * free) - _GPU_WORKSPACE_BYTES)
    return min(free // 4, max(_CPU_CACHE_BYTES, 2 * longest_call_bytes))


def choose_limits(decoder: Decoder, max_context: int) -> SchedulerLimits:
    """Sizes the cache from free memory. The learner uses the same memory, at other times."""
    model = decoder.model
    room = cache_room(model.device, free_memory(model.device), max_context * bytes_per_token(decoder))
    if model.device.type == "cuda":
        page_size, sequences, prefill_tokens = 16, 512, 8192
    else:
        # Small pages leave less of a prompt to compute again for each member of a group.
        page_size, sequences, prefill_tokens = 4, 128, 1024
    state_slots = 0
    if state_bytes := bytes_per_state(decoder):  # a third or more of the slots are left for snapshots
        state_slots = max(2, min(2 * sequences, room // 2 // state_bytes))
        sequences, room = (
            min(sequences, 2 * state_slots // 3),
            max(room // 2, room - state_slots * state_bytes),
        )
    tokens = min(room // bytes_per_token(decoder), sequences * (max_context + 2 * page_size))
    return SchedulerLimits(
        tokens // page_size,
        page_size,
        sequences,
        prefill_tokens,
        8 if decoder.uses_kernels else 1,
        state_slots,
    )


def _passes_ahead(sequences: Collection[Sequence]) -> int:
    return max(
        (PASSES_AHEAD if sequence.ahead_with_drafts else sequence.ahead for sequence in sequences), default=0
    )


class PagedSampler(EmbeddedSampler):
    def __init__(
        self,
        decoder: Decoder,
        end_ids: Collection[int],
        max_context: int,
        limits: SchedulerLimits,
        widths: tuple[int, ...] = NO_DRAFTS,
    ) -> None:
        """`widths` are the rows that a sequence may have in a decoding pass: its last token, and drafts."""
        super().__init__(end_ids, min(max_context, limits.max_context), decoder)
        self.scheduler = Scheduler(limits)
        self.tokens_prefilled = 0
        self._cache = KVCache(decoder, limits.pages * limits.page_size, limits.state_slots)
        self._runner: ModelRunner
        if decoder.uses_kernels:
            from etude.sampler.embedded.kernel_runner import KernelRunner

            self._runner = KernelRunner(decoder, self._cache, limits, self.max_context)
        else:
            self._runner = TorchRunner(decoder, self._cache, limits)
        self._last_prefill: Callable[[], Sampled] | None = None  # until the decoding that must follow it
        self._speculates = widths != NO_DRAFTS
        if self._speculates:
            assert not decoder.architecture.recurrent
            self.chooser = WidthChooser(widths)
            self._drafter = Drafter(decoder.model.device)
            self._drafts = Drafts(self._drafter, self.max_context, decoder.uses_kernels)

    @property
    def uses_graphs(self) -> bool:
        return self._runner.uses_graphs

    def clear_cache(self) -> None:
        self.scheduler.clear_cache()
        self._cache.free()

    def _start(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def _end(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        if self._speculates:
            self._drafter.keep_reply(sequence)

    def _extend(self) -> list[Sequence]:
        self._allocate_cache()
        last_prefill, self._last_prefill = self._last_prefill, None
        was_idle = not self.scheduler.running
        if (was_idle or not last_prefill) and (spans := self.scheduler.schedule_prefill()):
            return self._prefill(spans, was_idle)
        if any(sequence.needs_logits for sequence in self.scheduler.running):
            return self._decode(1)
        if self._speculates:
            return self._decode_at_best_width(last_prefill)
        return self._decode(min(self.scheduler.limits.decode_steps, self._passes_left()))

    def _prefill(self, spans: list[Span], was_idle: bool) -> list[Sequence]:
        """A device is given a few passes at once, and works on one while the host plans the next."""
        started = []
        while spans:
            self.tokens_prefilled += sum(span.stop - span.start for span in spans)
            # Without graphs a pass costs much the same with a few more rows. With them, decoding is
            # faster on its own, where each row's pages are split among many programs.
            if is_synchronous := isinstance(self._runner, TorchRunner):
                spans += self.scheduler.schedule_piggyback_decodes(spans)
            self._zero_new_pages()
            started.append((spans, self._runner.prefill(spans)))
            may_have_more = is_synchronous or len(started) == _PREFILLS_AT_ONCE
            spans = [] if may_have_more else self.scheduler.schedule_prefill()
        sequences = [sequence for spans, _ in started for sequence in completing(spans)[0]]
        # Decoding comes next, so that requests which trickle in do not hold it up. The first request
        # after a pause is not hurried, since others that came with it may then start in step.
        if not (may_have_more or was_idle):
            self._last_prefill = started[-1][1]
            if all(map(self._can_stay_ahead, sequences)):  # it takes their tokens on the device
                for sequence in sequences:
                    self.scheduler.advance(sequence, len(sequence.tokens) - 1)
                return []
        for sequence in sequences:
            sequence.ahead = 0
        return [sequence for spans, wait in started for sequence in self._take(spans, wait())]

    def _can_stay_ahead(self, sequence: Sequence) -> bool:
        """Drawing its token again could choose other experts for a page that is already shared."""
        ends_a_page = len(sequence.tokens) % self.scheduler.limits.page_size == 0
        return bool(sequence.ahead) and not (ends_a_page and self._cache.routing.numel())

    def _passes_left(self) -> int:
        return max(1, *(sequence.tokens_left - sequence.ahead for sequence in self.scheduler.running))

    def _decode_at_best_width(self, last_prefill: Callable[[], Sampled] | None) -> list[Sequence]:
        running, chooser = self.scheduler.running, self.chooser
        batch_size = self._runner.batch_size(len(running))
        width = chooser.choose(batch_size, MAX_ROWS // batch_size)
        most_steps, left = self.scheduler.limits.decode_steps, self._passes_left()
        if width > 1:  # a pass gains about two tokens
            most_steps, left = min(most_steps, MAX_PASSES), -(-left // 2)
        if width > 1 and last_prefill:  # while the device prefills, and outside the timing
            self._drafter.record(running)
        is_timed = left >= most_steps and not (last_prefill and chooser.cost(batch_size, width))
        if is_timed and last_prefill:  # whose time must not count
            last_prefill()
        steps, started = min(most_steps, left), time.perf_counter()
        left_running = 0 if last_prefill else _passes_ahead(running)
        sequences = self._speculate(steps, width) if width > 1 else self._decode(steps)
        if is_timed:
            awaited = steps + left_running - _passes_ahead(sequences)
            chooser.note_cost(batch_size, width, (time.perf_counter() - started) / awaited)
        if chooser.needs_measurement(width):
            chooser.note_guesses(*self._drafter.measure_acceptance(sequences, _TOKENS_MEASURED))
        return sequences

    def _decode(self, steps: int) -> list[Sequence]:
        for sequence in self.scheduler.running:  # those tokens are simply drawn again
            sequence.ahead_with_drafts = None
        spans = self.scheduler.schedule_decode(steps)
        self._zero_new_pages()
        return self._take(spans, self._runner.decode(spans, steps))

    def _speculate(self, steps: int, width: int) -> list[Sequence]:
        for sequence in self.scheduler.running:  # those tokens are simply drawn again
            sequence.ahead = 0
        spans = self.scheduler.schedule_decode(_passes_ahead(self.scheduler.running) + steps, width)
        self._zero_new_pages()
        sequences, rows = [span.sequence for span in spans], []
        self._drafter.record(sequences)
        for sequence, gain in zip(sequences, self._runner.speculate(spans, steps, self._drafts), strict=True):
            self.tokens_decoded += not sequence.logprobs  # its first token was drawn again
            rows += gain.rows[: self._append(sequence, gain.tokens, gain.logprobs)]
            self.scheduler.advance(sequence, len(sequence.tokens) - 1)
        accepted = len(rows) - rows.count(0)
        self.drafts_accepted += accepted
        self.chooser.note_guesses(accepted, len(rows) - rows.count(width - 1))
        return sequences

    def _take(self, spans: list[Span], sampled: Sampled) -> list[Sequence]:
        sequences, _ = completing(spans)
        for sequence, (tokens, logprobs) in zip(sequences, sampled, strict=True):
            self._append(sequence, tokens, logprobs)
            self.scheduler.advance(sequence, len(sequence.tokens) - 1)
        return sequences

    def _token_values(self, sequences: list[Sequence]) -> list[TokenValues]:
        if not (sequences and self._cache.routing.numel()):
            return super()._token_values(sequences)
        page_size, slots = self.scheduler.limits.page_size, []
        for sequence in sequences:
            positions = np.arange(sequence.values_reported, sequence.computed)
            slots.append(np.array(sequence.pages)[positions // page_size] * page_size + positions % page_size)
            sequence.values_reported = sequence.computed
        routing = self._cache.routing[torch.from_numpy(np.concatenate(slots))].cpu()
        return [{ROUTING: part.numpy().tobytes()} for part in routing.split(list(map(len, slots)))]

    def _zero_new_pages(self) -> None:
        self._cache.zero_through(self.scheduler.pages_touched * self.scheduler.limits.page_size)

    def _allocate_cache(self) -> None:
        """Another program may have taken memory since the cache was sized."""
        limits = self.scheduler.limits
        fewest_pages = -(-(self.max_context + limits.decode_steps) // limits.page_size) + 1
        while True:
            try:
                return self._cache.allocate(self.scheduler.limits.pages * limits.page_size)
            except torch.OutOfMemoryError:
                if self.scheduler.limits.pages <= fewest_pages:
                    raise
                self.scheduler.resize(max(fewest_pages, self.scheduler.limits.pages // 2))
