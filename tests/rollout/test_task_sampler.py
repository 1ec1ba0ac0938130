"""Which tasks are chosen, given made-up results."""

import asyncio
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest
from support.groups import configure, episode

from etude.config.train import TrainSettings
from etude.data.tasks import ShuffledIndices
from etude.errors import RunError
from etude.records import derive_seed
from etude.rollout.source import TaskRollouts
from etude.rollout.task_sampler import MAX_REPLAYS, RECHECK_EVERY, REPLAY_DELAY, TaskSampler
from etude.store.checkpoints import Checkpoints, TrainState
from etude.training.advantages import AdvantageEstimator

PER_STEP = 8


class Run:
    """Steps as the loop does. With groups `ahead`, a step takes any of those that have started."""

    def __init__(self, tasks, has_signal, state=None, prioritize=True, ahead=0):
        self.state = state or TrainState(0)
        train = configure(tasks_per_step=PER_STEP, prioritize_tasks=prioritize).train
        self.sampler = TaskSampler(tasks, train, self.state)
        self.has_signal, self.ahead = has_signal, ahead

    def step(self):
        state = self.state
        end = state.next_group + PER_STEP + self.ahead - len(state.unfinished_groups)
        started = {
            g: self.sampler.choose(g) for g in (*state.unfinished_groups, *range(state.next_group, end))
        }
        taken = sorted(random.Random(state.step).sample(list(started), PER_STEP))
        self.sampler.end_step({group: self.has_signal(started[group], group) for group in taken})
        left = tuple(group for group in started if group not in taken)
        self.state = replace(
            state,
            step=state.step + 1,
            next_group=end,
            unfinished_groups=left,
            task_sampler=self.sampler.state,
        )
        return [started[group] for group in taken]

    def tasks(self, steps):
        return [task for _ in range(steps) for task in self.step()]


def stream(tasks, length):
    order = ShuffledIndices(tasks, derive_seed(0, "tasks"))
    return [order[position] for position in range(length)]


def any_result(task, group):
    return random.Random(group).choice([True, True, False, None])


def saved(state, folder):
    checkpoints = Checkpoints(folder)
    checkpoints.commit(checkpoints.begin(), state)
    return checkpoints.last().state


def test_without_priorities_results_change_nothing():
    assert Run(30, any_result, prioritize=False).tasks(20) == stream(30, 160)


def test_groups_that_say_nothing_change_nothing():
    assert Run(30, lambda *_: None).tasks(20) == stream(30, 160)


@pytest.mark.parametrize("later", [True, None, False])
def test_a_task_with_signal_comes_back_after_a_delay_until_it_has_none_or_reaches_the_limit(later):
    chosen = stream(1000, 2)
    run = Run(1000, lambda task, group: task in chosen and (group < PER_STEP or later))
    steps = defaultdict(list)
    for step in range(40):
        for task in run.step():
            steps[task].append(step)
    expected = [REPLAY_DELAY * n for n in range(2 if later is False else 1 + MAX_REPLAYS)]
    assert {task: seen for task, seen in steps.items() if len(seen) > 1} == dict.fromkeys(chosen, expected)


def test_when_every_task_has_signal_half_of_each_step_is_fresh_and_the_queue_stays_short():
    run, seen = Run(5000, lambda *_: True), Counter()
    fresh = []
    for _ in range(200):
        tasks = run.step()
        fresh.append(sum(task not in seen for task in tasks))
        seen.update(tasks)
        assert len(run.state.task_sampler.replays) <= REPLAY_DELAY * PER_STEP
    assert min(fresh) == PER_STEP / 2
    assert max(seen.values()) <= 1 + MAX_REPLAYS
    assert list(seen) == stream(5000, len(seen))


