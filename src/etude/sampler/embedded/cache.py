"""The sampler's memory: paged keys and values, recurrent states, and the experts that each token took."""

import math

import numpy as np
import torch
from torch import Tensor

from etude.model.architecture import ExpertLayer
from etude.model.decoder import Decoder

Shape = tuple[int, ...]

_SLOTS_ZEROED_AHEAD = 4096


def _shapes(decoder: Decoder) -> tuple[dict[int, Shape], list[Shape], list[Shape]]:
    """Of one slot in each layer: for keys and values, for the delta rule, and for its convolution."""
    attention, recurrent = decoder.architecture.attention.values(), decoder.architecture.recurrent.values()
    return (
        {layer.index: (2, layer.key_heads, layer.width) for layer in attention if layer.stores_keys},
        [(layer.value_heads, layer.key_width, layer.value_width) for layer in recurrent],
        [(layer.conv_taps - 1, layer.channels) for layer in recurrent],
    )


def bytes_per_token(decoder: Decoder) -> int:
    keys_values = sum(map(math.prod, _shapes(decoder)[0].values())) * int(decoder.model.dtype.itemsize)
    return keys_values + 2 * math.prod(decoder.architecture.routing_shape)


def bytes_per_state(decoder: Decoder) -> int:
    _, states, histories = _shapes(decoder)
    return 4 * sum(map(math.prod, states)) + sum(map(math.prod, histories)) * int(
        decoder.model.dtype.itemsize
    )


class KVCache:
    """All but the routing exists only while sampling, so kernels reach it through tables of addresses."""

    def __init__(self, decoder: Decoder, slots: int, state_slots: int) -> None:
        architecture, self._model = decoder.architecture, decoder.model
        self._shapes = _shapes(decoder)
        self._state_slots = state_slots
        self._zeroed = 0
        self.layers: dict[int, Tensor] = {}  # [slots, key or value, heads, width]
        self.states: list[Tensor] = []
        self.conv_states: list[Tensor] = []
        counts = (len(architecture.attention), len(architecture.recurrent), len(architecture.recurrent))
        self._table = torch.zeros(
            3, 16 * math.ceil(max(counts) / 16), dtype=torch.int64, device=self._model.device
        )
        self.addresses, self.state_addresses, self.conv_addresses = self._table
        routing = torch.from_numpy(np.zeros((slots, *architecture.routing_shape), architecture.routing_dtype))
        self.routing = routing.to(self._model.device)

    def allocate(self, slots: int) -> None:
        if self.layers:
            return
        dtype, (keys_values, state_shapes, conv_shapes) = self._model.dtype, self._shapes
        layers = {i: self._table.new_empty(slots, *shape, dtype=dtype) for i, shape in keys_values.items()}
        # A state is always written before it is read.
        states = [
            self._table.new_empty(self._state_slots, *shape, dtype=torch.float32) for shape in state_shapes
        ]
        conv_states = [self._table.new_empty(self._state_slots, *shape, dtype=dtype) for shape in conv_shapes]
        table = np.zeros(self._table.shape, np.int64)
        for row, tensors in zip(
            table, (layers.items(), enumerate(states), enumerate(conv_states)), strict=True
        ):
            for index, tensor in tensors:
                row[index] = tensor.data_ptr()
        self._table.copy_(torch.from_numpy(table))
        self.layers, self.states, self.conv_states = layers, states, conv_states
        self._zeroed = 0

    def zero_through(self, slots: int) -> None:
        """Unwritten slots are read and given no weight, which would not cancel a stray NaN.

        Most steps use a small part of the cache, so the rest is never touched.
        """
        if slots > self._zeroed and self.layers:
            start, self._zeroed = self._zeroed, slots + _SLOTS_ZEROED_AHEAD
            torch._foreach_zero_([layer[start : self._zeroed] for layer in self.layers.values()])

    def free(self) -> None:
        self.layers, self.states, self.conv_states = {}, [], []

    def record_routing(self, layer: ExpertLayer, slots: Tensor, chosen: Tensor) -> Tensor:
        """By cache slot, so that a sequence which takes a cached page also has its tokens' routing."""
        self.routing[:, layer.index, : layer.top_k].index_copy_(0, slots, chosen.to(self.routing.dtype))
        return chosen
