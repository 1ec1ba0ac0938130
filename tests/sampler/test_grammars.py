"""Sampling under a grammar, and learning from the same distribution, against plain transformers."""

import dataclasses
import random
import re
import zlib

import pytest
import torch
from llguidance import LLMatcher, LLTokenizer
from support.batches import OBJECTIVE, accumulate, as_batch, assert_gradients, make_learner
from support.models import END_ID, VOCAB_SIZE, tiny_model, tiny_tokenizer
from support.policies import ALL_BACKENDS, CPU, INTERPRETED, NATIVE_BACKENDS, run_requests
from support.sampling import make_sampler, pad_little
from transformers import generation

from etude.learner.batch import Example, TrainStats
from etude.learner.heads import LogprobHead
from etude.model.token_masks import MaskRecorder, read_masks
from etude.records import MASKS
from etude.sampler.embedded.plain import PlainSampler
from etude.sampler.protocol import Filters, Grammar, SampleRequest, Vocabulary

TOKENIZER = tiny_tokenizer()
VOCABULARY = Vocabulary(TOKENIZER.backend_tokenizer.to_str(), len(TOKENIZER))
PATTERNS = ["[a-d]{2,5}=[0-9]", "(yes|no) sir", "[ab]+c", None]


def request_for(pattern, seed, max_tokens=8, **fields):
    grammar = Grammar(f"start: /{pattern}/", VOCABULARY) if pattern else None
    return SampleRequest([5, 6, 7], max_tokens, OBJECTIVE.temperature, 1000 * seed, grammar=grammar, **fields)


def masked_logprobs(model, request, ids):
    """From a matcher of its own, and one plain forward pass."""
    logits = model(input_ids=torch.tensor([request.prompt_ids + ids[:-1]])).logits[0, -len(ids) :]
    allowed = torch.ones_like(logits, dtype=torch.bool)
    if request.grammar:
        matcher = LLMatcher(LLTokenizer(VOCABULARY.tokenizer_json, eos_token=END_ID), request.grammar.lark)
        for row, token in zip(allowed, ids, strict=True):
            row[:] = torch.tensor(list(matcher.compute_logit_bias().ljust(VOCAB_SIZE, b"\0"))) > 0
            assert matcher.consume_token(token)
    return (
        (logits / request.temperature).masked_fill(~allowed, -torch.inf).log_softmax(1)[range(len(ids)), ids]
    )


def as_example(request, reply, advantage):
    return Example(
        request.prompt_ids,
        reply.ids,
        advantage,
        reply.logprobs,
        reply.versions,
        token_values=reply.token_values,
    )


def check_sampler_and_learner(backend, policy, decoder, reference, sampler):
    """One prompt under several grammars and none, so that a shared token is trained under several masks."""
    count, length = (4, 3) if backend == INTERPRETED else (12, 8)  # which is slow
    requests = [request_for(PATTERNS[seed % 4], seed, length) for seed in range(count)]
    replies = run_requests(sampler, requests)
    examples = [as_example(*pair, n % 3 - 0.7) for n, pair in enumerate(zip(requests, replies, strict=True))]
    batch = as_batch(examples)
    for seed, (request, reply, example) in enumerate(zip(requests, replies, examples, strict=True)):
        if (pattern := PATTERNS[seed % 4]) and reply.finish_reason == "stop":
            assert re.fullmatch(pattern, TOKENIZER.decode(reply.ids[:-1]))
        expected = masked_logprobs(reference, request, reply.ids)
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=backend.logprob_tolerance)
        (-example.advantage * expected.sum() / batch.loss_tokens).backward()
    assert length < 8 or {reply.finish_reason for reply in replies[1::4]} == {"stop"}
    learner = make_learner(policy, decoder)
    learned = learner.actor.read(examples, LogprobHead(OBJECTIVE.temperature), TrainStats())
    sampled = [value for reply in replies for value in reply.logprobs]
    assert learned.tolist() == pytest.approx(sampled, abs=backend.logprob_tolerance)
    accumulate(learner, policy, batch)
    assert_gradients(policy, {name: p.grad for name, p in reference.named_parameters()}, backend)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_the_sampler_and_the_learner_have_the_masked_distribution(backend, monkeypatch):
    policy, decoder, reference = backend.load()
    pad_little(monkeypatch, backend, rows=5)
    check_sampler_and_learner(backend, policy, decoder, reference, make_sampler(decoder))


