"""Counts the bytes that a process has allocated. Mapped files are not among them.

`python -m support.memory` is a model process that answers `take_peak`.
"""

import ctypes
import gc

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

_LIBC = ctypes.CDLL(None)
needs_glibc = pytest.mark.skipif(not hasattr(_LIBC, "mallinfo2"), reason="needs glibc 2.33 or later")


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h")
    ]


def allocated():
    _LIBC.mallinfo2.restype = _Mallinfo
    info = _LIBC.mallinfo2()
    return info.mapped + info.used


class PeakMemory(TorchDispatchMode):
    """Looks after each of torch's operations that gives a large tensor."""

    peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if getattr(result, "nbytes", 0) >= 2**17:
            self.peak = max(self.peak, allocated())
        return result

    def take_peak(self):
        """The most since the last call, and what is allocated now."""
        gc.collect()
        peak, self.peak = self.peak, 0
        return max(peak, allocated()), allocated()


if __name__ == "__main__":
    from etude.runtime.model_process import server

    with PeakMemory() as memory:
        server.ModelServer.take_peak = lambda _: memory.take_peak()
        server.main()
