"""Ranks that hold only their shards, as they do with sampling servers, against one with the whole model."""

import asyncio
import contextlib
import dataclasses
import functools
import os
from pathlib import Path

import pytest
import support
import torch
from support import hub
from support.batches import OBJECTIVE, as_batch, random_forest, with_random_routing
from support.families import save_tiny_family, tiny_family
from support.memory import PeakMemory, needs_glibc
from support.models import PLAIN_SHAPES, save_tiny_model, tiny_model, tiny_tokenizer
from support.processes import async_test

from etude import RunError
from etude.config.train import TrainSettings
from etude.learner.batch import Example, OptimizerSettings, TrainBatch, TrainStats
from etude.learner.heads import LogprobHead
from etude.model.files import load_model
from etude.processes.child import start_module
from etude.records import PromptImage
from etude.runtime import export
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.snapshot import Snapshot
from etude.runtime.placement import LOOPBACK, RankPlacement
from etude.runtime.worker_group import WorkerGroup
from etude.sampler.protocol import SampleRequest
from etude.store.checkpoints import Checkpoint, TrainState

LR, LORA = 1e-3, (4, 8.0)
MODELS = {
    "dense": functools.partial(save_tiny_model, model_type="qwen3", tie_word_embeddings=True),
    "hybrid": functools.partial(hub.save_as_on_the_hub, family="qwen3_5"),  # with a tower
    "mixture": functools.partial(hub.save_as_on_the_hub, family="qwen3_moe"),
    "plain": functools.partial(save_tiny_model, model_type="lfm2", vocab_size=289, **PLAIN_SHAPES["lfm2"]),
}
# A model, an algorithm and an adapter. All have a KL term, and those with no critic have a teacher.
CPU_CASES = [
    ("dense", "ppo", None),
    ("dense", "grpo", (3, 6.0)),  # its shards are uneven
    ("hybrid", "grpo", None),
    ("hybrid", "ppo", LORA),
    ("mixture", "ppo", None),
    ("mixture", "grpo", LORA),
    ("plain", "grpo", None),
]
GPU_CASES = [
    ("dense", "ppo", None),
    ("dense", "grpo", LORA),
    ("hybrid", "grpo", None),
    ("mixture", "grpo", LORA),
]


