"""The trial of a rank that has only its shard, in a process group of one."""

import pytest
import torch
import torch.distributed as dist
from support.families import FAMILIES, save_tiny_family
from support.models import save_tiny_model
from support.policies import INTERPRETED, plain_logprobs

from etude.learner.batch import Example, TrainStats
from etude.learner.heads import LogprobHead
from etude.learner.network import Network, PassContext
from etude.learner.process_group import ProcessGroup, join, open_store
from etude.learner.sharding import load_shard
from etude.model.files import load_model
from etude.model.lazy_model import open_model
from etude.model.projections import Projections
from etude.runtime.model_process.shard_trial import choose_sharded_path, one_layer_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def group():
    join(open_store("127.0.0.1"), 0, 1, CPU)
    yield
    dist.destroy_process_group()


def take_trial(folder, try_kernels=False, prepare=lambda model: None):
    """Whatever the path, it must score as the model does."""
    policy = load_shard(open_model(str(folder)), CPU, torch.float32)
    prepare(policy.model)
    small = one_layer_model(open_model(str(folder)), CPU, torch.float32)
    path = choose_sharded_path(policy, small, ProcessGroup(), try_kernels)
    prepare(expected := load_model(str(folder)))
    scores = Network(policy, path.decoder, PassContext()).read(
        [Example([5, 6], [7, 8])], LogprobHead(), TrainStats()
    )
    assert scores.tolist() == pytest.approx(plain_logprobs(expected, [5, 6], [7, 8]).tolist(), abs=1e-4)
    return path


# With transformers 5.17, a Gemma 2 that is loaded from files ignores its own soft cap.
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gemma2"])
def test_every_family_passes(family, tmp_path):
    path = take_trial(save_tiny_family(tmp_path, family))
    assert (path.name, path.warnings) == ("fast path", [])


def test_kernels_that_cannot_be_built_give_way_to_pytorch(tmp_path):
    path = take_trial(save_tiny_family(tmp_path, "qwen3_5", linear_key_head_dim=24), try_kernels=True)
    assert path.name == "fast path" and path.warnings[0].startswith("Triton kernels cannot be used")


def test_kernels_that_disagree_on_the_sharded_weights_are_taken_off_again(tmp_path):
    def change_what_the_fused_layer_never_calls(model):
        model.model.layers[1].input_layernorm.register_forward_hook(lambda _, __, output: -output)

    INTERPRETED.load()
    path = take_trial(save_tiny_model(tmp_path), True, change_what_the_fused_layer_never_calls)
    assert path.name == "fast path" and "log-probabilities are off" in path.warnings[0]


def test_a_fast_path_that_disagrees_on_the_sharded_weights_is_not_used(tmp_path):
    def flip_logits(model):
        model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.flip(-1)))

    path = take_trial(save_tiny_model(tmp_path), prepare=flip_logits)
    assert path.decoder is None and "log-probabilities are off" in path.warnings[0]


def test_the_backward_pass_keeps_no_copy_of_gathered_weights(tmp_path):
    """Such copies would add up to most of the model."""
    policy = load_shard(open_model(str(save_tiny_model(tmp_path))), CPU, torch.float32)
    mlp, rows, kept = policy.model.model.layers[0].mlp, torch.randn(3, 64, requires_grad=True), set()
    gate_up = Projections(mlp.gate_proj, mlp.up_proj)

    def in_the_layer():
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: kept.add(saved.data_ptr()), lambda _: rows
        ):
            assert torch.equal(gate_up(rows), torch.cat([mlp.gate_proj(rows), mlp.up_proj(rows)], 1))
        assert kept == {tensor.data_ptr() for tensor in (rows, mlp.gate_proj.weight, mlp.up_proj.weight)}

    policy.model.model.layers[0].forward = in_the_layer
    policy.root(policy.model.model.layers[0])
