"""Loads a model and puts it on its device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from etude.errors import ConfigError

# transformers' models are reached through attributes that differ by architecture.
Model = Any


@dataclass(frozen=True)
class Policy:
    """One set of weights for sampling and learning, and their float32 masters if they are trained."""

    model: Model
    masters: dict[str, Tensor]

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def vocab_size(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def context_limit(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)


def load_model(path: str, dtype: torch.dtype | str = "auto") -> Model:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, output_loading_info=True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"Cannot load the model {path}: {cause}\n"
            "Set model.path to a causal language model: a Hugging Face name, or a folder with its weights."
        ) from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(
            f"The model {path} has no weights for {missing[0]} ({len(missing)} missing in all). "
            "Download it again, or set model.path to a complete causal language model."
        )
    return model


def place(model: Model, device: torch.device, dtype: torch.dtype, trainable: bool) -> Policy:
    """Casts only the parameters: buffers, such as rotary frequencies, keep their precision."""
    masters = {}
    for name, parameter in model.named_parameters():
        stored = parameter.data.to(device)
        parameter.data = stored.to(dtype)
        parameter.requires_grad_(trainable)
        if trainable:
            masters[name] = parameter if dtype == torch.float32 else stored.float()
    # Dropout stays off in training too, or the learner would not see the distribution that was sampled.
    return Policy(model.to(device).eval(), masters)
