"""Chooses the layers that a LoRA adapter goes on, and names them as peft's config does."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from etude.errors import ConfigError
from etude.model.policy import Model, tower_prefixes, towers

_ROUTERS = {"gate", "router", "shared_expert_gate"}


def choose_targets(model: Model, wanted: Sequence[str] | None) -> dict[str, Any]:
    """Arguments for `peft.LoraConfig`. Each of `wanted` is the end of a layer's name, or "experts"."""
    tower_names = towers(model)
    modules, linear, experts = _text_layers(model)
    chosen = set(target_names(model, wanted))
    # In a mixture, peft would take a bare "up_proj" to mean the experts too, and double their rank.
    shortest = 2 if experts else 1
    others = {end for name in {*modules, *experts} - chosen for end in _endings(name)}

    def shorten(names: list[str]) -> list[str]:
        unique = ([e for e in _endings(name)[shortest - 1 :] if e not in others] or [name] for name in names)
        return sorted({ends[0] for name, ends in zip(names, unique, strict=True) if name in chosen})

    names = {"target_modules": shorten(linear), "target_parameters": shorten(experts) or None}
    excluded = f"({'|'.join(map(re.escape, tower_names))})(\\..*)?" if tower_names else None
    return names | {"exclude_modules": excluded}


def target_names(model: Model, wanted: Sequence[str] | None = None) -> list[str]:
    """The whole names of linear layers and of experts' stacked weights."""
    modules, linear, experts = _text_layers(model)
    if wanted is None:
        return [name for name in linear + experts if not _ROUTERS.intersection(name.split("."))]
    return list(dict.fromkeys(n for target in wanted for n in _matches(target, linear, experts, modules)))


def _text_layers(model: Model) -> tuple[dict[str, Any], list[str], list[str]]:
    """Its modules, and the names of its linear layers and experts' weights, leaving out any adapter's."""
    prefixes = tower_prefixes(model)
    modules = {
        name: module
        for name, module in model.named_modules()
        if not f"{name}.".startswith(prefixes) and ".lora_" not in name
    }
    linear = [
        name
        for name, module in modules.items()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    ]
    experts = [
        f"{name}.{weight}"
        for name, module in modules.items()
        if "is_transposed" in vars(module)  # transformers' experts interface
        for weight, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    ]
    return modules, linear, experts


def weight_of(model: Model, target: str) -> tuple[str, str]:
    """The name of the module that holds a target's weight, and that weight's name in it."""
    owner, _, last = target.rpartition(".")
    is_stack = isinstance(getattr(model.get_submodule(owner), last), torch.Tensor)
    return (owner, last) if is_stack else (target, "weight")


def _endings(name: str) -> list[str]:
    """From the shortest to the whole name."""
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _matches(target: str, linear: list[str], experts: list[str], modules: dict[str, Any]) -> list[str]:
    found = [name for name in linear + experts if target in _endings(name)]
    found += [name for name in experts if target in _endings(name.rpartition(".")[0])]
    if found:
        return found
    named = [module for name, module in modules.items() if target in _endings(name)]
    if not named:
        problem = "matches no layer of the text model"
    elif isinstance(named[0], torch.nn.Embedding | torch.nn.Linear):
        problem = "is the model's head or an embedding, and those take no adapter"
    else:
        problem = "is not a linear layer"
    choices = [*dict.fromkeys(name.rpartition(".")[2] for name in linear), *["experts"] * bool(experts)]
    raise ConfigError(f"{target!r} in model.lora_targets {problem}. Choose from {', '.join(choices)}.")
