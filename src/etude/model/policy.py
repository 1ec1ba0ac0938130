"""A model on its device."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.model.pinned import pinned_zeros
from etude.model.rounding import round_weight

# transformers' models are reached through attributes that differ by architecture.
Model = Any


@dataclass(frozen=True)
class Policy:
    """A model, and the float32 masters of those of its weights that are trained."""

    model: Model
    masters: dict[str, Tensor]
    root: torch.nn.Module | None = None  # a sharded model runs only inside a call of this
    # Adam's state is in host memory. So are the masters, unless FSDP2 gathers the weights from them.
    state_on_host: bool = False

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def vocab_size(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def context_limit(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)


def place(
    model: Model,
    device: torch.device,
    dtype: torch.dtype,
    trainable: bool,
    state_on_host: bool = False,
    undithered: tuple[str, ...] = (),
) -> Policy:
    """Casts only the parameters: buffers, such as rotary frequencies, keep their precision.

    Frozen weights whose names start with one of `undithered` round to the nearest, as in other programs.
    """
    masters = {}
    for name, parameter in model.named_parameters():
        is_trained = trainable and parameter.requires_grad
        if state_on_host and is_trained:
            masters[name] = pinned_zeros(parameter.shape, device).copy_(parameter.data)
            parameter.data = round_weight(parameter.data.to(device), dtype).contiguous()
            continue
        stored = parameter.data.to(device)
        is_dithered = is_trained or not name.startswith(undithered)
        parameter.data = round_weight(stored, dtype) if is_dithered else stored.to(dtype)
        if is_trained:
            masters[name] = parameter if dtype == torch.float32 else stored.float()
    # Dropout stays off in training too, or the learner would not see the distribution that was sampled.
    return Policy(model.to(device).eval(), masters, state_on_host=state_on_host)


def towers(model: Model) -> list[str]:
    """The modules that text never passes through, such as a vision encoder and its projection."""
    if model.config.get_text_config() is model.config:
        return []
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    found: list[str] = []
    for name, module in model.named_modules():
        weights = set(module.parameters())
        if weights and weights.isdisjoint(text) and not any(name.startswith(f"{n}.") for n in found):
            found.append(name)
    return found


def tower_prefixes(model: Model) -> tuple[str, ...]:
    """The name of any weight in a tower starts with one of these."""
    return tuple(f"{name}." for name in towers(model))


def text_layers(model: Model) -> list[torch.nn.Module]:
    """The text model's repeated blocks, none of which lies inside another."""
    kinds = getattr(model, "_no_split_modules", None) or ()
    found: dict[str, torch.nn.Module] = {}
    for name, module in model.get_decoder().named_modules():
        is_block = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in kinds
        if is_block and name[-1:].isdigit() and not name.startswith(tuple(found)):
            found[f"{name}."] = module
    return list(found.values())


def add_value_head(model: Model) -> None:
    """Makes it a critic, whose one logit is a value. It starts at zero."""
    head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, bias=False, dtype=model.dtype)
    torch.nn.init.zeros_(head.weight)
    model.set_output_embeddings(head)


def last_logits_only(model: Model, count: int) -> dict[str, int]:
    """Arguments that spare a forward pass the other logits, if the model takes them."""
    return (
        {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    )
