"""The interface that gives the training loop its groups, and the default: run the agent on the tasks."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from etude.config import Config
from etude.processes.concurrency import cancel_all, run_together
from etude.records import Episode, EpisodeSpec, Group, Task, derive_seed
from etude.rollout.rewards import reward_failures
from etude.rollout.task_sampler import TaskSampler
from etude.store.checkpoints import TrainState
from etude.store.task_state import TaskSamplerState


class GroupSource(Protocol):
    is_online: bool  # its episodes come from external agents, so bad ones are no reason to stop the run

    @property
    def next_group(self) -> int:
        """With `unfinished_groups`, the position in the source. A checkpoint stores both."""

    @property
    def unfinished_groups(self) -> tuple[int, ...]: ...

    async def start(self) -> None:
        """Called once the model has the weights that the next step begins with."""

    def fill(self, groups: int) -> None:
        """Announces that this many groups will soon be taken, so that their rollouts can start."""

    async def take(self, groups: int) -> list[Group]: ...

    def end_step(self, has_zero_variance: Callable[[Group], bool]) -> TaskSamplerState | None:
        """Called once a step has taken all its groups. Returns what a checkpoint needs to choose tasks."""

    async def release(self, saved: TrainState) -> None:
        """Called once `saved` is checkpointed. The groups that it covers may be discarded."""

    async def stop(self) -> None: ...


RunEpisode = Callable[[EpisodeSpec], Coroutine[Any, Any, Episode]]


class TaskRollouts:
    """Runs a group for each task that `TaskSampler` chooses. A group's position gives its id and seeds."""

    is_online = False

    def __init__(self, config: Config, tasks: list[Task], state: TrainState, run_episode: RunEpisode) -> None:
        self.next_group = state.next_group
        self._config = config
        self._run_episode = run_episode
        self._tasks = tasks
        self._sampler = TaskSampler(len(tasks), config.train, state)
        self._to_repeat = deque(state.unfinished_groups)
        self._started: dict[int, asyncio.Task[Group]] = {}
        self._ended: asyncio.Queue[int] = asyncio.Queue()
        self._taken: dict[int, Group] = {}  # by the current step

    @property
    def unfinished_groups(self) -> tuple[int, ...]:
        return tuple(sorted([*self._to_repeat, *self._started]))

    async def start(self) -> None:
        pass

    def fill(self, groups: int) -> None:
        """Starts groups until this many are running or waiting to be taken."""
        while len(self._started) < groups:
            if self._to_repeat:
                self._start(self._to_repeat.popleft())
            else:
                self._start(self.next_group)
                self.next_group += 1

    async def take(self, groups: int) -> list[Group]:
        """Returns the first groups to finish, in the order that they started."""
        taken: dict[int, Group] = {}
        while len(taken) < groups:
            position = await self._ended.get()
            taken[position] = self._started.pop(position).result()
        self._taken |= taken
        return [taken[position] for position in sorted(taken)]

    def end_step(self, has_zero_variance: Callable[[Group], bool]) -> TaskSamplerState:
        def has_signal(group: Group) -> bool | None:
            if not has_zero_variance(group):
                return True
            # An unscored episode might have been the one that differed.
            return None if any(episode.outcome == "unscored" for episode in group) else False

        taken, self._taken = self._taken, {}
        results: dict[int, bool | None] = dict.fromkeys(sorted(taken))
        if self._config.train.prioritize_tasks:  # the learner waits for this
            results = {position: has_signal(taken[position]) for position in results}
        self._sampler.end_step(results)
        return self._sampler.state

    async def release(self, saved: TrainState) -> None:
        pass

    async def stop(self) -> None:
        await cancel_all(self._started.values())

    def _start(self, position: int) -> None:
        task = self._tasks[self._sampler.choose(position)]
        self._started[position] = asyncio.create_task(self._run_group(position, task))
        self._started[position].add_done_callback(lambda _: self._ended.put_nowait(position))

    async def _run_group(self, position: int, task: Task) -> Group:
        config = self._config
        specs = [
            EpisodeSpec(
                episode_id=f"train-{position}-{member}",
                group_id=f"train-{position}",
                split="train",
                task=task,
                seed=derive_seed(config.seed, "train", position, member),
                temperature=config.sampling.temperature,
                max_tokens=config.sampling.max_tokens,
            )
            for member in range(config.train.group_size)
        ]
        group = await run_together(map(self._run_episode, specs))
        reward_failures(group, config.agent.failure_reward)
        return group
