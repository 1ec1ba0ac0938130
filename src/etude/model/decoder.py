"""Runs a model's own layers on a flat batch of tokens, with Etude's attention and recurrence plugged in.

Modules are patched only for the length of a pass. At any other time the model is as transformers made it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.model import delta_net, experts
from etude.model.architecture import Architecture, AttentionLayer, Mixer
from etude.model.policy import Model

if TYPE_CHECKING:
    from etude.model.image_encoder import ImageEncoder

# (object, attribute, value)
Patches = list[tuple[Any, str, Any]]

_ABSENT = object()


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    earlier = [(owner.__dict__, name, owner.__dict__.get(name, _ABSENT)) for owner, name, _ in patches]
    for owner, name, value in patches:
        owner.__dict__[name] = value
    try:
        yield
    finally:
        for attributes, name, value in earlier:
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def recomputing(model: Model) -> Patches:
    """Patches that keep only each layer's input for the backward pass."""

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(type(layer).forward, layer, *args, use_reentrant=False, **kwargs)

    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return [(layer, "forward", functools.partial(forward, layer)) for layer in layers]


def attention_patches(body: Model, implementation: str) -> Patches:
    configs = {id(m.config): m.config for m in body.modules() if hasattr(m, "config")}
    return [(config, "_attn_implementation_internal", implementation) for config in configs.values()]


def _dispatch_attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return module.etude_attention(*args, **kwargs), None


# No mask is registered under this name, so transformers builds none, and does not wait for the device.
AttentionInterface.register("etude", _dispatch_attention)
AttentionInterface.register("etude_tracing", _dispatch_attention)


def attend_padded(
    mixer: Mixer, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
) -> Tensor:
    """Zeros add nothing to a product, so heads of any width can take a layout made for a wider one."""
    padded = (
        heads if heads.shape[-1] == layer.width else pad(heads, (0, layer.width - heads.shape[-1]))
        for heads in (queries, keys, values)
    )
    mixed = mixer.attend(layer, *padded, sinks=sinks)  # type: ignore[misc]
    return mixed if values.shape[-1] == layer.width else mixed[..., : values.shape[-1]].contiguous()


def _attend(
    mixer: Mixer, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **kwargs: Any
) -> Tensor:
    queries, keys, values = (heads.squeeze(0).transpose(0, 1) for heads in (queries, keys, values))
    return attend_padded(mixer, layer, queries, keys, values, kwargs.get("s_aux"))[None]


def _few_rows_linear(module: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """On a CPU, PyTorch's default product is up to twice as slow as these two for a decode step's rows."""
    rows, weight, bias = inputs.reshape(-1, module.in_features), module.weight, module.bias
    if torch.is_grad_enabled() or not 2 < len(rows) <= 256:
        return linear(inputs, weight, bias)
    if len(rows) > 8 and torch.backends.mkldnn.is_available():
        direct: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return direct
    out = (weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return out if bias is None else out + bias


def select_rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


class ImageFeatures(NamedTuple):
    rows: Tensor  # the batch's image tokens, in order
    levels: Tensor  # as `EncodedImage.features`

    def replace(self, embeddings: Tensor) -> Tensor:
        return embeddings.index_copy(0, self.rows, self.levels[0].to(embeddings.dtype))


class Decoder:
    image_encoder: "ImageEncoder | None" = None

    def __init__(self, model: Model, architecture: Architecture, uses_kernels: bool = False) -> None:
        self.model = model
        self.architecture = architecture.for_kernels() if uses_kernels else architecture
        self.uses_kernels = uses_kernels
        self._body = model.get_decoder()
        self._is_cpu_float32 = model.device.type == "cpu" and model.dtype == torch.float32
        self._modules = dict(model.named_modules())
        self._fixed_patches = attention_patches(self._body, "etude")
        if uses_kernels:
            from etude.model.fused import fused_forwards

            self._fixed_patches += fused_forwards(self._modules, architecture)
        elif self._is_cpu_float32:
            linears = (module for module in self._body.modules() if type(module) is torch.nn.Linear)
            self._fixed_patches += [(m, "forward", functools.partial(_few_rows_linear, m)) for m in linears]

    def __call__(
        self,
        ids: Tensor,
        positions: Tensor,
        mixer: Mixer,
        rows: Tensor | None = None,
        images: ImageFeatures | None = None,
    ) -> Tensor:
        """The final hidden states, of all tokens or of these `rows`. Positions may have several axes."""
        patches = self._patches(mixer)
        inputs: dict[str, Any] = {"input_ids": ids[None], "position_ids": positions.unsqueeze(-2)}
        if images:  # the text model still gets ids, from which Gemma 4 makes inputs for each layer
            embedding = self._body.get_input_embeddings()
            embed = embedding.forward
            patches.append((embedding, "forward", lambda given: images.replace(embed(given[0]))[None]))
            if len(images.levels) > 1:
                is_image = torch.zeros_like(ids, dtype=torch.bool).index_fill_(0, images.rows, True)
                inputs |= {
                    "visual_pos_masks": is_image[None],
                    "deepstack_visual_embeds": [*images.levels[1:]],
                }
        with patched(patches):
            hidden: Tensor = self._body(**inputs, use_cache=False)[0]
        return select_rows(hidden.squeeze(0), rows)

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        return self.architecture.finish_logits(
            _few_rows_linear(head, hidden) if self._is_cpu_float32 else head(hidden)
        )

    def like(self, model: Model, sharded: bool = False) -> "Decoder":
        """For another model of the same architecture, with the same frozen towers."""
        twin = self._for_model(model, sharded)
        twin.image_encoder = self.image_encoder
        return twin

    def _for_model(self, model: Model, sharded: bool) -> "Decoder":
        return Decoder(model, self.architecture, self.uses_kernels)

    def _patches(self, mixer: Mixer) -> Patches:
        architecture, modules = self.architecture, self._modules
        patches = list(self._fixed_patches)

        def replace(name: str, attribute: str, function: Callable[..., Any], *args: Any) -> None:
            patches.append((modules[name], attribute, functools.partial(function, *args)))

        for name, attention in architecture.attention.items():
            replace(name, "etude_attention", _attend, mixer, attention)
        for name, recurrent in architecture.recurrent.items():
            replace(name, "forward", delta_net.forward, modules[name], mixer, recurrent, self.uses_kernels)
        for name, layer in architecture.experts.items():
            replace(name, "forward", experts.forward, modules[name], self.uses_kernels)
            if architecture.replays_routing:
                block = name.rpartition(".")[0]
                replace(block, "forward", experts.routed_forward, modules[block], mixer, layer)
        return patches