def test_so_does_the_plain_path():
    policy, _, reference = CPU.load()
    sampler = PlainSampler(policy.model, [END_ID], 2048, can_pad=True)
    check_sampler_and_learner(CPU, policy, None, reference, sampler)


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
def test_forced_tokens_are_certain_and_carry_no_gradient(backend):
    policy, decoder, _ = backend.load()
    request = request_for("abcd x", 0)
    [reply] = run_requests(make_sampler(decoder), [request])
    assert (reply.ids, reply.logprobs) == ([*TOKENIZER.encode("abcd x"), END_ID], [0.0] * 5)
    accumulate(make_learner(policy, decoder), policy, as_batch([as_example(request, reply, 1.0)]))
    assert max(float(master.grad.abs().max()) for master in policy.masters.values()) < 1e-6


def test_a_grammar_changes_no_other_reply_and_survives_preemption_and_streaming():
    _, decoder, _ = CPU.load()
    requests = [request_for(PATTERNS[2 + seed % 2], seed, max_tokens=24) for seed in range(8)]
    alone = [run_requests(make_sampler(decoder), [request])[0] for request in requests]
    crowded = make_sampler(decoder, tokens=48)
    for index, request in enumerate(requests):
        crowded.add(index, dataclasses.replace(request, stream=True))
    ids, records = [[] for _ in requests], [b""] * len(requests)
    while crowded.busy:
        for index, piece in crowded.step():
            ids[index] += piece.ids
            records[index] += piece.token_values.get(MASKS, b"")
    assert ids == [reply.ids for reply in alone]
    assert records == [reply.token_values.get(MASKS, b"") for reply in alone]


def test_a_broken_grammar_ends_only_its_own_request():
    _, decoder, _ = CPU.load()
    broken, whole = run_requests(make_sampler(decoder), [request_for("(", 0), request_for("a", 1)])
    assert broken.grammar_error and not broken.ids
    assert (whole.grammar_error, whole.finish_reason) == ("", "stop")


def test_a_record_holds_each_distinct_mask_once():
    rng = random.Random(0)
    distinct = [rng.randbytes(500) for _ in range(3)]
    masks, recorder, record = rng.choices(distinct, k=50), MaskRecorder(), b""
    for mask in masks:
        recorder.add(mask)
        record += recorder.take()

    assert [zlib.decompress(mask) for mask in read_masks(record)] == masks
    assert len(record) < 4 * 500


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
def test_filters_and_the_likeliest_tokens_are_those_of_transformers(backend):
    _, decoder, reference = backend.load()
    filters = Filters(top_p=0.8, top_k=40, min_p=0.1, repetition_penalty=1.5)
    processors = generation.LogitsProcessorList(
        [
            generation.RepetitionPenaltyLogitsProcessor(1.5),
            generation.TemperatureLogitsWarper(OBJECTIVE.temperature),
            generation.TopKLogitsWarper(40),
            generation.TopPLogitsWarper(0.8),
            generation.MinPLogitsWarper(0.1),
        ]
    )
    request = request_for(None, 3, max_tokens=5, filters=filters, top_logprobs=3)
    [reply] = run_requests(make_sampler(decoder), [request])
    for count, (logprob, likeliest) in enumerate(zip(reply.logprobs, reply.top_logprobs, strict=True)):
        ids = torch.tensor([request.prompt_ids + reply.ids[:count]])
        expected = processors(ids, reference(input_ids=ids).logits[:, -1].detach()).log_softmax(1)[0]
        close = {"abs": 2 * backend.logprob_tolerance}  # rounding can move a token across the cut
        assert list(likeliest.values()) == pytest.approx(expected.topk(3).values.tolist(), **close)
        if backend.dtype == torch.float32:
            assert list(likeliest) == expected.topk(3).indices.tolist()
            assert logprob == pytest.approx(float(expected[reply.ids[count]]), **close)


def test_frequency_and_presence_penalties_count_the_replys_own_tokens():
    model = tiny_model()
    filters = Filters(frequency_penalty=-1.5, presence_penalty=-2.0)
    request = SampleRequest([5, 6, 7], 4, 0.0, 0, filters=filters)
    [reply] = run_requests(PlainSampler(model, [END_ID], 2048, can_pad=True), [request])
    [token] = set(reply.ids)
    logits = model(input_ids=torch.tensor([[5, 6, 7, token, token]])).logits[0, -1].detach()
    logits[token] += 2 * 1.5 + 2.0
    assert reply.logprobs[2] == pytest.approx(float(logits.log_softmax(0)[token]), abs=1e-4)
