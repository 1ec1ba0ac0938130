"""FSDP2 around each way of running the layers, on one rank. tests/training/test_ranks.py has several."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.batches import accumulate, as_batch, assert_gradients, make_learner, random_forest, row_gradients
from support.policies import ALL_BACKENDS, with_adapter

from etude import RunError
from etude.learner.batch import OptimizerSettings
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.process_group import explain_broken_contact, join, new_cpu_group, open_store
from etude.learner.sharding import refresh, require_gradients_in_place, require_own_rounding, shard
from etude.model.policy import Policy
from etude.model.rounding import round_weight
from etude.runtime.model_process.client import SILENCE_LIMITS_S


@pytest.fixture
def one_rank(backend, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "")  # so that what joining sets is undone
        monkeypatch.delenv(variable)
    device = torch.device("cuda", 0) if backend.device == "cuda" else torch.device("cpu")
    join(open_store("127.0.0.1"), 0, 1, device)
    yield device
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(("prepare", "tokens_kept"), [(lambda _: None, 99), (with_adapter, 6)])
def test_sharded_gradients_equal_plain_rows_and_reach_the_sampler(backend, prepare, tokens_kept, one_rank):
    whole, decoder, reference = backend.load("qwen3", prepare, tie_word_embeddings=True)
    sharded = shard(copy.deepcopy(reference), one_rank, backend.dtype)
    learner = make_learner(sharded, decoder.like(sharded.model, True), MicroBatchLimits(12, tokens_kept, 16))
    batch = as_batch(random_forest(reference, 1, 3, length=8))
    accumulate(learner, sharded, batch)

    gathered = {name: master.detach().full_tensor().clone() for name, master in sharded.masters.items()}
    for name, master in sharded.masters.items():
        gathered[name].grad = master.grad.full_tensor()
    assert_gradients(Policy(sharded.model, gathered), row_gradients(reference, batch), backend)

    learner.actor.optimizer.step(OptimizerSettings(0.02, 1.0))
    refresh(whole.model, sharded)
    for name, before in gathered.items():
        after = sharded.masters[name].full_tensor()
        assert not torch.equal(after, before)
        assert torch.equal(whole.model.get_parameter(name), round_weight(after, backend.dtype))


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_a_torch_that_sums_gradients_in_new_memory_is_refused(backend, one_rank, monkeypatch):
    backward = torch.Tensor.backward
    weights = []

    def shard_and_note(model, *arguments):
        policy = shard(model, *arguments)
        weights.extend(policy.masters.values())
        return policy

    def backward_into_new_memory(loss):
        weights[-1].grad = weights[-1].grad.clone()
        backward(loss)

    require_gradients_in_place(one_rank, backend.dtype)
    monkeypatch.setattr("etude.learner.sharding.shard", shard_and_note)
    monkeypatch.setattr(torch.Tensor, "backward", backward_into_new_memory)
    with pytest.raises(RunError, match="does not add gradients in place"):
        require_gradients_in_place(one_rank, backend.dtype)


@pytest.mark.parametrize("backend", ALL_BACKENDS[:1])
def test_a_torch_that_casts_the_shards_itself_is_refused(one_rank, monkeypatch):
    require_own_rounding(one_rank, torch.bfloat16)
    monkeypatch.setattr("etude.learner.sharding.round_when_gathered", lambda *_: None)
    with pytest.raises(RunError, match="does not let Etude round the weights"):
        require_own_rounding(one_rank, torch.bfloat16)


@pytest.mark.parametrize("backend", ALL_BACKENDS[:1])
def test_a_save_ends_by_the_runs_limit_and_not_by_its_groups(one_rank):
    limit = new_cpu_group()._get_backend(torch.device("cpu")).options._timeout
    assert limit.total_seconds() > SILENCE_LIMITS_S["save"]


@pytest.mark.parametrize(
    ("last_error", "fix"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-a1 (size 7340384)", "--shm-size"),
        ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "NCCL_DEBUG=INFO"),
    ],
)
def test_an_nccl_error_gives_its_last_error_and_a_fix_that_suits_it(last_error, fix):
    lines = ["NCCL error in: NCCLUtils.cpp:77, unhandled system error", "ncclSystemError: A call failed."]
    error = dist.DistBackendError("\n".join([*lines, "Last error:", last_error, "Exception raised from"]))
    cause, advice = explain_broken_contact(error).splitlines()
    assert cause == f"{lines[0]} {last_error}"
    assert fix in advice
    assert explain_broken_contact(RuntimeError("shapes differ")) is None
