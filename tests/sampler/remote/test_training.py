"""Whole runs on stand-in servers, with the configs of the docs."""

import asyncio
import os
import re
import statistics
import sys
import threading
from pathlib import Path

import pytest
import support
from support import json_agent
from support.commands import DOCS, invoke, succeed
from support.engines import serve
from support.projects import find_processes, write_rows

import etude
from etude.processes.child import start_module
from etude.runtime import placement

TESTS = Path(support.__file__).parents[1]
DEMONSTRATION = [{"role": "user", "content": "Task 1"}, {"role": "assistant", "content": "abcd"}]
AS_A_SERVICE, BY_URL = re.findall(
    r"```toml\n(\[sampler\].*?)```", (DOCS / "scaling.md").read_text("utf-8"), re.DOTALL
)


@pytest.fixture
def vllm_project(project, model_dir, monkeypatch):
    """The `vllm` on its PATH is the stand-in."""
    script = project.folder / "vllm"
    script.write_text(
        f'#!/bin/sh\nshift; cd "{TESTS}"; exec "{sys.executable}" -m support.engines vllm "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder}{os.pathsep}{os.environ['PATH']}")
    project.config.write_text(
        project.config.read_text() + AS_A_SERVICE.replace("Qwen/Qwen3-1.7B", str(model_dir))
    )
    return project


@pytest.fixture
def sglang_servers(project, model_dir):
    """Two servers, named in the project's config. They run in a thread, so a test can inspect them."""
    loop = asyncio.new_event_loop()
    servers = [loop.run_until_complete(serve("sglang", model_dir, "--enable-lora")) for _ in range(2)]
    urls = BY_URL.replace("http://gpu1:30000", servers[0].url).replace("http://gpu2:30000", servers[1].url)
    project.config.write_text(project.config.read_text() + urls)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield servers
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    for server in servers:
        loop.run_until_complete(server.crash())
    loop.close()


def test_a_run_on_vllm_services_learns_and_resumes(vllm_project):
    """Its agent calls every service that it is given, on a route that the engine does not have."""
    settings = ["train.tasks_per_step=3", "train.group_size=8", "sampling.temperature=0.8"]
    for steps, devices in [(3, 2), (12, 1)]:
        etude.train(vllm_project.config, [*settings, f"train.steps={steps}", f"cluster.devices={devices}"])
    rows = vllm_project.run.metrics.read()
    assert [(row["episodes_scored"], row["stale_share"]) for row in rows] == [(24, 0)] * 12
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    rewards = [row["reward_mean"] for row in rows]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.2
    assert not find_processes(os.getpid(), "support.engines")
    assert not list(vllm_project.run.path.glob(".sampler*"))


def test_two_ranks_train_through_a_server_that_dies_in_an_nccl_transfer(vllm_project, monkeypatch):
    """Real model processes, which must leave a broadcast that nobody receives."""

    async def launch(name, module, *rest, **options):
        module = module.replace("etude.runtime.model_process", "support.engines.fake_gpu")
        return await start_module(name, module, *rest, **options)

    monkeypatch.setattr(placement, "start_module", launch)
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_DIES_ONCE", str(marker := vllm_project.folder / "died"))
    settings = ["cluster.devices=2", "services.0.replicas=2", "train.steps=4"]
    etude.train(vllm_project.config, [*settings, "agent.scorer=agent.py:wandering_score"])
    rows, log = vllm_project.run.metrics.read(), (vllm_project.run.logs / "run.log").read_text()
    assert marker.exists() and log.count("by NCCL") == 2 and "through the disk" not in log
    assert [(row["updates"], row["sync_s"] > 0) for row in rows] == [(1, False), *[(1, True)] * 3]
    assert max(row["logprob_gap"] for row in rows) < 1e-4


def test_an_asynchronous_lora_run_with_a_warm_start_on_sglang_urls(project, sglang_servers):
    write_rows(project.folder / "shown.jsonl", [{"messages": DEMONSTRATION}] * 2)
    settings = ["model.lora_rank=4", "train.max_staleness=1", "train.steps=4", "train.lr=1e-2"]
    settings += ["warm_start.data=shown.jsonl", "warm_start.lr=1e-2"]
    etude.train(project.config, overrides=settings)
    rows = project.run.metrics.read()
    assert [row["episodes_scored"] for row in rows] == [8] * 4
    assert rows[0]["logprob_gap"] < 1e-4
    assert all((row["logprob_gap"] or 0) < 1e-4 for row in rows)
    assert any(row["stale_share"] for row in rows)


def test_all_calls_of_a_group_go_to_one_server(project, sglang_servers):
    etude.train(project.config, overrides=["train.steps=1"])
    assignments = {
        (episode.group_id, server.url)
        for episode in project.run.episodes.read()
        for call in episode.calls
        for server in sglang_servers
        if call.prompt_ids in server.prompts
    }
    assert len(assignments) == len({group for group, _ in assignments}) == 2


def test_check_reports_the_sampler_or_names_the_missing_flag(vllm_project):
    one = "services.0.replicas=1"
    assert "vLLM, 1 server" in succeed("check", vllm_project.config, one).stdout
    vllm_project.config.write_text(vllm_project.config.read_text().replace("processed_", "raw_"))
    error = invoke("check", vllm_project.config, one).exception
    assert isinstance(error, etude.ConfigError)
    assert "--logprobs-mode processed_logprobs" in str(error)


def test_constrained_calls_are_sampled_beside_the_learner_and_so_exactly(project, sglang_servers):
    etude.train(project.config, [*json_agent.SETTINGS, "train.steps=2"])
    assert {episode.outcome for episode in project.run.episodes.read()} == {"scored"}
    assert all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in project.run.metrics.read())


def test_ranks_with_only_their_shards_start_again_for_a_constrained_call(project, sglang_servers):
    settings = [*json_agent.SETTINGS, "train.steps=2", "cluster.devices=2"]
    assert "cannot" not in succeed("check", project.config, *settings).stdout
    etude.train(project.config, settings)
    assert (project.run.logs / "run.log").read_text().count("starts again with the whole model") == 1
    assert {episode.outcome for episode in project.run.episodes.read()} == {"scored"}
    rows = project.run.metrics.read()
    assert len(rows) == 2 and all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in rows)
