"""Converts a model's files to its own layout as transformers does, for only the tensors that are named."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
)

from etude.model.hub_layout import own_names
from etude.model.policy import Model


class HubReader:
    def __init__(self, empty: Model, stored: Mapping[str, Tensor]) -> None:
        """`empty` is on the meta device, and must stay without an adapter: converters look up its shapes."""
        self._empty = empty
        self._stored = stored
        transforms = get_model_conversion_mapping(empty)
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        self._converters = {pattern: t for t in converters for pattern in t.source_patterns}
        self._renamed: dict[str, str] = {}  # the name on disk, by the name in the model
        # The names on disk and their patterns, by the first tensor that their converter makes.
        self._sources: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._made_with: dict[str, str] = {}  # that first tensor, for each that a converter makes
        state = empty.state_dict()
        on_disk = sorted(stored, key=dot_natural_key)  # experts are stacked in this order
        for name, own, pattern in own_names(empty, transforms, on_disk, state):
            if own in state and pattern is None:
                self._renamed[own] = name
            elif own in state and pattern:
                self._sources[own].append((name, pattern))
                targets = self._converters[pattern].target_patterns
                self._made_with |= {own.replace(targets[0], target): own for target in targets}

    @property
    def names(self) -> set[str]:
        return {*self._renamed, *self._made_with}

    def read(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        converted: dict[str, Tensor] = {}
        for name in names:
            if name in self._renamed:
                yield name, self._stored[self._renamed[name]]
                continue
            if name not in converted:
                converted = self._convert(self._made_with[name])
            yield name, converted.pop(name)

    def _convert(self, first: str) -> dict[str, Tensor]:
        sources = self._sources[first]
        converter = copy.deepcopy(self._converters[sources[0][1]])
        for name, pattern in sources:
            converter.add_tensor(first, name, pattern, self._stored[name])  # type: ignore[arg-type]
        made = converter.convert(first, model=self._empty, config=self._empty.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}
