"""Programmatic dependent launch: from Hopper on, a kernel starts up while the one before it is ending.

A decoding pass is hundreds of kernels of a few microseconds each, so the gaps between them count.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

HOPPER_MULTIPROCESSORS = 132  # of an H100 or H200


@triton.jit
def follow_previous_kernel() -> None:
    """A kernel that is launched with `early_launch` must call this before it reads or writes memory."""
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def early_launch(like: Tensor) -> dict[str, bool]:
    """The options of such a launch, on the device of `like`."""
    return {"launch_pdl": True} if gpu_generation(like.device) >= 9 else {}


@functools.cache
def gpu_generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA GPU, which is 9 for Hopper. Any other device's is 0."""
    is_nvidia = device.type == "cuda" and torch.version.cuda
    return torch.cuda.get_device_capability(device)[0] if is_nvidia else 0