def test_a_task_with_no_signal_is_skipped_in_some_passes_until_it_has_some():
    tasks, has_signal = 400, False
    run = Run(tasks, lambda *_: has_signal)

    def passes(count):
        """The pass in which the stream gives each task, from the next whole one."""
        first = -(-run.sampler.state.stream_position // tasks)
        found, group = defaultdict(list), 0
        while True:
            task = run.sampler.choose(group)  # the first group is never a replay
            run.sampler.end_step({group: has_signal})
            number = (run.sampler.state.stream_position - 1) // tasks - first
            if number >= count:
                return found
            if number >= 0:
                found[task].append(number)

    found = passes(1 + 3 * RECHECK_EVERY)
    assert len(found) == tasks
    for first, *later in found.values():
        assert (first, [b - a for a, b in pairwise(later)]) == (0, [RECHECK_EVERY] * 2)
    sizes = Counter(number for _, *later in found.values() for number in later)
    assert max(sizes.values()) < 1.5 * tasks / RECHECK_EVERY

    has_signal = True
    passes(RECHECK_EVERY)
    assert passes(2) == {task: [0, 1] for task in range(tasks)}


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("has_signal", [True, False])
def test_fewer_tasks_than_a_step_are_all_still_chosen(tasks, has_signal):
    assert set(Run(tasks, lambda *_: has_signal).tasks(10)[-2 * PER_STEP :]) == set(range(tasks))


@pytest.mark.parametrize("ahead", [0, 2 * PER_STEP])
@pytest.mark.parametrize("tasks", [5, 60])
def test_resuming_at_every_step_changes_no_choice(tasks, ahead, tmp_path):
    unbroken, state = Run(tasks, any_result, ahead=ahead), TrainState(0)
    for _ in range(30):
        resumed = Run(tasks, any_result, state, ahead=ahead)
        assert resumed.step() == unbroken.step()
        state = saved(resumed.state, tmp_path)
        assert state == unbroken.state


def test_turning_priorities_on_and_off_loses_no_started_group_and_no_place_in_the_stream():
    state, trained = TrainState(0), []
    for prioritize in (False, True, False):
        if prioritize:
            state = replace(state, task_sampler=None)  # as in formats 1 and 2
        run = Run(1000, any_result, state, prioritize, ahead=PER_STEP)
        trained.append(run.tasks(15))
        state = run.state
        started = [task for _, task, _ in state.task_sampler.unfinished]
        given = stream(1000, state.task_sampler.stream_position)
        assert {*started, *(task for tasks in trained for task in tasks)} == set(given)
    before, during, after = map(set, trained)
    assert len(before) == len(trained[0]) > len(during)
    assert len(after & during) <= PER_STEP  # only the replays that had started


def test_the_state_of_a_million_tasks_is_small_and_its_damage_is_explained(tmp_path):
    run = Run(10**6, any_result)
    run.tasks(20)
    progress = tmp_path / run.state.name / "progress.json"
    saved(run.state, tmp_path)
    assert progress.stat().st_size < 5000

    at_worst = random.Random(0).randbytes(len(run.state.task_sampler.no_signal))
    state = replace(run.state, task_sampler=replace(run.state.task_sampler, no_signal=at_worst))
    assert saved(state, tmp_path / "full") == state
    assert (tmp_path / "full" / state.name / "progress.json").stat().st_size < 200_000

    progress.write_text(progress.read_text().replace('"no_signal": "', '"no_signal": "AAAA'))
    with pytest.raises(RunError, match=r"task_sampler is damaged.*Restore it"):
        Checkpoints(tmp_path).last()


@pytest.mark.parametrize(
    "damage",
    [{"stream_position": "x"}, {"replays": ((0.5, 1, 1),)}, {"replays": ((100, 1, 1),)}, {"no_signal": b"1"}],
)
def test_a_state_with_impossible_values_is_refused(damage, tmp_path):
    run = Run(100, any_result)
    run.tasks(2)
    state = replace(run.state, task_sampler=replace(run.state.task_sampler, **damage))
    with pytest.raises(RunError, match=r"progress.json (is damaged|cannot be read).*Restore it"):
        TaskSampler(100, TrainSettings(prioritize_tasks=True), saved(state, tmp_path))


@pytest.mark.parametrize(
    ("results", "is_replayed", "is_skipped"),
    [
        ((0, 1, "unscored"), True, False),
        ((1, 1, "failed"), True, False),
        ((1, 1, 1), False, True),
        (("failed",) * 3, False, True),
        ((1, 1, "unscored"), False, False),
        (("unscored",) * 3, False, False),
    ],
)
def test_the_policys_failures_count_and_ours_do_not(results, is_replayed, is_skipped):
    config = configure(group_size=3, prioritize_tasks=True)

    async def run_episode(spec):
        return episode(results[int(spec.episode_id[-1])])

    async def step():
        source = TaskRollouts(config, [{}], TrainState(0), run_episode)
        source.fill(1)
        await source.take(1)
        return source.end_step(AdvantageEstimator(config).has_zero_variance)

    state = asyncio.run(step())
    assert (bool(state.replays), any(state.no_signal)) == (is_replayed, is_skipped)
