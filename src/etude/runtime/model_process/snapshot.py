"""What a checkpoint holds of the learner: copies it off the device, and writes and reads it."""

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from etude.learner.learner import Learner
from etude.model import four_bit, lora
from etude.model.hub_layout import write_configs
from etude.model.policy import Model
from etude.model.rounding import round_weight
from etude.model.tensor_files import find_weights, read_into, stored_names
from etude.runtime.model_process.hub_tensors import NamedTensor, in_buckets
from etude.store import layout

_CRITIC = "critic/"
_EXPORT_FILE_BYTES = 50 * 10**9
_PART_BYTES = 4 * 2**30
_FEWEST_PARTS = 16


def _to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Training waits for this. Zeroing maps the new pages on all cores, where a GPU's copy would use one."""
    return {name: torch.zeros_like(tensor, device="cpu").copy_(tensor) for name, tensor in tensors.items()}


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})


def _write_index(folder: Path, metadata: dict[str, Any], files: dict[str, str]) -> None:
    index = {"metadata": metadata, "weight_map": files}
    (folder / f"{layout.WEIGHTS_FILE}.index.json").write_text(json.dumps(index, indent=2))


def rounded(model: Model, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 tensor in `dtype`, unless the model needs it exact."""
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if tensor.dtype != torch.float32 or any(re.search(pattern, name) for pattern in exact):
        return tensor
    return tensor.to(dtype) if name in model.hub_layout.untrained else round_weight(tensor, dtype)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error


@dataclass(frozen=True)
class Snapshot:
    model: Model  # for its configs and its layout on disk
    weights: dict[str, Tensor]
    training: dict[str, Tensor]  # what only a resume needs: the optimiser, and the critic

    @classmethod
    def of(cls, learner: Learner) -> Self:
        training = dict(learner.actor.optimizer.state)
        if critic := learner.critic:
            state = critic.policy.masters | critic.optimizer.state
            training |= {_CRITIC + name: tensor.detach() for name, tensor in state.items()}
        return cls._of_weights(learner.actor.policy.model, learner.actor.policy.masters, training)

    @classmethod
    def of_working_weights(cls, model: Model) -> Self:
        """In the type that they compute in, for a sampler elsewhere."""
        return cls._of_weights(model, {n: p for n, p in model.named_parameters() if p.requires_grad}, {})

    @classmethod
    def _of_weights(cls, model: Model, trained: dict[str, Tensor], training: dict[str, Tensor]) -> Self:
        if lora.adapter_config(model):
            weights = {lora.stored_name(name): tensor for name, tensor in trained.items()}
        else:
            stored, towers = model.state_dict().keys(), model.hub_layout.tower_prefixes
            others = dict([*model.named_parameters(), *model.named_buffers()])
            every = trained | {name: tensor for name, tensor in others.items() if name not in trained}
            weights = {n: t for n, t in every.items() if n in stored and not n.startswith(towers)}
        return cls(model, {name: tensor.detach() for name, tensor in weights.items()}, training)

    @property
    def size(self) -> int:
        """In bytes, on all ranks together."""
        tensors = [*self.weights.values(), *self.training.values()]
        if not lora.adapter_config(self.model):
            on_disk = self.model.hub_layout
            tied = Counter(on_disk.renamed.values()) - Counter(self.weights.keys())
            tensors += [*on_disk.untrained.values(), *(self.weights[name] for name in tied.elements())]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def copy_to_host(self) -> Self:
        """One that later updates do not change."""
        return replace(self, weights=_to_host(self.weights), training=_to_host(self.training))

    def round_to(self, dtype: torch.dtype) -> Self:
        """Rounds the model's own weights too, so that it computes what the export will."""
        if dtype == torch.float32:
            return self
        narrow = functools.partial(rounded, self.model, dtype=dtype)
        weights = {name: narrow(name, tensor) for name, tensor in self.weights.items()}
        for name, tensor in weights.items():
            self.weights[name].copy_(tensor)
        on_disk = self.model.hub_layout
        self.model.hub_layout = replace(
            on_disk, untrained={name: narrow(name, tensor) for name, tensor in on_disk.untrained.items()}
        )
        return replace(self, weights=weights)

    def write(self, folder: Path) -> None:
        """The folder is one that transformers or peft loads."""
        with _as_os_error():
            if lora.adapter_config(self.model):
                _save(self.weights, folder / layout.ADAPTER_FILE)
            else:
                _save(self.model.hub_layout.to_disk(self.model, self.weights), folder / layout.WEIGHTS_FILE)
            if self.training:
                _save(self.training, folder / layout.OPTIMIZER_FILE)
        self._write_configs(folder)

    def export(self, folder: Path) -> None:
        """As `write`, but the weights of a large model take several files."""
        if lora.adapter_config(self.model):
            self.write(folder)
            return
        with _as_os_error():
            tensors = self.model.hub_layout.to_disk(self.model, self.weights)
            split = split_torch_state_dict_into_shards(tensors, max_shard_size=_EXPORT_FILE_BYTES)
            for file, names in split.filename_to_tensors.items():
                _save({name: tensors[name] for name in names}, folder / file)
        if split.is_sharded:
            _write_index(folder, split.metadata, split.tensor_to_filename)
        self._write_configs(folder)

    def write_in_parts(self, folder: Path, tensors: Iterable[NamedTensor], dtype: torch.dtype) -> None:
        """Writes `tensors`, which are under their names on disk, and holds only one small file's at once."""
        limit, files, size = min(_PART_BYTES, self.size // _FEWEST_PARTS), dict[str, str](), 0
        on_host = ((name, tensor.to("cpu", copy=True)) for name, tensor in tensors)
        with _as_os_error():
            for number, part in enumerate(in_buckets(on_host, limit), 1):
                _save(dict(part), file := folder / f"model-{number:05d}.safetensors")
                files |= {name: file.name for name, _ in part}
                size += sum(tensor.nbytes for _, tensor in part)
                part.clear()
        _write_index(folder, {"total_size": size}, files)
        write_configs(self.model, dtype, folder)

    def begin_sharded_write(self, folder: Path, groups: list[Any]) -> Callable[[], None]:
        """Copies this rank's shards, and returns what waits for the write. Each part needs its own group."""
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.filesystem import FileSystemWriter
        from torch.distributed.checkpoint.state_dict_saver import async_save

        parts = ((self.weights, layout.SHARDED_WEIGHTS), (self.training, layout.SHARDED_OPTIMIZER))
        # The default writer waits on a CUDA stream from its own thread, which opens GPU 0 on every rank.
        writes: list[Any] = [
            async_save(dict(tensors), storage_writer=FileSystemWriter(folder / name), process_group=group)
            for (tensors, name), group in zip(parts, groups, strict=True)
        ]

        def finish() -> None:
            for error in [write.exception() for write in writes]:
                if isinstance(error, CheckpointException):
                    raise OSError(str(next(iter(error.failures.values()))[0])) from error
                if error:
                    raise error
            if dist.get_rank() == 0:
                self._write_configs(folder)
                if not lora.adapter_config(self.model):
                    with _as_os_error():
                        self.model.hub_layout.write_beside_shards(folder / layout.SHARDED_WEIGHTS)

        return finish

    def restore(self, folder: Path, with_weights: bool) -> None:
        """Whatever the number of ranks that wrote it. A run that had no critic starts one afresh."""
        if with_weights:
            read_into(self.weights, find_weights(folder))
        sharded = folder / layout.SHARDED_OPTIMIZER
        source = sharded if sharded.is_dir() else folder / layout.OPTIMIZER_FILE
        had_critic = any(name.startswith(_CRITIC) for name in stored_names(source))
        read_into({n: t for n, t in self.training.items() if had_critic or not n.startswith(_CRITIC)}, source)

    def _write_configs(self, folder: Path) -> None:
        if adapter := lora.adapter_config(self.model):
            adapter.save_pretrained(folder)
            if four_bit.quantized_weights(self.model):
                four_bit.mark_adapter(folder)
        else:
            write_configs(self.model, next(iter(self.weights.values())).dtype, folder)
