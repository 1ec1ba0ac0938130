"""Runs that must stop, first cause first."""

import asyncio
import logging

import pytest
from support.processes import async_test, until
from support.projects import etude, find_processes, write_rows

import etude as api
from etude.learner.batch import TrainStats
from etude.processes.child import start_module
from etude.records import Call, Episode
from etude.rollout.outcomes import UnscoredWatchdog
from etude.runtime import status
from etude.runtime.model_process import client
from etude.runtime.model_process.protocol import LoadRequest
from etude.sampler.protocol import SampleRequest
from etude.training.health import HealthMonitor


def test_an_import_error_comes_first_and_no_model_is_loaded(project):
    (project.folder / "agent.py").write_text("raise ZeroDivisionError('at import')\n")
    (project.folder / "unloadable").mkdir()
    (project.folder / "unloadable" / "config.json").write_text("{}")
    done = etude("train", project.config, "model.path=unloadable")
    lines = done.stderr.splitlines()
    assert done.returncode == 1
    assert "ZeroDivisionError: at import" in lines[0]
    assert len(lines) < 10
    assert lines[-1] == f"Full logs: {project.run.logs}"


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.group_sise=4", "Did you mean train.group_size?"),
        ("data.train=broken.jsonl", "broken.jsonl, line 2"),
        ("data.hidden=[secrte]", "secret"),
        ("model.path=./nowhere", "There is no model in"),
        ("run_dir=.", "holds other files"),
    ],
)
def test_bad_settings_and_data_exit_2_before_anything_starts(project, override, named):
    (project.folder / "broken.jsonl").write_text('{"secret": 1}\n{"secret": \n')
    done = etude("train", project.config, override)
    assert done.returncode == 2
    assert named in done.stderr
    assert not project.run.path.exists()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("agent.function=agent.py:silent", "^The agent never called the model"),
        (
            "agent.scorer=agent.py:broken_score",
            "^.*the scorer broke(.|\n)*8 of 8 episodes of step 1 stayed unscored",
        ),
    ],
)
def test_a_run_that_cannot_learn_stops_at_its_first_step(project, override, cause):
    with pytest.raises(api.RunError, match=cause):
        api.train(project.config, [override])
    assert project.steps() == []
    assert len(project.samples()) == 8


def test_a_run_that_stops_later_saves_what_it_had_learned(project):
    api.train(project.config, ["train.steps=1"])
    (project.folder / "crash").touch()
    with pytest.raises(api.RunError, match=r"^.*the agent crashed(.|\n)*stopped at step 4"):
        api.train(project.config)
    assert project.saved() == ["step-000003"]
    assert [row["episodes_failed"] for row in project.run.metrics.read()] == [0, 8, 8]


def test_a_gap_stops_the_run_and_keeps_what_came_before(project):
    turns = [{"role": "user", "content": "Task"}, {"role": "assistant", "content": "ok"}]
    write_rows(project.folder / "shown.jsonl", [{"messages": turns}])
    overrides = ["warm_start.data=shown.jsonl", "train.max_logprob_gap=1e-30", "agent.options.token=hush"]
    with pytest.raises(api.RunError, match=r"^The sampler's and the learner's log-probabilities differ"):
        api.train(project.config, overrides)
    assert (project.saved(), project.steps()) == (["step-000000"], [])
    assert "hush" not in (project.run.path / "run.json").read_text()


def outcomes(scored, unscored):
    calls = [Call("c", "role", [], "", "stop", 1.0, 1)]
    good = Episode("e", "g", "train", {}, outcome="scored", reward=1.0, calls=calls)
    return [good] * scored + [Episode("e", "g", "train", {}, error="why")] * unscored


def test_asynchronous_steps_that_start_together_are_judged_together():
    health = HealthMonitor(None, max_staleness=2)
    for step, scored in enumerate([0, 8, 8], 1):
        health.inspect(step, outcomes(scored, 8 - scored))
    with pytest.raises(api.RunError, match="5 of 8 episodes of step 4"):
        health.inspect(4, outcomes(3, 5))


@async_test
async def test_a_run_whose_first_episodes_are_all_unscored_does_not_wait_for_the_rest():
    recovered, broken = UnscoredWatchdog(patience_s=-1), UnscoredWatchdog(patience_s=-1)
    for episode in outcomes(1, 20):
        recovered.inspect(episode)
    with pytest.raises(api.RunError, match="8 of 8 episodes of the run so far"):
        for episode in outcomes(0, 20):
            broken.inspect(episode)


def test_three_broken_gradients_in_a_row_stop_the_run():
    health = HealthMonitor(None)
    for updates in (0, 0, 1, 0, 0):
        health.inspect_update(TrainStats(updates=updates, skipped_updates=1 - updates))
    with pytest.raises(api.RunError, match="The last 3 gradients were not finite"):
        health.inspect_update(TrainStats(skipped_updates=1))


def test_roles_that_match_no_call_are_listed():
    calls = [Call("c", role, [], "", "stop", 1.0, 1) for role in ("write", "check")]
    episodes = [Episode("e", "g", "train", {}, outcome="scored", reward=1.0, calls=calls)]
    with pytest.raises(api.RunError, match=r"roles seen: \['check', 'write'\]"):
        HealthMonitor(["writer"]).inspect(1, episodes)


@pytest.mark.usefixtures("cold_start")
@pytest.mark.parametrize(("fault", "named"), [("kill", "killed by SIGKILL"), ("suspend", "made no progress")])
@async_test
async def test_waiting_calls_fail_when_the_model_process_dies_or_hangs(
    fault, named, model_dir, tmp_path, monkeypatch
):
    model = await client.ModelClient.start(start_module, "The model process", tmp_path / "log", {})

    async def sample(tokens):
        return [piece async for piece in model.sample(SampleRequest([1], tokens, 1.0, 0))]

    try:
        await model.call("load", LoadRequest(str(model_dir), "cpu", None, trainable=False))
        assert len(await asyncio.gather(*(sample(1) for _ in range(5)))) == 5
        monkeypatch.setitem(client.SILENCE_LIMITS_S, "sample", 2)
        (process,) = find_processes(None, "-m etude.runtime.model_process")
        getattr(process, fault)()
        failures = await asyncio.gather(*(sample(1000) for _ in range(7)), return_exceptions=True)
        assert all(isinstance(failure, api.RunError) and named in str(failure) for failure in failures)
    finally:
        await model.stop()


@async_test
async def test_a_stall_says_what_is_awaited(monkeypatch, caplog):
    monkeypatch.setattr(status, "FIRST_STALL_NOTICE_S", 0.1)
    caplog.set_level(logging.INFO, "etude")
    stalled = status.Status("collecting step 3", waiting_for="train-5-1 waits for the scorer")
    watcher = asyncio.create_task(status.watch(stalled, lambda: None, lambda _: None))
    await until(lambda: caplog.messages)
    watcher.cancel()
    assert caplog.messages[0].startswith("Still collecting step 3 after")
    assert caplog.messages[0].endswith("train-5-1 waits for the scorer")
