"""Turns a quantized checkpoint's tensors into plain ones, or refuses it by name.

transformers dequantizes on some devices only, and only the tensors that the model's class loads.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from etude.errors import ConfigError

_FP8_SCALES = ("_scale_inv", "_scale")  # both multiply, whatever the first one's name says
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "kv_scale", "k_scale", "v_scale")


def take_quantization(config: Any, path: str) -> dict[str, Any] | None:
    """Removes the settings from the config, and returns them."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    settings: dict[str, Any] | None = found[0] or found[1]
    if settings and (method := settings.get("quant_method")) not in ("fp8", "mxfp4"):
        is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        raise refusal(
            path, f"with {method or ('bitsandbytes' if is_bnb else 'a method that it does not name')}"
        )
    return settings


def refusal(path: str, how: str) -> ConfigError:
    return ConfigError(
        f"The model {path} is quantized {how}, which Etude cannot dequantize. "
        "Set model.path to the model that it was made from, or to an FP8 or MXFP4 one."
    )


def dequantize(tensors: dict[str, Tensor], settings: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """Any tensor in a form that it does not know is left as it is."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, tensor in tensors.items():
        if settings["quant_method"] == "mxfp4" and name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            blocks, scales = plain.pop(name), plain.pop(f"{weight}_scales")
            plain[weight] = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
        elif tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            scale = next((name + end for end in _FP8_SCALES if name + end in tensors), None)
            if scale and tensors[scale].is_floating_point():
                plain[name] = _scaled(tensor, plain.pop(scale), settings.get("weight_block_size")).to(dtype)
    return plain


class Dequantized(Mapping[str, Tensor]):
    """What `dequantize` gives, worked out for each tensor when it is asked for."""

    def __init__(self, tensors: dict[str, Tensor], settings: dict[str, Any], dtype: torch.dtype) -> None:
        self._tensors, self._settings, self._dtype = tensors, settings, dtype
        self.on_meta = dequantize({name: t.to("meta") for name, t in tensors.items()}, settings, dtype)

    def __getitem__(self, name: str) -> Tensor:
        parts = (name + end for end in ("", "_blocks", "_scales", *_FP8_SCALES))
        stored = {part: self._tensors[part] for part in parts if part in self._tensors}
        return dequantize(stored, self._settings, self._dtype)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.on_meta)

    def __len__(self) -> int:
        return len(self.on_meta)


def _scaled(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """A scale for each block, of which the last may be cut short. With no blocks, for each matrix or row."""
    scales = scales.float()
    if block and scales.ndim == weight.ndim:
        for dim, size in zip((-2, -1), block, strict=True):
            if scales.shape[dim] != -(-weight.shape[dim] // size):
                raise ValueError(f"its FP8 scales are not those of blocks of {block}")
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
    return weight.float() * scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
