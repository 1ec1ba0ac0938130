"""Whole online runs on a tiny model."""

import contextlib
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from support import letters_agent
from support.commands import invoke
from support.projects import find_processes
from support.serving import ADMIN_KEY, Server

import etude
from etude.config.algorithm import PRESETS
from etude.config.loading import load_as
from etude.config.online import OnlineConfig

EXAMPLE = Path(__file__).parents[3] / "examples" / "online"


@pytest.fixture
def server(tmp_path, model_dir):
    return Server(tmp_path, model_dir)


def letters(answer):
    return letters_agent.score({}, answer)["reward"]


def test_reward_rises_and_no_client_sees_an_error(server):
    with server.running("train.steps=24", "train.tasks_per_step=16"), ThreadPoolExecutor(16) as pool:
        acknowledged = list(pool.map(lambda _: server.play(score=letters), range(24 * 32)))
        assert server.process.wait(120) == 0, server.output
    assert sorted(server.trained()) == sorted(acknowledged)
    rows = server.run.metrics.read()
    assert [row["episodes_scored"] for row in rows] == [32] * 24
    assert statistics.mean(row["reward_mean"] for row in rows[:3]) < 0.45
    assert statistics.mean(row["reward_mean"] for row in rows[-3:]) > 0.75
    assert max(row["logprob_gap"] for row in rows) < 1e-3
    assert any(row["stale_share"] for row in rows)
    assert server.run.inbox.last_number() == 0


def test_acknowledged_episodes_survive_sigkill_and_are_trained_once(server):
    with server.running("train.save_every=2"):
        key = server.start("kept")["api_key"]
        acknowledged = [server.play() for _ in range(14)]
        server.wait_for("Saved step-000002")
        server.wait_for("Step 3:")
    with server.running("train.steps=5"):
        assert "with 6 episodes from before" in server.output
        assert server.start("kept", api_key=key).items() >= {"session_id": "kept-1", "api_key": key}.items()
        acknowledged += [server.play() for _ in range(6)]
        assert server.process.wait(120) == 0, server.output
    assert server.trained() == acknowledged == [f"task-{number}" for number in range(20)]
    rows = server.run.metrics.read()
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5]
    assert rows[2]["stale_share"] == 1
    assert max(row["logprob_gap"] for row in rows) < 1e-3


def test_waiting_episodes_are_not_given_to_another_model(server):
    with server.running():
        server.play()
        server.chat(server.start()["api_key"])
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(120) == 130
    assert "Open episodes dropped: 1. Ended episodes that await a step: 1." in server.output
    refused = invoke("serve", server.config, "model.path=owner/another").exception
    assert isinstance(refused, etude.ConfigError)
    assert "model.path" in str(refused)
    assert server.run.inbox.last_number() == 1


def test_a_full_backlog_rejects_new_agents_and_makes_a_refresh_wait(server, cold_start):
    with server.running(), ThreadPoolExecutor(1) as pool:
        keys = [server.start()["api_key"] for _ in range(9)]
        for key in keys:
            server.chat(key)
            server.post("/rl/set_reward", key, reward=keys.index(key))
        (model_process,) = find_processes(server.process.pid, "etude.runtime.model_process")
        with paused(model_process):
            for key in keys[:8]:
                server.post("/rl/end_session", key)
            refused = server.post("/rl/start_session", ADMIN_KEY, task_id="late")
            assert refused.status_code == 429
            assert "train.max_staleness" in refused.json()["detail"]
            refresh = pool.submit(server.post, "/rl/start_session", ADMIN_KEY, task_id="t", api_key=keys[8])
            with pytest.raises(TimeoutError):
                refresh.result(0.5)
        assert refresh.result().json()["api_key"] == keys[8]


@contextlib.contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_a_generated_key_is_shown_once_and_stored_nowhere(server):
    with server.running(admin_key=""):
        (key,) = re.findall(r"Admin key: (\S+)", server.output)
        assert server.post("/rl/start_session", ADMIN_KEY, task_id="t").status_code == 401
        episode_key = server.post("/rl/start_session", key, task_id="t").json()["api_key"]
        assert server.output.count(key) == 1
    written = b"".join(path.read_bytes() for path in server.run.path.rglob("*") if path.is_file())
    assert key.encode() not in written
    assert episode_key.encode() not in written


def test_with_an_agent_it_validates_and_unscored_steps_do_not_stop_it(server, project):
    server.config.write_text(project.config.read_text().replace('train = "train.jsonl"', 'val = "val.jsonl"'))
    with server.running("train.steps=2", "train.group_size=2", "train.algorithm=ppo"):
        for _ in range(4):
            key = server.start()["api_key"]
            server.chat(key)
            server.post("/rl/end_session", key)
        for _ in range(4):
            server.play()
        assert server.process.wait(120) == 0, server.output
    assert "Step 1 has nothing to train on" in server.output
    assert [row["episodes_unscored"] for row in server.run.metrics.read()] == [4, 0]
    assert [validation.step for validation in server.run.validations()] == [0, 2]
    evaluated = etude.evaluate(server.config, ["train.group_size=1"])  # which `etude train` would refuse
    assert evaluated == server.run.validations()[-1]


def test_the_example(server, model_dir):
    server.config = EXAMPLE / "config.toml"
    with server.running(f"run_dir={server.run.path}", f"model.path={model_dir}", "train.steps=2"):
        client = [sys.executable, EXAMPLE / "client.py", server.url, "32"]
        done = subprocess.run(
            client,
            env=os.environ | {"ETUDE_ADMIN_KEY": ADMIN_KEY},
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert done.stdout.startswith("Mean reward: "), done.stderr
        assert server.process.wait(120) == 0, server.output
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")
    assert any(row["grad_norm"] for row in server.run.metrics.read())


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("train.advantage=group_std", '"batch" or "running"'),
        ("train.max_refills=2", "remove it"),
        ("train.prioritize_tasks=true", "online the agents do; remove it"),
        ("train.algorithm=ppo train.tasks_per_step=1 train.group_size=1", "raise tasks_per_step"),
        ("train.epochs=1", "set train.steps"),
        ("train.lr_schedule=cosine", "set train.steps"),
        ("data.val=config.toml", "set agent.function"),
    ],
)
def test_settings_that_make_no_sense_online_are_refused(server, override, fix):
    refused = invoke("serve", server.config, *override.split()).exception
    assert isinstance(refused, etude.ConfigError)
    assert fix in str(refused)


@pytest.mark.parametrize("algorithm", [name for name in PRESETS if name != "distill"])
def test_every_preset_has_a_baseline_that_needs_no_groups(server, algorithm):
    def advantage(tasks):
        overrides = [f"train.algorithm={algorithm}", f"train.tasks_per_step={tasks}", "train.group_size=1"]
        return load_as(OnlineConfig, server.config, overrides).train.advantage

    assert advantage(2) == ("gae" if algorithm == "ppo" else "batch")
    assert algorithm == "ppo" or advantage(1) == "running"


@pytest.mark.parametrize(
    ("command", "fix"), [("train", "etude serve"), ("check", "etude serve"), ("eval", "Set data.val")]
)
def test_other_commands_say_what_to_do_with_an_online_config(command, fix, tmp_path):
    assert fix in str(invoke(command, EXAMPLE / "config.toml", f"run_dir={tmp_path}").exception)


def test_a_taken_port_and_an_invalid_key_are_explained(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in str(invoke("serve", server.config, "--port", port).exception)
    monkeypatch.setenv("ETUDE_ADMIN_KEY", "two words")
    assert "no spaces" in str(invoke("serve", server.config).exception)
