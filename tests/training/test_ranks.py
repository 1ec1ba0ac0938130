"""Several ranks under FSDP2, as real processes on gloo."""

import asyncio
import contextlib
import dataclasses
import signal

import psutil
import pytest
import torch
from support.batches import OBJECTIVE, as_batch, conversations, random_forest, row_gradients
from support.families import save_tiny_family
from support.forked import logging_to
from support.models import save_tiny_model, tiny_model
from support.processes import async_test, wait_until
from support.projects import Project, find_processes, write_rows

import etude as api
from etude.config.train import TrainSettings
from etude.learner.batch import OptimizerSettings, TrainBatch
from etude.model.files import load_model
from etude.runtime import worker_group
from etude.runtime.export import export_checkpoint
from etude.runtime.model_process.client import SILENCE_LIMITS_S, ModelClient
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest, ProcessLost
from etude.runtime.placement import LocalPlacement
from etude.sampler.protocol import SampleRequest

STEPS = ["train.tasks_per_step=3", "train.lr=1e-3", "train.micro_batch_tokens=100"]
CASES = {
    "dapo": ["train.algorithm=dapo", "train.kl_coef=0.01", "train.max_refills=1"],
    "ppo": ["train.algorithm=ppo", "train.group_size=3", "train.critic_lr=1e-3", "teacher.path=../teacher"],
    "lora": ["model.lora_rank=1", "train.algorithm=gspo", "train.kl_coef=0.01", "train.entropy_coef=0.01"],
}
WARM_START = ["warm_start.data=shown.jsonl"]
SHOWN = [
    {"messages": [{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "ok"}]}
    for n in range(4)
]


def train(project, settings, devices, steps):
    api.train(project.config, [*STEPS, *settings, f"cluster.devices={devices}", f"train.steps={steps}"])
    return project


def weights(project):
    return load_model(str(project.run.checkpoints.last().folder)).state_dict()


def assert_same_run(project, expected, model_dir):
    assert project.samples() == expected.samples()
    for row, wanted in zip(project.run.metrics.read(), expected.run.metrics.read(), strict=True):
        for name in ("loss", "grad_norm", "kl", "teacher_kl", "value_loss", "clip_fraction", "updates"):
            assert (row[name] or 0) == pytest.approx(wanted[name] or 0, rel=1e-2, abs=1e-5), name
    ours, theirs, start = weights(project), weights(expected), load_model(str(model_dir)).state_dict()
    error, moved = (sum((a[name] - theirs[name]).abs().sum() for name in start) for a in (ours, start))
    assert error < 1e-3 * moved


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one_and_a_checkpoint_resumes_on_any_number(case, tmp_path, model_dir):
    """Each step is on another number of ranks, so that each kind of checkpoint meets each kind of learner."""
    save_tiny_model(tmp_path / "teacher", seed=1)
    expected = train(Project(tmp_path / "one", model_dir), CASES[case], 1, 5)
    project = Project(tmp_path / "many", model_dir)
    for steps, devices in [(2, 2), (3, 1), (4, 2), (5, 3)] if case != "dapo" else [(5, 2)]:
        train(project, CASES[case], devices, steps)
    assert (project.run.checkpoints.last().folder / "weights" / ".metadata").is_file()
    assert_same_run(project, expected, model_dir)
    export_checkpoint(project.run.find_checkpoint("last"), tmp_path / "out")
    exported = load_model(str(tmp_path / "out")).state_dict()
    assert all(torch.equal(exported[name], value) for name, value in weights(project).items())


