"""The distillation gradient, against plain rows and against the exact reverse KL."""

import dataclasses
import math
from array import array

import numpy as np
import pytest
import torch
from support.batches import OBJECTIVE, as_batch, distinct_tokens, make_learner, random_forest
from support.models import VOCAB_SIZE, save_tiny_model
from support.policies import CPU, GPU_FLOAT32, NATIVE_BACKENDS, plain_logprobs, with_adapter

from etude import ConfigError, RunError
from etude.config.train import TrainSettings
from etude.learner.batch import Example, MiniBatch, OptimizerSettings, TrainBatch, TrainStats, UpdateAborted
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.network import Network, PassContext
from etude.learner.teacher import LocalTeacher
from etude.model.token_masks import MaskRecorder
from etude.records import MASKS, TEACHER_LOGPROBS
from etude.runtime.model_process import loading
from etude.runtime.model_process.protocol import LoadRequest
from etude.trie import Trie, token_array

TEMPERATURE, COEF = OBJECTIVE.temperature, 0.5
OTHER_SHAPE = {"seed": 1, "hidden_size": 96, "num_hidden_layers": 3}


def with_teacher(learner, backend, on_tree=True, **shape):
    """Also returns a float32 copy of the teacher. Its passes are so small that a call is read in pieces."""
    policy, decoder, plain = backend.load("qwen3", **OTHER_SHAPE | shape)
    policy.model.requires_grad_(False)
    network = Network(policy, decoder if on_tree else None, PassContext(MicroBatchLimits(30, 30, 16)))
    return dataclasses.replace(learner, teacher=LocalTeacher(network, VOCAB_SIZE)), plain


def learn(learner, *batches, coef=COEF, **changes):
    """The statistics, and the gradient of each mini-batch. The weights stay as they are."""
    gradients = []

    def note_gradient(_):
        masters = learner.actor.policy.masters.values()
        gradients.append(torch.cat([master.grad.flatten().cpu() for master in masters]))
        learner.actor.optimizer.discard_gradients()
        return 1.0

    learner.actor.optimizer.step = note_gradient
    objective = dataclasses.replace(OBJECTIVE, teacher_coef=coef, **changes)
    return learner.learn(TrainBatch(list(batches), OptimizerSettings(1e-3, 1.0), objective)), gradients


def gradient_of(loss, model):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]
    )


def logprobs_of(model, examples, temperature=TEMPERATURE):
    return torch.cat([plain_logprobs(model, e.prompt_ids, e.completion_ids, temperature) for e in examples])


def reference(student, teacher, examples):
    """The gradient and the KL, from one plain row for each call."""
    logprobs = logprobs_of(student, examples)
    log_ratios = (logprobs - logprobs_of(teacher, examples)).detach()
    rewarded = torch.tensor([e.advantage for e in examples for _ in e.completion_ids])
    return gradient_of(-((rewarded - COEF * log_ratios) * logprobs).mean(), student), float(log_ratios.mean())


