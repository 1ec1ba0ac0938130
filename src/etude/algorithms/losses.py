"""Losses, for each token."""

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0
_MAX_STALENESS_WEIGHT = 5.0


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, and which tokens it clipped."""
    ratio = (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    free = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(free, bounded), bounded > free


def staleness_weights(old_logprobs: Tensor, sampled_logprobs: Tensor) -> Tensor:
    """Corrects for tokens drawn by earlier weights. One that has become far likelier since is dropped."""
    weights = (old_logprobs - sampled_logprobs).exp()
    return weights.where(weights <= _MAX_STALENESS_WEIGHT, 0.0)
