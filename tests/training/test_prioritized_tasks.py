"""Real runs with `train.prioritize_tasks`, on tasks of which a third can have signal."""

import statistics

import numpy as np
import pytest
from support.projects import Project, write_rows

import etude as api
from etude.training import loop

ON = "train.prioritize_tasks=true"


def mixed_project(folder, model_dir, tasks):
    project = Project(folder, model_dir)
    rows = [{"number": number, "secret": [0, 1, None][number % 3]} for number in range(tasks)]
    write_rows(folder / "train.jsonl", rows)
    return project


def train(project, steps, *overrides):
    settings = ["agent.scorer=agent.py:mixed_score", "train.tasks_per_step=4", "train.group_size=2"]
    api.train(project.config, [*settings, f"train.steps={steps}", *overrides])
    return project


def trained_tasks(project):
    return [task["number"] for _, _, task, _ in project.samples()[::2]]


def test_more_groups_have_signal_within_the_first_pass(tmp_path, model_dir):
    plain = train(mixed_project(tmp_path / "plain", model_dir, 96), 24)
    prioritized = train(mixed_project(tmp_path / "prioritized", model_dir, 96), 24, ON)
    before, after = (
        statistics.mean(row["signal_share"] for row in project.run.metrics.read())
        for project in (plain, prioritized)
    )
    assert before == pytest.approx(1 / 3)
    assert after > 0.5
    assert len(prioritized.samples()) == len(plain.samples())


@pytest.mark.parametrize("refills", [0, 1])
def test_neither_a_rewind_nor_the_time_of_prefetching_changes_a_run(
    refills, tmp_path, model_dir, monkeypatch
):
    settings = [ON, f"train.max_refills={refills}", "train.save_every=1", "train.keep_checkpoints=12"]
    monkeypatch.setattr(loop, "_PREFETCH_LEAD_S", -1000)  # never
    unbroken = train(mixed_project(tmp_path / "unbroken", model_dir, 24), 12, *settings)
    monkeypatch.setattr(loop, "_PREFETCH_LEAD_S", 1000)  # as each update starts
    project = train(mixed_project(tmp_path / "resumed", model_dir, 24), 8, *settings)
    *_, resumed_from, lost, also_lost = project.run.checkpoints.all()
    assert resumed_from.state.task_sampler.replays
    for checkpoint in (lost, also_lost):
        checkpoint.folder.rename(tmp_path / checkpoint.state.name)
    train(project, 12, *settings)

    assert project.samples() == unbroken.samples()
    assert [c.state for c in project.run.checkpoints.all()] == [
        c.state for c in unbroken.run.checkpoints.all()
    ]
    for name, expected in unbroken.weights().items():
        assert np.abs(project.weights()[name] - expected).mean() < 1e-6


def test_unfinished_groups_keep_their_tasks_when_the_setting_is_turned_off(tmp_path, model_dir):
    settings = ["train.max_staleness=2", "train.save_every=10", "train.keep_checkpoints=2"]
    project = train(mixed_project(tmp_path, model_dir, 96), 12, ON, *settings)
    earlier, last = project.run.checkpoints.all()
    assert len(earlier.state.unfinished_groups) == 8
    first_time = {episode.group_id: episode.task for episode in project.run.episodes.read()}
    last.folder.rename(tmp_path / "lost")
    train(project, 12, *settings)
    assert {episode.group_id: episode.task for episode in project.run.episodes.read()} == first_time
    assert len(set(trained_tasks(project))) < len(first_time)
