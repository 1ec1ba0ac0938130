"""Speculation against sampling without it, and against the model's own forward pass."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from support.families import MIXTURES, save_tiny_family
from support.models import PLAIN_SHAPES, VOCAB_SIZE, save_tiny_model
from support.policies import (
    ALL_BACKENDS,
    CPU,
    GPU,
    GPU_FLOAT32,
    INTERPRETED,
    NATIVE_BACKENDS,
    each_family,
    run_requests,
)
from support.sampling import assert_matches_plain, make_sampler, pad_little, related_requests

from etude.errors import ConfigError
from etude.records import ROUTING
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.sampler.embedded.base import Sequence
from etude.sampler.embedded.drafter import CONTEXT, Drafter, group_key
from etude.sampler.embedded.drafts import Drafts
from etude.sampler.embedded.widths import WIDTHS, WidthChooser
from etude.sampler.protocol import Filters, SampleRequest


def sample_twice(sampler, requests):
    """The second time, many drafts are right, because they come from the first replies. Not all are."""
    run_requests(sampler, requests)
    requests = [replace(one, max_tokens=one.max_tokens + 5) for one in requests]
    before = sampler.drafts_accepted
    replies = run_requests(sampler, requests)
    assert sampler.drafts_accepted - before > sum(len(reply.ids) for reply in replies) / 10
    return requests, replies


def assert_same_samples(decoder, requests, replies, backend):
    expected = run_requests(make_sampler(decoder), requests)
    same = [ours.ids == theirs.ids for ours, theirs in zip(replies, expected, strict=True)]
    if backend.dtype == torch.float32:
        assert all(same) if backend.device == "cpu" else sum(same) >= len(same) - 1
    else:  # rounding tips a near tie now and then, and the reply goes another way from there
        assert sum(same) >= len(same) / 3


@pytest.mark.parametrize("width", [2, 4, 8])
@pytest.mark.parametrize(
    "backend", [*NATIVE_BACKENDS, pytest.param(GPU_FLOAT32, id="gpu-float32", marks=pytest.mark.gpu)]
)
def test_no_sample_changes(backend, width):
    _, decoder, reference = backend.load("qwen3")
    sampler = make_sampler(decoder, widths=(width,))
    requests, replies = sample_twice(sampler, related_requests(width, 30, max_tokens=40))
    assert_matches_plain(reference, requests, replies, backend)
    assert_same_samples(decoder, requests, replies, backend)
    assert sampler.uses_graphs == backend.kernels


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
def test_the_width_may_change_at_any_time(backend):
    _, decoder, reference = backend.load()
    sampler, widths = make_sampler(decoder, widths=WIDTHS["auto"]), itertools.cycle([1, 4, 1, 1, 8, 2])
    sampler.chooser.choose = lambda *_: next(widths)
    requests, replies = sample_twice(sampler, related_requests(6, 12, max_tokens=60))
    assert_matches_plain(reference, requests, replies, backend)
    assert_same_samples(decoder, requests, replies, backend)


def test_no_sample_changes_on_the_kernels(monkeypatch):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    _, decoder, reference = INTERPRETED.load("mistral", **shape)
    pad_little(monkeypatch, INTERPRETED, rows=3)
    requests = [SampleRequest(list(range(1, 14)), 7, 1.0, 0), SampleRequest([1, 2, 3], 2, 0, 9)]
    expected = run_requests(make_sampler(decoder), requests)
    sampler = make_sampler(decoder, widths=(4,))
    sampler._drafter.keep_reply(replied(requests[0].prompt_ids, [*expected[0].ids[:3], 99], ""))
    replies = run_requests(sampler, requests)
    assert [reply.ids for reply in replies] == [reply.ids for reply in expected]
    assert_matches_plain(reference, requests, replies, INTERPRETED)
    assert sampler.drafts_accepted == 2


@pytest.mark.parametrize("backend", [INTERPRETED, pytest.param(GPU_FLOAT32, marks=pytest.mark.gpu)])
def test_passes_left_running_change_no_sample_whatever_happens_meanwhile(backend, monkeypatch):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    _, decoder, reference = backend.load("mistral", **shape)
    pad_little(monkeypatch, backend, rows=2)
    requests = [SampleRequest([1, 2, 3], 56, 1.0, 0), SampleRequest([4] * 14, 9, 1.0, 1 << 32)]
    expected = run_requests(make_sampler(decoder, end_ids=()), requests)
    sampler, widths = make_sampler(decoder, end_ids=(), widths=WIDTHS["auto"]), iter([4, 4, 2, 2, 1])
    sampler.chooser.choose = lambda *_: next(widths, 2)
    flawed = [99 if place % 9 == 8 else token for place, token in enumerate(expected[0].ids)]
    sampler._drafter.keep_reply(replied(requests[0].prompt_ids, flawed, ""))
    sampler.add(0, requests[0])
    events = [lambda: sampler.add(1, requests[1]), list, list, list, sampler.clear_cache]
    replies = {}
    while sampler.busy:
        replies.update(sampler.step())
        if events and any(one.ahead_with_drafts for one in sampler.scheduler.running):
            events.pop(0)()
    assert not events
    assert [replies[0].ids, replies[1].ids] == [reply.ids for reply in expected]
    assert_matches_plain(reference, requests, [replies[0], replies[1]], backend)
    assert sampler.drafts_accepted > 10


@each_family(["gemma4", "gpt_oss", "gpt2", "qwen3_moe"], interpreted=())
def test_windows_sinks_and_routing_hold_under_preemption(backend, family):
    _, decoder, reference = backend.load(family)
    sampler = make_sampler(decoder, tokens=176, prefill_tokens=37, widths=(4,))
    requests = [replace(request, max_tokens=30) for request in related_requests(1, 12)]
    requests, replies = sample_twice(sampler, requests)
    if family in MIXTURES and backend.dtype == torch.bfloat16:  # a near tie may take another expert
        backend = replace(backend, logprob_tolerance=0.5)
    assert_matches_plain(reference, requests, replies, backend)
    assert sampler.scheduler.preemptions > 0
    if backend is CPU:
        expected = run_requests(make_sampler(decoder), requests)
        assert [(one.ids, one.token_values.get(ROUTING)) for one in replies] == [
            (one.ids, one.token_values.get(ROUTING)) for one in expected
        ]


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "head_dim"), [(16, 8, 128), (9, 3, 64), (32, 32, 64)])
def test_long_prompts_and_many_rows_at_real_head_shapes(heads, key_heads, head_dim):
    shape = {"head_dim": head_dim, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    _, decoder, reference = GPU.load("qwen3", initializer_range=0.04, **shape)
    sampler = make_sampler(decoder, tokens=2**17, prefill_tokens=4096, widths=WIDTHS[True])
    requests, replies = sample_twice(sampler, related_requests(1, 150, longest=600, max_tokens=50))
    assert_matches_plain(reference, requests, replies, GPU)
    assert sampler.uses_graphs


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
def test_a_later_turn_finds_only_accepted_tokens_in_the_cache(backend):
    _, decoder, reference = backend.load()
    sampler = make_sampler(decoder, widths=(8,))
    requests, replies = sample_twice(sampler, related_requests(4, 8, max_tokens=60))
    later = [
        replace(request, prompt_ids=[*request.prompt_ids, *reply.ids, 5])
        for request, reply in zip(requests, replies, strict=True)
    ]
    before = sampler.tokens_prefilled
    assert_matches_plain(reference, later, run_requests(sampler, later), backend)
    assert sampler.tokens_prefilled - before <= len(later) * (sampler.scheduler.limits.page_size + 1)


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
def test_a_reply_may_fill_a_table_of_positions(backend):
    _, decoder, reference = backend.load("gpt2")
    requests = [SampleRequest([5, 6, 7] * 680, 8, 1.0, 0)]
    assert_matches_plain(
        reference, requests, run_requests(make_sampler(decoder, widths=(8,)), requests), backend
    )


def test_passes_are_counted_up_to_an_end_token_among_the_drafts():
    sampler = make_sampler(CPU.load()[1], end_ids=(), widths=(4,))
    request = SampleRequest(list(range(1, 20)), 12, 1.0, 3)
    (whole,) = run_requests(sampler, [request])
    assert (sampler.tokens_decoded, sampler.drafts_accepted) == (11, 0)
    sampler.add(0, replace(request, end_ids=(whole.ids[6],), stream=True))
    pieces = [piece for _ in range(3) for _, piece in sampler.step()]
    assert [piece.ids for piece in pieces] == [whole.ids[:1], whole.ids[1:5], whole.ids[5:7]]
    assert pieces[-1].finish_reason == "stop"
    assert (sampler.tokens_decoded, sampler.drafts_accepted) == (11 + 6, 3 + 1)


def test_a_call_that_needs_its_logits_is_sampled_as_without_speculation():
    _, decoder, _ = CPU.load()
    requests = [replace(request, max_tokens=20) for request in related_requests(5, 4)]
    requests[0] = replace(requests[0], max_tokens=2, filters=Filters(top_k=3), top_logprobs=2)
    requests, replies = sample_twice(make_sampler(decoder, widths=(4,)), requests)
    assert_same_samples(decoder, requests, replies, CPU)
    assert len(replies[0].top_logprobs) == len(replies[0].ids)


def replied(prompt, reply, group):
    sequence = Sequence(0, SampleRequest(prompt, 99, 1.0, 0, affinity=group))
    sequence.tokens += reply
    return sequence


def test_a_draft_follows_the_longest_suffix_in_its_group_or_in_any_reply():
    drafter = Drafter(torch.device("cpu"))
    drafter.keep_reply(replied([40, 41], [1, 2, 3, 50, 9, 60], "earlier"))
    drafter.record([replied([7, 3, 51, 9, 61], [], "ours"), replied([30, 31], [], "theirs")])

    def guess(*text, group="ours"):
        context = torch.tensor([[99] * (CONTEXT - len(text)) + list(text)])
        return int(drafter.guess(context, torch.tensor([group_key(replied([1], [], group))])))

    assert guess(3) == 51
    assert guess(2, 3) == 50
    assert guess(3, group="theirs") == 50
    assert guess(41) == 1
    assert (guess(30, group="theirs"), guess(30)) == (31, 0)


def test_measuring_acceptance_does_not_see_the_tokens_that_it_guesses():
    drafter = Drafter(torch.device("cpu"))
    assert drafter.measure_acceptance([replied([1, 2, 3], [4, 5, 6, 7], "a")], 16) == (0, 4)
    assert drafter.measure_acceptance([replied([1, 2, 3], [9, 1, 2, 3, 8], "b")], 4) == (2, 4)


@pytest.mark.parametrize("backend", [one for one in ALL_BACKENDS if one.values[0].kernels])
def test_the_kernel_proposes_what_torch_does(backend):
    backend.load()  # skips where the kernels cannot run
    rng, drafter = random.Random(0), Drafter(torch.device(backend.device))
    words = [1, 2, 3, VOCAB_SIZE, 262143]
    sequences = [replied(rng.choices(words, k=n), rng.choices(words, k=40), str(n % 2)) for n in (1, 5, 60)]
    for sequence in sequences:
        sequence.computed = len(sequence.tokens) - 1
    drafter.record(sequences)
    proposed = []
    for use_kernel in (False, True):
        drafts = Drafts(drafter, 105, use_kernel)
        drafts.load(sequences, torch.arange(2 * 3 * 8).view(2, -1).numpy(), 8)
        ids = drafts.propose(3, 8).ids
        drawn = torch.where(torch.arange(24, device=ids.device) % 7 == 3, 2, ids.roll(-1))
        drafts.accept(ids, drawn, drawn.float(), 8)
        proposed.append([part.tolist() for part in (ids, *drafts.propose(3, 8))])
    assert proposed[0] == proposed[1]
    assert len(set(proposed[0][1])) == len(words)


def widths_chosen(chooser, acceptance, cost, batch_size=8, times=300):
    chosen = []
    for _ in range(times):
        chosen.append(width := chooser.choose(batch_size, 1024 // batch_size))
        capture_s = 50 * ((batch_size, width) not in chooser._timings)
        chooser.note_cost(batch_size, width, cost(width) + capture_s)
        if chooser.needs_measurement(width) or width > 1:
            chooser.note_guesses(round(1000 * acceptance), 1000)
    return chosen


@pytest.mark.parametrize(
    ("setting", "acceptance", "cost_of_a_row", "batch_size", "best"),
    [
        ("auto", 0.7, 0.01, 8, 8),
        ("auto", 0.7, 0.01, 256, 4),  # no more rows fit
        ("auto", 0.6, 0.15, 8, 4),
        ("auto", 0.6, 1.0, 8, 1),
        (True, 0.6, 1.0, 8, 2),
        (True, 0.0, 0.01, 8, 2),
    ],
)
def test_the_width_is_the_one_that_pays_best(setting, acceptance, cost_of_a_row, batch_size, best):
    chooser = WidthChooser(WIDTHS[setting])
    chosen = widths_chosen(chooser, acceptance, lambda width: 1 + cost_of_a_row * (width - 1), batch_size)
    assert chosen.count(best) >= 0.9 * len(chosen)


def test_a_smaller_batch_starts_from_the_width_of_a_larger_one():
    chooser = WidthChooser(WIDTHS["auto"])
    assert widths_chosen(chooser, 0.6, lambda width: 1 + 0.15 * (width - 1), 64, times=20)[-1] == 4
    assert widths_chosen(chooser, 0.6, lambda width: 1, 8, times=6) == [4, 4, 8, 8, 8, 8]
    assert widths_chosen(chooser, 0.0, lambda width: 1, 16, times=6)[-1] == 1


def test_auto_never_tries_hopeless_drafts_and_notices_when_things_change():
    chooser = WidthChooser(WIDTHS["auto"])
    assert set(widths_chosen(chooser, 0.05, lambda width: 1)) == {1}
    assert sum(chooser.needs_measurement(1) for _ in range(320)) == 10
    assert widths_chosen(chooser, 0.7, lambda width: width)[-20:].count(1) >= 17
    assert widths_chosen(chooser, 0.7, lambda width: 1)[-20:].count(8) >= 17
    assert widths_chosen(chooser, 0.0, lambda width: 1)[-20:] == [1] * 20


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda folder: save_tiny_family(folder, "qwen3_next"), "recurrent layer"),
        (lambda folder: save_tiny_model(folder, "lfm2", **PLAIN_SHAPES["lfm2"]), "plain path"),
    ],
)
def test_a_model_that_cannot_speculate_refuses_true_and_samples_under_auto(tmp_path, save, cause):
    request = LoadRequest(str(save(tmp_path)), "cpu", None, trainable=False)
    with pytest.raises(ConfigError, match=f'sampling.speculate is true, but .*{cause}.* "auto" or false'):
        load_parts(replace(request, speculate=True), lambda: None)
    parts = load_parts(request, lambda: None)
    assert cause in parts.info.why_no_speculation
    run_requests(parts.sampler, [SampleRequest([1, 2, 3], 20, 0, 0)] * 2)
    assert parts.sampler.tokens_decoded > parts.sampler.drafts_accepted == 0


@pytest.mark.parametrize("speculate", [True, False])
def test_the_setting_reaches_the_sampler(model_dir, speculate):
    request = LoadRequest(str(model_dir), "cpu", None, trainable=False, speculate=speculate)
    sampler = load_parts(request, lambda: None).sampler
    for _ in range(2):
        run_requests(sampler, [SampleRequest([1, 2, 3], 20, 1.0, 0)])
    assert bool(sampler.drafts_accepted) == speculate
