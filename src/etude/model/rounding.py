"""Rounds weights to bfloat16 without bias.

Pretrained weights lie on bfloat16's grid, so rounding to the nearest hides an update until it is half the way
to the next value. Here each element has its own threshold, a hash of its index. A tensor that has moved a
hundredth of the way has a hundredth of its elements there, and the same masters always give the same weights.
"""

import torch
from torch import Tensor

_CHUNK = 2**22  # elements
_LARGEST = torch.finfo(torch.bfloat16).max


def round_weight(master: Tensor, dtype: torch.dtype) -> Tensor:
    """In place of `master.to(dtype)`."""
    if dtype != torch.bfloat16 or master.dtype == dtype:
        return master.to(dtype)
    round_into(weight := torch.empty_like(master, dtype=dtype), master)
    return weight


@torch.no_grad()
def round_into(weight: Tensor, master: Tensor, start: int = 0) -> None:
    """Both may be a chunk of a flattened tensor, from the index `start`. `kernels/adam.py` restates this."""
    if weight.dtype != torch.bfloat16:
        weight.copy_(master)
        return
    if master.numel() > _CHUNK:
        rows = _CHUNK * len(master) // master.numel()
        pieces = (tensor.split(rows) if rows else tensor.unbind() for tensor in (weight, master))
        for part, source in zip(*pieces, strict=True):
            round_into(part, source, start)
            start += part.numel()
        return
    master = master.to(weight.device).float()
    dither = _dither(start, master.numel(), weight.device).view(master.shape)
    dither.mul_(master.abs() < _LARGEST)  # or the sum could carry into infinity
    bits = dither.add_(master.view(torch.int32)).bitwise_right_shift_(16).masked_fill_(master.isnan(), 0x7FC0)
    weight.copy_(bits.short().view(torch.bfloat16))


def _dither(start: int, count: int, device: torch.device) -> Tensor:
    """16 bits for each index. The arithmetic wraps around, as does an index past 2**31."""
    mixed = torch.arange(count, dtype=torch.int32, device=device).add_((start + 2**31) % 2**32 - 2**31)
    mixed.add_(1).mul_(0x61C88647)
    mixed.bitwise_xor_(mixed >> 16).mul_(0x21F0AAAD)
    mixed.bitwise_xor_(mixed >> 15).mul_(0x735A2D97)
    return mixed.bitwise_right_shift_(16).bitwise_and_(0xFFFF)
