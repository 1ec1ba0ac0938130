"""Weights by vLLM's IPC and NCCL transfers, with Etude's own senders over the stand-ins of `fake_gpu`."""

import asyncio
import itertools
import json
import logging

import pytest
import torch
from support.engines import fake_gpu
from support.engines.rig import ENVIRONMENT, rig_test
from support.processes import until

from etude.errors import RunError
from etude.sampler.remote.api import EngineApi

INSECURE = ENVIRONMENT | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
each_backend = pytest.mark.parametrize("backend", ["ipc", "nccl"])


@pytest.fixture(autouse=True)
def on_a_gpu(rig, monkeypatch, caplog):
    fake_gpu.install(monkeypatch.setattr)
    rig.is_on_gpu = True
    caplog.set_level(logging.INFO)


async def serve(rig, backend, *flags, environment=INSECURE):
    config = ["--weight-transfer-config", json.dumps({"backend": backend})] if backend else []
    return await rig.serve(*config, *flags, environment=environment)


async def assert_version(rig, version, groups="a"):
    for group in groups:
        assert set((await rig.sample(affinity=group, max_tokens=2)).versions) == {version}


def files(rig):
    return list(rig.folder.glob("run/*/*/*.safetensors"))


@each_backend
@rig_test
async def test_every_replica_gets_each_update_and_the_disk_is_not_used(rig, each_vllm, backend, caplog):
    workers = "1" if backend == "ipc" else "2"
    servers = [await serve(rig, backend), await serve(rig, backend, "--tensor-parallel-size", workers)]
    sampler = await rig.start()
    for version in (1, 2):
        await rig.update()
        await assert_version(rig, version, "abab")
    for server in servers:
        assert (server.transfer.connections, server.transfer.updates) == (1, 3)
        assert server.transfer.buckets > 3 * 2 and not server.is_paused
        assert caplog.text.count(f"{server.url} by {backend.upper()}.") == 1
    assert not files(rig)
    assert f"took the weights by {backend.upper()}" in sampler.describe() and sampler.sync_s > 0


@pytest.mark.parametrize(
    ("backend", "flags", "environment", "lora_rank", "why"),
    [
        (None, "", INSECURE, None, "--weight-transfer-config"),
        ("ipc", "", ENVIRONMENT, None, "VLLM_ALLOW_INSECURE_SERIALIZATION=1"),
        ("ipc", "--tensor-parallel-size 2", INSECURE, None, 'the backend "nccl"'),
        ("nccl", "--enable-lora", INSECURE, 4, "adapter"),
    ],
)
@rig_test
async def test_the_disk_is_used_where_no_transfer_can_work_and_the_run_says_why(
    rig, backend, flags, environment, lora_rank, why, caplog
):
    server = await serve(rig, backend, *flags.split(), environment=environment)
    await rig.start(lora_rank)
    await rig.update()
    await assert_version(rig, 1)
    (said,) = [line for line in caplog.messages if f"{server.url} through the disk, because" in line]
    assert why in said


@each_backend
@rig_test
async def test_a_transfer_that_fails_half_way_is_undone_and_only_that_server_takes_the_disk(
    rig, each_vllm, backend, caplog
):
    failing, other = await serve(rig, backend), await serve(rig, backend)
    await rig.start()
    failing.transfer.refused_name = "model.layers.1.self_attn.k_proj.weight"
    for version in (1, 2):
        await rig.update()
        await assert_version(rig, version, "ab")
    assert caplog.text.count(f"{failing.url} through the disk, because {backend.upper()} failed") == 1
    assert "no module or parameter named" in caplog.text
    assert (failing.transfer.connections, other.transfer.updates) == (1, 3)
    assert rig.request().prompt_ids in failing.prompts
    assert len(files(rig)) == 1


@rig_test
async def test_ipc_to_another_gpu_names_the_right_backend(rig, caplog):
    (await serve(rig, "ipc")).transfer.gpu_id = "another"
    await rig.start()
    await assert_version(rig, 0)
    assert 'give it the backend "nccl"' in caplog.text


