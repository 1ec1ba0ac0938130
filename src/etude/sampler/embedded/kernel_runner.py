"""Prefill and decode passes on Triton kernels, replayed from CUDA graphs where launches would dominate."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from etude.model.architecture import AttentionLayer, ExpertLayer, RecurrentLayer
from etude.model.decoder import Decoder
from etude.model.device import download, upload
from etude.model.image_inputs import overlaps
from etude.model.kernels import paged_attention
from etude.model.kernels.convolution import convolve_from_states
from etude.model.kernels.delta_rule import advance_states
from etude.model.kernels.rotary import rotate_into_cache
from etude.model.kernels.vocabulary import sample_tokens
from etude.sampler.embedded.base import PASSES_AHEAD, Sequence
from etude.sampler.embedded.cache import KVCache
from etude.sampler.embedded.drafts import MAX_GAIN, MAX_PASSES, MAX_ROWS, Drafts, Gain
from etude.sampler.embedded.graphs import Graphs
from etude.sampler.embedded.logits import process_logits
from etude.sampler.embedded.pages import SCRATCH_PAGE
from etude.sampler.embedded.plan import (
    Plan,
    Sampled,
    completing,
    make_plan,
    span_batch,
    span_ids,
    span_segments,
    span_shifts,
)
from etude.sampler.embedded.scheduler import SchedulerLimits, Span

_DECODE_TILE = 4
_DRAFT_TILE = 32  # for every width, so that one kernel is compiled
_DECODE_SIZES = (4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
_PREFILL_SIZES = (64, 128, *range(256, 4097, 256))

# Attention layers with the same window and largest tile share a plan.
_PlanKey = tuple[int | None, int]


def _plan_key(layer: AttentionLayer) -> _PlanKey:
    return layer.window, paged_attention.largest_tile(layer)


def _tile(key: _PlanKey, decode_tile: int | None) -> int:
    return min(key[1], decode_tile or key[1])


def _fill(buffer: Tensor, data: ArrayLike, size: int, padding: float = 0) -> None:
    given = np.asarray(data)
    padded = np.full((size, *given.shape[1:]), padding, given.dtype)
    padded[: len(given)] = given
    source = torch.from_numpy(padded)
    buffer[:size].copy_(source.pin_memory() if buffer.is_cuda else source, non_blocking=True)


def _download(ids: Tensor, logprobs: Tensor) -> Callable[[], Sampled]:
    wait = download(ids, logprobs)
    return lambda: list(zip(*(copy.tolist() for copy in wait()), strict=True))


@dataclass(frozen=True)
class _KernelMixer:
    """Implements `Mixer` and `RotatingMixer`, on the runner's buffers."""

    cache: KVCache
    page_size: int
    positions: Tensor
    slots: Tensor
    plans: dict[_PlanKey, tuple[Tensor, Tensor]]
    segments: Tensor
    decode_tile: int | None  # None in a prefill
    lookahead: dict[bool, Tensor] = field(default_factory=dict)

    def attend(
        self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if layer.stores_keys:
            paged_attention.store(keys, values, self.slots, self.cache.addresses, layer.index)
        return self._attend_to_cache(layer, queries, sinks)

    def rotate_and_attend(
        self, layer: AttentionLayer, heads: Tensor, angles: Tensor, gains: Tensor | None, eps: float
    ) -> Tensor:
        assert layer.stores_keys
        queries = rotate_into_cache(heads, angles, gains, eps, layer, self.slots, self.cache.addresses)
        return self._attend_to_cache(layer, queries, None)

    def _attend_to_cache(self, layer: AttentionLayer, queries: Tensor, sinks: Tensor | None) -> Tensor:
        layout = (self.positions, *self.plans[_plan_key(layer)], self.cache.addresses)
        return paged_attention.attend(
            layer,
            queries,
            sinks,
            *layout,
            page_size=self.page_size,
            tile=_tile(_plan_key(layer), self.decode_tile),
            is_decode=bool(self.decode_tile),
            lookahead=self.lookahead.get(bool(layer.window)),
        )

    def convolve(self, layer: RecurrentLayer, inputs: Tensor, weight: Tensor) -> Tensor:
        return convolve_from_states(
            layer, inputs, weight, self.segments, self.cache.conv_addresses, bool(self.decode_tile)
        )

    def delta_rule(
        self, layer: RecurrentLayer, queries_keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
    ) -> Tensor:
        return advance_states(
            layer, queries_keys, values, log_decays, betas, self.segments, self.cache.state_addresses
        )

    def route(self, layer: ExpertLayer, chosen: Tensor) -> Tensor:
        return self.cache.record_routing(layer, self.slots, chosen)


class KernelRunner:
    """Inputs go into fixed buffers, padded to one of a few sizes, which is what a graph needs."""

    def __init__(self, decoder: Decoder, cache: KVCache, limits: SchedulerLimits, max_context: int) -> None:
        model = decoder.model
        self._graphs = Graphs(model.device)
        self._decoder = decoder
        self._cache = cache
        self._page_size = limits.page_size
        self._last_position = max_context - 1
        # A recurrent state cannot be taken back, as drawing a token again would need.
        self._can_run_ahead = not decoder.architecture.recurrent
        # A graph is known by its work, so each width must keep one.
        self._draft_step_for = functools.cache(lambda *given: functools.partial(self._draft_step, *given))

        def buffer(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=model.device)

        rows = _DECODE_SIZES[-1]
        tokens = max(limits.prefill_tokens, _PREFILL_SIZES[-1])
        self._ids, self._positions, self._slots = buffer(tokens), buffer(tokens), buffer(tokens)
        self._shifts: Tensor | None = None  # of rotary positions, once an image has moved any
        self._plans: dict[_PlanKey, tuple[Tensor, Tensor]] = {}
        for window, tile in set(map(_plan_key, decoder.architecture.attention.values())):
            reach = min(max_context, (window or max_context) + tile) + max(limits.decode_steps, MAX_GAIN)
            entries = (rows + tokens // tile + 1) * (reach // limits.page_size + 2)
            self._plans[window, tile] = (
                buffer(tokens + 1, dtype=torch.int32),
                buffer(entries, 4, dtype=torch.int32),
            )
        self._segments = buffer(rows, 4, dtype=torch.int32)
        self._seeds, self._temperatures = buffer(rows), buffer(MAX_ROWS, dtype=torch.float32)
        self._logprobs = buffer(rows, dtype=torch.float32)
        # Tokens that the host has not waited for, the latest last. Prefills use the second half of the rows.
        self._ahead_ids = buffer(2 * rows, PASSES_AHEAD)
        self._ahead_logprobs = buffer(2 * rows, PASSES_AHEAD, dtype=torch.float32)
        self._prefill_rows = itertools.cycle(range(rows, 2 * rows))
        self._hidden = buffer(
            _PREFILL_SIZES[-1], model.get_output_embeddings().in_features, dtype=model.dtype
        )

    @property
    def uses_graphs(self) -> bool:
        return not self._graphs.waits_for_host

    def prefill(self, spans: list[Span]) -> Callable[[], Sampled]:
        tokens, (sequences, last_rows) = sum(span.stop - span.start for span in spans), completing(spans)
        rows = upload(np.array(last_rows or [0]), self._ids.device)
        size = next((size for size in _PREFILL_SIZES if size >= tokens), None)
        if self._shifts is None and any(image.shift for span in spans for _, image in span.sequence.images):
            self._shifts, self._graphs = torch.zeros_like(self._positions), Graphs(self._ids.device)
        if any(overlaps(span.sequence.images, range(span.start, span.stop)) for span in spans):
            hidden = self._forward_with_images(spans, rows)
        elif size is None:  # long enough for the launches to hide behind the work
            self._load(spans, tokens)
            hidden = self._forward(tokens, segments=len(spans), rows=rows)
        else:
            replay = self._graph(self._prefill_pass, size)
            self._load(spans, size)
            replay()
            hidden = self._hidden[rows]
        if not sequences:
            return list
        ids, logprobs = self._sample_once(hidden, sequences)
        if self._can_run_ahead and not any(sequence.needs_logits for sequence in sequences):
            for sequence in sequences:
                sequence.ahead, sequence.ahead_row = 1, next(self._prefill_rows)
            places = upload(np.array([sequence.ahead_row for sequence in sequences]), ids.device)
            self._ahead_ids[places], self._ahead_logprobs[places] = ids, logprobs
        return _download(ids, logprobs)

    def decode(self, spans: list[Span], steps: int) -> Sampled:
        """Each pass feeds the next on the device, so the host waits once for all but the last few.

        Those keep the device busy while the host takes the tokens and plans the next passes.
        """
        rows, device = len(spans), self._ids.device
        size = self.batch_size(rows)
        sequences = [span.sequence for span in spans]
        if any(sequence.needs_logits for sequence in sequences):
            for sequence in sequences:  # those tokens are simply drawn again
                sequence.ahead = 0
            replay = self._graph(self._decode_pass, size)
            self._load(spans, size, _DECODE_TILE)
            replay()  # the host works out the masks while the device runs this
            return _download(*self._sample_once(self._hidden[:rows], sequences))()
        replay = self._graph(self._decode_step, size)
        ahead = [sequence.ahead for sequence in sequences]
        moved = [
            Span(one, a + n, b + n, *states) for (one, a, b, *states), n in zip(spans, ahead, strict=True)
        ]
        slots = upload(self._load(moved, size, _DECODE_TILE, steps).slots, device)
        self._load_sampling_params(sequences, size)
        earlier, counts = upload(np.array([[one.ahead_row for one in sequences], ahead]), device)
        ids, logprobs = [*self._ahead_ids[earlier].T], [*self._ahead_logprobs[earlier].T]
        self._ids[:rows] = ids[-1].where(counts > 0, self._ids[:rows])

        unawaited = self._passes_to_leave_running(sequences, steps)
        for step in range(steps):
            self._slots[:rows] = slots[step]
            replay()
            ids.append(self._ids[:rows].clone())
            logprobs.append(self._logprobs[:rows].clone())
            if step + 1 == steps - unawaited:
                wait = _download(torch.stack(ids, 1), torch.stack(logprobs, 1))
        if unawaited:
            self._ahead_ids[:rows] = torch.stack(ids[-PASSES_AHEAD:], 1)
            self._ahead_logprobs[:rows] = torch.stack(logprobs[-PASSES_AHEAD:], 1)
        for row, sequence in enumerate(sequences):
            sequence.ahead, sequence.ahead_row = unawaited, row
        firsts = (PASSES_AHEAD - count for count in ahead)
        return [(own[first:], scores[first:]) for (own, scores), first in zip(wait(), firsts, strict=True)]

    def _passes_to_leave_running(self, sequences: list[Sequence], steps: int) -> int:
        """As many as hold back no reply that is about to reach its limit, but one while others go on."""
        needed = [sequence.tokens_left - sequence.ahead for sequence in sequences]
        if not self._can_run_ahead or max(needed) <= steps:
            return 0
        spare = min((steps - count for count in needed if count <= steps), default=PASSES_AHEAD)
        return min(PASSES_AHEAD, max(1, spare), steps - 1)

    def speculate(self, spans: list[Span], steps: int, drafts: Drafts) -> list[Gain]:
        sequences, width = [span.sequence for span in spans], spans[0].stop - spans[0].start
        work, size = self._draft_step_for(drafts, width), self.batch_size(len(spans))
        if (work, size) not in self._graphs:  # capturing runs the work, on padding
            drafts.clear()
            for sequence in sequences:
                sequence.ahead_with_drafts = None
        replay = self._graph(work, size)
        plan = self._load_plans(spans, size * width, _DRAFT_TILE, PASSES_AHEAD + steps)
        drafts.load(sequences, plan.slots, width)
        temperatures = np.array([one.request.temperature for one in sequences], np.float32)
        _fill(self._temperatures, temperatures.repeat(width), size * width)
        unawaited = PASSES_AHEAD if steps == MAX_PASSES else 0
        for _ in range(steps - unawaited):
            replay()
        wait = drafts.read(len(spans))
        for _ in range(unawaited):
            replay()
        gains = wait()
        for row, (sequence, gain) in enumerate(zip(sequences, gains, strict=True)):
            sequence.ahead_with_drafts = (row, len(gain.tokens)) if unawaited else None
        return gains

    def batch_size(self, sequences: int) -> int:
        return next(size for size in _DECODE_SIZES if size >= sequences)

    def _graph(self, work: Callable[[int], None], size: int) -> Callable[[], Any]:
        if (work, size) not in self._graphs:
            # Capturing runs the work, which must not write over what is cached.
            self._slots.fill_(SCRATCH_PAGE * self._page_size)
            for buffer in (
                self._positions,
                self._segments,
                *(offsets for offsets, _ in self._plans.values()),
            ):
                buffer.zero_()
        return self._graphs.get(work, size)

    def _load_plans(self, spans: list[Span], size: int, decode_tile: int | None, steps: int) -> Plan:
        for key, (offsets, entries) in self._plans.items():
            plan = make_plan(spans, self._page_size, _tile(key, decode_tile), steps, key[0])
            _fill(offsets, plan.offsets, -(-size // plan.tile) + 1, len(plan.entries))
            _fill(entries, plan.entries, len(plan.entries))
        if self._shifts is not None:
            _fill(self._shifts, span_shifts(spans), size)
        return plan

    def _load(self, spans: list[Span], size: int, decode_tile: int | None = None, steps: int = 1) -> Plan:
        plan = self._load_plans(spans, size, decode_tile, steps)
        _fill(
            self._ids, [span.sequence.tokens[-1] for span in spans] if decode_tile else span_ids(spans), size
        )
        _fill(self._positions, plan.positions, size)
        _fill(self._slots, plan.slots[0], size, SCRATCH_PAGE * self._page_size)
        if self._decoder.architecture.recurrent:
            _fill(self._segments, span_segments(spans).astype(np.int32), len(self._segments))
        return plan

    def _load_sampling_params(self, sequences: list[Sequence], size: int) -> None:
        _fill(self._seeds, [sequence.next_seed + sequence.ahead for sequence in sequences], size)
        _fill(self._temperatures, np.array([one.request.temperature for one in sequences], np.float32), size)

    def _prefill_pass(self, size: int) -> None:
        self._hidden[:size] = self._forward(size, segments=size)

    def _decode_pass(self, size: int) -> None:
        self._hidden[:size] = self._forward(size, size, _DECODE_TILE)

    def _decode_step(self, size: int) -> None:
        logits = self._decoder.logits(self._forward(size, size, _DECODE_TILE))
        self._ids[:size], self._logprobs[:size] = self._sample(logits)
        self._positions[:size] += self._slots[:size] >= self._page_size  # padding stays at position 0
        self._positions[:size].clamp_(max=self._last_position)  # a finished reply is decoded on with the rest
        self._seeds[:size] += 1
        if self._decoder.architecture.recurrent:  # a first step may have read a snapshot
            self._segments[:, 2] = self._segments[:, 3]

    def _draft_step(self, drafts: Drafts, width: int, size: int) -> None:
        ids, positions, slots, seeds = drafts.propose(size, width)
        mixer = _KernelMixer(
            self._cache, self._page_size, positions, slots, self._plans, self._segments, _DRAFT_TILE
        )
        logits = self._decoder.logits(self._decoder(ids, self._shifted(positions), mixer))
        drafts.accept(ids, *sample_tokens(logits, self._temperatures[: len(ids)], seeds), width)

    def _forward(
        self, size: int, segments: int, decode_tile: int | None = None, rows: Tensor | None = None
    ) -> Tensor:
        positions, slots = self._positions[:size], self._slots[:size]
        mixer = _KernelMixer(
            self._cache,
            self._page_size,
            positions,
            slots,
            self._plans,
            self._segments[:segments],
            decode_tile,
        )
        return self._decoder(self._ids[:size], self._shifted(positions), mixer, rows)

    def _shifted(self, positions: Tensor) -> Tensor:
        return positions if self._shifts is None else positions + self._shifts[: len(positions)]

    def _forward_with_images(self, spans: list[Span], rows: Tensor) -> Tensor:
        """No graph holds it, so it has tensors of its own, of any size."""
        device, plans = self._ids.device, {}
        ids, positions, images, lookahead = span_batch(spans, device)
        for window, tile in self._plans:
            plan = make_plan(spans, self._page_size, tile, 1, window, lookahead.get(bool(window)))
            plans[window, tile] = upload(plan.offsets, device), upload(plan.entries, device)
        mixer = _KernelMixer(
            self._cache,
            self._page_size,
            upload(plan.positions, device),
            upload(plan.slots[0], device),
            plans,
            upload(span_segments(spans).astype(np.int32), device),
            None,
            {has_window: upload(counts, device) for has_window, counts in lookahead.items()},
        )
        return self._decoder(ids, positions, mixer, rows, images)

    def _sample_once(self, hidden: Tensor, sequences: list[Sequence]) -> tuple[Tensor, Tensor]:
        self._load_sampling_params(sequences, len(sequences))
        ids, logprobs = self._sample(process_logits(self._decoder.logits(hidden), sequences))
        return ids[:, None], logprobs[:, None]

    def _sample(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rows = len(logits)
        return sample_tokens(logits, self._temperatures[:rows], self._seeds[:rows])
