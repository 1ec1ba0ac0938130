"""The optimiser with its state in host memory, against the one that keeps it on the device."""

import copy
import dataclasses
import multiprocessing
from unittest import mock

import pytest
import torch
from support.batches import OBJECTIVE, as_batch, random_forest
from support.forked import _CONTEXT
from support.models import tiny_model

from etude.config.train import TrainSettings
from etude.learner import offload
from etude.learner.batch import OptimizerSettings, TrainBatch
from etude.learner.optimizer import Optimizer
from etude.learner.process_group import ProcessGroup, find_store, join, new_cpu_group, open_store
from etude.model.policy import place
from etude.model.projections import make_contiguous
from etude.model.rounding import round_weight
from etude.runtime.model_process import loading
from etude.runtime.model_process.memory_plan import MemoryPlan
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.snapshot import Snapshot

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PPO = TrainSettings(algorithm="ppo", max_logprob_gap=99)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "use_kernels"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False)]
)
def test_streamed_steps_equal_the_devices(device, dtype, use_kernels, monkeypatch):
    if use_kernels and device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")
    # On a GPU the copies must outlast the host's work, or a missing wait would not show.
    width, chunk = (4099, 2**22) if device == "cuda" else (37, 256)
    monkeypatch.setattr(offload, "_CHUNK", chunk)
    torch.manual_seed(0)
    start = torch.nn.Sequential(torch.nn.Linear(width, 2 * width), torch.nn.Linear(width, 5))

    def train(on_host):
        torch.manual_seed(0)
        model = copy.deepcopy(start)
        policy = place(model, torch.device(device), dtype, True, on_host)
        make_contiguous([model[1].weight, model[0].weight])
        optimizer = Optimizer(policy, ProcessGroup(), use_kernels)
        assert optimizer._uses_kernel == use_kernels
        for scale in (1.0, 1e-5, float("nan"), 0.1):  # clipped, not clipped, and skipped
            for gradient in optimizer._gradients:
                gradient += scale * torch.randn_like(gradient)
            optimizer.step(OptimizerSettings(1e-2, 2.0, weight_decay=0.1))
        assert not any(gradient.any() for gradient in optimizer._gradients)
        state = policy.masters | optimizer.state
        if device == "cuda":
            assert all(tensor.is_pinned() == on_host for tensor in state.values() if tensor.ndim)
        for name, master in policy.masters.items():
            assert torch.equal(model.get_parameter(name), round_weight(master.to(device), dtype)), name
        result = {name: tensor.detach().cpu().clone() for name, tensor in state.items()}
        optimizer.reset()
        assert not any(tensor.any() for tensor in optimizer.state.values())
        return result

    streamed, expected = train(True), train(False)
    for name, tensor in expected.items():  # a GPU may compile a chunk's kernel apart, and round otherwise
        assert (streamed[name] - tensor).abs().max() <= 1e-6 * (device == "cuda") * tensor.abs().max(), name


def load(folder, device, on_host, checkpoint=None, group=None):
    """A CPU's own plan never uses the host."""
    request = LoadRequest(str(folder), device, 128, True, checkpoint=checkpoint, train=PPO)
    with mock.patch.object(loading, "plan_memory", lambda setup: MemoryPlan(setup, on_host)):
        return loading.load_parts(request, lambda: None, group)


def learn(parts, seed):
    examples = random_forest(tiny_model(), seed, 3, length=8)
    batch = as_batch([dataclasses.replace(e, reward=e.advantage) for e in examples])
    objective = dataclasses.replace(OBJECTIVE, settings=PPO)
    assert parts.learner.learn(TrainBatch([batch], OptimizerSettings(1e-3, 1.0), objective)).updates == 1
    parts.refresh_sampler()


def state_of(parts):
    """This rank's, with the weights that sample."""
    snapshot = Snapshot.of(parts.learner)
    working = {f"working/{name}": p for name, p in parts.whole.policy.model.named_parameters()}
    tensors = (snapshot.weights | snapshot.training | working).items()
    return {n: (t.to_local() if hasattr(t, "to_local") else t).detach().cpu().clone() for n, t in tensors}


def assert_resumes_either_way(model_dir, folder, device, save, group=None):
    """Two steps with a checkpoint between them, from the host to the device and the other way."""
    ends = []
    for on_host in (True, False):
        first = load(model_dir, device, on_host, group=group)
        assert bool(first.learner.critic.optimizer._offload) == on_host
        learn(first, 1)
        (checkpoint := folder / str(on_host)).mkdir(exist_ok=True)
        save(Snapshot.of(first.learner), checkpoint)
        second = load(model_dir, device, not on_host, checkpoint, group)
        torch.testing.assert_close(state_of(second), state_of(first), atol=0, rtol=0)
        learn(second, 2)
        ends.append(state_of(second))
    # A GPU sums some gradients in any order, and Adam magnifies the difference where one is nearly zero.
    for name, tensor in ends[0].items():
        assert (tensor - ends[1][name]).norm() <= (1e-6 if device == "cpu" else 0.05) * tensor.norm(), name


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_resumes_with_the_state_on_either_side(device, model_dir, tmp_path):
    assert_resumes_either_way(model_dir, tmp_path, device, Snapshot.write)


def run_rank(port, rank, size, model_dir, folder, device):
    group = join(
        find_store("127.0.0.1", port), rank, size, torch.device("cuda:0" if device == "cuda" else "cpu")
    )
    save_groups = [new_cpu_group() for _ in range(2)]

    def save(snapshot, checkpoint):
        snapshot.begin_sharded_write(checkpoint, save_groups)()
        group.sum(0)

    assert_resumes_either_way(model_dir, folder, device, save, group)
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("device", "size"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_shards_resume_with_the_state_on_either_side(device, size, model_dir, tmp_path):
    store = open_store("127.0.0.1")
    script = f"import runpy; runpy.run_path({__file__!r})['run_rank'](*arguments)"
    context = _CONTEXT if device == "cpu" else multiprocessing.get_context("spawn")  # CUDA survives no fork
    ranks = [
        context.Process(
            target=exec, args=(script, {"arguments": (store.port, rank, size, model_dir, tmp_path, device)})
        )
        for rank in range(size)
    ]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(180)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
