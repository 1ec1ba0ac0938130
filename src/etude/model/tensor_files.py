"""Reads a checkpoint's tensors, from a safetensors file or from the shards of several ranks."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from etude.errors import RunError
from etude.store.layout import ADAPTER_FILE, SHARDED_WEIGHTS, WEIGHTS_FILE


def find_weights(checkpoint: Path) -> Path:
    return next(
        (path for path in (checkpoint / SHARDED_WEIGHTS, checkpoint / ADAPTER_FILE) if path.exists()),
        checkpoint / WEIGHTS_FILE,
    )


def stored_names(source: Path) -> set[str]:
    """In a safetensors file, or in a folder that torch.distributed.checkpoint wrote."""
    if source.is_dir():
        return set(_listing(source))
    with _reading(source), safe_open(source, "pt") as file:
        return set(file.keys())


@torch.no_grad()
def read_into(tensors: dict[str, Tensor], source: Path) -> None:
    """From either kind of source, into whole tensors or this rank's shards. It is not a collective."""
    with _reading(source):
        if source.is_dir():
            import torch.distributed.checkpoint as dcp

            with warnings.catch_warnings(action="ignore"):  # that it is not a collective
                dcp.load(dict(tensors), checkpoint_id=source, no_dist=True)  # type: ignore[attr-defined]
            return
        with safe_open(source, "pt") as file:
            for name, tensor in tensors.items():
                tensor.copy_(_like(tensor, file.get_tensor(name)))


def read_shards(shards: Path, names: Collection[str] | None = None) -> dict[str, Tensor]:
    """Whole tensors: all of them, or those that are named."""
    listed = _listing(shards)
    tensors = {n: torch.empty(listed[n].size, dtype=listed[n].properties.dtype) for n in names or listed}
    read_into(tensors, shards)
    return tensors


def _like(tensor: Any, whole: Tensor) -> Tensor:
    if not hasattr(tensor, "device_mesh"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)


def _listing(shards: Path) -> dict[str, Any]:
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    with _reading(shards):
        return dict(FileSystemReader(shards).read_metadata().state_dict_metadata)


@contextlib.contextmanager
def _reading(source: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # torch.distributed.checkpoint's error is no `Exception`, and importing it takes a second.
        if not isinstance(error, OSError | SafetensorError) and not hasattr(error, "failures"):
            raise
        cause = str(error).strip().rpartition("\n")[2]
        raise RunError(
            f"Cannot read {source}: {cause}. Restore it, or start a new run_dir with model.path set to "
            "a folder whose weights are whole."
        ) from error