@contextlib.asynccontextmanager
async def ranks(count, logs, module="etude.runtime.model_process"):
    """On a GPU they share it. Each has its own NCCL_HOSTID, so NCCL takes them for two machines."""

    async def launch(rank, name, _, log, cwd=None, env=None):
        paths = os.pathsep.join([str(Path(support.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        more = {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}
        more |= {"PYTHONPATH": paths} if module.startswith("support") else {}
        return await start_module(name, module, log, cwd, env | more)

    workers = WorkerGroup([RankPlacement(functools.partial(launch, r), LOOPBACK, 0) for r in range(count)])
    try:
        await workers.start(logs)
        yield workers
    finally:
        await workers.stop()
        for log in logs.glob("model-*.log"):
            print(log.read_text()[-3000:], end="")


def batch(seed, request, decoder=None, count=12):
    examples = random_forest(tiny_model(), seed, count)
    if decoder:  # or bfloat16's rounding would choose other experts on each side
        examples = with_random_routing(examples, decoder.architecture)
    examples = [dataclasses.replace(e, episode=n, reward=e.advantage) for n, e in enumerate(examples)]
    coef = 0.1 if request.teacher_path else None
    objective = dataclasses.replace(OBJECTIVE, settings=request.train, teacher_coef=coef)
    return TrainBatch([as_batch(examples)], OptimizerSettings(LR, 1e9), objective)


def on_servers(model, device, algorithm, lora, teacher=None):
    train = TrainSettings(algorithm=algorithm, kl_coef=0.1, micro_batch_tokens=400, max_logprob_gap=9)
    return LoadRequest(
        str(model), device, None, True, train=train, lora=lora, teacher_path=teacher, on_servers=True
    )


def made(folder):
    folder.mkdir(parents=True)
    return folder


def assert_holds(parts, checkpoint, tolerance):
    """Adam's first moment stands for the gradients."""
    one, many = (Snapshot.of(parts.learner).copy_to_host() for _ in range(2))
    many.restore(checkpoint, with_weights=True)
    moments = [name for name in one.training if name.endswith("/exp_avg")]
    for names in filter(None, ([n for n in moments if n.startswith("critic/") == c] for c in (True, False))):
        ours, expected = (torch.cat([s.training[name].flatten() for name in names]) for s in (many, one))
        assert (ours - expected).norm() < tolerance * expected.norm()
    errors = torch.cat([(many.weights[name] - weight).flatten() for name, weight in one.weights.items()])
    assert errors.abs().mean() < 3 * tolerance * LR


async def compare(workers, request, folder, tolerance, resumes):
    await workers.load(request)
    alone = load_parts(request, lambda: None)
    assert (workers.info.path, workers.info.trained) == (alone.info.path, alone.info.trained)
    assert workers.has_only_shards and workers.info.checkpoint_bytes == alone.info.checkpoint_bytes
    for seed in (1, 2):
        step = batch(seed, request, alone.whole._decoder)
        ours, expected = await workers.learn(step), alone.learner.learn(step)
        print(folder.name, workers.info.path, ours.grad_norm, expected.grad_norm, ours.kl, expected.kl)
    for name in ("kl", "teacher_kl", "value_loss"):
        assert (getattr(ours, name) or 0) == pytest.approx(
            getattr(expected, name) or 0, 3 * tolerance, tolerance / 10
        )
    await workers.save(saved := made(folder / "saved"))
    assert_holds(alone, saved, tolerance)

    # What a server is given must score as the ranks do.
    await workers.write_weights(sent := made(folder / "sent"))
    served = load_parts(LoadRequest(str(sent), "cpu", 512, False), lambda: None).whole
    scores = served.read([Example([5, 6, 7], [8, 9])], LogprobHead(2.0), TrainStats()).tolist()
    assert await workers.score([5, 6, 7], [8, 9], 2.0) == pytest.approx(scores, abs=tolerance)
    if not resumes:
        return
    alone = load_parts(dataclasses.replace(request, checkpoint=saved), lambda: None)
    alone.learner.learn(batch(3, request))
    Snapshot.of(alone.learner).write(plain := made(folder / "plain"))
    for checkpoint, seed in [(saved, 3), (plain, 4)]:
        await workers.load(dataclasses.replace(request, checkpoint=checkpoint))
        await workers.learn(batch(seed, request))
        await workers.save(again := made(folder / f"step-{seed}"))
        assert_holds(alone, again, tolerance)
        alone.learner.learn(batch(4, request))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.timeout(540)
@async_test
async def test_shards_learn_score_send_and_resume_as_the_whole_model_does(device, tmp_path):
    models = {kind: save(tmp_path / kind) for kind, save in MODELS.items()}
    teacher = str(save_tiny_model(tmp_path / "teacher", seed=1))
    cases, tolerance = (CPU_CASES, 1e-3) if device == "cpu" else (GPU_CASES, 0.15)
    async with ranks(2, tmp_path) as workers:
        for kind, algorithm, lora in cases:
            request = on_servers(
                models[kind], device, algorithm, lora, teacher * (algorithm == "grpo") or None
            )
            resumes = device == "cpu" and kind == "hybrid"
            async with asyncio.timeout(240):
                await compare(workers, request, tmp_path / f"{kind}-{algorithm}", tolerance, resumes)
            assert (workers.info.path == "plain path") == (kind == "plain")
            assert ("Triton" in workers.info.path) == (device == "cuda")
        shown = Example([5, 6], [7], images=(PromptImage(digest="digest", url="", start=0, stop=1),))
        with pytest.raises(RunError, match="An image needs the whole model"):
            await workers.learn(dataclasses.replace(batch(1, request), mini_batches=[as_batch([shown])]))


def save_deep_mixture(folder):
    """In bfloat16 and with its experts apart, so no tensor can stay mapped. Returns its bytes in float32."""
    # Its activations must be small beside its weights.
    shape = {"num_hidden_layers": 16, "hidden_size": 256, "max_position_embeddings": 32}
    model = tiny_family("qwen3_moe", num_experts_per_tok=1, moe_intermediate_size=256, **shape)
    model.bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return 4 * model.num_parameters()


async def peaks_in_bytes(workers, request, small, folder):
    """The most that any rank has allocated during each kind of work."""

    async def measure():
        return await asyncio.gather(*(client.call("take_peak") for client in workers._clients))

    async def peak_of(work):
        await work
        return max(peak - before for (peak, _), (_, before) in zip(await measure(), start, strict=True))

    short = as_batch([Example([5, 6], [7], logprobs=[-5.0], versions=[0], advantage=1.0)])
    await workers.load(dataclasses.replace(request, path=str(small)))  # so that imports do not count
    start = await measure()
    return {
        "load": await peak_of(workers.load(request)),
        "learn": await peak_of(workers.learn(dataclasses.replace(batch(1, request), mini_batches=[short]))),
        "score": await peak_of(workers.score([5], [6], 1.0)),
        "send": await peak_of(workers.write_weights(made(folder / "sent"))),
        "save": await peak_of(workers.save(made(folder / "saved"))),
    }


@needs_glibc
@async_test
async def test_no_rank_ever_allocates_the_whole_model_and_nor_does_its_export(tmp_path, monkeypatch):
    whole = save_deep_mixture(tmp_path / "model")
    small = save_tiny_family(tmp_path / "small", "qwen3_moe")
    async with ranks(2, tmp_path, "support.memory") as workers:
        # In whole models: half the frozen weights, and with no adapter half of four more copies.
        for name, lora, held, to_save in [("lora", (1, 2.0), 0.5, 0), ("all", None, 2.5, 1.5)]:
            request = on_servers(tmp_path / "model", "cpu", "grpo", lora)
            peaks = await peaks_in_bytes(workers, request, small, tmp_path / name)
            peaks = {work: peak / whole - to_save * (work == "save") for work, peak in peaks.items()}
            print(peaks)
            assert held < peaks["learn"] and max(peaks.values()) < held + 0.48, peaks

    monkeypatch.setattr(export, "available_memory", lambda: whole)
    for name in ("lora", "all"):
        (saved := tmp_path / name / "saved").joinpath("progress.json").touch()
        out = saved.parent / "out"
        with PeakMemory() as memory:
            _, before = memory.take_peak()
            assert export.export_checkpoint(Checkpoint(saved, TrainState(0)), out) is None
            assert memory.take_peak()[0] - before < 0.5 * whole
            expected = load_model(str(saved), torch.float32).state_dict()
            assert memory.take_peak()[0] - before > 0.9 * whole  # so the count does see a whole model
        torch.testing.assert_close(load_model(str(out)).state_dict(), expected)
        del expected


@async_test
async def test_a_call_too_long_to_sample_beside_the_learner_fails_alone(model_dir, tmp_path):
    async def sample(length):
        return [piece async for piece in workers.sample(SampleRequest([5] * length, 1, 1.0, 0))]

    async with ranks(1, tmp_path) as workers:
        await workers.load(LoadRequest(str(model_dir), "cpu", 32, True, on_servers=True))
        with pytest.raises(RunError, match="beside the learner to 32 tokens"):
            await sample(32)
        assert len((await sample(31))[0].ids) == 1
