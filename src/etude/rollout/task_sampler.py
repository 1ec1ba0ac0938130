"""Chooses each group's task: the next of a shuffled stream, or with priorities one likely to have signal.

Priorities join two ideas. Tasks that had signal are sampled again, as in Prompt Replay (arXiv 2603.21177),
which helps from the first pass. Later passes often skip those that had none, as in GRESO (arXiv 2506.02177).
"""

from collections.abc import Mapping

from etude.config.train import TrainSettings
from etude.data.tasks import ShuffledIndices
from etude.errors import RunError
from etude.records import derive_seed
from etude.store.checkpoints import TrainState
from etude.store.files import RESTORE_OR_MOVE
from etude.store.layout import PROGRESS_FILE
from etude.store.task_state import TaskSamplerState

REPLAY_DELAY = 4  # in steps, so that the weights have moved
MAX_REPLAYS = 3  # each time that the stream gives a task, since a noisy one always has signal
FRESH_EVERY = 2  # one group in this many always comes from the stream
# A task with no signal is still sampled in one of this many passes. Skipping more raises the share of groups
# with signal, but leaves more of it to noisy and mislabelled tasks.
RECHECK_EVERY = 2


class TaskSampler:
    """Its choices depend only on the seed and the order of calls to it."""

    def __init__(self, tasks: int, train: TrainSettings, state: TrainState) -> None:
        self._tasks = tasks
        self._seed = derive_seed(state.seed, "tasks")
        self._order = ShuffledIndices(tasks, self._seed)
        self._is_prioritized = train.prioritize_tasks
        self._most_waiting = REPLAY_DELAY * train.tasks_per_step
        self._step = state.step + 1  # the one that is being collected
        # Without a saved state, each group so far took the task at its own number.
        saved = state.task_sampler or TaskSamplerState(
            state.next_group, tuple((group, self._order[group], 0) for group in state.unfinished_groups)
        )
        if not saved.fits(tasks):
            raise RunError(
                f"The checkpoint {state.name} names other tasks than the {tasks:,} in data.train, so its "
                f"{PROGRESS_FILE} is damaged. {RESTORE_OR_MOVE}"
            )
        self._position = saved.stream_position
        self._unfinished = {group: (task, replay) for group, task, replay in saved.unfinished}
        self._replays: dict[int, tuple[int, int]] = {}  # by task, and in the order that they are due
        self._no_signal = bytearray()
        if self._is_prioritized:  # otherwise these are forgotten, since they would go out of date
            self._replays = {task: (due, replay) for task, due, replay in saved.replays}
            self._no_signal = bytearray(saved.no_signal or bytes(tasks // 8 + 1))

    @property
    def state(self) -> TaskSamplerState:
        return TaskSamplerState(
            self._position,
            tuple((group, *choice) for group, choice in self._unfinished.items()),
            tuple((task, *replay) for task, replay in self._replays.items()),
            bytes(self._no_signal),
        )

    def choose(self, group: int) -> int:
        """The index of this group's task. A group that starts again after a resume keeps its own."""
        if group not in self._unfinished:
            replay = self._due_replay() if group % FRESH_EVERY else None
            self._unfinished[group] = replay or (self._from_stream(), 0)
        return self._unfinished[group][0]

    def end_step(self, has_signal: Mapping[int, bool | None]) -> None:
        """Takes the step's results by group, with None for one that says nothing about its task."""
        for group, result in has_signal.items():
            task, replay = self._unfinished.pop(group)
            if self._is_prioritized:
                self._record(task, replay, result)
        self._step += 1

    def _record(self, task: int, replay: int, has_signal: bool | None) -> None:
        byte, bit = divmod(task, 8)
        if has_signal is False:
            self._no_signal[byte] |= 1 << bit
            self._replays.pop(task, None)
            return
        if has_signal:
            self._no_signal[byte] &= ~(1 << bit)
        # A replay that was lost leaves the earlier signal standing.
        if (has_signal or replay) and replay < MAX_REPLAYS and len(self._replays) < self._most_waiting:
            self._replays.setdefault(task, (self._step + REPLAY_DELAY, replay + 1))

    def _due_replay(self) -> tuple[int, int] | None:
        task = next(iter(self._replays), None)
        if task is None or self._replays[task][0] > self._step:
            return None
        return task, self._replays.pop(task)[1]

    def _from_stream(self) -> int:
        while True:
            task, epoch = self._order[self._position], self._position // self._tasks
            self._position += 1
            if not self._is_skipped(task, epoch):
                return task

    def _is_skipped(self, task: int, epoch: int) -> bool:
        byte, bit = divmod(task, 8)
        if not self._is_prioritized or not self._no_signal[byte] >> bit & 1:
            return False
        # Tasks take turns, so that each pass checks an equal share of them.
        return (derive_seed(self._seed, "recheck", task) + epoch) % RECHECK_EVERY != 0
