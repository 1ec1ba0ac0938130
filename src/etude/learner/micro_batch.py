"""The size of a micro-batch: how many tokens one forward and backward pass may hold."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.learner.batch import Example
from etude.learner.mixer import TreeMixer
from etude.learner.packing import pack_trees
from etude.learner.paths import sorted_paths
from etude.model.decoder import Decoder
from etude.model.device import free_memory
from etude.model.four_bit import quantized_weights
from etude.model.policy import Model, last_logits_only
from etude.model.sizes import ModelSizes

# Past these sizes a pass is no faster for each token.
_ENOUGH_TOKENS = {"cuda": 24576, "cpu": 1536}
_LOGITS_BYTES = {"cuda": 2**30, "cpu": 2**26}
_FEWEST_LOGIT_ROWS = 16
_FEWEST_TOKENS_KEPT = 64
_MEASURED_TOKENS = 64
_PLAIN_BYTES_PER_LOGIT = 14  # the logits, a float32 copy, their log-softmax and its gradient


@dataclass
class MicroBatchLimits:
    tokens: int = 1
    # Whose activations fit in memory. The plain path recomputes those of a longer call.
    tokens_kept: int = sys.maxsize
    logit_rows: int = sys.maxsize  # in one chunk, on the fast path
    logit_cost: float = 0.0  # the memory of a row of logits, in tokens, on the plain path
    tokens_uncut: int = sys.maxsize  # a tree of up to this size takes one pass, and not several pieces
    prefix_cost: float = 0.0  # the memory of a stored token's keys and values and their gradients, in tokens

    def largest_piece(self, longest_call: int) -> int:
        """The estimate of memory has a margin, so a call that seems to leave no room is still tried."""
        room = (self.tokens_kept - self.prefix_cost * longest_call) / (1 + self.prefix_cost / 2)
        return min(self.tokens_uncut, max(1, int(room), self.tokens_kept // 8))

    def is_exhausted(self, failed_tokens: int, in_pieces: bool) -> bool:
        """Whether a smaller limit could not help the micro-batch that has run out of memory."""
        if in_pieces:
            return self.tokens_kept <= _FEWEST_TOKENS_KEPT
        return failed_tokens > max(self.tokens_kept, self.tokens)

    def halve(self, failed_tokens: int) -> None:
        """A small micro-batch that failed by bad luck costs one halving, not a tiny limit for ever."""
        self.tokens_kept = min(self.tokens_kept, max(self.tokens, failed_tokens)) // 2
        self.tokens = max(1, min(self.tokens, self.tokens_kept))
        self.logit_rows = max(_FEWEST_LOGIT_ROWS, self.logit_rows // 2)


def choose_micro_batch_limits(
    model: Model, decoder: Decoder | None, tokens: int | None = None, sharded: bool = False
) -> MicroBatchLimits:
    limits = measure_pass(model, decoder, tokens, sharded)
    return limits(free_memory(model.device))


def measure_pass(
    model: Model, decoder: Decoder | None, tokens: int | None, sharded: bool = False, gathering: int = 0
) -> Callable[[int], MicroBatchLimits]:
    """Returns the limits as a function of the free bytes. It does not keep the model alive."""
    token_bytes, device = _activation_bytes(model, decoder), model.device
    head = model.get_output_embeddings().weight
    # The kernels keep logits in the model's type. PyTorch makes float32 copies of them.
    logit_bytes = len(head) * (2 if decoder and decoder.uses_kernels else 4)
    overhead = functools.partial(
        pass_overhead,
        trained_head=head.requires_grad * head.nbytes,
        gathered=sharded * sum(parameter.nbytes for parameter in model.parameters()),
        dequantized=max((w.shape.numel() for w in quantized_weights(model)), default=0) * head.itemsize,
        has_softcap=bool(decoder and decoder.architecture.logit_softcap),
    )
    logit_cost = 0.0 if decoder else _PLAIN_BYTES_PER_LOGIT * len(head) / token_bytes
    prefix_cost = _prefix_bytes(decoder) / token_bytes if decoder else 0.0

    def limits(free: int) -> MicroBatchLimits:
        kept = max(1, tokens_that_fit(free - gathering - overhead(device, free), token_bytes))
        return MicroBatchLimits(
            tokens or min(kept, _ENOUGH_TOKENS[device.type]),
            kept,
            max(_FEWEST_LOGIT_ROWS, _logits_bytes(device, free) // logit_bytes),
            logit_cost,
            largest_pass(device, tokens),
            prefix_cost,
        )

    return limits


def gathering_bytes(sizes: ModelSizes, dtype: torch.dtype, trains_all: bool) -> int:
    """What FSDP2 holds at once of a model of which a rank has only its shard."""
    width = dtype.itemsize
    gradient = trains_all * (width + 4)  # and its float32 copy, which is reduced
    # Gathered weights arrive in a buffer and are copied out of it, and the next layer's arrive meanwhile.
    in_a_layer = sizes.outside_layers * 2 * width + sizes.largest_layer * (3 * width + gradient)
    return max(in_a_layer, sizes.outside_layers * (width + gradient))


def pass_overhead(
    device: torch.device,
    free: int,
    trained_head: int,
    gathered: int,
    dequantized: int,
    has_softcap: bool = False,
) -> int:
    """The bytes of a pass that do not grow with its tokens. `dequantized` is the largest such weight."""
    overhead = (6 if has_softcap else 3) * _logits_bytes(device, free) + 2 * trained_head + 2 * dequantized
    if gathered and trained_head:  # gathered and stacked weights, and the head's float32 gradient
        overhead += gathered + 4 * trained_head
    return overhead


def tokens_that_fit(room: int, token_bytes: int) -> int:
    return max(0, int(0.85 * room) // token_bytes)


def largest_pass(device: torch.device, tokens: int | None) -> int:
    """However much memory is free. `tokens` is the user's limit."""
    return tokens or 2 * _ENOUGH_TOKENS[device.type]


def _logits_bytes(device: torch.device, free: int) -> int:
    return min(_LOGITS_BYTES[device.type], free // 16)


def _prefix_bytes(decoder: Decoder) -> int:
    layers = (layer for layer in decoder.architecture.attention.values() if layer.stores_keys)
    return 4 * sum(layer.key_heads * layer.width for layer in layers) * int(decoder.model.dtype.itemsize)


def _activation_bytes(model: Model, decoder: Decoder | None) -> int:
    """What the backward pass keeps for one token, counting two more layers as working space.

    It is measured at two lengths, so that the weights and all else that does not grow cancel out.
    """

    def saved_bytes(tokens: int) -> int:
        saved = {}

        def note(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()  # held, so its address stays its own

        ids = torch.zeros(tokens, dtype=torch.int64, device=model.device)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: ids):
            if decoder:
                (tree,) = pack_trees(sorted_paths([Example([0] * tokens, [0])]), tokens)
                positions = torch.arange(tokens, device=model.device)
                decoder(ids, positions, TreeMixer(tree, model.device, decoder.uses_kernels))
            else:
                model(input_ids=ids[None], use_cache=False, **last_logits_only(model, 1))
        total = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
        saved.clear()
        return total

    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    short = min(_MEASURED_TOKENS, limit // 2)
    layers = sum(isinstance(module, GradientCheckpointingLayer) for module in model.get_decoder().modules())
    return max(1, int((saved_bytes(2 * short) - saved_bytes(short)) / short * (1 + 2 / max(1, layers))))
