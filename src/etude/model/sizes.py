"""The counts that decide a model's memory. They need only its shapes, so it may be on the meta device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from etude.model.four_bit import quantizable
from etude.model.lora_targets import target_names, weight_of
from etude.model.policy import Model, text_layers, towers

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_k")


@dataclass(frozen=True)
class ModelSizes:
    """All are numbers of elements, not bytes."""

    weights: int
    text_weights: int  # all but the towers'
    head: int
    has_tied_head: bool
    quantizable: int
    largest_quantizable: int
    adapter: int  # a LoRA adapter's weights, for each unit of its rank
    activations: int  # that the backward pass keeps for one token. An estimate
    keys_values: int  # of one token, in all layers. An estimate
    context_limit: int | None
    largest_layer: int
    outside_layers: int  # of the text model: its embeddings, last norm and head

    @classmethod
    def of(cls, model: Model, lora_targets: Sequence[str] | None = None) -> Self:
        """The model has no adapter yet."""

        def weights_of(targets: list[str]) -> list[Tensor]:
            owners = (weight_of(model, target) for target in targets)
            return [getattr(model.get_submodule(owner), name) for owner, name in owners]

        config, head = model.config.get_text_config(), model.get_output_embeddings().weight
        in_towers = sum(p.numel() for name in towers(model) for p in model.get_submodule(name).parameters())
        top_k = next(filter(None, (getattr(config, name, None) for name in _TOP_K_NAMES)), 1)
        packed = [getattr(module, name).numel() for _, module, name in quantizable(model)]
        layers = [sum(p.numel() for p in layer.parameters()) for layer in text_layers(model)]
        return cls(
            weights=model.num_parameters(),
            text_weights=model.num_parameters() - in_towers,
            head=head.numel(),
            has_tied_head=head is model.get_input_embeddings().weight,
            quantizable=sum(packed),
            largest_quantizable=max(packed, default=0),
            adapter=sum(
                sum(weight.shape[-2:]) * weight.shape[:-2].numel()
                for weight in weights_of(target_names(model, lora_targets))
            ),
            # The kernels keep about each product's input and output.
            activations=sum(
                sum(weight.shape[-2:]) * (top_k if weight.ndim == 3 else 1)
                for weight in weights_of(target_names(model))
            ),
            keys_values=_keys_values(model),
            context_limit=getattr(config, "max_position_embeddings", None),
            largest_layer=max(layers, default=0),
            outside_layers=model.num_parameters() - in_towers - sum(layers),
        )


def _keys_values(model: Model) -> int:
    """Where keys have no projection of their own, it counts full attention in every layer."""
    projections = (m for name, m in model.get_decoder().named_modules() if name.endswith(".k_proj"))
    if keys := sum(getattr(module, "out_features", 0) for module in projections):
        return 2 * keys
    # Not the attributes themselves, which raise where a setting differs between layers.
    config = model.config.get_text_config()
    settings = config.to_dict()
    settings |= {name: settings.get(own) for name, own in config.attribute_map.items() if own in settings}
    heads = settings.get("num_attention_heads") or 1
    width = settings.get("qk_head_dim") or (settings.get("hidden_size") or 0) // heads
    return int(
        2 * (settings.get("num_key_value_heads") or heads) * width * settings.get("num_hidden_layers", 1)
    )
