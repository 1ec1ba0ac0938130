"""What must stay true of a run folder, however often its run is broken and resumed."""

import hashlib
from collections import Counter

import numpy as np

from support.forked import logging_to
from support.processes import wait_until

ORPHAN_S = 20


def contents(run):
    """A hash of each record and checkpoint."""
    files = (path for path in run.path.rglob("*") if path.is_file() and path.suffix != ".lock")
    files = (path for path in files if run.logs not in path.parents)
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


class Invariants:
    def __init__(self, project):
        self.project, self.run = project, project.run
        self.committed = []  # the metrics of every step that a checkpoint has held
        self.recorded = []  # those of every step, committed or not
        self.validated = {}  # the reward by number of tasks and step, which outlives a cut log

    def check(self):
        """Call it whenever the run has ended."""
        wait_until(lambda: not logging_to(self.run.logs), ORPHAN_S, every_s=0.1)
        last = self.run.checkpoints.last()
        step = last.state.step if last else 0
        self._check_steps(step)
        self._check_tasks(last)
        self._check_best(step)

    def _check_steps(self, step):
        rows = self.run.metrics.read()
        assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
        assert len(self.committed) <= step <= len(rows)
        assert rows[: len(self.committed)] == self.committed  # with their timings, so a repeat would show
        assert not any(row["episodes_failed"] or row["episodes_unscored"] for row in rows)
        rewound = [
            row
            for file in self.run.path.glob("rewound/0*/metrics.jsonl")
            for row in type(self.run.metrics)(file).read()
        ]
        assert all(row in rows or row in rewound for row in self.recorded)
        self.committed, self.recorded = rows[:step], rows

    def _check_tasks(self, last):
        """Each position in the stream of tasks has been trained once, or is still owed."""
        if last:
            episodes = [e for e in self.run.episodes.read(split="train") if e.step <= last.state.step]
            assert len({e.episode_id for e in episodes}) == len(episodes)
            trained = {int(e.group_id.removeprefix("train-")) for e in episodes}
            assert sorted([*trained, *last.state.unfinished_groups]) == list(range(last.state.next_group))

    def _check_best(self, step):
        for result in self.run.validations():
            if 0 < result.step <= step:
                self.validated.setdefault(result.episodes_scored, {})[result.step] = result.reward_mean
        kept = self.run.checkpoints.all()
        assert not any(checkpoint.find_damage(checkpoint is kept[-1]) for checkpoint in kept)
        for rewards in self.validated.values():
            assert max(rewards, key=rewards.get) in [checkpoint.state.step for checkpoint in kept], rewards

    def check_epochs(self, tasks, epochs):
        groups = {e.group_id: e.task["number"] for e in self.run.episodes.read(split="train")}
        assert Counter(groups.values()) == dict.fromkeys(range(tasks), epochs)

    def check_equal_to(self, unbroken):
        def trained(project):
            return [sample for sample in project.samples() if sample[1].startswith("train-")]

        assert trained(self.project) == trained(unbroken)
        weights = self.project.weights()
        assert all(np.abs(weights[name] - value).mean() < 1e-6 for name, value in unbroken.weights().items())
