"""Attention over a prefix tree in plain PyTorch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from etude.learner.tree import Ints

_TILE = 256
_KEYS_KEPT = 4 * _TILE


class TorchTreeAttention:
    """Each tile of queries reads only its own tokens and their ancestors, not the whole tree."""

    def __init__(self, subtree_end: Ints, device: torch.device) -> None:
        self._tiles = []
        for start in range(0, len(subtree_end), _TILE):
            queries = np.arange(start, min(start + _TILE, len(subtree_end)))[:, None]
            keys = np.flatnonzero(subtree_end[: start + _TILE] > start)
            visible = (keys <= queries) & (queries < subtree_end[keys])
            self._tiles.append((torch.from_numpy(keys).to(device), torch.from_numpy(visible).to(device)))

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for tile, (seen, visible) in zip(queries.split(_TILE), self._tiles, strict=True):
            inputs = (tile, keys, values, seen, visible)
            # Every tile's own copy of a long history would make memory grow with the square of its length.
            deep = torch.is_grad_enabled() and len(seen) > _KEYS_KEPT
            outputs.append(checkpoint(_attend, *inputs, use_reentrant=False) if deep else _attend(*inputs))
        return torch.cat(outputs)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, visible: Tensor) -> Tensor:
    by_token = (queries, keys.index_select(0, seen), values.index_select(0, seen))
    query, key, value = (heads.transpose(0, 1)[None] for heads in by_token)
    return scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)[0].transpose(0, 1)
