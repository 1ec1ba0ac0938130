"""What a run records of each step: its episodes, its line of metrics and its progress."""

import asyncio
import contextlib
import dataclasses
import logging
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from etude.learner.batch import TrainBatch, TrainStats
from etude.records import Evaluation
from etude.rollout.outcomes import count_without_calls, summarize
from etude.runtime.runtime import Runtime
from etude.store.run_folder import RunFolder
from etude.store.trackers import Trackers
from etude.training.batching import calls_in_loss
from etude.training.display import as_duration
from etude.training.dynamic_sampling import StepGroups
from etude.training.inputs import ENDLESS

logger = logging.getLogger(__name__)


class StepRecorder:
    def __init__(
        self, runtime: Runtime, folder: RunFolder, trackers: Trackers, step: int, steps: int
    ) -> None:
        self.folder = folder
        self.last_learn_s: float | None = None
        self._runtime = runtime
        self._trackers = trackers
        self._recent_step_s: deque[float] = deque(maxlen=10)
        runtime.status.step, runtime.status.steps = step, 0 if steps == ENDLESS else steps
        self.restart_clock()

    def restart_clock(self) -> None:
        self._started, self._before = time.monotonic(), self._runtime.counters

    async def store_episodes(self, step: int, groups: StepGroups) -> None:
        await asyncio.to_thread(self.folder.episodes.put, step, "train", "rl", groups.episodes)

    @contextlib.asynccontextmanager
    async def storing_episodes(self, step: int, groups: StepGroups) -> AsyncIterator[None]:
        """They are written while the learner works, and are kept to look at even if the step fails."""
        storing = asyncio.create_task(self.store_episodes(step, groups))
        try:
            yield
        finally:
            await storing

    def record_step(
        self, step: int, groups: StepGroups, zero_advantage: int, batch: TrainBatch, stats: TrainStats
    ) -> None:
        numbers = {
            name: value
            for name, value in vars(stats).items()
            if name not in ("warnings", "advantages", "teacher_log_ratios", "calls_past_gap")
        }
        row = (
            describe_episodes(step, groups, zero_advantage)
            | numbers
            | {"lr": batch.optimizer.lr}
            | self._lap()
        )
        self.folder.metrics.append(row)
        self._trackers.log(step, row)
        self.last_learn_s = row["learn_s"]
        self._recent_step_s.append(row["step_s"])
        status = self._runtime.status
        status.step, status.reward_mean = step, row["reward_mean"]
        if status.steps:
            status.seconds_left = statistics.median(self._recent_step_s) * (status.steps - step)
        logger.info(as_line(row, status.steps, status.seconds_left))

    def record_validation(self, evaluation: Evaluation) -> None:
        # Trackers keep one value for a step, and with a warm start two validations share step 0.
        name = "untrained" if evaluation.stage == "untrained" and self._runtime.config.warm_start else "val"
        self._trackers.log(evaluation.step, {name: dataclasses.asdict(evaluation)})
        self.restart_clock()  # a validation is no part of a step's time

    def _lap(self) -> dict[str, Any]:
        """The time since the last lap, divided by what the model process was doing."""
        step_s = time.monotonic() - self._started
        before, now = self._before, self._runtime.counters
        self._started, self._before = self._started + step_s, now
        sample_s, learn_s = now.sample_s - before.sample_s, now.learn_s - before.learn_s
        save_s, sync_s = now.save_s - before.save_s, now.sync_s - before.sync_s
        decoded = now.tokens_decoded - before.tokens_decoded
        passes = decoded - (now.drafts_accepted - before.drafts_accepted)
        return {
            "step_s": step_s,
            "sample_s": sample_s,
            "agent_wait_s": max(0.0, step_s - sample_s - learn_s - save_s - sync_s),
            "learn_s": learn_s,
            "save_s": save_s,
            "sync_s": sync_s,
            "busy_share": min(1.0, (sample_s + learn_s) / step_s),
            "tokens_per_s": (now.tokens_sampled - before.tokens_sampled) / step_s,
            "tokens_per_pass": decoded / passes if passes else None,
            "peak_memory_gib": now.peak_memory_bytes / 2**30,
        }


def describe_episodes(step: int, groups: StepGroups, zero_advantage: int) -> dict[str, Any]:
    episodes = groups.episodes
    trained = [call for episode in episodes for call in calls_in_loss(episode)]
    replied = sum(len(call.completion_ids) for call in trained)
    sampled = [call.logprobs for episode in episodes for call in episode.calls if call.logprobs]
    tokens_sampled = sum(map(len, sampled))
    return {
        "step": step,
        **summarize(episodes),
        "episodes_without_calls": count_without_calls(episodes),
        "signal_share": 1 - zero_advantage / len(groups.all),
        "no_signal_share": zero_advantage / len(groups.all),
        "groups_dropped": len(groups.all) - len(groups.kept),
        # The mean surprise of sampled tokens estimates it without bias, also for groups that are not trained.
        "entropy": -sum(map(sum, sampled)) / tokens_sampled if sampled else None,
        "reply_tokens_mean": tokens_sampled / len(sampled) if sampled else None,
        "stale_share": 1 - sum(call.versions.count(step - 1) for call in trained) / replied
        if replied
        else 0.0,
        "max_lag": max((step - 1 - call.versions[0] for call in trained), default=0),
        "tokens_total": replied + sum(len(call.prompt_ids) for call in trained),
    }


def as_line(row: dict[str, Any], steps: int, seconds_left: float | None) -> str:
    """A run with no last step has no time left."""
    of, left = ("", "") if seconds_left is None else (f"/{steps}", f", {as_duration(seconds_left)} left")
    reward = "none" if row["reward_mean"] is None else f"{row['reward_mean']:.3f}"
    lost = "".join(f", {row[f'episodes_{o}']} {o}" for o in ("failed", "unscored") if row[f"episodes_{o}"])
    if row["episodes_without_calls"]:
        lost += f", {row['episodes_without_calls']} with no model call"
    kl = "" if row.get("teacher_kl") is None else f", KL to the teacher {row['teacher_kl']:.3f}"
    return (
        f"Step {row['step']}{of}: reward {reward}{lost}{kl}, {row['tokens_per_s']:,.0f} tokens/s, "
        f"{row['step_s']:.1f} s{left}"
    )
