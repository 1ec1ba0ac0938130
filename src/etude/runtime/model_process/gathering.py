"""Gives the first rank whole weights, one at a time, when every rank has only its shard."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from etude.learner.process_group import ProcessGroup
from etude.learner.shard_rounding import gathering_buffers
from etude.model import lora
from etude.model.policy import Policy
from etude.runtime.model_process.hub_tensors import NamedTensor, hub_tensors
from etude.runtime.model_process.snapshot import Snapshot

_DONE = -1


class WeightGatherer:
    """The first rank names each tensor, and the others follow until it says that it is done.

    They keep no place in the list. So transfers to several servers may take turns, and any may break off.
    """

    def __init__(
        self, policy: Policy, dtype: torch.dtype, group: ProcessGroup, on_progress: Callable[[], None]
    ) -> None:
        self._snapshot = Snapshot.of_working_weights(policy.model)  # over the shards' own memory
        self._shards: list[Any] = list(self._snapshot.weights.values())
        self._dtype = dtype
        self._group = group
        self._on_progress = on_progress

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """The first rank may take from `weights` inside this, while the others are in `follow`."""
        try:
            yield
        finally:
            self._group.max(_DONE)

    def follow(self) -> None:
        while (index := int(self._group.max(_DONE))) != _DONE:
            dist.all_gather_into_tensor(*gathering_buffers(self._shards[index], self._dtype))
            self._on_progress()

    def weights(self) -> Iterator[NamedTensor]:
        """In the type that they compute in."""
        for index, (name, tensor) in enumerate(self._snapshot.weights.items()):
            if hasattr(tensor, "to_local"):
                # If memory runs out, no other rank is waiting yet.
                whole, own = gathering_buffers(tensor, self._dtype)
                self._group.max(index)
                dist.all_gather_into_tensor(whole, own)
                self._on_progress()
                yield name, whole[: len(tensor)]
            else:
                yield name, tensor

    def write(self, folder: Path) -> None:
        snapshot = self._snapshot
        if lora.adapter_config(snapshot.model):
            replace(snapshot, weights={name: tensor.cpu() for name, tensor in self.weights()}).write(folder)
        else:
            snapshot.write_in_parts(folder, hub_tensors(snapshot.model, self.weights()), self._dtype)
