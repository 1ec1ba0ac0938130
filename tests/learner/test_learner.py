import dataclasses

import pytest
import torch
from support.batches import (
    OBJECTIVE,
    accumulate,
    as_batch,
    assert_gradients,
    make_learner,
    random_forest,
    row_gradients,
)
from support.models import PLAIN_SHAPES, tiny_model
from support.policies import (
    ALL_BACKENDS,
    ARCHITECTURES,
    CPU,
    GPU,
    GPU_FLOAT32,
    INTERPRETED,
    NATIVE_BACKENDS,
    plain_logprobs,
)

from etude.errors import RunError
from etude.learner.batch import Example, MiniBatch, OptimizerSettings, TrainBatch, UpdateAborted
from etude.learner.micro_batch import MicroBatchLimits, choose_micro_batch_limits
from etude.learner.optimizer import Optimizer
from etude.learner.process_group import ProcessGroup
from etude.model.policy import place


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(("model_type", "shape"), ARCHITECTURES)
def test_tree_gradients_equal_one_row_for_each_call(backend, model_type, shape):
    policy, decoder, reference = backend.load(model_type, **shape)
    learner = make_learner(policy, decoder)
    for seed, count in [(1, 6)] if backend is INTERPRETED else [(seed, 40) for seed in range(4)]:
        batch = as_batch(random_forest(reference, seed, count))
        report = accumulate(learner, policy, batch)
        assert_gradients(policy, row_gradients(reference, batch), backend)
        assert report.tokens_computed < sum(len(e.prompt_ids + e.completion_ids) - 1 for e in batch.examples)
        learner.actor.optimizer.discard_gradients()


@pytest.mark.parametrize("backend", [INTERPRETED, pytest.param(GPU_FLOAT32, marks=pytest.mark.gpu)])
def test_keys_that_a_wide_tree_shares_are_split_among_programs(backend):
    policy, decoder, reference = backend.load(num_hidden_layers=1, num_attention_heads=2)
    calls = [Example([1, 2, 3] + [branch] * 36, [5], 1.0, [0.0], [0]) for branch in range(9)]
    accumulate(make_learner(policy, decoder), policy, as_batch(calls))
    assert_gradients(policy, row_gradients(reference, as_batch(calls)), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("limits", [None, MicroBatchLimits(500, 500)], ids=["whole", "pieces"])
def test_long_trees_at_a_real_head_shape(limits):
    shape = {"head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.04}
    policy, decoder, reference = GPU.load("qwen3", vocab_size=9001, **shape)
    batch = as_batch(random_forest(reference, 0, 20, length=400))
    accumulate(make_learner(policy, decoder, limits), policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), GPU)


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
@pytest.mark.parametrize(("tokens", "tokens_kept"), [(7, 10**6), (90, 10**6), (300, 10**6), (300, 30)])
def test_the_gradient_ignores_micro_batches_chunks_and_pieces(backend, tokens, tokens_kept, monkeypatch):
    monkeypatch.setattr("etude.learner.micro_batch._LOGITS_BYTES", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("etude.learner.mixer._KEYS_KEPT", 100)
    policy, decoder, reference = backend.load("qwen3")
    limits = dataclasses.replace(
        choose_micro_batch_limits(policy.model, decoder, tokens), tokens_kept=tokens_kept
    )
    learner = make_learner(policy, decoder, limits)
    batch = as_batch(random_forest(reference, 5, 20))
    accumulate(learner, policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), backend)


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "mamba", "bloom", "lfm2"])
@pytest.mark.parametrize(
    "limits", [MicroBatchLimits(1), MicroBatchLimits(90, logit_cost=2), MicroBatchLimits(999, 0)]
)
def test_the_plain_path_gives_the_same_gradient_in_any_micro_batches(model_type, limits):
    shape = PLAIN_SHAPES.get(model_type, {})
    reference = tiny_model(model_type, **shape)
    policy = place(tiny_model(model_type, **shape), torch.device("cpu"), torch.float32, trainable=True)
    batch, passes = as_batch(random_forest(reference, 2, 6, length=10)), []
    policy.model.register_forward_pre_hook(lambda *_: passes.append(1))
    accumulate(make_learner(policy, None, limits), policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), CPU)
    assert len(passes) in {1: [6], 90: [2, 3, 4], 999: [1]}[limits.tokens]


def limit_memory(policy, tokens):
    """Fails in the last layer's backward pass, when other gradients have been added already."""

    def fail_if_large(_, gradients):
        if gradients[0].shape[1] > tokens:
            raise torch.OutOfMemoryError

    policy.model.model.layers[-1].mlp.register_full_backward_pre_hook(fail_if_large)


@pytest.mark.parametrize(("room", "in_pieces"), [(200, False), (60, True)])
def test_running_out_of_memory_halves_the_pass_and_keeps_the_gradient(room, in_pieces):
    policy, decoder, reference = CPU.load()
    limit_memory(policy, room)
    batch = as_batch(random_forest(reference, 0, 40))
    assert any(len(example.prompt_ids) > room for example in batch.examples) == in_pieces
    report = accumulate(make_learner(policy, decoder), policy, batch)
    assert "Out of memory" in report.warnings[0]
    assert_gradients(policy, row_gradients(reference, batch), CPU)


