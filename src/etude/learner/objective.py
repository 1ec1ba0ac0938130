"""The loss of one mini-batch, which is scored in pieces as its trees go through the model."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.errors import ConfigError
from etude.learner import losses
from etude.learner.batch import MiniBatch, PolicyObjective
from etude.model.device import is_out_of_memory

# (log-probabilities, those before the step, advantages) to losses, all with an item for each token.
CustomLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


class TeacherScores(NamedTuple):
    logprobs: Tensor
    student_logprobs: Tensor | None = None  # to compare them with, if not those before the step


class MiniBatchLoss:
    """Every piece is divided by the whole mini-batch's tokens, so splitting leaves the gradient unchanged.

    As it stands, this is the supervised loss.
    """

    def __init__(self, batch: MiniBatch, device: torch.device) -> None:
        self.batch = batch
        self._device = device
        self._lengths = [len(example.completion_ids) for example in batch.examples]
        self._weights = self.for_each_token(example.weight for example in batch.examples)
        self._losses = torch.zeros_like(self._weights)

    @property
    def loss(self) -> float:
        return float(self._losses.sum()) / self.batch.loss_tokens

    def for_each_token(self, by_example: Iterable[float], dtype: type = np.float32) -> Tensor:
        return torch.from_numpy(np.repeat(np.fromiter(by_example, dtype), self._lengths)).to(self._device)

    def score(self, indices: Tensor, read: Tensor) -> Tensor:
        weighted = self._token_losses(indices, read) * self._weights[indices]
        self._losses[indices] = weighted.detach()
        return weighted.sum() / self.batch.loss_tokens

    def _token_losses(self, indices: Tensor, read: Tensor) -> Tensor:
        return -read[:, 0]


class ValueLoss(MiniBatchLoss):
    def __init__(self, batch: MiniBatch, old_values: Tensor, returns: Tensor, clip: float) -> None:
        super().__init__(batch, old_values.device)
        self._old_values, self._returns, self._clip = old_values, returns, clip

    def _token_losses(self, indices: Tensor, read: Tensor) -> Tensor:
        return losses.clipped_value_loss(
            read[:, 0], self._old_values[indices], self._returns[indices], self._clip
        )


class PolicyLoss(MiniBatchLoss):
    def __init__(
        self,
        batch: MiniBatch,
        objective: PolicyObjective,
        device: torch.device,
        custom_loss: CustomLoss | None = None,
    ) -> None:
        super().__init__(batch, device)
        self._settings = objective.settings
        self._own_loss = custom_loss
        self.advantages = self.for_each_token(example.advantage for example in batch.examples)
        self.reference: Tensor | None = None
        self.teacher: TeacherScores | None = None
        self._teacher_coef = objective.teacher_coef or 0.0
        self.old = torch.zeros_like(self.advantages)  # the log-probabilities before the step's first update
        self.old_is_known = False  # if not, the next pass is at those weights and records them
        self._mean_log_ratios = torch.zeros_like(self.old)
        self._clipped = torch.zeros_like(self.old, dtype=torch.bool)
        self._kl = torch.zeros_like(self.old)
        sampled = np.fromiter(itertools.chain.from_iterable(e.logprobs for e in batch.examples), np.float32)
        versions = np.fromiter(itertools.chain.from_iterable(e.versions for e in batch.examples), np.int64)
        self._sampled = torch.from_numpy(sampled).to(device)
        self._fresh = torch.from_numpy(versions == objective.version).to(device)

    @property
    def clip_fraction(self) -> float:
        return int(self._clipped.sum()) / self.batch.loss_tokens

    @property
    def kl(self) -> float:
        return float(self._kl.sum()) / self.batch.loss_tokens

    @property
    def teacher_kl(self) -> float:
        return float(self._teacher_log_ratios(slice(None)).sum()) / self.batch.loss_tokens

    def teacher_log_ratios(self) -> list[float]:
        """Rounded, since they are only stored for a person to read."""
        return self._teacher_log_ratios(slice(None)).double().round(decimals=3).tolist()

    def logprob_gaps(self) -> list[NDArray[np.float32]]:
        """For each example, those of the tokens that were sampled by the weights that the step began with."""
        gaps, fresh = (self.old - self._sampled).abs().cpu().numpy(), self._fresh.cpu().numpy()
        ends = itertools.accumulate(self._lengths, initial=0)
        return [gaps[start:stop][fresh[start:stop]] for start, stop in itertools.pairwise(ends)]

    def note_current(self, logprobs: Tensor) -> None:
        """A sequence's ratio needs all its tokens, which may lie in several trees."""
        episodes = self.for_each_token((example.episode for example in self.batch.examples), np.int64)
        _, sequence, lengths = episodes.unique(return_inverse=True, return_counts=True)
        sums = logprobs.new_zeros(len(lengths)).index_add_(0, sequence, logprobs - self.old)
        self._mean_log_ratios = (sums / lengths)[sequence]

    def _token_losses(self, indices: Tensor, read: Tensor) -> Tensor:
        settings, logprobs = self._settings, read[:, 0]
        if not self.old_is_known:
            self.old[indices] = logprobs.detach()
        staleness = losses.staleness_weights(self.old[indices], self._sampled[indices])
        total = self._surrogate(indices, logprobs) * staleness.masked_fill(self._fresh[indices], 1)
        if self.reference is not None:
            kl = losses.kl_divergence(logprobs, self.reference[indices], settings.kl_estimator)
            self._kl[indices] = kl.detach()
            total = total + settings.kl_coef * kl
        return total - settings.entropy_coef * read[:, 1] if settings.entropy_coef else total

    def _surrogate(self, indices: Tensor, logprobs: Tensor) -> Tensor:
        settings, old, advantages = self._settings, self.old[indices], self.advantages[indices]
        if self.teacher:  # the policy gradient of this advantage is that of each token's reverse KL
            advantages = advantages - self._teacher_coef * self._teacher_log_ratios(indices)
        if self._own_loss:
            return _checked(self._own_loss, settings.loss, logprobs, old, advantages)
        if settings.loss == "gspo":
            ratios, dual_clip = losses.sequence_ratios(logprobs, self._mean_log_ratios[indices]), 0.0
        else:
            ratios, dual_clip = losses.token_ratios(logprobs, old), settings.dual_clip
        surrogate, self._clipped[indices] = losses.clipped_policy_loss(
            ratios, advantages, settings.clip_low, settings.clip_high, dual_clip
        )
        return surrogate

    def _teacher_log_ratios(self, indices: Tensor | slice) -> Tensor:
        assert self.teacher
        student = self.old if self.teacher.student_logprobs is None else self.teacher.student_logprobs
        return losses.teacher_log_ratios(student[indices], self.teacher.logprobs[indices])


def _checked(custom_loss: CustomLoss, name: str, logprobs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    try:
        result = custom_loss(logprobs, old, advantages)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        problem = f"{type(error).__name__}: {error}"
    else:
        if isinstance(result, Tensor) and result.shape == logprobs.shape and result.requires_grad:
            return result
        problem = "its result has another shape, or no gradient"
    raise ConfigError(
        f"train.loss: {name} failed ({problem}). It is given logprobs, old_logprobs and advantages, and must "
        "return a tensor with one loss for each token, computed from the first."
    )
