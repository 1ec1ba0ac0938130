"""Summarizes the outcomes of episodes, and detects runs that cannot learn from them."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from etude.errors import RunError
from etude.processes.clock import running_time
from etude.records import Episode

_UNSCORED_BEFORE_STOP = 8
_NO_CALL_ADVICE = (
    "If its client caches replies, as DSPy does by default, turn that off: dspy.LM(..., cache=False). "
    "Otherwise, give its client llm.base_url and llm.api_key."
)


def summarize(episodes: list[Episode]) -> dict[str, Any]:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    outcomes = Counter(episode.outcome for episode in episodes)
    scores = defaultdict(list)
    for episode in episodes:
        for name, value in episode.scores.items():
            scores[name].append(value)
    return {
        "reward_mean": float(statistics.mean(rewards)) if rewards else None,
        "episodes_scored": outcomes["scored"],
        "episodes_failed": outcomes["failed"],
        "episodes_unscored": outcomes["unscored"],
        "scores": {name: float(statistics.mean(values)) for name, values in scores.items()},
    }


def count_without_calls(episodes: list[Episode]) -> int:
    return sum(episode.outcome == "scored" and not episode.calls for episode in episodes)


def describe_without_calls(episodes: list[Episode]) -> str | None:
    if not (count := count_without_calls(episodes)):
        return None
    return (
        f"In {count} of {len(episodes)} episodes the agent was scored without calling the model, so those "
        f"rewards are not the model's. {_NO_CALL_ADVICE}"
    )


def commonest_error(episodes: list[Episode]) -> str:
    errors = Counter(episode.error for episode in episodes if episode.error)
    return errors.most_common(1)[0][0] if errors else ""


def require_mostly_rewarded(episodes: list[Episode], where: str) -> None:
    unscored = [episode for episode in episodes if episode.outcome == "unscored"]
    if 2 * len(unscored) > len(episodes):
        raise RunError(
            f"{commonest_error(unscored)}\n{len(unscored)} of {len(episodes)} episodes of {where} stayed "
            "unscored, most often for that reason. Fix it and run the same command."
        )


def roles_seen(episodes: Iterable[Episode]) -> list[str]:
    return sorted({call.role for episode in episodes for call in episode.calls})


def why_untrainable(episodes: list[Episode], roles: list[str] | None) -> str | None:
    """Why nothing could be learned from these episodes, whatever their rewards."""
    if not any(episode.outcome == "scored" for episode in episodes):
        return f"{commonest_error(episodes)}\nNo episode was scored, most often for that reason."
    seen = roles_seen(episodes)
    if not seen:
        return f"The agent never called the model. {_NO_CALL_ADVICE}"
    completed = [call for episode in episodes for call in episode.calls if not call.aborted]
    if completed and not any(call.trainable for call in completed):
        return f"agent.agent_match is found in no call's role. The roles seen: {seen}."
    if roles and not set(roles) & set(seen):
        return f"train.roles {roles} matches no call. Choose among the roles seen: {seen}."
    return None


class UnscoredWatchdog:
    """Stops a run that has scored nothing. A scorer that always hangs would take hours to fail a step."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._since = math.inf
        self._unscored: list[Episode] | None = []  # None once any episode has had a reward

    def inspect(self, episode: Episode) -> None:
        if self._unscored is None or episode.outcome != "unscored":
            self._unscored = None
            return
        self._unscored.append(episode)
        self._since = min(self._since, running_time())
        if len(self._unscored) >= _UNSCORED_BEFORE_STOP and running_time() - self._since > self._patience_s:
            require_mostly_rewarded(self._unscored, "the run so far")
