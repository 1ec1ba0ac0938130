"""One step's line of metrics."""

import time
from typing import Any

from etude.engine.client import Engine
from etude.learner.batch import LessonReport
from etude.records import Episode
from etude.training.lessons import trained_calls
from etude.training.summary import signal_share, summarize


class StepClock:
    """Divides a step's time by what the model process was doing."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started = time.monotonic()
        self._before = engine.counters

    def lap(self) -> dict[str, Any]:
        """The time since the last lap."""
        step_s = time.monotonic() - self._started
        before, now = self._before, self._engine.counters
        self._started, self._before = self._started + step_s, now
        sample_s, learn_s = now.sample_s - before.sample_s, now.learn_s - before.learn_s
        save_s = now.save_s - before.save_s
        return {
            "step_s": step_s,
            "sample_s": sample_s,
            "agent_wait_s": max(0.0, step_s - sample_s - learn_s - save_s),
            "learn_s": learn_s,
            "save_s": save_s,
            "busy_share": min(1.0, (sample_s + learn_s) / step_s),
            "tokens_per_s": (now.tokens_drawn - before.tokens_drawn) / step_s,
            "peak_memory_gib": now.peak_memory_bytes / 2**30,
        }


def describe_episodes(step: int, groups: list[list[Episode]], roles: list[str] | None) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group]
    calls = [call for call, _ in trained_calls(episodes, roles)]
    replied = sum(len(call.completion_ids) for call in calls)
    return {
        "step": step,
        **summarize(episodes),
        "signal_share": signal_share(groups),
        "stale_share": 1 - sum(call.versions.count(step - 1) for call in calls) / replied if replied else 0.0,
        "max_lag": max((step - 1 - call.versions[0] for call in calls), default=0),
        "tokens_total": replied + sum(len(call.prompt_ids) for call in calls),
    }


def describe_learning(report: LessonReport) -> dict[str, Any]:
    return {name: value for name, value in vars(report).items() if name != "warnings"}


def as_line(row: dict[str, Any], steps: int, seconds_left: float) -> str:
    reward = "none" if row["reward_mean"] is None else f"{row['reward_mean']:.3f}"
    lost = "".join(f", {row[f'episodes_{o}']} {o}" for o in ("failed", "unscored") if row[f"episodes_{o}"])
    return (
        f"Step {row['step']}/{steps}: reward {reward}{lost}, {row['tokens_per_s']:,.0f} tokens/s, "
        f"{row['step_s']:.1f} s, {as_duration(seconds_left)} left"
    )


def as_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