def assert_close(gradient, expected, tolerance=1e-4):
    assert (gradient - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    "backend", [*NATIVE_BACKENDS, pytest.param(GPU_FLOAT32, id="gpu-float32", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("case", ["alone", "with rewards", "lora", "plain teacher"])
def test_the_gradient_equals_plain_rows(backend, case):
    policy, decoder, student = backend.load(prepare=with_adapter if case == "lora" else lambda _: None)
    learner, teacher = with_teacher(make_learner(policy, decoder), backend, on_tree=case != "plain teacher")
    batches = [random_forest(student, seed, 5) for seed in (1, 2)]
    if case == "alone":
        batches = [[dataclasses.replace(e, advantage=0.0) for e in examples] for examples in batches]
    stats, gradients = learn(learner, *map(as_batch, batches), settings=TrainSettings(max_logprob_gap=0.2))
    for gradient, examples in zip(gradients, batches, strict=True):
        assert_close(gradient, reference(student, teacher, examples)[0], 2 * backend.gradient_tolerance)
    kl = reference(student, teacher, batches[0] + batches[1])[1]
    assert stats.teacher_kl == pytest.approx(kl, abs=backend.logprob_tolerance)


@pytest.mark.parametrize("is_served", [False, True], ids=["local", "served"])
@pytest.mark.parametrize(
    ("temperature", "allowed"), [(1.0, VOCAB_SIZE), (0.7, VOCAB_SIZE), (1.0, 40), (0.7, 40)]
)
def test_the_expected_gradient_is_that_of_the_exact_reverse_kl(is_served, temperature, allowed):
    """Every token that could be sampled is an example, weighted by its probability."""
    policy, decoder, student = CPU.load()
    learner, teacher = with_teacher(make_learner(policy, decoder), CPU)
    prompt = [5, 9, 7]
    ours, theirs = (model(torch.tensor([prompt])).logits[0, -1] for model in (student, teacher))
    logprobs, target = ((logits[:allowed] / temperature).log_softmax(0) for logits in (ours, theirs))
    kl = (logprobs.exp() * (logprobs - target.detach())).sum()

    (recorder := MaskRecorder()).add(
        np.packbits(np.arange(VOCAB_SIZE) < allowed, bitorder="little").tobytes()
    )
    masks = {MASKS: recorder.take()} if allowed < VOCAB_SIZE else {}
    served = [{TEACHER_LOGPROBS: array("f", [value]).tobytes()} for value in theirs.log_softmax(0).tolist()]
    examples = [
        Example(
            prompt, [token], 0.0, [value], [0], weight=math.exp(value), token_values=masks | served[token]
        )
        for token, value in enumerate(logprobs.tolist())
    ]
    learner = dataclasses.replace(learner, teacher=None) if is_served else learner
    _, [gradient] = learn(learner, MiniBatch(examples, 1), temperature=temperature)
    assert_close(gradient, gradient_of(COEF * kl, student))


def test_a_stale_token_is_weighted_and_compared_with_the_present_student():
    policy, decoder, student = CPU.load()
    learner, teacher = with_teacher(make_learner(policy, decoder), CPU)
    examples = random_forest(student, 1, 4)
    stale = [dataclasses.replace(e, logprobs=[value + math.log(2) for value in e.logprobs]) for e in examples]
    _, [gradient] = learn(learner, as_batch(stale), version=1)
    assert_close(gradient, reference(student, teacher, examples)[0] / 2)


def test_padding_that_the_teacher_lacks_is_the_least_likely_and_an_unscored_token_is_neutral():
    policy, decoder, _ = CPU.load()
    learner, _ = with_teacher(make_learner(policy, decoder), CPU, vocab_size=VOCAB_SIZE - 8)
    padding = Example([VOCAB_SIZE - 1, 3], [VOCAB_SIZE - 2], 0.0, [0.0], [-1])
    assert learn(learner, as_batch([padding]))[0].teacher_kl == 20

    unscored = dataclasses.replace(padding, token_values={TEACHER_LOGPROBS: array("f", [math.nan]).tobytes()})
    stats, [gradient] = learn(dataclasses.replace(learner, teacher=None), as_batch([unscored]))
    assert stats.teacher_kl == 0 and not gradient.any()


def test_a_teacher_with_less_padding_reads_a_conversation_with_0_in_its_place():
    policy, decoder, _ = CPU.load()
    learner, plain = with_teacher(make_learner(policy, decoder), CPU, vocab_size=VOCAB_SIZE - 8)

    def conversation(padding):
        prompts = Trie(token_array())
        turns = [([5, padding, 6], [7]), ([5, 0, 6], [8]), ([5, padding, 6, 7, padding], [9, 4])]
        return [Example(prompts.add(prompt), reply) for prompt, reply in turns]

    def score(examples):
        return learner.teacher.score(examples, TEMPERATURE, learner.process_group, TrainStats()).logprobs

    assert torch.allclose(score(conversation(VOCAB_SIZE - 1)), logprobs_of(plain, conversation(0)), atol=1e-4)
    assert not len(score([]))  # a rank may have no examples


def test_a_broken_teacher_stops_the_step_before_any_update():
    policy, decoder, student = CPU.load()
    learner, _ = with_teacher(make_learner(policy, decoder), CPU)
    learner.teacher.network.policy.model.lm_head.weight[3] = math.nan
    with pytest.raises(UpdateAborted, match=r"The teacher failed.*not numbers"):
        learn(learner, as_batch(random_forest(student, 1, 2)))
    assert not any(master.grad is not None and master.grad.any() for master in policy.masters.values())


def load(student, teacher, device="cpu", **fields):
    request = LoadRequest(str(student), device, None, True, teacher_path=str(teacher))
    return loading.load_parts(dataclasses.replace(request, **fields), lambda: None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_loaded_teacher_is_frozen_on_the_fast_path_and_agrees_with_its_own_pass(
    device, model_dir, tmp_path
):
    parts = load(model_dir, save_tiny_model(tmp_path, "qwen3", **OTHER_SHAPE), device, lora=(4, 8))
    network = parts.learner.teacher.network
    assert parts.info.warnings == [] and not any(p.requires_grad for p in network.policy.model.parameters())
    plain = CPU.load("qwen3", **OTHER_SHAPE)[2]
    examples = random_forest(plain, 1, 8)
    stats = learn(parts.learner, coef=None)[0]
    scores = parts.learner.teacher.score(examples, TEMPERATURE, parts.learner.process_group, stats)
    assert stats.tokens_computed == distinct_tokens(examples)
    assert (scores.logprobs.cpu() - logprobs_of(plain, examples)).abs().mean() < (
        0.08 if device == "cuda" else 1e-4
    )


def test_the_teachers_passes_are_sized_by_its_own_width(model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("etude.learner.micro_batch.free_memory", lambda _: 2**22)
    kept = []
    for width in (96, 960):
        teacher = load(
            model_dir, save_tiny_model(tmp_path / str(width), intermediate_size=width)
        ).learner.teacher
        kept.append(teacher.network._context.limits.tokens_kept)
    assert 1536 > kept[0] > 3 * kept[1]


def test_a_teacher_that_does_not_load_or_fit_is_named(model_dir, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"(?s)The teacher .* cannot be used.*Set teacher\.path"):
        load(model_dir, tmp_path)
    with pytest.raises(ConfigError, match=r"reads 64 tokens.*Set model\.max_context to 64 or less"):
        load(model_dir, save_tiny_model(tmp_path, max_position_embeddings=64))
    monkeypatch.setattr(loading, "free_memory", lambda _: 2**23)
    with pytest.raises(RunError, match=r"(?s)teacher 8\.\d MiB.*teacher\.url in place of teacher\.path"):
        load(model_dir, save_tiny_model(tmp_path, intermediate_size=5500))
