import dataclasses
import random

import pytest
import torch
from support.models import VOCAB_SIZE, tiny_model
from support.policies import (
    ALL_BACKENDS,
    ARCHITECTURES,
    CPU,
    GPU,
    INTERPRETED,
    NATIVE_BACKENDS,
    plain_logprobs,
)

from etude.errors import RunError
from etude.learner.batch import Example, Lesson, LessonRefused, LessonReport, MiniBatch, PolicyObjective
from etude.learner.learner import Learner
from etude.learner.objective import MiniBatchLoss
from etude.learner.optimizer import Optimizer
from etude.model.policy import place

OBJECTIVE = PolicyObjective(version=0, temperature=0.8, clip_low=0.2, clip_high=0.3, max_logprob_gap=0.1)


def random_forest(reference, seed, count, length=40):
    """Calls that share prompts, repeat each other, continue a conversation, or stand alone."""
    rng = random.Random(seed)

    def text(longest):
        return rng.choices(range(VOCAB_SIZE), k=rng.randint(1, longest))

    calls = [(text(length), text(12))]
    while len(calls) < count:
        prompt, reply = rng.choice(calls)
        options = [
            (prompt, text(12)),
            (prompt, reply),
            (prompt, reply[:2] + text(5)),
            (prompt + reply + text(length), text(12)),
            (prompt[: len(prompt) // 2] + text(length), text(12)),
            (text(length), text(12)),
        ]
        calls.append(rng.choice(options))
    with torch.no_grad():
        return [
            Example(
                p,
                r,
                rng.gauss(0, 1),
                plain_logprobs(reference, p, r, OBJECTIVE.temperature).tolist(),
                [0] * len(r),
            )
            for p, r in calls
        ]


def as_batch(examples):
    return MiniBatch(examples, sum(len(example.completion_ids) for example in examples))


def row_gradients(reference, batch):
    reference.zero_grad()
    for e in batch.examples:
        logprobs = plain_logprobs(reference, e.prompt_ids, e.completion_ids, OBJECTIVE.temperature)
        (-e.advantage * logprobs.sum() / batch.loss_tokens).backward()
    return {name: parameter.grad for name, parameter in reference.named_parameters()}


def accumulate(learner, policy, batch):
    report = LessonReport()
    loss = MiniBatchLoss(batch, OBJECTIVE, policy.device)
    learner.run(batch.examples, OBJECTIVE.temperature, loss.score, report)
    return report


def assert_gradients(policy, expected, backend):
    floor = 1e-2 * max(gradient.norm() for gradient in expected.values())  # a key bias has almost none
    for name, master in policy.masters.items():
        assert master.grad.dtype == torch.float32
        error = (master.grad.cpu() - expected[name]).norm() / max(expected[name].norm(), floor)
        assert error < backend.gradient_tolerance, name


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(("model_type", "shape"), ARCHITECTURES)
def test_tree_gradients_equal_one_row_for_each_call(backend, model_type, shape):
    policy, decoder, reference = backend.load(model_type, **shape)
    learner = Learner(policy, decoder, Optimizer(policy))
    for seed, count in [(1, 6)] if backend is INTERPRETED else [(seed, 40) for seed in range(4)]:
        batch = as_batch(random_forest(reference, seed, count))
        report = accumulate(learner, policy, batch)
        assert_gradients(policy, row_gradients(reference, batch), backend)
        assert report.tokens_computed < sum(len(e.prompt_ids + e.completion_ids) - 1 for e in batch.examples)
        learner.optimizer.discard_gradients()


@pytest.mark.gpu
def test_long_trees_at_a_real_head_shape():
    shape = {"head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.04}
    policy, decoder, reference = GPU.load("qwen3", vocab_size=9001, **shape)
    batch = as_batch(random_forest(reference, 0, 20, length=400))
    accumulate(Learner(policy, decoder, Optimizer(policy)), policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), GPU)


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
@pytest.mark.parametrize(("tokens", "tokens_kept"), [(1, 10**6), (90, 10**6), (300, 10**6), (300, 0)])
def test_the_gradient_ignores_micro_batches_chunks_and_recomputation(
    backend, tokens, tokens_kept, monkeypatch
):
    monkeypatch.setattr("etude.learner.budget._LOGITS_BYTES", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("etude.learner.attention._KEYS_KEPT", 100)
    policy, decoder, reference = backend.load("qwen3")
    learner = Learner(policy, decoder, Optimizer(policy), tokens)
    learner.budget.tokens_kept = tokens_kept
    batch = as_batch(random_forest(reference, 5, 20))
    accumulate(learner, policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), backend)


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "mamba"])
def test_the_plain_path_gives_the_same_gradient(model_type):
    reference = tiny_model(model_type)
    policy = place(tiny_model(model_type), torch.device("cpu"), torch.float32, trainable=True)
    batch = as_batch(random_forest(reference, 2, 4, length=10))
    accumulate(Learner(policy, None, Optimizer(policy)), policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), CPU)


