"""Host tensors in page-locked memory, which a GPU copies to and from while it computes.

PyTorch's own pinned tensors are rounded up to a power of two, which would add a third to an optimiser's size.
"""

import contextlib
import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etude.errors import RunError


class _Pages(mmap.mmap):
    """The tensor over these pages keeps them alive."""

    unpin: Callable[[], Any] | None = None

    def __del__(self) -> None:
        if self.unpin:
            self.unpin()


def pinned_zeros(shape: torch.Size, device: torch.device) -> Tensor:
    """In float32, for copies to and from `device`. If that is the CPU, nothing needs locking."""
    if not shape.numel():
        return torch.zeros(shape, dtype=torch.float32)
    pages = _Pages(-1, 4 * shape.numel(), mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # where there are huge pages, they lock sooner
        pages.madvise(mmap.MADV_HUGEPAGE)
    # Writing maps the pages on all cores. The driver would map them on one.
    tensor = torch.frombuffer(pages, dtype=torch.float32).view(shape).zero_()
    if device.type == "cuda":
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            raise RunError(
                f"Host memory for the optimiser's state cannot be pinned (CUDA error {error}). Free some "
                'host memory, or set train.optimizer_state = "device".'
            )
        pages.unpin = functools.partial(runtime.cudaHostUnregister, tensor.data_ptr())
    return tensor
