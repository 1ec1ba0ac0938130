"""The loss of one mini-batch, which is scored in pieces as its trees go through the model."""

import itertools

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.losses import clipped_policy_loss, staleness_weights
from etude.learner.batch import MiniBatch, PolicyObjective


class MiniBatchLoss:
    """Every piece is divided by the whole mini-batch's tokens, so splitting leaves the gradient unchanged."""

    def __init__(self, batch: MiniBatch, objective: PolicyObjective | None, device: torch.device) -> None:
        self.batch = batch
        self._objective = objective
        lengths = [len(example.completion_ids) for example in batch.examples]
        advantages = np.repeat(
            np.array([example.advantage for example in batch.examples], np.float32), lengths
        )
        self._advantages = torch.from_numpy(advantages).to(device)
        self._old = torch.zeros_like(self._advantages)
        self._old_is_known = False
        self._losses = torch.zeros_like(self._advantages)
        self._clipped = torch.zeros_like(self._advantages, dtype=torch.bool)
        sampled = np.fromiter(itertools.chain.from_iterable(e.logprobs for e in batch.examples), np.float32)
        versions = np.fromiter(itertools.chain.from_iterable(e.versions for e in batch.examples), np.int64)
        self._sampled = torch.from_numpy(sampled).to(device)
        self._fresh = torch.from_numpy(versions == (objective.version if objective else 0)).to(device)

    @property
    def loss(self) -> float:
        return float(self._losses.sum()) / self.batch.loss_tokens

    @property
    def tokens_clipped(self) -> int:
        return int(self._clipped.sum())

    def logprob_gaps(self) -> Tensor:
        """For tokens drawn by the weights that the step began with."""
        return (self._old - self._sampled)[self._fresh].abs()

    def record_old(self, indices: Tensor, logprobs: Tensor) -> None:
        """For a mini-batch that is trained after the weights have moved."""
        self._old[indices] = logprobs
        self._old_is_known = True

    def score(self, indices: Tensor, logprobs: Tensor) -> Tensor:
        if not self._old_is_known:
            self._old[indices] = logprobs.detach()
        if self._objective is None:
            losses = -logprobs
        else:
            old, clip = self._old[indices], (self._objective.clip_low, self._objective.clip_high)
            losses, self._clipped[indices] = clipped_policy_loss(
                logprobs, old, self._advantages[indices], *clip
            )
            losses = losses * staleness_weights(old, self._sampled[indices]).masked_fill(
                self._fresh[indices], 1
            )
        self._losses[indices] = losses.detach()
        return losses.sum() / self.batch.loss_tokens