@each_backend
@rig_test
async def test_a_server_that_dies_in_a_transfer_holds_nobody_up_and_later_catches_up(rig, each_vllm, backend):
    dying, _ = await serve(rig, backend), await serve(rig, backend)
    await rig.start()
    dying.transfer.stall_at = dying.transfer.buckets + 2
    updating = asyncio.create_task(rig.update())
    await until(lambda: dying.transfer.is_stalled)
    await dying.crash()
    await updating
    await assert_version(rig, 1, "ab")
    back = await serve(rig, backend, "--port", str(dying.port))
    while rig.request().prompt_ids not in back.prompts:
        assert set((await rig.sample(max_tokens=1)).versions) == {1}
    assert not files(rig)


@rig_test
async def test_a_server_that_hangs_in_a_transfer_is_given_up_and_the_other_is_not(rig, caplog):
    hung, _ = await serve(rig, "nccl"), await serve(rig, "nccl")
    await rig.start(timeout_s=2.0)
    hung.transfer.stall_at = hung.transfer.buckets + 1
    await rig.update()
    await assert_version(rig, 1)
    await until(lambda: "goes on with 1" in caplog.text)
    assert f"{hung.url} sent nothing for 2 s" in caplog.text


@rig_test
async def test_a_run_that_is_stopped_in_a_transfer_leaves_its_server_fit_for_the_next(rig):
    server = await serve(rig, "nccl")
    sampler = await rig.start()
    server.transfer.stall_at = server.transfer.buckets + 2
    updating = asyncio.create_task(rig.update())
    await until(lambda: server.transfer.is_stalled)
    updating.cancel()
    server.transfer.stall_at = None
    await asyncio.wait([updating])
    assert server.transfer.is_active  # as it is only after a whole bucket
    await sampler.stop()
    await rig.start()
    await assert_version(rig, 0)
    assert not files(rig)


@rig_test
async def test_a_restarted_server_never_gets_a_mix_of_two_versions(rig):
    first = await serve(rig, "nccl")
    await rig.start()
    await rig.update()
    await first.crash()
    back = await serve(rig, "nccl", "--port", str(first.port))
    back.transfer.stall_at = 2
    reply = asyncio.create_task(rig.sample())
    await until(lambda: back.transfer.is_stalled)
    version = rig.learner.update()
    back.transfer.stall_at = None
    await until(lambda: back.transfer.updates)
    assert back.transfer.buckets == 2
    await rig.sampler.sync_weights(version)
    assert set((await reply).versions) == {2}


@pytest.mark.parametrize("noise", [0, 1e-6])
@rig_test
async def test_a_server_that_does_not_repeat_itself_is_warned_of(rig, noise, caplog, monkeypatch):
    await serve(rig, None)
    generate, calls = EngineApi.generate, itertools.count()

    async def with_noise(*given):
        shift = noise * next(calls)
        async for ids, logprobs in generate(*given):
            yield ids, [logprob - shift for logprob in logprobs]

    monkeypatch.setattr(EngineApi, "generate", with_noise)
    await rig.start()
    assert ("does not repeat itself" in caplog.text) == bool(noise)


@pytest.mark.parametrize("backend", [None, "nccl"])
@rig_test
async def test_a_server_that_ignores_an_update_of_1e_6_is_caught(rig, backend, caplog, monkeypatch):
    server = await serve(rig, backend)
    sampler = await rig.start()
    torch.manual_seed(0)
    await sampler.sync_weights(rig.learner.update(scale=1e-6))
    monkeypatch.setattr(server.model, "load", lambda tensors: None)
    await sampler.sync_weights(rig.learner.update(scale=0))  # there is nothing to tell apart
    assert "very same" not in caplog.text
    with pytest.raises(RunError, match="has not taken the new weights"):
        await sampler.sync_weights(rig.learner.update(scale=1e-6))
    assert ("NCCL failed: it gives the very same" in caplog.text) == bool(backend)
