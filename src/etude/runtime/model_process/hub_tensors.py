"""A model's weights as a sampling server takes them: under their names on disk, a bucket at a time."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from etude.learner.shard_rounding import round_shard
from etude.model.hub_layout import layer_of
from etude.model.policy import Model

NamedTensor = tuple[str, Tensor]

_SAMPLED_FROM_EACH = 256


def hub_tensors(model: Model, weights: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
    """`weights` are whole tensors under the model's own names. At most one layer's are held at once."""
    layout = model.hub_layout
    on_disk: dict[str, str] = {}
    for name, own in layout.renamed.items():
        # Tied weights go once: vLLM refuses a tied head that comes without its embeddings.
        if own not in on_disk or name == own:
            on_disk[own] = name
    for _, layer in itertools.groupby(weights, lambda item: layer_of(item[0])):
        converted = {}
        for own, tensor in layer:
            if own in on_disk:
                yield on_disk[own], tensor
            else:
                converted[own] = tensor
        if converted:
            yield from layout.unconvert(model, converted)
    yield from layout.untrained.items()


def in_buckets(tensors: Iterable[NamedTensor], limit_bytes: int) -> Iterator[list[NamedTensor]]:
    """A tensor above the limit has a bucket of its own."""
    bucket: list[NamedTensor] = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit_bytes:
            yield bucket
            bucket, size = [], 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    if bucket:
        yield bucket


def sample_weights(model: Model, dtype: torch.dtype) -> list[float]:
    """The same few trained weights each time, rounded as a server on a GPU rounds them.

    Of a sharded model, they are among the first rank's, as they are sent in `dtype`.
    """
    weights = (parameter.detach() for parameter in model.parameters() if parameter.requires_grad)
    trained = ((round_shard(own, dtype) if hasattr(own, "to_local") else own).flatten() for own in weights)
    # An odd stride, or it would keep to a few columns. A view would keep each rounded shard alive.
    parts = [flat[:: len(flat) // _SAMPLED_FROM_EACH | 1].to(torch.bfloat16, copy=True) for flat in trained]
    return torch.cat(parts).tolist()
