"""Two NCCL ranks on one GPU. Each has its own NCCL_HOSTID, so NCCL takes them for two machines."""

import asyncio
import dataclasses
import functools
import os
import re
from pathlib import Path

import pytest
import support
import torch
from safetensors.torch import load_file
from support.batches import OBJECTIVE, as_batch, random_forest, with_random_routing
from support.families import save_tiny_family
from support.forked import logging_to
from support.models import save_tiny_model, tiny_model
from support.processes import async_test, until

import etude
from etude.config.train import TrainSettings
from etude.learner.batch import OptimizerSettings, TrainBatch
from etude.model.files import load_model
from etude.model.lora import stored_name
from etude.model.rounding import round_weight
from etude.model.tracing import trace
from etude.processes.child import start_module
from etude.runtime.model_process.hub_tensors import sample_weights
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.snapshot import Snapshot
from etude.runtime.placement import LOOPBACK, LocalPlacement, RankPlacement
from etude.runtime.worker_group import WorkerGroup
from etude.store.layout import ADAPTER_FILE

MODELS = {
    "dense": functools.partial(save_tiny_model, model_type="qwen3"),
    "hybrid": functools.partial(save_tiny_family, name="qwen3_5"),
    "mixture": functools.partial(save_tiny_family, name="qwen3_moe"),
}
CASES = {"grpo": ("grpo", None), "ppo": ("ppo", None), "lora": ("grpo", (4, 8.0))}
LR = 1e-3
# Relative errors, of the whole gradient and of its worst tensor. A lost rank's share would give over 0.4.
TOLERANCES = {"cpu": (1e-4, 1e-3), "cuda": (0.1, 0.3)}


