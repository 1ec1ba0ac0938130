"""A bare NCCL communicator. vLLM's workers join one for weight transfers, and torch.distributed cannot."""

import ctypes
import functools
import operator
import pickle
import pkgutil
from typing import Any

from torch import Tensor

_UINT8, _FLOAT32, _SUM = 1, 7, 0
_VLLM_ID_CLASS = "vllm.distributed.device_communicators.pynccl_wrapper:ncclUniqueId"


class NcclError(RuntimeError):
    pass


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@functools.cache
def load_library() -> Any:
    """The copy that torch has loaded already."""
    library = ctypes.CDLL("libnccl.so.2")
    pointer, number, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    library.ncclCommInitRank.argtypes = [ctypes.POINTER(pointer), number, _UniqueId, number]
    for collective in (library.ncclAllReduce, library.ncclBroadcast):
        collective.argtypes = [pointer, pointer, size, number, number, pointer, pointer]
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = ctypes.c_char_p
    return library


class _Call:
    """Is unpickled as the call's result, so it can stand for a class that only the reader can import."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Communicator:
    """Rank 0, on the current device's default stream. `abort` may be called while another thread waits."""

    def __init__(self) -> None:
        self._library = load_library()
        self._id = _UniqueId()
        self._handle = ctypes.c_void_p()
        self._is_aborted = False
        self._call("ncclGetUniqueId", ctypes.pointer(self._id))

    def id_for_vllm(self) -> bytes:
        """vLLM unpickles it, and needs an instance of its own class."""
        from_bytes = operator.methodcaller("from_buffer_copy", bytes(self._id))
        return pickle.dumps(_Call(from_bytes, _Call(pkgutil.resolve_name, _VLLM_ID_CLASS)))

    def join(self, size: int) -> None:
        handle = ctypes.c_void_p()
        self._call("ncclCommInitRank", ctypes.pointer(handle), size, self._id, 0)
        self._handle = handle

    def all_reduce(self, floats: Tensor) -> None:
        data = floats.data_ptr()
        self._call("ncclAllReduce", data, data, floats.numel(), _FLOAT32, _SUM, self._handle, None)

    def broadcast(self, tensor: Tensor) -> None:
        data = tensor.data_ptr()
        self._call("ncclBroadcast", data, data, tensor.nbytes, _UINT8, 0, self._handle, None)

    def abort(self) -> None:
        """Ends its kernels, which would wait for ever for a rank that has died."""
        self._is_aborted = True
        if self._handle:
            self._library.ncclCommAbort(self._handle)

    def _call(self, name: str, *arguments: Any) -> None:
        if self._is_aborted:
            raise NcclError("the communicator was aborted")
        if code := getattr(self._library, name)(*arguments):
            texts = (self._library.ncclGetErrorString(code), self._library.ncclGetLastError(None))
            raise NcclError(f"{name} failed: {b'. '.join(filter(None, texts)).decode(errors='replace')}")