@pytest.mark.parametrize(
    ("model_type", "devices", "device"),
    [("qwen3", 2, "cpu"), ("gpt2", 2, "cpu"), pytest.param("qwen3", 1, "cuda", marks=pytest.mark.gpu)],
)
@async_test
async def test_any_number_of_examples_gives_the_plain_gradient(
    model_type, devices, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker_group, "is_sharded", lambda _: True)
    folder = save_tiny_model(tmp_path / "model", model_type, tie_word_embeddings=True)
    reference = tiny_model(model_type, tie_word_embeddings=True)
    workers = worker_group.WorkerGroup([LocalPlacement().place_rank(rank) for rank in range(devices)])
    try:
        await workers.start(tmp_path)
        await workers.load(
            LoadRequest(str(folder), device, None, True, train=TrainSettings(micro_batch_tokens=200))
        )
        for count in (1, 7, 61) if model_type == "qwen3" else (3,):
            examples = random_forest(reference, count, count)
            batch = as_batch([dataclasses.replace(e, episode=n) for n, e in enumerate(examples)])
            report = await workers.learn(
                TrainBatch([batch], OptimizerSettings(1e-3, 1.0), OBJECTIVE), update=False
            )
            expected = torch.nn.utils.get_total_norm(row_gradients(reference, batch).values()).item()
            assert report.grad_norm == pytest.approx(expected, rel=1e-4 if device == "cpu" else 0.03)

        async def sample(affinity):
            return [piece async for piece in workers.sample(SampleRequest([1], 1, 1.0, 0, affinity=affinity))]

        await asyncio.gather(*map(sample, "abaaaab"))
        assert [one.counters.tokens_sampled for one in workers._clients] == ([5, 2] if devices == 2 else [7])
    finally:
        await workers.stop()


@pytest.mark.parametrize(
    "adapter", [{}, {"lora": (2, 4), "lora_targets": ["q_proj", "v_proj"]}], ids=["whole", "later layers"]
)
@async_test
async def test_pieces_on_two_ranks_with_unequal_work_equal_whole_trees_on_one(adapter, tmp_path):
    """One rank has a conversation in pieces, and the other a short call or nothing. Layer 0 is recurrent."""
    folder = save_tiny_family(tmp_path / "model", "qwen3_5")
    settings = TrainSettings(algorithm="ppo", kl_coef=0.01, max_logprob_gap=9)
    request = LoadRequest(str(folder), "cpu", None, True, train=settings, **adapter)
    alone = load_parts(request, lambda: None)
    *turns, first = reversed(conversations(alone.learner.actor.policy.model, 1, 4))
    turns = [dataclasses.replace(e, reward=e.advantage) for e in turns]
    short = dataclasses.replace(first, prompt_ids=first.prompt_ids[-3:], episode=1)
    objective = dataclasses.replace(OBJECTIVE, settings=settings)

    workers = worker_group.WorkerGroup([LocalPlacement().place_rank(rank) for rank in range(2)])
    try:
        await workers.start(tmp_path)
        await workers.load(
            dataclasses.replace(request, train=settings.model_copy(update={"micro_batch_tokens": 14}))
        )
        for examples in ([*turns, short], turns, [*turns, short]):
            batch = TrainBatch([as_batch(examples)], OptimizerSettings(1e-3, 1.0), objective)
            ours, expected = await asyncio.wait_for(workers.learn(batch), 60), alone.learner.learn(batch)
            assert expected.grad_norm > 0
            for name in ("grad_norm", "kl", "value_loss"):
                assert getattr(ours, name) == pytest.approx(getattr(expected, name), rel=1e-3, abs=1e-7), name
    finally:
        await workers.stop()


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_fsdp2_on_nccl_equals_the_unsharded_learner_and_resumes_without_it(
    case, tmp_path, model_dir, monkeypatch
):
    """Demonstrations are compared: in bfloat16, two runs need not sample the same tokens."""
    save_tiny_model(tmp_path / "teacher", seed=1)
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "nccl.log"))
    plain, sharded = Project(tmp_path / "plain", model_dir), Project(tmp_path / "sharded", model_dir)
    for project in (plain, sharded):
        write_rows(project.folder / "shown.jsonl", SHOWN)
    settings = [*CASES[case], *WARM_START, "warm_start.steps=3", "warm_start.lr=1e-3", "model.device=cuda"]
    train(plain, settings, 1, 1)
    with monkeypatch.context() as patch:
        patch.setattr(worker_group, "is_sharded", lambda _: True)
        train(sharded, settings, 1, 3)
    assert (sharded.run.checkpoints.last().folder / "weights").is_dir()
    for row, wanted in zip(sharded.run.warm_start_log.read(), plain.run.warm_start_log.read(), strict=True):
        assert row["loss"] == pytest.approx(wanted["loss"], rel=0.01)
        assert row["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=0.05)
    rows = train(sharded, settings, 1, 4).run.metrics.read()
    assert sum(row["updates"] for row in rows[:3])
    assert max(row["logprob_gap"] for row in rows) < 0.03
    assert (sharded.run.logs / "run.log").read_text().count("Triton kernels)") == 2
    assert "NCCL INFO" in (tmp_path / "nccl.log").read_text()


def test_a_dead_rank_is_named_and_the_run_restarts_from_its_checkpoint(project):
    write_rows(project.folder / "shown.jsonl", SHOWN)
    (project.folder / "hold-4").touch()
    settings = ["cluster.devices=2", "train.save_every=1", "train.steps=4", *WARM_START]
    with project.training(*settings) as process:
        wait_until(lambda: (project.folder / "held").exists() and project.saved() == ["step-000002"], 200)
        max(
            find_processes(process.pid, "-m etude.runtime.model_process"), key=lambda rank: rank.parent().pid
        ).kill()
        wait_until(lambda: "Restarting from step-000002 (1 of 3)" in project.output)
        (project.folder / "hold-4").unlink()
        assert process.wait(200) == 0, project.output
    assert "Rank 1 was killed by SIGKILL" in project.output
    assert project.steps() == [1, 2, 3, 4]


def test_sigterm_to_every_process_saves_both_ranks(project):
    (project.folder / "hold-2").touch()
    with project.training("cluster.devices=2") as process:
        wait_until(lambda: (project.folder / "held").exists() and project.steps() == [1], 200)
        children = logging_to(project.run.logs)
        assert sum(log.startswith("model") for log in set(children.values())) == 2
        for each in [*children, psutil.Process(process.pid)] * 2:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGTERM)
        assert process.wait(200) == 130, project.output
    wait_until(lambda: not logging_to(project.run.logs))
    assert project.saved() == ["step-000001"]
    assert "Restarting" not in project.output
    (project.folder / "hold-2").unlink()
    first = project.run.metrics.read()
    assert train(project, [], 1, 2).run.metrics.read()[:-1] == first


