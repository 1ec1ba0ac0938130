"""Copies the weights and the optimiser off the device, and writes and reads them."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from etude.errors import RunError
from etude.learner.optimizer import Optimizer
from etude.model.policy import Policy
from etude.store.layout import OPTIMIZER_FILE, WEIGHTS_FILE


def _to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Snapshot:
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    configs: list[Any]

    @classmethod
    def of(cls, policy: Policy, optimizer: Optimizer) -> Self:
        model = policy.model
        stored = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
        config = copy.deepcopy(model.config)
        config.dtype = torch.float32
        weights = {name: tensor.detach().contiguous() for name, tensor in (policy.masters | buffers).items()}
        return cls(weights, optimizer.state(), [config, model.generation_config])

    def copy_to_host(self) -> Self:
        """One that later updates do not change."""
        return replace(self, weights=_to_host(self.weights), optimizer=_to_host(self.optimizer))

    def write(self, folder: Path) -> None:
        """The folder is one that transformers loads."""
        try:
            save_file(self.weights, folder / WEIGHTS_FILE, {"format": "pt"})
            save_file(self.optimizer, folder / OPTIMIZER_FILE)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        for config, name in zip(self.configs, ("config.json", "generation_config.json"), strict=True):
            config.to_json_file(folder / name)


def restore_optimizer(optimizer: Optimizer, folder: Path) -> None:
    try:
        with safe_open(folder / OPTIMIZER_FILE, "pt") as file:
            for name, tensor in optimizer.state().items():
                tensor.copy_(file.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Cannot read {folder / OPTIMIZER_FILE}: {error}. Restore the file, or start a new run_dir "
            "with model.path set to that folder."
        ) from error
