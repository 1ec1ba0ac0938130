"""Advantage estimation: from rewards to an advantage for each trained call. See docs/algorithms.md."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable

from etude.config import Config
from etude.config.algorithm import is_plugged_in
from etude.errors import ConfigError
from etude.records import Group
from etude.rollout.worker.loading import load_function
from etude.training.returns import GroupReturns, TurnReturns, exact_mean, is_trained, step_returns

Returns = list[list[float]]  # a step's, listed by group
Estimator = Callable[[Returns], Returns]

CUT_OFF = "a reply was cut off"
_EPSILON = 1e-6


def _centred(values: list[float]) -> list[float]:
    """Equal values get exactly zero, whatever their rounding."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    mean = statistics.mean(values)
    return [value - mean for value in values]


def _standardised(values: list[float]) -> list[float]:
    centred = _centred(values)
    deviation = math.hypot(*centred) / math.sqrt(max(1, len(values) - 1))
    return [value / (deviation + _EPSILON) for value in centred]


def group_std(groups: Returns) -> Returns:
    return [_standardised(group) for group in groups]


def group_mean(groups: Returns) -> Returns:
    return [_centred(group) for group in groups]


def leave_one_out(groups: Returns) -> Returns:
    return [[value * len(group) / max(1, len(group) - 1) for value in _centred(group)] for group in groups]


def batch(groups: Returns) -> Returns:
    scores = iter(_standardised([value for group in groups for value in group]))
    return [[next(scores) for _ in group] for group in groups]


def zero(groups: Returns) -> Returns:
    """For distillation alone. The learner adds the teacher's signal, for each token."""
    return [[0.0] * len(group) for group in groups]


def fixed_baseline(baseline: float) -> Estimator:
    return lambda groups: [[value - baseline for value in group] for group in groups]


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator for estimator in (group_std, group_mean, leave_one_out, batch, zero)
}


_BASELINE_MEMORY = 0.9


class AdvantageEstimator:
    def __init__(self, config: Config, baseline: float | None = None) -> None:
        self.baseline = baseline  # the running one, which a checkpoint keeps
        self._train = config.train
        self._has_teacher = bool(config.teacher_coef)
        name = config.train.advantage
        self._estimator = _custom_estimator(name) if is_plugged_in(name) else ESTIMATORS.get(name)

    def has_zero_variance(self, group: Group) -> bool:
        """No episode did better than another, leaving length aside."""
        return GroupReturns(group, self._train, shaped=False).are_equal()

    def count_zero_advantage(self, groups: list[Group]) -> int:
        """The groups that teach nothing, for whatever reason. Call it after `assign`."""
        advantages = [[call.advantage for episode in group for call in episode.calls] for group in groups]
        untrained = sum(all(value is None for value in values) for values in advantages)
        if self._has_teacher:
            return untrained
        if not self._train.has_critic:
            return sum(not any(values) for values in advantages)
        # Where the whole step's returns are equal, a critic's advantages are only its own errors.
        if GroupReturns([episode for group in groups for episode in group], self._train).are_equal():
            return len(groups)
        return untrained

    def assign(self, groups: list[Group]) -> None:
        """With a critic, these are returns until the learner has replaced them."""
        train = self._train
        returns = [one for group in groups if (one := GroupReturns(group, train)).members]
        if not returns:
            return
        estimator = self._step_estimator([exact_mean(e) for g in step_returns(returns, 0, None) for e in g])

        @functools.cache
        def estimate(step: tuple[tuple[float, ...], ...]) -> Returns:
            """With only final rewards, every turn has the same returns, and this runs once."""
            return estimator([list(group) for group in step])

        @functools.cache
        def advantages_at(turn: int, role: str | None) -> list[TurnReturns]:
            return _compare(step_returns(returns, turn, role), estimate)

        for group_index, one in enumerate(returns):
            for index, member in enumerate(one.members):
                episode = member.episode
                episode.advantage = exact_mean(advantages_at(0, None)[group_index][index])
                if train.overlong_penalty:
                    episode.scores["overlong_penalty"] = member.penalty
                trained = [
                    (number, place, call)
                    for number, turn in enumerate(member.turns)
                    for place, call in enumerate(turn)
                    if is_trained(call, train.roles)
                ]
                if train.drop_truncated and any(call.finish_reason == "length" for *_, call in trained):
                    episode.dropped = CUT_OFF
                for number, place, call in [] if episode.dropped else trained:
                    call.advantage = advantages_at(number, call.role)[group_index][index][place]

    def _step_estimator(self, whole_returns: list[float]) -> Estimator:
        if self._train.advantage != "running":
            return self._estimator or fixed_baseline(0.0)
        mean = statistics.mean(whole_returns)
        before = mean if self.baseline is None else self.baseline
        self.baseline = before + (1 - _BASELINE_MEMORY) * (mean - before)
        return fixed_baseline(before)


def _compare(
    step: list[TurnReturns], estimate: Callable[[tuple[tuple[float, ...], ...]], Returns]
) -> list[TurnReturns]:
    """An episode counts once in the baseline. Where choices earned different returns, each of them counts."""
    if all(len(set(episode)) == 1 for group in step for episode in group):
        shared = estimate(tuple(tuple(episode[0] for episode in group) for group in step))
        return [
            [[value] * len(episode) for episode, value in zip(group, values, strict=True)]
            for group, values in zip(step, shared, strict=True)
        ]
    own = estimate(tuple(tuple(itertools.chain.from_iterable(group)) for group in step))
    remaining = itertools.chain.from_iterable(own)
    return [[[next(remaining) for _ in episode] for episode in group] for group in step]


def _custom_estimator(reference: str) -> Estimator:
    function = load_function(reference, "train.advantage")

    def checked(groups: Returns) -> Returns:
        shape = [len(group) for group in groups]
        try:
            result = [[float(value) for value in group] for group in function(groups)]
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        else:
            is_finite = all(math.isfinite(value) for group in result for value in group)
            if is_finite and [len(group) for group in result] == shape:
                return result
            problem = "its result has another shape, or is not finite"
        raise ConfigError(
            f"train.advantage: {reference} failed ({problem}). It is given a list of groups, each a list of "
            "returns, and must return finite numbers in the same shape."
        )

    return checked
