"""Rounds a rank's shard of a master to the bits that `model/rounding.py` gives those rows of the whole."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from etude.model.rounding import round_into

logger = logging.getLogger(__name__)


@torch.no_grad()
def round_shard(weight: Any, dtype: torch.dtype) -> Tensor:
    """This rank's rows of a DTensor. The last ranks may have fewer, and are padded with anything."""
    local, rows = weight.to_local(), math.ceil(len(weight) / dist.get_world_size())
    own: Tensor = local.new_empty((rows, *local.shape[1:]), dtype=dtype)
    if local.dtype == dtype:
        own[: len(local)] = local
    elif len(local):
        _choose_rounding(local.device)(own[: len(local)], local, dist.get_rank() * own.numel())
    return own


def gathering_buffers(weight: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For an all-gather: room for every rank's rows, and this rank's."""
    own = round_shard(weight, dtype)
    return own.new_empty((len(own) * dist.get_world_size(), *own.shape[1:])), own


def round_when_gathered(master: Any, dtype: torch.dtype) -> None:
    """FSDP2 calls these two methods of a local tensor, if it has them, in place of its own cast."""
    detached = master.detach()  # or the master would refer to itself, and be freed late

    def before(mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> tuple[tuple[Tensor], None]:
        return (round_shard(detached, dtype),), None

    def after(gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None) -> Any:
        return (gathered[0], ()) if out is None else None  # `out` is a view of what was gathered

    local = master._local_tensor  # `to_local` may give a view of it
    local.fsdp_pre_all_gather, local.fsdp_post_all_gather = before, after


@functools.cache
def _choose_rounding(device: torch.device) -> Callable[[Tensor, Tensor, int], None]:
    """Every all-gather rounds. The kernel costs what a cast does, and needs no copy to be kept."""
    if device.type != "cuda":
        return round_into
    try:
        from etude.model.kernels import adam

        master = torch.zeros(16, device=device)
        adam.round_into(master.bfloat16(), master, 0)
    except Exception:
        logger.warning("Triton cannot round the shards, so every pass is slower.", exc_info=True)
        return round_into
    return adam.round_into