def writers_of(log):
    """A rank's guard and its process, which the fork server may have started."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(file.path == str(log) for file in process.open_files()):
                found.append(process)
    return found


@pytest.mark.parametrize(("method", "devices"), [("learn", 2), ("save", 2), ("save", 3)])
def test_a_rank_that_dies_in_a_collective_is_named_though_others_fail_first(
    method, devices, project, monkeypatch
):
    original, calls = getattr(worker_group.WorkerGroup, method), []

    async def die_in_the_second(self, *arguments):
        calls.append(arguments)
        if len(calls) != 2:
            return await original(self, *arguments)
        processes = writers_of(project.run.logs / "model-1.log")
        for process in processes:
            process.suspend()
        work = asyncio.create_task(original(self, *arguments))
        await asyncio.sleep(0.5)
        for process in processes:
            if "guard.py" in str(process.cmdline()):  # as a process with much memory, it is slow to go
                asyncio.get_running_loop().call_later(2, process.resume)
            else:
                process.kill()
        return await work

    monkeypatch.setattr(worker_group.WorkerGroup, method, die_in_the_second)
    log = (train(project, ["train.save_every=1"], devices, 2).run.logs / "run.log").read_text()
    assert "Rank 1 was killed by SIGKILL" in log
    assert "(1 of 3)" in log and "(2 of 3)" not in log
    assert project.steps() == [1, 2]
    assert [folder.name for folder in project.run.checkpoints.folder.iterdir()] == ["step-000002"]


def test_restarts_are_bounded(project, monkeypatch):
    starts = []

    async def load(self, request):
        starts.append(request)
        raise ProcessLost("Rank 1 exited with code 1.")

    monkeypatch.setattr(worker_group.WorkerGroup, "load", load)
    with pytest.raises(api.RunError, match="Rank 1 exited"):
        train(project, [], 2, 1)
    assert len(starts) == 4


def test_ranks_that_never_join_are_not_started_again_and_the_usual_causes_are_named(project, monkeypatch):
    call, joins = ModelClient.call, []

    def all_but_one_join(self, method, *arguments):
        if method == "join":
            joins.append(arguments[1].rank)
            if arguments[1].rank:
                return asyncio.sleep(0)
        return call(self, method, *arguments)

    monkeypatch.setattr(ModelClient, "call", all_but_one_join)
    monkeypatch.setitem(SILENCE_LIMITS_S, "join", 1)
    monkeypatch.setattr(worker_group, "_CAUSE_WAIT_S", 0.1)
    with pytest.raises(
        api.RunError, match=r"^Rank 0 .* asked to join.\n.*NCCL_P2P_DISABLE=1.*NCCL_DEBUG=INFO"
    ):
        train(project, [], 2, 1)
    assert joins == [0, 1]