def test_a_call_that_never_fits_is_an_error():
    policy, decoder, reference = CPU.load()
    limit_memory(policy, 3)
    with pytest.raises(RunError, match="Out of memory while learning from one call"):
        accumulate(make_learner(policy, decoder), policy, as_batch(random_forest(reference, 0, 9)))


def test_several_updates_equal_plain_adamw_on_the_clipped_loss():
    policy, decoder, reference = CPU.load()
    batches = [as_batch(random_forest(reference, seed, 8)) for seed in range(3)]
    report = make_learner(policy, decoder).learn(TrainBatch(batches, OptimizerSettings(3e-3, 0.5), OBJECTIVE))

    adam = torch.optim.AdamW(reference.parameters(), 3e-3, weight_decay=0)
    for batch in batches:
        for e in batch.examples:
            new = plain_logprobs(reference, e.prompt_ids, e.completion_ids, OBJECTIVE.temperature)
            ratio = (new - torch.tensor(e.logprobs)).exp()
            gain = torch.minimum(ratio * e.advantage, ratio.clamp(0.8, 1.3) * e.advantage)
            (-gain.sum() / batch.loss_tokens).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        adam.step()
        adam.zero_grad()
    assert report.updates == 3
    assert report.clip_fraction > 0.05
    assert report.logprob_gap < 1e-5
    for name, parameter in reference.named_parameters():
        assert (policy.masters[name] - parameter).abs().mean() < 1e-6


def test_stale_tokens_are_weighted_and_left_out_of_the_gap():
    policy, decoder, reference = CPU.load()
    fresh, halved, far_off = random_forest(reference, 3, 3)

    def aged(example, likelier_by):
        logprobs = (torch.tensor(example.logprobs) - torch.tensor(likelier_by).log()).tolist()
        return dataclasses.replace(example, logprobs=logprobs, versions=[-1] * len(logprobs))

    learner = make_learner(policy, decoder)
    batch = as_batch([fresh, aged(halved, 0.5), aged(far_off, 6.0)])
    assert (
        learner.learn(TrainBatch([batch], OptimizerSettings(1e-3, 1.0), OBJECTIVE), update=False).logprob_gap
        < 1e-5
    )
    accumulate(learner, policy, batch)
    weighted = [fresh, dataclasses.replace(halved, advantage=halved.advantage / 2)]
    assert_gradients(policy, row_gradients(reference, MiniBatch(weighted, batch.loss_tokens)), CPU)


def test_a_gap_or_a_broken_gradient_leaves_the_weights_alone():
    policy, decoder, reference = CPU.load()
    learner = make_learner(policy, decoder)
    (example,) = random_forest(reference, 0, 1)
    off = dataclasses.replace(example, logprobs=[logprob - 2 for logprob in example.logprobs])
    with pytest.raises(UpdateAborted, match="differ by 2 "):
        learner.learn(TrainBatch([as_batch([off])], OptimizerSettings(1e-3, 1.0), OBJECTIVE))
    broken = dataclasses.replace(example, advantage=float("inf"))
    report = learner.learn(TrainBatch([as_batch([broken])], OptimizerSettings(1e-3, 1.0), OBJECTIVE))
    assert report.updates == 0
    assert "not finite" in report.warnings[0]
    assert all(torch.equal(policy.masters[name], value) for name, value in reference.named_parameters())


def test_one_call_far_off_stops_the_step_though_the_mean_hides_it():
    policy, decoder, reference = CPU.load()
    examples = random_forest(reference, 0, 60)
    reply = list(range(1, 65))
    logprobs = plain_logprobs(reference, [1], reply, OBJECTIVE.temperature) - 0.37
    examples.append(Example([1], reply, 1.0, logprobs.tolist(), [0] * 64))
    batch = TrainBatch([as_batch(examples)], OptimizerSettings(1e-3, 1.0), OBJECTIVE)
    stats = make_learner(policy, decoder).learn(batch, update=False)
    assert stats.logprob_gap == pytest.approx(0.37 * 64 / batch.mini_batches[0].loss_tokens, abs=1e-4)
    assert stats.logprob_gap < 0.1
    assert (stats.logprob_gap_worst, stats.calls_past_gap) == (pytest.approx(0.37, abs=1e-4), 1)
    with pytest.raises(UpdateAborted, match=r"by 0\.37 in the worst call"):
        make_learner(policy, decoder).learn(batch)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_updates_too_small_for_bfloat16_add_up_in_the_masters(device):
    policy = place(tiny_model(), torch.device(device), torch.bfloat16, trainable=True)
    optimizer = Optimizer(policy, ProcessGroup())
    weight = policy.model.model.norm.weight
    before = weight.detach().clone()
    for step in range(40):
        weight.sum().backward()
        optimizer.step(OptimizerSettings(5e-4, 100))
        if step == 0:
            assert (weight == before).float().mean() > 0.7
    assert (before - weight).tolist() == pytest.approx([0.02] * len(weight), abs=0.008)
