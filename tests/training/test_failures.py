"""Runs that must stop, first cause first."""

import asyncio
import logging

import pytest
from support.processes import async_test, until
from support.projects import etude, find_processes

import etude as api
from etude.engine import client
from etude.engine.messages import LoadRequest
from etude.records import Call, Episode
from etude.sampler.protocol import SampleRequest
from etude.training import status
from etude.training.health import Health


def test_an_import_error_comes_first_and_no_model_is_loaded(project):
    (project.folder / "agent.py").write_text("raise ZeroDivisionError('at import')\n")
    done = etude("train", project.config)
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


def test_roles_that_match_no_call_are_listed():
    calls = [Call("c", role, [], "", "stop", 1.0, 1) for role in ("write", "check")]
    episodes = [Episode("e", "g", "train", {}, outcome="scored", reward=1.0, calls=calls)]
    with pytest.raises(api.RunError, match=r"roles seen: \['check', 'write'\]"):
        Health(["writer"]).inspect(1, episodes)


@pytest.mark.parametrize(("fault", "named"), [("kill", "killed by SIGKILL"), ("suspend", "made no progress")])
@async_test
async def test_waiting_calls_fail_when_the_model_process_dies_or_hangs(
    fault, named, model_dir, tmp_path, monkeypatch
):
    engine = await client.Engine.start(tmp_path)

    async def sample(tokens):
        return [piece async for piece in engine.sample(SampleRequest([1], tokens, 1.0, 0))]

    try:
        await engine.load(LoadRequest(str(model_dir), "cpu", None, trainable=False))
        assert len(await asyncio.gather(*(sample(1) for _ in range(5)))) == 5
        monkeypatch.setitem(client.SILENCE_LIMITS_S, "sample", 2)
        (process,) = find_processes(None, "-m etude.engine")
        getattr(process, fault)()
        failures = await asyncio.gather(*(sample(1000) for _ in range(7)), return_exceptions=True)
        assert all(isinstance(failure, api.RunError) and named in str(failure) for failure in failures)
    finally:
        await engine.stop()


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
