"""Says in words which of a model's weights are trained."""

from etude.model.four_bit import quantized_weights
from etude.model.lora import adapter_config, is_adapted
from etude.model.policy import Model, towers


def describe_trained(model: Model) -> str:
    """Completes "Training ..."."""
    count = _rounded(sum(p.numel() for p in model.parameters() if p.requires_grad))
    if adapter := adapter_config(model):
        layers = _listed(_adapted_layers(model))
        quantized = sum(weight.shape.numel() for weight in quantized_weights(model))
        base = f", over {_rounded(quantized)} weights in 4 bits" if quantized else ""
        return f"a LoRA adapter of rank {adapter.r} ({count} weights) on {layers}{base}"
    if not towers(model):
        return f"all {count} weights"
    kinds = [kind for kind in ("vision", "audio") if getattr(model.config, f"{kind}_config", None)]
    frozen = f"{_listed(kinds or ['other'])} tower{'s' * (len(kinds) != 1)}"
    return f"all {count} weights of the text model, and not its {frozen}"


def _adapted_layers(model: Model) -> list[str]:
    layers: dict[str, None] = {}
    in_experts, has_experts = set(), False
    for name, module in model.named_modules():
        has_experts |= "is_transposed" in vars(module)
        if is_adapted(module) and "is_transposed" in vars(module.get_base_layer()):
            in_experts.add(module.parameter_name)
        elif is_adapted(module):
            layers[name.rpartition(".")[2]] = None
    if len(in_experts) == 1:
        return [*layers, f"the experts' {in_experts.pop()}"]
    return [*layers, "the experts" if in_experts else "none of the experts"] if has_experts else [*layers]


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _rounded(count: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.{int(count < 10 * size)}f}{unit}"
    return str(count)
