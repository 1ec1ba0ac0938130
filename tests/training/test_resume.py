import contextlib
import itertools
import os
import pty
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.fork_server import COLD
from support.http_service import COMMAND
from support.invariants import contents
from support.models import save_tiny_model
from support.processes import is_alive, wait_until
from support.projects import Project, descendants, find_processes, forked_etude, write_rows

import etude as api

SERVICE = f"""services=[{{name = "env", command = ["sh", "-c", "{" ".join(COMMAND)}; sleep 600"]}}]"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model_dir):
    """Two epochs of three steps."""
    project = Project(tmp_path_factory.mktemp("unbroken"), model_dir)
    api.train(project.config)
    return project


def assert_same_run(project, unbroken):
    assert project.steps() == unbroken.steps()
    assert project.samples() == unbroken.samples()
    for name, expected in unbroken.weights().items():
        assert np.abs(project.weights()[name] - expected).mean() < 1e-6


def hold(project, group):
    (project.folder / "held").unlink(missing_ok=True)
    (project.folder / f"hold-{group}").touch()


def wait_until_held(project, process):
    wait_until(lambda: (project.folder / "held").exists() or process.poll() is not None, 120)
    assert process.poll() is None, project.output


def release(project):
    for flag in project.folder.glob("hold-*"):
        flag.unlink()


def test_each_epoch_takes_every_task_once_in_a_new_order(unbroken):
    order = [task["number"] for _, _, task, _ in unbroken.samples()[::4]]
    assert sorted(order[:6]) == sorted(order[6:]) == list(range(6))
    assert order[:6] != order[6:]


def test_resuming_at_every_step_equals_the_unbroken_run(project, unbroken):
    for steps in range(1, 7):
        api.train(project.config, [f"train.steps={steps}"])
    assert_same_run(project, unbroken)
    assert project.saved() == ["step-000006"]


def test_signals_end_the_whole_tree_and_nothing_is_repeated(project, unbroken):
    """One run, ended four ways. SIGKILL loses its uncommitted step; the others save first."""
    endings = [
        ("trainer", signal.SIGINT, 130, 2, 1),
        ("trainer", signal.SIGTERM, 130, 4, 2),
        ("trainer", signal.SIGKILL, -signal.SIGKILL, 6, 2),
        ("model", signal.SIGKILL, 1, 8, 2),
    ]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        for target, number, exit_code, group, saved_step in endings:
            hold(project, group)
            with project.training(SERVICE) as process:
                wait_until_held(project, process)
                tree = descendants(process.pid)
                (model,) = find_processes(process.pid, "-m etude.runtime.model_process")
                os.kill(model.pid if target == "model" else process.pid, number)
                assert process.wait(30) == exit_code, project.output
            wait_until(lambda tree=tree: not any(map(is_alive, tree)), 10)
            assert project.run.checkpoints.last().state.step == saved_step
            release(project)
        assert bystander.poll() is None
    assert "Error: The model process was killed by SIGKILL" in project.output
    api.train(project.config, [SERVICE])
    assert_same_run(project, unbroken)


@pytest.mark.usefixtures("cold_start")
def test_signals_to_every_process_save_even_twice_and_with_the_terminal_closed(project):
    hold(project, 2)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "etude", "train", project.config]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            os.close(terminal)
            os.set_blocking(screen, False)

            def is_held():
                with contextlib.suppress(OSError):
                    os.read(screen, 2**16)
                return (project.folder / "held").exists() or process.poll() is not None

            wait_until(is_held, 300)
            os.close(screen)
            pids = [*(child.pid for child in descendants(process.pid)), process.pid]
            for number, pid in itertools.product([signal.SIGTERM, signal.SIGHUP, signal.SIGTERM], pids):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert project.saved() == ["step-000001"]
    shutil.rmtree(project.run.checkpoints.folder)
    with pytest.raises(api.ConfigError, match="has lost its checkpoints"):
        api.train(project.config)
    assert project.steps() == [1]


def test_a_second_run_is_refused_on_one_folder_and_a_second_interrupt_exits_at_once(
    project, model_dir, tmp_path
):
    hold(project, 2)
    with project.training(prefix=COLD) as process:
        wait_until_held(project, process)
        refused = forked_etude("train", project.config)
        assert refused.returncode == 1
        assert f"Another run (process {process.pid})" in refused.stderr
        assert api.train(Project(tmp_path / "other", model_dir).config, ["train.steps=1"]).step == 1

        tree = descendants(process.pid)
        find_processes(process.pid, "-m etude.runtime.model_process")[
            0
        ].suspend()  # so that the save cannot end
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "Press Ctrl-C again" in project.output)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    wait_until(lambda: not any(map(is_alive, tree)), 10)
    assert project.saved() == []


def test_epochs_count_tasks_whatever_the_size_of_a_step(project):
    write_rows(project.folder / "train.jsonl", [{"number": number, "secret": 1} for number in range(12)])
    for epochs, tasks_per_step in [(0.25, 3), (0.5, 1), (1, 4)]:
        settings = [f"train.epochs={epochs}", f"train.tasks_per_step={tasks_per_step}"]
        api.train(project.config, [*settings, "train.max_staleness=1"])
    assert [row["episodes_scored"] // 4 for row in project.run.metrics.read()] == [3, 1, 1, 1, 4, 2]
    assert sorted(task["number"] for _, _, task, _ in project.samples()[::4]) == list(range(12))


def test_nothing_is_rewound_until_the_checkpoint_has_loaded(project, unbroken, tmp_path):
    api.train(project.config, ["train.steps=2", "train.save_every=1", "train.keep_checkpoints=2"])
    earlier, last = project.run.checkpoints.all()
    last.folder.rename(tmp_path / "moved")
    optimizer = earlier.folder / "optimizer.safetensors"
    whole = optimizer.read_bytes()
    optimizer.write_bytes(bytes(len(whole)))  # of the right size, so only loading it can tell
    before = contents(project.run)
    with pytest.raises(api.RunError, match=r"Cannot read .*optimizer\.safetensors"):
        api.train(project.config)
    assert contents(project.run) == before
    optimizer.write_bytes(whole)
    api.train(project.config)
    assert_same_run(project, unbroken)
    assert [path.name for path in (project.run.path / "rewound").iterdir()] == ["0001-after-step-000001"]


def test_a_killed_asynchronous_run_trains_every_slow_task_once(project):
    tasks = [{"number": number, "secret": 1, "delay_s": 0 if number % 4 else 0.8} for number in range(32)]
    write_rows(project.folder / "train.jsonl", tasks)
    overrides = ["train.steps=16", "train.max_staleness=2", "train.save_every=1"]
    for step in (3, 6, 9):
        with project.training(*overrides):
            wait_until(lambda step=step: len(project.steps()) >= step, 120)
    api.train(project.config, overrides)
    assert project.steps() == list(range(1, 17))
    assert sorted(task["number"] for _, _, task, _ in project.samples()) == sorted([*range(32)] * 4)


def test_a_save_that_runs_out_of_room_leaves_the_earlier_checkpoint(project, unbroken):
    api.train(project.config, ["train.steps=2"])
    # Files may grow to 600 KiB: the weights fit, and the optimiser's state does not.
    limited = [*COLD, "bash", "-c", 'ulimit -f 600; exec "$@"', "-"]
    with project.training("train.steps=3", prefix=limited) as process:
        assert process.wait(120) == 1
    assert "Error: Cannot save step-000003" in project.output
    assert [path.name for path in project.run.checkpoints.folder.iterdir()] == ["step-000002"]
    api.train(project.config)
    assert_same_run(project, unbroken)


def test_an_interrupted_warm_start_goes_on_where_it_stopped(project):
    turns = [{"role": "user", "content": "Task"}, {"role": "assistant", "content": "ok"}]
    write_rows(project.folder / "shown.jsonl", [{"messages": turns}])
    overrides = ["warm_start.data=shown.jsonl", "warm_start.steps=300", "data.val=val.jsonl", "train.steps=1"]
    with project.training(*overrides) as process:
        wait_until(project.run.warm_start_log.read, 120)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    reached = len(project.run.warm_start_log.read())
    assert project.saved() == [f"warm-start-{reached:06d}"]
    # Its one demonstration has been seen 32 times a step, which leaves two steps of half that.
    longer = [f"warm_start.epochs={32 * (reached + 1)}", "warm_start.steps=none", "warm_start.batch_size=16"]
    result = api.train(project.config, [*overrides, *longer])
    assert [row["step"] for row in project.run.warm_start_log.read()] == list(range(1, reached + 3))
    assert [validation.stage for validation in result.validations] == ["untrained", "warm_start", "rl"]


def test_a_changed_model_or_data_set_is_refused_by_name_but_a_moved_one_is_not(unbroken, model_dir, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    write_rows(tmp_path / "other.jsonl", [{"number": 1, "secret": 1}])
    for override, named in [
        (f"model.path={other}", f"model.path was {model_dir} and is now {other}"),
        (f"data.train={tmp_path / 'other.jsonl'}", "data.train was .*train.jsonl and is now .*other.jsonl"),
        ("seed=1", "seed was 0 and is now 1"),
    ]:
        with pytest.raises(api.ConfigError, match=named):
            api.train(unbroken.config, [override, "train.steps=7"])
    moved = shutil.copytree(model_dir, tmp_path / "moved")
    copy = shutil.copytree(unbroken.folder, tmp_path / "copy")
    assert api.train(copy / "config.toml", [f"model.path={moved}"]).step == 6
