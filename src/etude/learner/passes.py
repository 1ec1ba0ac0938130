"""The forward pass over one micro-batch. It returns a scalar whose backward pass gives its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear

from etude.learner.batch import Example
from etude.learner.heads import Head, LogprobHead
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.mixer import TreeMixer
from etude.learner.prefix_store import PrefixStore
from etude.learner.tree import PaddedRows, Replies, Tree
from etude.model.architecture import Architecture
from etude.model.decoder import Decoder, patched, recomputing
from etude.model.device import upload
from etude.model.image_encoder import require_encoder
from etude.model.image_inputs import PlacedImages, flat_batch, place_images
from etude.model.policy import Model
from etude.model.projections import accumulating_linear
from etude.model.token_masks import apply_recorded_masks, read_masks
from etude.records import MASKS, ROUTING

# From some reply tokens' indices and their head's output to their loss, or to None for no gradient.
LossFunction = Callable[[Tensor, Tensor], Tensor | None]


class _KnownGradients(torch.autograd.Function):
    """Joins gradients that were worked out in chunks to one backward pass, which is what FSDP2 expects."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, *gradients


def tree_pass(
    decoder: Decoder,
    limits: MicroBatchLimits,
    tree: Tree,
    head: Head,
    score: LossFunction,
    replay_routing: bool = False,
    store: PrefixStore | None = None,
) -> Tensor | None:
    """Computes logits only where there is loss, a chunk at a time, and never keeps two chunks."""
    device, architecture, replies = decoder.model.device, decoder.architecture, tree.replies
    routing = (
        _sampled_routing(tree, architecture) if replay_routing and architecture.replays_routing else None
    )
    ids, positions, images, lookahead = flat_batch(tree.ids, tree.positions, _images(decoder, tree), device)
    mixer = TreeMixer(tree, device, decoder.uses_kernels, routing, store, lookahead)
    if tree.forward_only:
        decoder(ids, positions, mixer, positions.new_zeros(1), images)
        return None
    masks, mask_of_token = _sampled_masks(replies, head)
    # A token that several episodes sampled in one place, under one mask, is one row with each one's loss.
    places = replies.nodes * len(masks) + mask_of_token
    keys = places * (replies.targets.max(initial=0) + 1) + replies.targets
    _, token_of_row, row_of_token = np.unique(keys, return_index=True, return_inverse=True)
    rows = decoder(ids, positions, mixer, upload(replies.nodes[token_of_row], device), images)
    parameters = list(decoder.model.get_output_embeddings().parameters())
    weights = [parameter.detach().requires_grad_(parameter.requires_grad) for parameter in parameters]
    row_gradients = torch.zeros_like(rows)
    for start in range(0, len(rows), limits.logit_rows):
        stop = start + limits.logit_rows
        chunk = rows[start:stop].detach().requires_grad_(rows.requires_grad)
        tokens = token_of_row[start:stop]
        logits = accumulating_linear(chunk, parameters) if len(parameters) == 1 else None
        logits = architecture.finish_logits(linear(chunk, *weights) if logits is None else logits)
        apply_recorded_masks(logits, masks, mask_of_token[tokens])
        read = head(logits, upload(replies.targets[tokens], device), decoder.uses_kernels)
        del logits
        mine = (start <= row_of_token) & (row_of_token < stop)
        loss = score(upload(replies.indices[mine], device), read[upload(row_of_token[mine] - start, device)])
        if loss is not None:
            loss.backward()
        if chunk.grad is not None:
            row_gradients[start:stop] = chunk.grad
    if not torch.is_grad_enabled():
        return None
    # A trunk may predict no reply. Its rank must still reduce the same gradients as the others.
    head_gradients = (w.grad if len(rows) else torch.zeros_like(w) for w in weights)
    known = [(rows, row_gradients), *zip(parameters, head_gradients, strict=True), *mixer.state_gradients]
    known = [(tensor, gradient) for tensor, gradient in known if gradient is not None]
    tensors, gradients = zip(*known, strict=True)
    joined: Tensor = _KnownGradients.apply(list(gradients), *tensors)
    return joined


def _images(decoder: Decoder, tree: Tree) -> list[tuple[PlacedImages, range]]:
    """For each of the tree's runs, the images that it holds or follows. Empty if there are none at all."""
    reached = [[image for image in e.images if image.start < run.stop] for e, run in tree.runs]
    if not any(reached):
        return []
    encoded = require_encoder(decoder).encode(image for images in reached for image in images)
    return [
        (place_images(example.prompt_ids, images, encoded), run)
        for (example, run), images in zip(tree.runs, reached, strict=True)
    ]


def _sampled_masks(replies: Replies, head: Head) -> tuple[list[bytes], NDArray[np.int64]]:
    """The distinct masks, of which the first allows everything, and each reply token's index among them."""
    numbers = {b"": 0}
    of_tokens, at = np.zeros(len(replies.targets), np.int64), 0
    if isinstance(head, LogprobHead):  # a critic has no distribution to restrict
        for example, part in replies.parts:
            own = of_tokens[at : (at := at + part.stop - part.start)]
            if record := example.token_values.get(MASKS):
                own[:] = [numbers.setdefault(mask, len(numbers)) for mask in read_masks(record)[part]]
    return list(numbers), of_tokens


def _sampled_routing(tree: Tree, architecture: Architecture) -> NDArray[np.int16]:
    """A shared token takes the experts of the first example that holds it."""
    shape = architecture.routing_shape
    size = int(np.prod(shape)) * np.dtype(architecture.routing_dtype).itemsize  # bytes for a token

    def of_nodes(example: Example, positions: range) -> NDArray[np.int16]:
        sampled = example.token_values.get(ROUTING, b"")[positions.start * size : positions.stop * size]
        known = np.frombuffer(sampled, architecture.routing_dtype).reshape(-1, *shape)
        routing = np.full((len(positions), *shape), -1, np.int16)
        routing[: len(known)] = known
        return routing

    return np.concatenate([of_nodes(*run) for run in tree.runs])


def plain_pass(
    model: Model, limits: MicroBatchLimits, rows: PaddedRows, head: Head, score: LossFunction
) -> Tensor | None:
    """The model's own forward pass. Padding comes last, where a causal model needs no mask to ignore it."""
    device, output_layer = model.device, model.get_output_embeddings()
    nodes, own_forward = upload(rows.replies.nodes, device), output_layer.forward

    def only_where_there_is_loss(hidden: Tensor) -> Tensor:
        logits: Tensor = own_forward(hidden.flatten(0, 1).index_select(0, nodes)[None])
        return logits

    patches = recomputing(model) if torch.is_grad_enabled() and rows.size > limits.tokens_kept else []
    with patched([*patches, (output_layer, "forward", only_where_there_is_loss)]):
        logits = model(input_ids=upload(rows.ids, device), use_cache=False).logits.flatten(0, 1)
    if len(logits) != len(nodes):  # the model multiplies by its head's weight itself
        logits = logits.index_select(0, nodes)
    apply_recorded_masks(logits, *_sampled_masks(rows.replies, head))
    return score(
        upload(rows.replies.indices, device), head(logits, upload(rows.replies.targets, device), False)
    )
