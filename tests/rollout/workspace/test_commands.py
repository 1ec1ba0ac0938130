"""Workspaces under `etude check`, `etude eval` and `etude train`."""

import shutil
from pathlib import Path

import pytest
from support.commands import invoke
from support.processes import is_alive, wait_until
from support.projects import descendants, write_rows

import etude

SETTINGS = ["agent.function=files.py:solve", "agent.scorer=files.py:score", "workspace.copy=repos/{repo}"]
SETTINGS += ["workspace.sandbox=true", "train.group_size=2"]


@pytest.fixture(autouse=True)
def repositories(project):
    shutil.copytree(Path(__file__).parents[1] / "programs", project.folder, dirs_exist_ok=True)
    (project.folder / "repos/a/locked").mkdir(parents=True)


def test_the_check_names_a_task_with_no_folder_and_an_evaluation_leaves_it_out(project, temporary):
    task = {"repo": "a", "secret": 1, "ask": 1, "commands": ["touch file"], "check": "test -f file"}
    write_rows(project.folder / "train.jsonl", [task] * 4)
    write_rows(project.folder / "val.jsonl", [task, task, task | {"repo": "b"}])
    result = invoke("check", project.config, *SETTINGS, "data.val=val.jsonl")
    assert result.exit_code == 1 and "8 scored" in result.output
    assert "1 of 7 tasks have no folder" in result.output and "no folder 'b'" in result.output
    evaluation = etude.evaluate(project.config, [*SETTINGS, "data.val=val.jsonl"])
    assert (evaluation.reward_mean, evaluation.episodes_scored, evaluation.episodes_unscored) == (1, 2, 1)
    assert not list(temporary.glob("etude-*"))


def test_nothing_is_left_after_a_run_is_killed(project, temporary, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary))
    busy = "touch locked/file; chmod 500 locked; trap '' TERM; while :; do touch busy; sleep 0.05; done"
    write_rows(project.folder / "train.jsonl", [{"repo": "a", "secret": 1, "commands": [busy]}] * 2)
    with project.training(*SETTINGS) as run:
        wait_until(lambda: len(list(temporary.glob("*/*/busy"))) == 4 or run.poll() is not None, 240)
        processes = descendants(run.pid)
        assert run.poll() is None, project.output
    wait_until(lambda: not any(map(is_alive, processes)))
    assert not list(temporary.glob("etude-*"))
