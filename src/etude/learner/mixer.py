"""How tokens see each other in a prefix tree: attention to their ancestors, and states passed down."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from etude.learner.paths import Ints
from etude.learner.prefix_store import PrefixStore
from etude.learner.tree import Tree
from etude.model import delta_net
from etude.model.architecture import AttentionLayer, ExpertLayer, RecurrentLayer
from etude.model.attention import attend
from etude.model.delta_net import Segment
from etude.model.device import upload

_TILE = 256
_KEYS_KEPT = 4 * _TILE


class TreeMixer:
    """Implements `Mixer`. Each layout is worked out once, when the first layer asks for it."""

    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        use_kernels: bool,
        routing: NDArray[np.int16] | None = None,
        store: PrefixStore | None = None,
        lookahead: dict[bool, Ints] | None = None,
    ) -> None:
        """`routing` is the sampler's choice of experts for each node, or -1 where that is not known."""
        self._tree = tree
        self._device = device
        self._use_kernels = use_kernels
        self._routing = None if routing is None else upload(routing, device).long()
        self._store = store or PrefixStore()
        self._lookahead = lookahead or {}
        self._attention: dict[tuple[int | None, int], Callable[..., Tensor]] = {}
        self._with_prefix: dict[int, tuple[Tensor, Tensor]] = {}
        self._convolutions: dict[int, Callable[[Tensor, Tensor], Tensor]] = {}
        # Recurrent states at the trunk's end, each with the gradient that the pieces below it left.
        self.state_gradients: list[tuple[Tensor, Tensor | None]] = []

    def attend(
        self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        tree = self._tree
        if (kind := (layer.window, layer.width)) not in self._attention:
            make: Callable[..., Callable[..., Tensor]] = _TorchAttention
            if self._use_kernels:
                from etude.model.kernels.tree_attention import TreeAttention

                make = TreeAttention
            ends = tree.prefix + np.append(np.full(tree.prefix, tree.size), tree.subtree_end)
            ahead = self._lookahead.get(bool(layer.window))
            self._attention[kind] = make(
                ends,
                np.append(np.arange(tree.prefix), tree.positions),
                layer,
                queries,
                None if ahead is None else np.pad(ahead, (tree.prefix, 0)),
            )
        if tree.is_piece:
            if layer.stores_keys:
                self._with_prefix[layer.index] = (
                    self._store.extend(f"keys {layer.index}", keys, tree),
                    self._store.extend(f"values {layer.index}", values, tree),
                )
            keys, values = self._with_prefix[layer.cache_index]
        return self._attention[kind](layer, queries, keys, values, sinks)

    def convolve(self, layer: RecurrentLayer, inputs: Tensor, weight: Tensor) -> Tensor:
        tree, name = self._tree, f"convolution {layer.index}"
        earlier = layer.conv_taps - 1 if tree.is_piece else 0  # rows that stand before the roots
        if layer.conv_taps not in self._convolutions:
            taps = _ancestors(np.append(np.arange(earlier) - 1, tree.parents + earlier), layer.conv_taps)
            if self._use_kernels:
                from etude.model.kernels.convolution import TreeConvolution

                self._convolutions[layer.conv_taps] = TreeConvolution(taps, self._device)
            else:  # a row of zeros stands before the start of each sequence
                rows = upload(taps + 1, self._device)
                self._convolutions[layer.conv_taps] = lambda x, w: delta_net.convolve(
                    pad(x, (0, 0, 1, 0)), rows, w
                )
        if not earlier:
            return self._convolutions[layer.conv_taps](inputs, weight)
        history = self._store.state(name, tree, inputs)
        inputs = pad(inputs, (0, 0, earlier, 0)) if history is None else torch.cat([history, inputs])
        self._end_trunk(name, inputs[tree.trunk : tree.trunk + earlier])
        return self._convolutions[layer.conv_taps](inputs, weight)[earlier:]

    def delta_rule(
        self, layer: RecurrentLayer, queries_keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
    ) -> Tensor:
        """Each segment starts from its parent's last state, so its children's gradients add up there."""
        inputs, name = (queries_keys, values, log_decays, betas), f"delta rule {layer.index}"
        if (first := self._store.state(name, self._tree, *inputs)) is None:
            first = log_decays.new_zeros(layer.value_heads, layer.key_width, layer.value_width)
        if self._use_kernels:
            from etude.model.kernels.delta_rule import tree_delta_rule

            outputs, last = tree_delta_rule(layer, *inputs, first, self._segments_on_device)
        else:
            segments, states, parts = sorted(self._segments[0]), {len(self._segments[0]): first[None]}, []
            lengths = [segment.length for segment in segments]
            for segment, *own in zip(segments, *(x[None].split(lengths, 1) for x in inputs), strict=True):
                output, states[segment.target] = delta_net.delta_rule(states[segment.source], *own)
                parts.append(output[0])
            outputs, last = torch.cat(parts), states[self._last_of_trunk.target][0]
        self._end_trunk(name, last)
        return outputs

    def route(self, layer: ExpertLayer, chosen: Tensor) -> Tensor:
        if self._routing is None:
            return chosen
        replayed = self._routing[:, layer.index, : layer.top_k]
        return replayed.where(replayed >= 0, chosen)

    def _end_trunk(self, name: str, state: Tensor) -> None:
        if self._tree.trunk:
            self.state_gradients.append((state, self._store.exchange_state(name, self._tree, state)))

    @functools.cached_property
    def _segments(self) -> tuple[list[Segment], list[range]]:
        return unbranched_segments(self._tree.parents, self._tree.trunk)

    @functools.cached_property
    def _last_of_trunk(self) -> Segment:
        """With no trunk, it is the first segment."""
        return max(segment for segment in self._segments[0] if segment.start < max(1, self._tree.trunk))

    @functools.cached_property
    def _segments_on_device(self) -> tuple[Tensor, list[range], Tensor, Segment]:
        segments, levels = self._segments
        table, subtree_end = np.array(segments, np.int32), self._tree.subtree_end
        return upload(table, self._device), levels, upload(subtree_end, self._device), self._last_of_trunk


def _ancestors(parents: Ints, count: int) -> Ints:
    """Each node's nearest ancestors, oldest first, and then itself. -1 is before the root."""
    columns = [np.arange(len(parents))]
    while len(columns) < count:
        columns.insert(0, np.append(parents, -1)[columns[0]])
    return np.stack(columns, 1)


def unbranched_segments(parents: Ints, trunk: int) -> tuple[list[Segment], list[range]]:
    """The segments by depth, each with its own index as its target, and the range of each depth.

    One ends with the trunk. The roots' source is the index after the last.
    """
    previous = np.arange(len(parents)) - 1
    jumps = (parents != previous) | (parents < 0)
    starts = np.flatnonzero(jumps | np.isin(previous, [trunk - 1, *parents[jumps]]))
    sources = np.searchsorted(starts, parents[starts], "right") - 1
    depths = np.zeros(len(starts), np.int64)
    for index, source in enumerate(sources):
        depths[index] = depths[source] + 1 if source >= 0 else 0
    order = np.argsort(depths, kind="stable")
    renumbered = np.append(np.argsort(order), len(order))
    table = np.stack([starts, np.diff(starts, append=len(parents)), renumbered[sources], renumbered[:-1]], 1)
    ends = np.bincount(depths).cumsum().tolist()
    return [Segment(*row) for row in table[order].tolist()], list(map(range, [0, *ends], ends))


class _TorchAttention:
    """Each tile of queries reads only its own tokens and their ancestors, not the whole tree."""

    def __init__(
        self,
        subtree_end: Ints,
        positions: Ints,
        layer: AttentionLayer,
        like: Tensor,
        lookahead: Ints | None = None,
    ) -> None:
        """The arrays describe the keys. The last of those are the tokens of the queries, `like`."""
        self._tiles, device = [], like.device
        for start in range(len(subtree_end) - len(like), len(subtree_end), _TILE):
            queries = np.arange(start, min(start + _TILE, len(subtree_end)))[:, None]
            last_seen = queries if lookahead is None else queries + lookahead[queries]
            keys = np.flatnonzero(subtree_end[: last_seen.max() + 1] > start)
            visible = (keys <= last_seen) & (queries < subtree_end[keys])
            if layer.window:
                visible &= positions[queries] - positions[keys] < layer.window
                keys, visible = keys[visible.any(0)], visible[:, visible.any(0)]
            self._tiles.append((torch.from_numpy(keys).to(device), torch.from_numpy(visible).to(device)))

    def __call__(
        self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        def attend_tile(tile: Tensor, seen: Tensor, visible: Tensor) -> Tensor:
            by_token = (tile, keys.index_select(0, seen), values.index_select(0, seen))
            query, key, value = (heads.transpose(0, 1) for heads in by_token)
            return attend(
                layer, query, key, value, visible, None if sinks is None else sinks[:, None]
            ).transpose(0, 1)

        outputs = []
        keeps_scores = sinks is not None or layer.softcap
        for tile, (seen, visible) in zip(queries.split(_TILE), self._tiles, strict=True):
            inputs = (tile, seen, visible)
            # Every tile's own copy of a long history would make memory grow with the square of its length.
            deep = torch.is_grad_enabled() and (keeps_scores or len(seen) > _KEYS_KEPT)
            outputs.append(
                checkpoint(attend_tile, *inputs, use_reentrant=False) if deep else attend_tile(*inputs)
            )
        return torch.cat(outputs)
