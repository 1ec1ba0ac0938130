"""NCCL and CUDA's IPC for a CPU, so that the rest of a weight transfer runs as it does on a GPU.

`python -m support.engines.fake_gpu` is a model process that has them.
"""

import contextlib
import ctypes
import socket
import threading

GPU_ID = "the-learners-gpu"
_PORT_BYTES = 2


class FakeNccl:
    """Rank 0's library, over loopback. As in NCCL, a rank that dies leaves it waiting until it is aborted."""

    def __init__(self):
        self._listeners, self._peers, self._aborted = {}, {}, {}

    def ncclGetUniqueId(self, unique_id):
        listener = socket.create_server(("127.0.0.1", 0))
        self._listeners[port := listener.getsockname()[1]] = listener
        ctypes.memmove(unique_id, port.to_bytes(_PORT_BYTES), _PORT_BYTES)

    def ncclCommInitRank(self, handle, size, unique_id, rank):
        assert rank == 0
        with self._listeners.pop(port := port_in(unique_id)) as listener:
            self._peers[port] = [listener.accept()[0] for _ in range(size - 1)]
        self._aborted[port] = threading.Event()
        handle.contents.value = port

    def ncclAllReduce(self, data, _, count, dtype, operation, handle, stream):
        assert (dtype, operation) == (7, 0)  # a sum of float32
        self._send(handle, ctypes.string_at(data, 4 * count))

    def ncclBroadcast(self, data, _, count, dtype, root, handle, stream):
        assert (dtype, root) == (1, 0)  # bytes
        self._send(handle, ctypes.string_at(data, count))

    def ncclCommAbort(self, handle):
        self._aborted[handle.value].set()
        for peer in self._peers[handle.value]:
            with peer, contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def _send(self, handle, data):
        for peer in self._peers[handle.value]:
            with contextlib.suppress(OSError):
                peer.sendall(data)
                if peer.recv(1):
                    continue
            self._aborted[handle.value].wait()


def port_in(unique_id):
    return int.from_bytes(bytes(unique_id)[:_PORT_BYTES])


def install(set_attribute):
    from etude.runtime.model_process import nccl, weight_senders

    library = FakeNccl()
    set_attribute(nccl, "load_library", lambda: library)
    set_attribute(weight_senders, "ipc_handles", lambda buffer: {GPU_ID: buffer.numpy().tobytes()})
    set_attribute(weight_senders, "BUCKET_BYTES", 2**16)


if __name__ == "__main__":
    from etude.runtime.model_process import server

    install(setattr)
    server.ModelServer.is_on_gpu = lambda _: True
    server.main()
