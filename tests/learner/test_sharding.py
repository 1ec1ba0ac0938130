"""FSDP2 around each way of running the layers, on one rank. tests/training/test_ranks.py has several."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.batches import accumulate, as_batch, assert_gradients, make_learner, random_forest, row_gradients
from support.policies import ALL_BACKENDS, with_adapter

from etude.learner.batch import OptimizerSettings
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.process_group import join, open_store
from etude.learner.sharding import refresh, shard
from etude.model.policy import Policy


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
        assert torch.equal(whole.model.get_parameter(name), after.to(backend.dtype))
