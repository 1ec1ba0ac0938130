"""Exports a model that is too large for the host's memory, a layer at a time."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from etude.errors import RunError
from etude.model.lazy_model import open_adapter, open_model
from etude.model.tensor_files import find_weights, read_into
from etude.runtime.model_process.hub_tensors import NamedTensor, hub_tensors
from etude.runtime.model_process.snapshot import Snapshot, rounded


def write_by_layers(source: Path, draft: Path, as_adapter: bool, trusted: bool, dtype_name: str) -> None:
    """Raises unless the tensors read back as they were written."""
    dtype: torch.dtype = getattr(torch, dtype_name)
    if as_adapter:
        adapter = Snapshot.of_working_weights(open_adapter(source, trusted)).round_to(dtype)
        adapter.export(draft)
        back = {name: torch.empty_like(tensor) for name, tensor in adapter.weights.items()}
        read_into(back, find_weights(draft))
        _require_same({name: _checksum(t) for name, t in adapter.weights.items()}, iter(back.items()))
        return
    lazy, written = open_model(str(source), trust_remote_code=trusted), {}
    model, snapshot = lazy.model, Snapshot.of_working_weights(lazy.model)

    def own_tensors() -> Iterator[NamedTensor]:
        for name, tensor in lazy.read(snapshot.weights):
            narrow = rounded(model, name, tensor.float() if tensor.is_floating_point() else tensor, dtype)
            written[name] = _checksum(narrow)
            yield name, narrow

    def on_disk() -> Iterator[NamedTensor]:
        renamed = model.hub_layout.renamed
        for name, tensor in hub_tensors(model, own_tensors()):
            if name in renamed:  # a tied weight goes under each name that it came with
                yield from ((other, tensor) for other, own in renamed.items() if own == renamed[name])
            else:
                yield name, rounded(model, name, tensor, dtype)

    snapshot.write_in_parts(draft, on_disk(), dtype)
    _require_same(written, open_model(str(draft), trust_remote_code=trusted).read(written))


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def _require_same(checksums: dict[str, int], tensors: Iterator[NamedTensor]) -> None:
    for name, tensor in tensors:
        if _checksum(tensor) != checksums[name]:
            raise RunError(f"The exported model's {name} differs from the checkpoint's. Report a bug.")
