"""Forward and backward passes over one tree."""

import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from etude.learner.attention import TorchTreeAttention
from etude.learner.budget import Budget
from etude.learner.tree import Ints, Tree
from etude.model.decoder import Attention, Decoder
from etude.model.policy import Model

# Is given some reply tokens' indices and log-probabilities, and returns their loss, or None for no gradient.
Scorer = Callable[[Tensor, Tensor], Tensor | None]


def _torch_target_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return -torch.nn.functional.cross_entropy(scaled, targets, reduction="none")


def _upload(array: Ints, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # From pinned memory the copy does not wait for the work already queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class TreePass:
    """Computes logits only where there is loss, a chunk at a time, and never keeps two chunks."""

    def __init__(self, decoder: Decoder, budget: Budget) -> None:
        self._decoder = decoder
        self._budget = budget
        self._attention: Callable[[Ints, torch.device], Attention] = TorchTreeAttention
        self._target_logprobs = _torch_target_logprobs
        if decoder.uses_kernels:
            from etude.kernels.tree_attention import TreeAttention
            from etude.kernels.vocabulary import target_logprobs

            self._attention, self._target_logprobs = TreeAttention, target_logprobs

    def __call__(self, tree: Tree, temperature: float, score: Scorer) -> None:
        model = self._decoder.model
        device = model.device
        # A token that several episodes drew in the same place is one row, which carries each one's loss.
        vocab = model.config.vocab_size
        pairs, row_of_token = np.unique(tree.nodes * vocab + tree.targets, return_inverse=True)
        recompute = torch.is_grad_enabled() and len(tree.ids) > self._budget.tokens_kept
        attention = self._attention(tree.subtree_end, device)
        hidden = self._decoder(
            _upload(tree.ids, device), _upload(tree.positions, device), attention, recompute
        )
        rows = hidden.index_select(0, _upload(pairs // vocab, device))

        gradients = []
        for start in range(0, len(pairs), self._budget.logit_rows):
            stop = start + self._budget.logit_rows
            chunk = rows[start:stop].detach().requires_grad_(rows.requires_grad)
            targets = _upload(pairs[start:stop] % vocab, device)
            logprobs = self._target_logprobs(model.lm_head(chunk), targets, temperature)
            mine = (start <= row_of_token) & (row_of_token < stop)
            loss = score(
                _upload(tree.indices[mine], device), logprobs[_upload(row_of_token[mine] - start, device)]
            )
            if loss is not None:
                loss.backward()
                gradients.append(chunk.grad)
        if gradients:
            rows.backward(torch.cat([gradient for gradient in gradients if gradient is not None]))


class PlainPass:
    """Runs an unbranched tree through the model's own forward pass, whatever its architecture."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def __call__(self, tree: Tree, temperature: float, score: Scorer) -> None:
        model = self._model
        replied = len(tree.targets)
        trim = {"logits_to_keep": replied} if self._trims_logits else {}
        logits = model(input_ids=_upload(tree.ids, model.device)[None], use_cache=False, **trim).logits
        logprobs = _torch_target_logprobs(
            logits[0, -replied:], _upload(tree.targets, model.device), temperature
        )
        if (loss := score(_upload(tree.indices, model.device), logprobs)) is not None:
            loss.backward()
