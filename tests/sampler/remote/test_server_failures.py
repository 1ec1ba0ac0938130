"""Servers that fail during a run."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
import support
from support.engines.rig import rig_test
from support.processes import until
from support.projects import find_processes

from etude.errors import RunError
from etude.sampler.remote.sampler import MAX_TRIES

GENERATE = {"vllm": "/v1/completions", "sglang": "/generate"}


@rig_test
async def test_a_failed_request_is_tried_again_but_not_for_ever(rig, each_engine):
    server = await rig.serve()
    await rig.start()
    expected = await rig.sample()
    server.failures[GENERATE[rig.engine]] = 1
    assert (await rig.sample()).ids == expected.ids

    server.failures[GENERATE[rig.engine]] = 100
    with pytest.raises(RunError, match=f"{server.url} answered .* status 500: Internal Server Error"):
        await rig.sample()
    assert server.failures[GENERATE[rig.engine]] == 100 - MAX_TRIES


@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize("engine", [("vllm", "0.26"), ("vllm", "0.30"), ("sglang", "0.5")], ids="-".join)
@rig_test
async def test_a_server_that_restarted_unnoticed_gets_the_weights_again(rig, engine, lora_rank, caplog):
    rig.engine, rig.release = engine
    server = await rig.serve("--enable-lora")
    await rig.start(lora_rank)
    await rig.update()
    await server.crash()
    await rig.serve("--enable-lora", "--port", str(server.port))
    replies = await asyncio.gather(*(rig.sample(seed=seed) for seed in range(4)))
    assert all(set(reply.versions) == {1} for reply in replies)
    assert "sent the weights again" in caplog.text


@rig_test
async def test_a_reply_moves_off_a_dead_server_which_later_catches_up(rig):
    dying, other = await rig.serve(), await rig.serve()
    sampler = await rig.start()
    dying.stall_at = 6
    reply = asyncio.create_task(rig.sample(stream=True, affinity="a"))
    await until(lambda: sampler.tokens_sampled == 5)
    await dying.crash()
    ids = (await reply).ids
    assert len(ids) == 12
    assert other.prompts[-1] == rig.request().prompt_ids + ids[:5]

    await rig.update()
    assert dying.url in sampler.waiting_for()
    back = await rig.serve("--port", str(dying.port))
    while rig.request().prompt_ids not in back.prompts:  # each request may be the first that is routed to it
        assert set((await rig.sample(max_tokens=1)).versions) == {1}


@rig_test
async def test_the_last_server_to_die_ends_the_run_and_its_waiting_calls(rig):
    server = await rig.serve()
    sampler = await rig.start(timeout_s=2.0)
    await server.crash()
    with pytest.raises(
        RunError, match=f"(?s)vLLM at {server.url} stopped answering.*no server left"
    ) as raised:
        await rig.sample()
    assert await sampler.failure() is raised.value
    with pytest.raises(RunError, match="no server left"):
        await rig.update()


@rig_test
async def test_a_hung_server_is_routed_around(rig, caplog):
    hung, _ = await rig.serve(), await rig.serve()
    await rig.start(timeout_s=2.0)
    hung.stall_at = 0
    await rig.sample()
    await until(lambda: "goes on with 1" in caplog.text)
    assert f"{hung.url} sent nothing for 2 s" in caplog.text


@rig_test
async def test_a_server_that_fails_an_update_is_tried_again_and_never_used_without_it(rig, caplog):
    flaky, broken = await rig.serve(), await rig.serve()
    await rig.start()
    flaky.failures["/collective_rpc"], broken.failures["/collective_rpc"] = 1, 100
    await rig.update()
    for _ in range(3):
        assert set((await rig.sample()).versions) == {1}
    await until(lambda: "given up after 5 failures" in caplog.text)
    assert f"{broken.url} answered /collective_rpc" in caplog.text
    assert not broken.is_paused


@rig_test
async def test_a_server_that_comes_back_misconfigured_is_caught_at_the_next_update(rig):
    server = await rig.serve()
    await rig.start()
    await server.crash()
    await rig.serve("--port", str(server.port), "--logprobs-mode", "raw_logprobs")
    await rig.sample(temperature=1.0)
    with pytest.raises(RunError, match="--logprobs-mode processed_logprobs"):
        await rig.update()


@rig_test
async def test_a_diverged_model_is_named(rig):
    await rig.serve()
    sampler = await rig.start()
    with pytest.raises(RunError, match="not finite"), pytest.warns(RuntimeWarning):
        await sampler.sync_weights(rig.learner.update(scale=float("nan")))


@rig_test
async def test_a_service_is_started_restarted_with_the_latest_weights_and_stopped(rig):
    command = [sys.executable, "-m", "support.engines", "vllm", str(rig.model_dir), "--port", "{port}"]
    command += ["--logprobs-mode", "processed_logprobs"]
    service = {"name": "engine", "command": command, "cwd": Path(support.__file__).parents[1]}
    sampler = await rig.start(services=[service], service="engine")
    await rig.update()
    [first] = find_processes(os.getpid(), "support.engines")
    first.kill()
    assert set((await rig.sample()).versions) == {1}
    await sampler.stop()
    assert not find_processes(os.getpid(), "support.engines")
