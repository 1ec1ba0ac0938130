"""Streams tensors that live in host memory through the device, a chunk at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_CHUNK = 2**23  # elements. Its copies take much longer than the host needs to queue them
_BUFFERS = 3  # one chunk arrives while one is updated and one leaves


class Offload:
    """Copies in each direction have a stream of their own, so they overlap each other and the work."""

    def __init__(
        self, rows: Sequence[Sequence[Tensor]], on_host: Sequence[int], device: torch.device
    ) -> None:
        """A row is contiguous tensors of one size. Those in the columns `on_host` are pinned float32."""
        self._rows = rows
        self._on_host = on_host
        self._device = device
        self._backend = torch.get_device_module(device)  # a CPU's streams do nothing
        self._upload, self._download = self._backend.Stream(), self._backend.Stream()

    def __iter__(self) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
        """Each chunk's start in its row, and its tensors, all on the device.

        What the current stream writes to them goes back to the host.
        """
        backend, upload, download = self._backend, self._upload, self._download
        compute, chunks = backend.current_stream(), self._chunks()
        size = max((len(chunk[0]) for _, chunk in chunks), default=0)
        buffers = [
            {column: torch.empty(size, dtype=torch.float32, device=self._device) for column in self._on_host}
            for _ in range(_BUFFERS)
        ]
        emptied: list[Any] = [None] * _BUFFERS
        upload.wait_stream(compute)  # queued work may still use the memory that the buffers were given
        try:
            for number, (start, chunk) in enumerate(chunks):
                turn = number % _BUFFERS
                staged = {column: buffer[: len(chunk[0])] for column, buffer in buffers[turn].items()}
                if emptied[turn] is not None:
                    upload.wait_event(emptied[turn])
                with backend.stream(upload):
                    for column, tensor in staged.items():
                        tensor.copy_(chunk[column], non_blocking=True)
                compute.wait_stream(upload)
                yield start, tuple(staged.get(column, tensor) for column, tensor in enumerate(chunk))
                download.wait_stream(compute)
                with backend.stream(download):
                    for column, tensor in staged.items():
                        chunk[column].copy_(tensor, non_blocking=True)
                emptied[turn] = download.record_event()
        finally:
            backend.synchronize(self._device)  # then the host may read its tensors, and free the buffers

    def _chunks(self) -> list[tuple[int, tuple[Tensor, ...]]]:
        """The largest first. Small ones between them would hold the buffers, and leave the bus idle."""
        chunks = (
            (start, tuple(tensor.detach().view(-1)[start : start + _CHUNK] for tensor in row))
            for row in self._rows
            for start in range(0, row[0].numel(), _CHUNK)
        )
        return sorted(chunks, key=lambda chunk: -len(chunk[1][0]))
