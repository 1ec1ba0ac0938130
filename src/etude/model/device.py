"""Chooses the device, and measures its memory."""

import re
import subprocess
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.errors import ConfigError
from etude.processes.machine import available_memory

Version = tuple[int, int]


def choose_device(wanted: str, gpu: int = 0) -> torch.device:
    """Never falls back to the CPU while a GPU sits idle: that run would be a hundred times slower."""
    if wanted == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        if gpu >= (count := torch.cuda.device_count()):
            raise ConfigError(
                f"cluster.devices asks for more GPUs than the {count} that are visible. Lower it."
            )
        if not torch.version.cuda or _has_kernels_for(torch.cuda.get_device_capability(gpu)):
            torch.cuda.set_device(gpu)
            return torch.device("cuda", gpu)
        raise _wrong_build(_driver_cuda_version() or (12, 0), torch.cuda.get_device_capability(gpu))
    if driver_cuda := _driver_cuda_version():
        listed = _ask_driver(r"(?m)^(\d+)\.(\d+)$", "--query-gpu=compute_cap", "--format=csv,noheader")
        raise _wrong_build(driver_cuda, listed)
    if wanted == "cuda":
        raise ConfigError('model.device is "cuda", but there is no NVIDIA GPU. Set it to "auto" or "cpu".')
    return torch.device("cpu")


def _has_kernels_for(capability: Version) -> bool:
    """Machine code (`sm_80`) runs on later GPUs of its generation, and PTX (`compute_80`) on any later."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


def _wrong_build(driver_cuda: Version, capability: Version | None) -> ConfigError:
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    # Only cu126 has kernels for GPUs before Turing, such as the V100, and it has none for Blackwell.
    if capability and capability < (7, 5):
        index = "cu126"
    elif driver_cuda >= (13, 0):
        index = "cu130"
    else:
        index = "cu128" if capability and capability >= (10, 0) else "cu126"
    too_old = " Update the driver to 525 or later first." if driver_cuda < (12, 0) else ""
    return ConfigError(
        f"There is an NVIDIA GPU whose driver supports CUDA {driver_cuda[0]}.{driver_cuda[1]}, but "
        f"torch {torch.__version__}, {build}, cannot use it.{too_old} Install a build that can:\n"
        f"  pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{index}\n"
        'Check too that CUDA_VISIBLE_DEVICES does not hide it. To use the CPU, set model.device = "cpu".'
    )


def _driver_cuda_version() -> Version | None:
    return _ask_driver(r"CUDA (?:UMD )?Version: *(\d+)\.(\d+)")


def _ask_driver(pattern: str, *options: str) -> Version | None:
    try:
        report = subprocess.run(
            ["nvidia-smi", *options], capture_output=True, text=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(pattern, report.stdout)
    return (int(found[1]), int(found[2])) if found else None


def compute_dtype(device: torch.device) -> torch.dtype:
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # From pinned memory the copy does not wait for the work already queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Starts to copy them to the host. Its result waits for that, and not for work that is queued later."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> list[Tensor]:
        if copied:
            copied.synchronize()
        return copies

    return wait


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still allocate."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    return available_memory()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