def limit_memory(policy, tokens):
    """Fails in the last layer's backward pass, when other gradients have been added already."""

    def fail_if_large(_, gradients):
        if gradients[0].shape[1] > tokens:
            raise torch.OutOfMemoryError

    policy.model.model.layers[-1].mlp.register_full_backward_pre_hook(fail_if_large)


def test_running_out_of_memory_halves_the_pass_and_keeps_the_gradient():
    policy, decoder, reference = CPU.load()
    limit_memory(policy, 200)
    batch = as_batch(random_forest(reference, 0, 40))
    report = accumulate(Learner(policy, decoder, Optimizer(policy)), policy, batch)
    assert "Out of memory" in report.warnings[0]
    assert_gradients(policy, row_gradients(reference, batch), CPU)


def test_a_call_that_never_fits_is_an_error():
    policy, decoder, reference = CPU.load()
    limit_memory(policy, 3)
    with pytest.raises(RunError, match="Out of memory while learning from one call"):
        accumulate(
            Learner(policy, decoder, Optimizer(policy)), policy, as_batch(random_forest(reference, 0, 9))
        )


def test_several_updates_equal_plain_adamw_on_the_clipped_loss():
    policy, decoder, reference = CPU.load()
    batches = [as_batch(random_forest(reference, seed, 8)) for seed in range(3)]
    report = Learner(policy, decoder, Optimizer(policy)).learn(Lesson(batches, 3e-3, 0.5, OBJECTIVE))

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

    learner = Learner(policy, decoder, Optimizer(policy))
    batch = as_batch([fresh, aged(halved, 0.5), aged(far_off, 6.0)])
    assert learner.learn(Lesson([batch], 1e-3, 1.0, OBJECTIVE), update=False).logprob_gap < 1e-5
    accumulate(learner, policy, batch)
    weighted = [fresh, dataclasses.replace(halved, advantage=halved.advantage / 2)]
    assert_gradients(policy, row_gradients(reference, MiniBatch(weighted, batch.loss_tokens)), CPU)


def test_a_gap_or_a_broken_gradient_leaves_the_weights_alone():
    policy, decoder, reference = CPU.load()
    learner = Learner(policy, decoder, Optimizer(policy))
    (example,) = random_forest(reference, 0, 1)
    off = dataclasses.replace(example, logprobs=[logprob - 2 for logprob in example.logprobs])
    with pytest.raises(LessonRefused, match="differ by 2 "):
        learner.learn(Lesson([as_batch([off])], 1e-3, 1.0, OBJECTIVE))
    broken = dataclasses.replace(example, advantage=float("inf"))
    report = learner.learn(Lesson([as_batch([broken])], 1e-3, 1.0, OBJECTIVE))
    assert report.updates == 0
    assert "not finite" in report.warnings[0]
    assert all(torch.equal(policy.masters[name], value) for name, value in reference.named_parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_updates_too_small_for_bfloat16_add_up_in_the_masters(device):
    policy = place(tiny_model(), torch.device(device), torch.bfloat16, trainable=True)
    optimizer = Optimizer(policy)
    weight = policy.model.model.norm.weight
    before = weight.detach().clone()
    for step in range(40):
        weight.sum().backward()
        optimizer.step(lr=5e-4, max_norm=100)
        if step == 0:
            assert (weight == before).float().mean() > 0.7
    assert (before - weight).tolist() == pytest.approx([0.02] * len(weight), abs=0.008)
