"""Stops a run that could only waste its time, and warns about one that is learning little."""

import logging
import statistics

from etude.config.algorithm import GROUP_BASELINES
from etude.config.train import TrainSettings
from etude.errors import RunError
from etude.learner.batch import TrainStats, UpdateAborted
from etude.records import Episode
from etude.rollout.outcomes import (
    commonest_error,
    count_without_calls,
    describe_without_calls,
    require_mostly_rewarded,
    roles_seen,
    why_untrainable,
)
from etude.training.advantages import CUT_OFF

logger = logging.getLogger(__name__)

_UNTRAINABLE_STEPS_ALLOWED = 2
_ZERO_ADVANTAGE_STEPS_BEFORE_WARNING = 5


class HealthMonitor:
    def __init__(self, roles: list[str] | None, max_staleness: int = 0, is_online: bool = False) -> None:
        self._is_online = is_online
        self._roles = roles
        self._steps_to_pool = max_staleness + 1
        self._pooled: list[Episode] = []
        self._skipped_updates = 0
        self._untrainable_steps = 0
        self._zero_advantage_steps = 0
        self._warned_of_no_calls = False
        self._errors_shown: set[str] = set()

    def inspect(self, step: int, episodes: list[Episode], is_last: bool = False) -> None:
        if not self._is_online:
            self._pool(step, episodes, is_last)
        elif reason := why_untrainable(episodes, self._roles):
            logger.warning("Step %d has nothing to train on. %s", step, reason)
        self._warn(step, episodes)

    def inspect_signal(self, episodes: list[Episode], has_signal: bool, train: TrainSettings) -> None:
        steps = self._zero_advantage_steps = 0 if has_signal else self._zero_advantage_steps + 1
        if steps and steps % _ZERO_ADVANTAGE_STEPS_BEFORE_WARNING == 0:
            logger.warning("Nothing was learned in %d steps. %s", steps, why_no_signal(episodes, train))

    def inspect_update(self, stats: TrainStats) -> None:
        self._skipped_updates = 0 if stats.updates else self._skipped_updates + stats.skipped_updates
        if self._skipped_updates > _UNTRAINABLE_STEPS_ALLOWED:
            raise UpdateAborted(
                f"The last {self._skipped_updates} gradients were not finite, so the weights have stopped "
                "changing. Lower the learning rate, and start a new run. If train.loss is your own, look "
                "there first."
            )
        for warning in stats.warnings:
            logger.warning(warning)

    def _pool(self, step: int, episodes: list[Episode], is_last: bool) -> None:
        # Groups that fail end first, so the steps that start together are only fairly judged together.
        self._pooled += episodes
        self._steps_to_pool -= 1
        if self._steps_to_pool <= 0 or is_last:
            pooled, self._pooled = self._pooled, []
            first_step = step + 1 - len(pooled) // len(episodes)
            self._stop_if_untrainable(step, pooled, is_first=first_step == 1)

    def _stop_if_untrainable(self, step: int, episodes: list[Episode], is_first: bool) -> None:
        require_mostly_rewarded(episodes, f"step {step}")
        reason = why_untrainable(episodes, self._roles)
        self._untrainable_steps = self._untrainable_steps + 1 if reason else 0
        if reason and (is_first or self._untrainable_steps > _UNTRAINABLE_STEPS_ALLOWED):
            raise RunError(f"{reason}\nThe run stopped at step {step}.")

    def _warn(self, step: int, episodes: list[Episode]) -> None:
        if not self._warned_of_no_calls and (warning := describe_without_calls(episodes)):
            self._warned_of_no_calls = True  # each step's line goes on counting them
            logger.warning(warning)
        if step == 1 and self._roles:
            seen = roles_seen(episodes)
            if unseen := sorted(set(self._roles).difference(seen)):
                logger.warning("No call had the role %s. The roles seen: %s.", unseen[0], ", ".join(seen))
        self._show_new_errors(episodes)

    def _show_new_errors(self, episodes: list[Episode]) -> None:
        for outcome in ("failed", "unscored"):
            hit = [episode for episode in episodes if episode.outcome == outcome]
            error = commonest_error(hit)
            if error and error not in self._errors_shown and len(self._errors_shown) < 10:
                self._errors_shown.add(error)
                logger.warning("%d of %d episodes %s: %s", len(hit), len(episodes), outcome, error)


def why_no_signal(episodes: list[Episode], train: TrainSettings) -> str:
    """The likeliest reason that these episodes have no advantage, and what would help."""
    scored = [episode for episode in episodes if episode.outcome == "scored"]
    rewards = [episode.reward for episode in scored if episode.reward is not None]
    if 2 * len(rewards) < len(episodes):
        return "Most episodes are failing or unscored: fix the agent or the scorer."
    if 2 * count_without_calls(scored) >= len(scored) and (advice := describe_without_calls(episodes)):
        return advice
    # With rewards that differ, dropping one episode of each group can be enough.
    if (cut := sum(episode.dropped == CUT_OFF for episode in episodes)) and (
        len(set(rewards)) > 1 or 2 * cut > len(episodes)
    ):
        calls = [call for episode in episodes for call in episode.calls]
        limit = min(call.max_tokens for call in calls if call.finish_reason == "length")
        return (
            f"{cut} episodes were left out because {CUT_OFF}, at a limit as low as {limit} tokens. Raise it "
            "in sampling.max_tokens, or in the agent if it sets its own, or turn off train.drop_truncated."
        )
    larger_groups = " A larger train.group_size may help too." if train.advantage in GROUP_BASELINES else ""
    easier = "easier ones, or start a new run with more demonstrations in [warm_start]."
    usual = statistics.mode(rewards)
    if 0 < usual == max(rewards) < 1:  # perhaps only a reward for the format
        advice = f"If that is the best possible, add harder tasks. If not, add {easier}"
    elif usual > min(0.0, *rewards) and usual == max(rewards):
        advice = "The tasks are too easy. Add harder ones."
    else:
        advice = f"The tasks are too hard. Add {easier}"
    return f"Most rewards are {usual:g}. {advice}{larger_groups}"