def on_the_first_gpu(rank, support_module=None):
    async def launch(name, module, log, cwd=None, env=None):
        nccl = {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "INFO"}
        nccl["NCCL_DEBUG_FILE"] = str(log.with_name(f"nccl-{rank}.log"))
        env = {**(env or {}), **nccl}
        if support_module:
            paths = [str(Path(support.__file__).parents[1]), os.environ.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return await start_module(name, support_module or module, log, cwd, env)

    return RankPlacement(launch, LOOPBACK, 0)


def assert_nccl_had_two_ranks(logs):
    assert re.search(r"(?i)rank 1 nranks 2", (logs / "nccl-1.log").read_text())


def random_batch(seed, architecture, settings):
    examples = with_random_routing(random_forest(tiny_model(), seed, 40), architecture)
    examples = [dataclasses.replace(e, episode=n, reward=e.advantage) for n, e in enumerate(examples)]
    objective = dataclasses.replace(OBJECTIVE, settings=settings)
    return TrainBatch([as_batch(examples)], OptimizerSettings(LR, 1e9), objective)


def relative_errors(ours, expected):
    """Of all the tensors together, and of the worst one."""
    norms = torch.stack([tensor.norm() for tensor in expected.values()])
    errors = torch.stack([(ours[name] - tensor).norm() for name, tensor in expected.items()])
    floor = 0.03 * norms.max()  # some tensors have almost no gradient
    return float(errors.norm() / norms.norm()), float((errors / norms.clamp(min=floor)).max())


async def compare_second_steps(workers, request, architecture, folder):
    """Two ranks take two steps. One rank resumes from their first, and takes the second too.

    Adam's first moment then holds the gradient. At the first step, much of LoRA and of the critic has none.
    """
    batches = [random_batch(seed, architecture, request.train) for seed in (1, 2)]
    checkpoints = [folder / "first", folder / "second"]
    for batch, checkpoint in zip(batches, checkpoints, strict=True):
        assert (await workers.learn(batch)).updates == 1
        checkpoint.mkdir(parents=True)
        await workers.save(checkpoint)
    alone = load_parts(dataclasses.replace(request, checkpoint=checkpoints[0]), lambda: None)
    assert alone.info.path == workers.info.path
    alone.learner.learn(batches[1])
    one, two = (Snapshot.of(alone.learner).copy_to_host() for _ in range(2))
    two.restore(checkpoints[1], with_weights=True)
    # Had the first step's weights not been restored, most would be off by LR.
    assert torch.cat([(two.weights[n] - w).flatten() for n, w in one.weights.items()]).abs().mean() < LR / 5
    moments = {name: tensor for name, tensor in one.training.items() if name.endswith("/exp_avg")}
    critic = {name: moments.pop(name) for name in list(moments) if name.startswith("critic/")}
    assert bool(critic) == request.train.has_critic
    return [relative_errors(two.training, part) for part in (moments, critic) if part]


@pytest.mark.parametrize(
    ("kind", "device"),
    # test_ranks.py has the other two on a CPU.
    [("mixture", "cpu"), *(pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in MODELS)],
)
@pytest.mark.timeout(420)
@async_test
async def test_two_ranks_give_one_ranks_gradient_and_their_checkpoint_resumes_on_one(kind, device, tmp_path):
    model = str(MODELS[kind](tmp_path / "model"))
    architecture = trace(load_model(model))
    workers, errors = WorkerGroup([on_the_first_gpu(rank) for rank in range(2)]), {}
    try:
        await workers.start(tmp_path)
        for case, (algorithm, lora) in CASES.items():
            settings = TrainSettings(algorithm=algorithm, micro_batch_tokens=400, max_logprob_gap=9)
            request = LoadRequest(model, device, 512, True, train=settings, lora=lora)
            async with asyncio.timeout(120 if errors else 240):
                await workers.load(request)
                errors[case] = await compare_second_steps(workers, request, architecture, tmp_path / case)
            print(f"{kind}, {case}, {workers.info.path}: errors {errors[case]}", flush=True)
    finally:
        await workers.stop()
        for log in tmp_path.glob("model-*.log"):
            print(log.read_text()[-3000:], end="")
    whole, worst = TOLERANCES[device]
    assert all(a < whole and b < worst for found in errors.values() for a, b in found), errors
    if device == "cuda":
        assert_nccl_had_two_ranks(tmp_path)


async def weights_that_are_rounded_otherwise(workers, request, folder):
    """Than one device rounds the same masters: in each rank's passes and sampler, and for a server."""
    (sent := folder / "sent").mkdir(parents=True)
    files = [folder / f"rank-{rank}.pt" for rank in range(len(workers._clients))]
    await asyncio.gather(*(c.call("dump_weights", f) for c, f in zip(workers._clients, files, strict=True)))
    held = {(file.stem, role): pair for file in files for role, pair in torch.load(file).items()}
    assert len(held) == len(files) * (1 + request.train.has_critic + (not request.on_servers))
    masters = held["rank-0", "actor"][1]
    assert any(not torch.equal(round_weight(m, torch.bfloat16), m.bfloat16()) for m in masters.values())

    await workers.write_weights(sent)
    if request.lora:
        stored = load_file(sent / ADAPTER_FILE)
        served = {name: stored[stored_name(name)] for name in masters}
    else:
        served = load_model(str(sent), torch.bfloat16).state_dict()
    held["server", "actor"] = (served, masters)
    wrong = [
        (*holder, name)
        for holder, (weights, sources) in held.items()
        for name, master in sources.items()
        if not torch.equal(weights[name], round_weight(master, torch.bfloat16))
    ]
    # These show whether a server took an update.
    parts = [served[name].chunk(len(files) if request.on_servers else 1)[0] for name in masters]
    expected = sample_weights(torch.nn.ParameterList(parts), torch.bfloat16)
    if sorted(await workers.sample_weights()) != sorted(expected):
        wrong.append("the sample")
    return wrong


# A model, an algorithm, an adapter, the place of Adam's state, and whether servers sample.
ROUNDING_CASES = {
    "cuda": [("tied", "ppo", None, "auto", False), ("tied", "grpo", (4, 8.0), "auto", True)],
    "cpu": [
        ("tied", "ppo", None, "host", False),
        ("tied", "grpo", (4, 8.0), "auto", True),
        ("tied", "grpo", None, "auto", True),
        ("mixture", "ppo", None, "auto", True),
        ("mixture", "grpo", (4, 8.0), "auto", False),
    ],
}


# Of three ranks, the last has fewer rows of most weights, and none of some.
@pytest.mark.parametrize(("device", "size"), [("cpu", 3), pytest.param("cuda", 2, marks=pytest.mark.gpu)])
@pytest.mark.timeout(420)
@async_test
async def test_ranks_compute_sample_and_send_the_bits_that_one_device_rounds_to(device, size, tmp_path):
    models = {
        "tied": str(MODELS["dense"](tmp_path / "tied", tie_word_embeddings=True)),
        "mixture": str(MODELS["mixture"](tmp_path / "mixture")),
    }
    workers = WorkerGroup([on_the_first_gpu(rank, "support.bfloat16_rank") for rank in range(size)])
    try:
        await workers.start(tmp_path)
        for number, (kind, algorithm, lora, state, on_servers) in enumerate(ROUNDING_CASES[device]):
            settings = TrainSettings(
                algorithm=algorithm,
                micro_batch_tokens=400,
                max_logprob_gap=9,
                optimizer_state=state,
                kl_coef=0.1,
            )
            request = LoadRequest(
                models[kind], device, 512, True, train=settings, lora=lora, on_servers=on_servers
            )
            folder, architecture = tmp_path / f"case-{number}", trace(load_model(models[kind]))
            await workers.load(request)
            stats = await workers.learn(random_batch(1, architecture, settings))
            assert stats.updates == 1
            if (device, kind) == ("cpu", "tied"):  # a mixture's reference chooses its own experts
                assert stats.kl == 0
            assert await weights_that_are_rounded_otherwise(workers, request, folder / "learned") == []
            if device == "cpu" and algorithm == "ppo":
                (saved := folder / "saved").mkdir()
                await workers.save(saved)
                await workers.load(request := dataclasses.replace(request, checkpoint=saved))
                assert await weights_that_are_rounded_otherwise(workers, request, folder / "resumed") == []
    finally:
        await workers.stop()
        logs = [log.read_text() for log in tmp_path.glob("model-*.log")]
        print(*(log[-3000:] for log in logs), end="")
    assert not any("Triton cannot round" in log for log in logs)


@pytest.mark.gpu
@pytest.mark.timeout(420)
def test_a_run_survives_a_rank_that_is_killed_in_a_step_and_resumes_on_one(project, monkeypatch):
    learn, steps = WorkerGroup.learn, []

    async def kill_in_the_third(self, batch):
        steps.append(batch)
        if len(steps) != 3:
            return await learn(self, batch)
        await until(lambda: "step-000002" in project.saved())
        logs = logging_to(project.run.logs).items()
        victims = [p for p, log in logs if log == "model-1.log" and "guard.py" not in str(p.cmdline())]
        for victim in victims:
            victim.suspend()
        learning = asyncio.create_task(learn(self, batch))
        await asyncio.sleep(1)  # so that the other waits for it in a collective
        for victim in victims:
            victim.kill()
        return await learning

    monkeypatch.setattr(LocalPlacement, "place_rank", lambda _, rank: on_the_first_gpu(rank))
    monkeypatch.setattr(WorkerGroup, "learn", kill_in_the_third)
    settings = ["model.device=cuda", "model.max_context=512", "train.save_every=1", "train.lr=1e-3"]
    settings += ["train.micro_batch_tokens=400", "agent.scorer=agent.py:wandering_score"]
    etude.train(project.config, [*settings, "cluster.devices=2", "train.steps=4"])
    log = (project.run.logs / "run.log").read_text()
    assert "Rank 1 was killed by SIGKILL" in log and "Restarting from step-000002 (1 of 3)" in log, log
    assert (project.run.checkpoints.last().folder / "weights").is_dir()
    assert_nccl_had_two_ranks(project.run.logs)

    etude.train(project.config, [*settings, "train.steps=5"])
    rows = project.run.metrics.read()
    assert [(row["step"], row["updates"]) for row in rows] == [(step, 1) for step in range(1, 6)]
    assert max(row["logprob_gap"] for row in rows) < 0.05
