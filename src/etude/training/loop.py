"""The training loop. Every algorithm, source of rollouts and number of devices goes through it."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from etude.processes.concurrency import uninterrupted
from etude.records import Group
from etude.rollout.source import GroupSource
from etude.runtime.runtime import Runtime
from etude.training.advantages import AdvantageEstimator
from etude.training.batching import (
    calls_in_loss,
    make_train_batch,
    note_critic_advantages,
    note_teacher_log_ratios,
)
from etude.training.checkpointing import Checkpointer
from etude.training.dynamic_sampling import StepGroups, collect_groups
from etude.training.health import HealthMonitor
from etude.training.inputs import Inputs, tasks_done
from etude.training.metrics import StepRecorder
from etude.training.validation import Validator
from etude.training.warm_start import warm_start

_PREFETCH_LEAD_S = 0.5


@dataclass
class Trainer:
    runtime: Runtime
    inputs: Inputs
    source: GroupSource
    advantages: AdvantageEstimator
    checkpointer: Checkpointer
    validator: Validator
    recorder: StepRecorder
    health: HealthMonitor

    async def run(self) -> None:
        async with self.checkpointer.saving_on_exit(self.source.stop):
            await warm_start(
                self.runtime, self.inputs, self.checkpointer, self.validator, self.recorder, self.health
            )
            await self.validator.validate_if_due()
            await self.source.start()
            self.recorder.restart_clock()
            for step in range(self.checkpointer.state.step + 1, self.inputs.steps + 1):
                groups = await self._collect_rollouts(step)
                self.advantages.assign(groups.kept)
                await self._ask_teacher(step, groups)
                await uninterrupted(self._update(step, groups))
                await self.runtime.sync_weights(step)
                if step == self.inputs.steps or self.checkpointer.is_due(step):
                    await self.checkpointer.save()  # the write goes on in the background
                await self.validator.validate_if_due()

    async def _collect_rollouts(self, step: int) -> StepGroups:
        async def sample_groups(count: int) -> list[Group]:
            self._start_groups(step, count)
            return await self.source.take(count)

        self.runtime.status.activity = f"collecting step {step}"
        train = self.runtime.config.train.model_copy(update={"tasks_per_step": self._tasks_in(step, step)})
        groups = await collect_groups(sample_groups, self.advantages.has_zero_variance, train)
        self.checkpointer.raise_if_failed()
        return groups

    async def _ask_teacher(self, step: int, groups: StepGroups) -> None:
        """A local teacher runs in the learner."""
        if teacher := self.runtime.remote_teacher:
            self.runtime.status.activity = f"waiting for the teacher on step {step}"
            await teacher.score([[call for e in group for call in calls_in_loss(e)] for group in groups.kept])

    async def _update(self, step: int, groups: StepGroups) -> None:
        runtime, steps = self.runtime, self.inputs.steps
        runtime.status.activity = f"learning from step {step}"
        # Before `_prefetching`, so that its timer decides neither the next tasks nor what a checkpoint holds.
        task_sampler = self.source.end_step(self.advantages.has_zero_variance)
        next_group, unfinished_groups = self.source.next_group, self.source.unfinished_groups
        batch = await make_train_batch(groups.kept, runtime.config, step, steps, runtime.sampler)
        async with self.recorder.storing_episodes(step, groups):
            self.health.inspect(step, groups.episodes, is_last=step == steps)
            runtime.pause_sampling()
            with self._prefetching(step), self.checkpointer.updating():
                stats = await runtime.workers.learn(batch)
                self.health.inspect_update(stats)
        if stats.advantages:
            note_critic_advantages(groups.kept, stats)
        if stats.teacher_log_ratios:
            note_teacher_log_ratios(groups.kept, stats)
        if stats.advantages or stats.teacher_log_ratios:
            await self.recorder.store_episodes(step, groups)
        zero_advantage = self.advantages.count_zero_advantage(groups.all)
        self.recorder.record_step(step, groups, zero_advantage, batch, stats)
        self.health.inspect_signal(groups.episodes, zero_advantage < len(groups.all), runtime.config.train)
        self.checkpointer.advance(
            step=step,
            next_group=next_group,
            unfinished_groups=unfinished_groups,
            task_sampler=task_sampler,
            baseline=self.advantages.baseline,
            tasks_done=tasks_done(self.checkpointer.state, runtime.config) + self._tasks_in(step, step),
        )

    def _start_groups(self, step: int, count: int) -> None:
        """Asynchronous training also starts the groups of the next `max_staleness` steps."""
        self.source.fill(count + self._tasks_in(step + 1, step + self.runtime.config.train.max_staleness))

    def _tasks_in(self, first_step: int, last_step: int) -> int:
        steps = range(first_step, min(last_step, self.inputs.steps) + 1)
        shortfall = self.inputs.last_step_shortfall if self.inputs.steps in steps else 0
        return len(steps) * self.runtime.config.train.tasks_per_step - shortfall

    @contextlib.contextmanager
    def _prefetching(self, step: int) -> Iterator[None]:
        """Starts the next step's agents just before this update ends.

        Their calls queue behind it and so get the new weights, but their set-up costs no device time.
        """
        learn_s = self.recorder.last_learn_s
        with contextlib.ExitStack() as timers:
            if learn_s is not None and step < self.inputs.steps and not self.validator.is_due(step):
                start = functools.partial(self._start_groups, step + 1, self._tasks_in(step + 1, step + 1))
                timer = asyncio.get_running_loop().call_later(max(0.0, learn_s - _PREFETCH_LEAD_S), start)
                timers.callback(timer.cancel)
            yield
