"""The learner's torch.distributed process group: joining it, and reducing numbers across its ranks."""

import os
import re
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

# The run notices a dead or silent rank and ends the others, so this only has to outlast the run's own limits.
_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class ProcessGroup:
    """With one rank, nothing here needs a process group."""

    size: int = 1

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, value: float) -> float:
        return self._reduce((value,), dist.ReduceOp.MAX)[0]

    def _reduce(self, values: tuple[float, ...], operation: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation)
        return tensor.tolist()


def open_store(host: str) -> TCPStore:
    """Where the ranks meet. Left to itself, the store would listen on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return TCPStore(host, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach())


def find_store(host: str, port: int) -> TCPStore:
    return TCPStore(host, port)


def keep_to_loopback(host: str) -> None:
    """If the peers meet on loopback, gloo and NCCL listen nowhere else."""
    if host.startswith("127."):
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, loopback)


def join(store: TCPStore, rank: int, size: int, device: torch.device) -> ProcessGroup:
    keep_to_loopback(store.host)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT, world_size=size, rank=rank, store=store)
    # NCCL connects on first use. It must take its memory before the cache is sized, and fail before a step.
    dist.all_reduce(joined := torch.ones((), device=device))
    return ProcessGroup(int(joined))


def new_cpu_group() -> Any:
    """For collectives that run beside the learner's. It would not inherit the limit."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def explain_broken_contact(error: BaseException) -> str | None:
    """The cause and the fix, if a collective failed. gloo's bare `RuntimeError` names its source file."""
    text = str(error).strip()
    if not (isinstance(error, dist.DistError) or "gloo/transport" in text):
        return None
    cause = " ".join([text.partition("\n")[0], *re.findall(r"Last error:\n(.+)", text)])
    if "shared memory" in cause or "/dev/shm" in cause:
        return f"{cause}\nMake room in /dev/shm. In Docker, start the container with --shm-size=1g or more."
    if "NCCL" in cause:
        return f"{cause}\nRun it with NCCL_DEBUG=INFO, and read the ranks' logs."
    return f"{cause}\nCheck the network between them."
