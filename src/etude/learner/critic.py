"""Generalised advantage estimation (GAE) from a critic's values, across an episode's calls."""

import itertools

import torch
from torch import Tensor

from etude.learner.batch import MiniBatch
from etude.learner.process_group import ProcessGroup


def estimate(batch: MiniBatch, values: Tensor, lam: float) -> Tensor:
    remaining = iter(values.tolist())
    advantages: list[float] = []
    for _, calls in itertools.groupby(batch.examples, lambda example: example.episode):
        rewards: list[float] = []
        discounts: list[float] = []
        for call in calls:
            inner = len(call.completion_ids) - 1
            rewards += [0.0] * inner + [call.reward]
            discounts += [1.0] * inner + [call.discount]
        advantages += gae(rewards, list(itertools.islice(remaining, len(rewards))), discounts, lam)
    return values.new_tensor(advantages)


def whiten(advantages: list[Tensor], process_group: ProcessGroup) -> list[Tensor]:
    """Over the whole step, on all ranks."""
    every = torch.cat(advantages).double()
    count, total = process_group.sum(len(every), float(every.sum()))
    mean = total / count
    variance = process_group.sum(float((every - mean).square().sum()))[0] / max(1, count - 1)
    return [((part.double() - mean) * (variance + 1e-8) ** -0.5).to(part.dtype) for part in advantages]


def gae(rewards: list[float], values: list[float], discounts: list[float], lam: float) -> list[float]:
    """Over one episode's trained tokens. A token's discount applies to what comes after it."""
    advantages = []
    advantage = next_value = 0.0
    for reward, value, discount in zip(rewards[::-1], values[::-1], discounts[::-1], strict=True):
        advantage = reward + discount * (next_value + lam * advantage) - value
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]
