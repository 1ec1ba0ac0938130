"""Prefill and decode passes in plain PyTorch."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from etude.model import delta_net
from etude.model.architecture import AttentionLayer, ExpertLayer, RecurrentLayer
from etude.model.attention import attend
from etude.model.decoder import Decoder
from etude.model.delta_net import NO_STATE
from etude.sampler.embedded.cache import KVCache
from etude.sampler.embedded.drafts import Drafts, Gain
from etude.sampler.embedded.logits import process_logits
from etude.sampler.embedded.plan import Sampled, completing, make_plan, span_batch, span_segments, span_shifts
from etude.sampler.embedded.sampling import sample_tokens
from etude.sampler.embedded.scheduler import SchedulerLimits, Span

_PREFILL_TILE, _DECODE_TILE, _DRAFT_TILE = 64, 16, 32


class _PagedMixer:
    """Implements `Mixer`, for one pass."""

    def __init__(
        self, spans: list[Span], cache: KVCache, page_size: int, tile: int, lookahead: dict[bool, np.ndarray]
    ) -> None:
        self._cache = cache
        self._page_size = page_size
        self._lookahead = lookahead
        self._plan_for = functools.cache(
            lambda window: make_plan(spans, page_size, tile, 1, window, lookahead.get(bool(window)))
        )
        self._tiles: dict[tuple[int | None, int], list[tuple[slice, Tensor, Tensor]]] = {}
        self._segments = span_segments(spans)
        self.plan = self._plan_for(None)
        self._slots = self._upload(self.plan.slots[0])

    def attend(
        self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        cache = self._cache.layers[layer.cache_index]
        if layer.stores_keys:
            cache.index_copy_(0, self._slots, torch.stack([keys, values], 1))
        _, heads, width = queries.shape
        if (kind := (layer.window, heads // layer.key_heads)) not in self._tiles:
            self._tiles[kind] = self._lay_out_tiles(*kind, queries.dtype)
        outputs = []
        for rows, slots, bias in self._tiles[kind]:
            seen_keys, seen_values = cache.index_select(0, slots).permute(1, 2, 0, 3)
            # Query heads that share a key head become extra rows, which spares repeating the keys.
            grouped = queries[rows].transpose(0, 1).reshape(layer.key_heads, -1, width)
            row_sinks = (
                None if sinks is None else sinks.repeat_interleave(len(queries[rows])).view(grouped.shape[:2])
            )
            mixed = attend(layer, grouped, seen_keys, seen_values, bias, row_sinks)
            outputs.append(mixed.reshape(heads, -1, width).transpose(0, 1))
        return torch.cat(outputs)

    def convolve(self, layer: RecurrentLayer, inputs: Tensor, weight: Tensor) -> Tensor:
        pool, kept = self._cache.conv_states[layer.index], layer.conv_taps - 1
        _, lengths, sources, targets = self._segments.T
        earlier = self._read(pool, sources)
        history = torch.cat(
            [part for pair in zip(earlier, inputs.split(lengths.tolist()), strict=True) for part in pair]
        )
        ends = (lengths + kept).cumsum()
        pool[self._upload(targets)] = history[self._upload(ends[:, None] + np.arange(-kept, 0))]
        firsts = np.arange(len(inputs)) + np.repeat(np.arange(len(lengths)) * kept, lengths)
        return delta_net.convolve(history, self._upload(firsts[:, None] + np.arange(kept + 1)), weight)

    def delta_rule(
        self, layer: RecurrentLayer, queries_keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
    ) -> Tensor:
        pool, outputs = self._cache.states[layer.index], values.new_empty(values.shape)
        by_length = defaultdict(list)
        for segment in self._segments:
            by_length[segment[1]].append(segment)
        for length, segments in by_length.items():
            starts, _, sources, targets = np.array(segments).T
            rows = self._upload(starts[:, None] + np.arange(length))
            inputs = (tensor[rows] for tensor in (queries_keys, values, log_decays, betas))
            outputs[rows], pool[self._upload(targets)] = delta_net.delta_rule(
                self._read(pool, sources), *inputs
            )
        return outputs

    def route(self, layer: ExpertLayer, chosen: Tensor) -> Tensor:
        return self._cache.record_routing(layer, self._slots, chosen)

    def _lay_out_tiles(
        self, window: int | None, group: int, dtype: torch.dtype
    ) -> list[tuple[slice, Tensor, Tensor]]:
        """For each tile: its rows, the slots that it reads, and the bias that hides some of them."""
        plan, within, tiles = self._plan_for(window), np.arange(self._page_size), []
        ahead = self._lookahead.get(bool(window), np.zeros_like(plan.positions))
        for index, (start, stop) in enumerate(itertools.pairwise(plan.offsets)):
            page, position, first, end = plan.entries[start:stop].T[:, :, None]
            rows = slice(index * plan.tile, (index + 1) * plan.tile)
            token = np.arange(len(plan.positions))[rows, None, None]
            distance = plan.positions[token] - (position + within)
            visible = (first <= token) & (token < end) & (distance >= -ahead[token])
            visible &= distance < (window or np.inf)
            bias = np.where(visible.reshape(len(token), -1), np.float32(0), np.float32(-np.inf))
            slots = self._upload((page * self._page_size + within).ravel())
            tiles.append((rows, slots, self._upload(np.tile(bias, (group, 1))).to(dtype)))
        return tiles

    def _read(self, pool: Tensor, slots: np.ndarray) -> Tensor:
        states = pool[self._upload(slots)]
        states[self._upload(slots == NO_STATE)] = 0
        return states

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._cache.addresses.device)


class TorchRunner:
    uses_graphs = False

    def __init__(self, decoder: Decoder, cache: KVCache, limits: SchedulerLimits) -> None:
        self._decoder = decoder
        self._cache = cache
        self._page_size = limits.page_size

    def prefill(self, spans: list[Span]) -> Callable[[], Sampled]:
        sampled = self._run(spans, _PREFILL_TILE)
        return lambda: sampled

    def decode(self, spans: list[Span], steps: int) -> Sampled:
        """Takes one step however many are allowed: without graphs there is nothing to gain from more."""
        return self._run(spans, _DECODE_TILE)

    def speculate(self, spans: list[Span], steps: int, drafts: Drafts) -> list[Gain]:
        sequences, width = [span.sequence for span in spans], spans[0].stop - spans[0].start
        mixer = _PagedMixer(spans, self._cache, self._page_size, _DRAFT_TILE, {})
        drafts.load(sequences, mixer.plan.slots, width)
        rows = drafts.propose(len(spans), width)
        positions = rows.positions + rows.positions.new_tensor(span_shifts(spans))
        logits = self._decoder.logits(self._decoder(rows.ids, positions, mixer))
        temperatures = [one.request.temperature for one in sequences for _ in range(width)]
        drawn, logprobs = sample_tokens(logits, temperatures, rows.seeds.tolist())
        drafts.accept(
            rows.ids, rows.ids.new_tensor(drawn), rows.ids.new_tensor(logprobs, dtype=torch.float32), width
        )
        return drafts.read(len(spans))()

    def batch_size(self, sequences: int) -> int:
        step = 1 << max(0, sequences.bit_length() - 3)  # a quarter of it at most
        return -(-sequences // step) * step

    def _run(self, spans: list[Span], tile: int) -> Sampled:
        ids, positions, images, lookahead = span_batch(spans, self._decoder.model.device)
        mixer = _PagedMixer(spans, self._cache, self._page_size, tile, lookahead)
        hidden = self._decoder(ids, positions, mixer, images=images)
        sequences, rows = completing(spans)
        if not sequences:
            return []
        temperatures, seeds = [s.request.temperature for s in sequences], [s.next_seed for s in sequences]
        logits = process_logits(self._decoder.logits(hidden[rows]), sequences)
        tokens, logprobs = sample_tokens(logits, temperatures, seeds)
        return [([token], [logprob]) for token, logprob in zip(tokens, logprobs, strict=True)]
