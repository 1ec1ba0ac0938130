"""How a model lay on disk, so that it is written back that way.

On loading, transformers renames tensors, fuses some, and skips those that the class has no use for.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import custom_object_save

from etude.model.policy import Model, tower_prefixes

PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "chat_template.json"),
)
_UNTRAINED_FILE = "untrained.safetensors"

Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class HubLayout:
    shapes: Shapes  # of every tensor on disk
    renamed: dict[str, str]  # a tensor's name in the model, by its name on disk, unless it is converted too
    untrained: dict[str, Tensor]  # towers, and tensors that the class does not load, as they were on disk
    tower_prefixes: tuple[str, ...]  # of the names in the model that `untrained` stands for
    files: dict[str, bytes]

    def __deepcopy__(self, _: Any) -> Self:
        return self

    @classmethod
    def attach(
        cls, model: Model, shapes: Shapes, stored: Mapping[str, Tensor], files: dict[str, bytes]
    ) -> None:
        """`stored` holds at least the untrained tensors. With no `shapes`, the model keeps its own names."""
        state = model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}  # of tied weights
        transforms = get_model_conversion_mapping(model)
        prefixes = tower_prefixes(model) if shapes else ()
        renamed, untrained, used = {}, {}, set()
        for name, own, pattern in own_names(model, transforms, shapes, state):
            if own not in state or own.startswith(prefixes):
                untrained[name] = stored[name]
            elif pattern is None:
                renamed[name] = first_names[id(state[own])]
            else:
                used.add(pattern)
        # `revert_weight_conversion` undoes these. An untrained tensor's converter is not among them.
        model._weight_conversions = [
            t
            for t in transforms
            if (used.intersection(t.source_patterns) if isinstance(t, WeightConverter) else t.was_used())
        ]
        model.hub_layout = cls(shapes, renamed, untrained, prefixes, files)

    def to_disk(self, model: Model, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every tensor of the model's files, given `weights` under the model's own names."""
        tensors, seen = dict(self.untrained), set()
        for name, own in self.renamed.items():
            tensors[name] = weights[own].to("cpu", copy=own in seen)  # safetensors stores nothing shared
            seen.add(own)
        converted = {name: tensor.cpu() for name, tensor in weights.items() if name not in seen}
        tensors.update(self.unconvert(model, converted))
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def unconvert(self, model: Model, converted: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tensors on disk that transformers made these from."""
        for name, tensor in revert_weight_conversion(model, converted).items():
            # transformers does not undo a transposition that it chose by the shape.
            is_transposed = tensor.ndim > 1 and [*tensor.shape] != self.shapes.get(name) == [*tensor.mT.shape]
            yield name, tensor.mT if is_transposed else tensor

    def write_beside_shards(self, shards: Path) -> None:
        """Shards have the model's own names. With this, they can be exported without the first model."""
        save_file(self.untrained, shards / _UNTRAINED_FILE, {"shapes": json.dumps(self.shapes)})


def own_names(
    model: Model, transforms: list[Any], on_disk: Iterable[str], state: dict[str, Tensor]
) -> Iterator[tuple[str, str, str | None]]:
    """Each name on disk, its name in the model, and the pattern of its converter if it has one."""
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    for name in on_disk:
        own, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        yield (name, name, None) if own not in state and name in state else (name, own, pattern)


def layer_of(name: str) -> str:
    """What the names of one layer's tensors have in common. Any other tensor stands alone."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


def read_beside_shards(shards: Path) -> tuple[Shapes, dict[str, Tensor]]:
    if not (file := shards / _UNTRAINED_FILE).is_file():  # as in formats 1 and 2
        return {}, {}
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["shapes"]), load_file(file)


def write_configs(model: Model, dtype: torch.dtype, folder: Path) -> None:
    """And the model's own code, if it has any, and its processor's files."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        part.dtype = dtype
    for defined in (config, model):
        if defined._auto_class:
            custom_object_save(defined, folder, config)
    config.to_json_file(folder / "config.json")
    # `save_pretrained` refuses some generation configs that transformers loads.
    model.generation_config.to_json_file(folder / "generation_config.json")
    for name, content in model.hub_layout.files.items():
        (folder / name).write_bytes(content)
