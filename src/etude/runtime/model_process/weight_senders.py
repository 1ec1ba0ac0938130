"""The learner's end of vLLM's IPC and NCCL weight transfers. vLLM itself is not imported."""

import base64
import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from etude.learner.process_group import keep_to_loopback, open_store
from etude.runtime.model_process.hub_tensors import NamedTensor, in_buckets
from etude.runtime.model_process.nccl import Communicator
from etude.sampler.remote.weights import SenderRequest

BUCKET_BYTES = 2**29
_ABORT_WAIT_S = 10.0

Source = Callable[[], Iterable[NamedTensor]]


class WeightSender:
    """Serves one server. Its public methods are the steps that `sampler/remote/transfer.py` asks for."""

    def __init__(self, request: SenderRequest, source: Source, device: torch.device) -> None:
        self._request = request
        self._source = source
        self._device = device
        self._buckets: Iterator[list[NamedTensor]] | None = None

    def init_info(self) -> dict[str, Any]:
        return {}

    def connect(self) -> Future[None] | None:
        """This and `send` run while the server is asked for its part. A future may never end."""
        return None

    def stage(self) -> dict[str, Any] | None:
        """Readies the next bucket, and returns its `update_info`. After the last it returns None."""
        self._buckets = self._buckets or in_buckets(self._source(), BUCKET_BYTES)
        # The widest types go first, so that each tensor of a packed bucket is aligned.
        bucket = sorted(next(self._buckets, []), key=lambda item: -item[1].itemsize)
        details = self._hold([tensor for _, tensor in bucket])
        if not bucket:
            self._buckets = None
            return None
        torch.get_device_module(self._device).synchronize(self._device)
        return details | {
            "names": [name for name, _ in bucket],
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
            "shapes": [list(tensor.shape) or [1] for _, tensor in bucket],  # vLLM cannot unpack a scalar
        }

    def send(self) -> Future[None] | None:
        return None

    def close(self) -> None:
        self._hold([])

    def _hold(self, tensors: list[Tensor]) -> dict[str, Any]:
        """Keeps these for the server to read, in place of the last ones."""
        raise NotImplementedError


class IpcSender(WeightSender):
    """Packs each bucket into a buffer, which a server on the same GPU maps and copies."""

    _buffer: Tensor | None = None

    def _hold(self, tensors: list[Tensor]) -> dict[str, Any]:
        if not tensors:
            self._buffer = None
            return {}
        sizes = [tensor.nbytes for tensor in tensors]
        if self._buffer is None or len(self._buffer) < sum(sizes):
            self._buffer = None
            with _without_expandable_segments():
                self._buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        for part, tensor in zip(self._buffer[: sum(sizes)].split(sizes), tensors, strict=True):
            part.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        handles = base64.b64encode(pickle.dumps(ipc_handles(self._buffer))).decode()
        return {"ipc_handles_pickled": handles, "tensor_sizes": sizes}


def ipc_handles(buffer: Tensor) -> dict[str, Any]:
    """By the GPU's id. Each is good for one reader."""
    return {str(torch.cuda.get_device_properties(buffer.device).uuid): reduce_tensor(buffer)[1]}


@contextlib.contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """To share such a segment takes a system call that containers usually forbid."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    is_on = "expandable_segments:True" in settings
    if is_on:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        if is_on:
            torch._C._accelerator_setAllocatorSettings(settings)


class NcclSender(WeightSender):
    """Broadcasts each tensor to the server's workers, from where it lies."""

    def __init__(self, request: SenderRequest, source: Source, device: torch.device) -> None:
        super().__init__(request, source, device)
        host = request.host or _address_towards(request.server_host)
        keep_to_loopback(host)
        self._tensors: list[Tensor] = []
        self._communicator = Communicator()
        self._store = open_store(host)
        self._store.set("broadcast_from/0/0", self._communicator.id_for_vllm())  # type: ignore[arg-type]

    def init_info(self) -> dict[str, Any]:
        return {
            "master_address": self._store.host,
            "master_port": self._store.port,
            "rank_offset": 1,
            "world_size": 1 + self._request.workers,
        }

    def connect(self) -> Future[None]:
        def join() -> None:
            self._communicator.join(1 + self._request.workers)
            self._communicator.all_reduce(self._tensors[0])  # as each of vLLM's workers does on joining

        self._hold([torch.zeros(1, dtype=torch.float32)])
        return self._in_thread(join)

    def send(self) -> Future[None]:
        def broadcast() -> None:
            for tensor in self._tensors:
                self._communicator.broadcast(tensor)

        return self._in_thread(broadcast)

    def close(self) -> None:
        wait([self._in_thread(self._communicator.abort)], _ABORT_WAIT_S)
        super().close()

    def _hold(self, tensors: list[Tensor]) -> dict[str, Any]:
        self._tensors = [tensor.to(self._device).contiguous() for tensor in tensors]
        return {}

    def _in_thread(self, work: Callable[[], None]) -> Future[None]:
        """NCCL's calls have no time limit, so each gets a thread that can be left behind."""
        done: Future[None] = Future()
        backend = torch.get_device_module(self._device)

        def run() -> None:
            try:
                backend.set_device(self._device)
                work()
                backend.synchronize(self._device)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return done


SENDERS = {"ipc": IpcSender, "nccl": NcclSender}


def _address_towards(host: str) -> str:
    """This machine's address on its route to `host`. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as unused:
        unused.connect((host, 1))
        return str(unused.getsockname()[0])
