"""Means over tasks with their confidence intervals, and paired comparisons of two models."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95
Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # None when the values show no spread to judge by
    tasks: int


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of a task's samples hold a pass: the unbiased estimator of Chen et al., 2021."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def wilson(share: float, trials: float) -> Interval:
    weight = Z**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    # The bounds only undo rounding.
    return max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin))


def estimate_proportion(values: Sequence[float], episodes: int) -> Estimate:
    """For values from 0 to 1, made of so many right-or-wrong episodes.

    A task's samples are alike, so Wilson's interval gets the number of independent trials that would show
    the same variance (after Korn and Graubard, 1998). With one sample each, that is the number of tasks.
    """
    share, tasks = statistics.mean(values), len(values)
    trials: float = tasks
    if tasks > 1 and 0 < share < 1:
        variance = standard_error(values) ** 2
        trials = max(tasks, min(episodes, share * (1 - share) / variance if variance else math.inf))
    return Estimate(float(share), wilson(share, trials), tasks)


def estimate_mean(values: Sequence[float]) -> Estimate:
    """For any rewards: Student's interval."""
    mean, tasks = float(statistics.mean(values)), len(values)
    if len(set(values)) == 1:
        return Estimate(mean, None, tasks)
    margin = critical_value(CONFIDENCE, tasks - 1) * standard_error(values)
    return Estimate(mean, (mean - margin, mean + margin), tasks)


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def t_central_probability(t: float, degrees_of_freedom: int) -> float:
    """P(|T| <= |t|). Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    angle = math.atan(abs(t) / math.sqrt(degrees_of_freedom))
    cosine, odd = math.cos(angle), degrees_of_freedom % 2
    term, series = cosine**odd, 0.0
    for power in range(odd, degrees_of_freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return min(1.0, 2 / math.pi * (angle + series) if odd else series)


@functools.cache
def critical_value(confidence: float, degrees_of_freedom: int) -> float:
    low, high = 0.0, math.tan(confidence * math.pi / 2)  # the value for one degree, which is the largest
    while high - low > 1e-10:
        middle = (low + high) / 2
        is_too_low = t_central_probability(middle, degrees_of_freedom) < confidence
        low, high = (middle, high) if is_too_low else (low, middle)
    return high


@dataclass(frozen=True)
class Comparison:
    baseline: float
    difference: float
    interval: Interval | None
    tasks: int
    better: int
    worse: int
    test: str
    p_value: float  # two-sided


def compare(values: Sequence[float], baseline: Sequence[float]) -> Comparison:
    differences = [value - other for value, other in zip(values, baseline, strict=True)]
    better, worse = sum(d > 0 for d in differences), sum(d < 0 for d in differences)
    mean = estimate_mean(differences)
    interval = mean.interval
    if {*values, *baseline} <= {0, 1}:
        interval = _agresti_min(better, worse, mean.tasks)
        test, p_value = "exact McNemar", sign_test(better, worse)
    elif interval is None:
        test, p_value = "sign", sign_test(better, worse)
    else:
        t = mean.value / standard_error(differences)
        test, p_value = "paired t", 1 - t_central_probability(t, mean.tasks - 1)
    baseline_mean = float(statistics.mean(baseline))
    return Comparison(baseline_mean, mean.value, interval, mean.tasks, better, worse, test, p_value)


def sign_test(better: int, worse: int) -> float:
    """The chance of a split this uneven, if each task that changed was as likely to go either way."""
    changed = better + worse
    ways, tail = 1, 0
    for count in range(min(better, worse) + 1):
        tail += ways
        ways = ways * (changed - count) // (count + 1)
    return min(1.0, 2 * tail / (1 << changed))


def _agresti_min(better: int, worse: int, tasks: int) -> Interval:
    """Wald's interval with half a task added to each of the four cells (Agresti and Min, 2005)."""
    total = tasks + 2
    centre = (better - worse) / total
    margin = Z * math.sqrt(better + worse + 1 - total * centre**2) / total
    return max(-1.0, centre - margin), min(1.0, centre + margin)
