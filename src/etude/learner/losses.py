"""Losses, for each token."""

import torch
from torch import Tensor

from etude.config.algorithm import KlEstimator

_MAX_LOG_RATIO = 20.0
_MAX_SEQUENCE_LOG_RATIO = 10.0
_MAX_K3 = 10.0
_MAX_STALENESS_WEIGHT = 5.0


def token_ratios(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def sequence_ratios(logprobs: Tensor, mean_log_ratios: Tensor) -> Tensor:
    """GSPO's: the value is the whole sequence's, and the gradient is each token's own."""
    return (logprobs - logprobs.detach() + mean_log_ratios).clamp(max=_MAX_SEQUENCE_LOG_RATIO).exp()


def clipped_policy_loss(
    ratios: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float = 0.0
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, and which tokens it clipped."""
    free = -advantages * ratios
    bounded = -advantages * ratios.clamp(1 - clip_low, 1 + clip_high)
    losses = torch.maximum(free, bounded)
    if dual_clip:
        losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * dual_clip), losses)
    return losses, bounded > free


def kl_divergence(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    bounded = difference.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return ((-bounded).exp() + bounded - 1).clamp(max=_MAX_K3)


def teacher_log_ratios(logprobs: Tensor, teacher_logprobs: Tensor) -> Tensor:
    """Their mean over sampled tokens estimates the reverse KL. A token that was not scored has NaN."""
    return (
        (logprobs - teacher_logprobs)
        .clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        .where(~teacher_logprobs.isnan(), 0.0)
    )


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    bounded = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns).square(), (bounded - returns).square()) / 2


def staleness_weights(old_logprobs: Tensor, sampled_logprobs: Tensor) -> Tensor:
    """Corrects for tokens sampled by earlier weights. One that has become far likelier since is dropped."""
    weights = (old_logprobs - sampled_logprobs).exp()
    return weights.where(weights <= _MAX_STALENESS_WEIGHT, 0.0)
