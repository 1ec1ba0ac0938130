"""The receiving end of vLLM's weight transfers, on the NCCL and IPC of `fake_gpu`."""

import asyncio
import base64
import contextlib
import ctypes
import io
import itertools
import math
import os
import pickle
from pathlib import Path

import numpy as np

from support.engines import fake_gpu
from support.processes import until

_ID_CLASS = "vllm.distributed.device_communicators.pynccl_wrapper:ncclUniqueId"
_INIT_FIELDS = {"ipc": set(), "nccl": {"master_address", "master_port", "rank_offset", "world_size"}}
_UPDATE_FIELDS = {"ipc": {"ipc_handles_pickled", "tensor_sizes"}, "nccl": set()}


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class _AsInVllm(pickle.Unpickler):
    def find_class(self, module, name):
        return {_ID_CLASS: _UniqueId}.get if name == "resolve_name" else super().find_class(module, name)


def _read_unique_id(info):
    from torch.distributed import TCPStore

    store = TCPStore(info["master_address"], info["master_port"], info["world_size"], use_libuv=False)
    return _AsInVllm(io.BytesIO(store.get("broadcast_from/0/0"))).load()


class TransferEngine:
    def __init__(self, server, backend):
        self.backend = backend
        self.gpu_id = fake_gpu.GPU_ID
        self.connections = self.buckets = self.updates = 0
        self.stall_at = None  # the bucket of that number waits, while this is set
        self.is_stalled = False
        self.refused_name = None
        self.is_half_loaded = False
        self._server = server
        self.is_active = self._is_packed = False
        self._workers = []

    async def init_weight_transfer_engine(self, init_info):
        self._check_fields(init_info, _INIT_FIELDS[self.backend], takes_packed=not self._server.is_0_26)
        self._is_packed = init_info.get("packed", False)
        self.connections += 1
        if self.backend == "nccl":
            workers = self._server.flags.tensor_parallel_size
            assert (init_info["rank_offset"], init_info["world_size"]) == (1, 1 + workers)
            port = fake_gpu.port_in(await asyncio.to_thread(_read_unique_id, init_info))
            self.close()
            self._workers = [await asyncio.open_connection("127.0.0.1", port) for _ in range(workers)]
            await self._receive(4)

    async def start_weight_update(self):
        if self.is_active:
            raise RuntimeError("start_weight_update called while a weight update is already active.")
        self.is_active = self.is_half_loaded = True

    async def update_weights(self, update_info):
        if not self.is_active:
            raise RuntimeError("start_weight_update must be called before update_weights.")
        self.is_active = False  # as after any error
        fields = {"names", "dtype_names", "shapes", *_UPDATE_FIELDS[self.backend]}
        self._check_fields(update_info, fields, takes_packed=self._server.is_0_26)
        self.buckets += 1
        if self.updates == 2 and (marker := self._server.environment.get("STAND_IN_DIES_ONCE")):
            with contextlib.suppress(FileExistsError):
                Path(marker).touch(exist_ok=False)
                os._exit(1)
        self.is_stalled = self.buckets == self.stall_at
        await until(lambda: self.buckets != self.stall_at, deadline_s=None)
        parts = self._unpack(update_info) if self.backend == "ipc" else None
        for name, dtype, shape in zip(*map(update_info.get, ("names", "dtype_names", "shapes")), strict=True):
            data = next(parts) if parts else await self._receive(math.prod(shape) * np.dtype(dtype).itemsize)
            if name == self.refused_name:
                raise ValueError(f"There is no module or parameter named {name!r}")
            self._server.model.load({name: np.frombuffer(data, dtype).reshape(shape)})
        self.is_active = True

    async def finish_weight_update(self):
        if not self.is_active:
            raise RuntimeError("finish_weight_update called without a matching start_weight_update.")
        self.is_active = self.is_half_loaded = False
        self.updates += 1

    def close(self):
        for _, writer in self._workers:
            writer.close()

    def _check_fields(self, info, fields, takes_packed):
        if set(info) - ({"packed"} if takes_packed else set()) != fields:
            raise ValueError(f"Invalid info for {self.backend}: {sorted(info)}")

    def _unpack(self, info):
        assert self._is_packed or info.get("packed")
        if self._server.environment.get("VLLM_ALLOW_INSECURE_SERIALIZATION") != "1":
            raise ValueError("Refusing to deserialize `ipc_handles_pickled`")
        handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
        if self.gpu_id not in handles:
            raise ValueError(f"IPC handle not found for GPU UUID {self.gpu_id}.")
        ends = itertools.accumulate(info["tensor_sizes"], initial=0)
        return (handles[self.gpu_id][start:end] for start, end in itertools.pairwise(ends))

    async def _receive(self, size):
        if not self._workers:
            raise RuntimeError("NCCL weight transfer not initialized.")
        for reader, writer in self._workers:
            data = await reader.readexactly(size)
            writer.write(b"!")
        return data
