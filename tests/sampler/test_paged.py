import gc
from dataclasses import replace

import pytest
import torch
from support.models import END_ID
from support.policies import (
    ALL_BACKENDS,
    ARCHITECTURES,
    CPU,
    GPU,
    GPU_FLOAT32,
    INTERPRETED,
    NATIVE_BACKENDS,
    plain_logprobs,
    run_requests,
)
from support.sampling import assert_matches_plain, make_sampler, pad_little, related_requests

from etude.errors import RunError
from etude.sampler.embedded.cache import KVCache
from etude.sampler.embedded.graphs import Graphs
from etude.sampler.embedded.plain import PlainSampler
from etude.sampler.protocol import SampleRequest


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(("model_type", "shape"), ARCHITECTURES)
def test_logprobs_equal_a_plain_pass_under_batching_and_reuse(backend, model_type, shape):
    _, decoder, reference = backend.load(model_type, **shape)
    requests = related_requests(0, 5, max_tokens=4) if backend is INTERPRETED else related_requests(0, 40)
    sampler = make_sampler(decoder)
    assert_matches_plain(reference, requests, run_requests(sampler, requests), backend)
    assert sampler.tokens_prefilled < sum(len(request.prompt_ids) for request in requests)


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
@pytest.mark.parametrize("seed", range(3))
def test_logprobs_equal_a_plain_pass_under_preemption(backend, seed):
    _, decoder, reference = backend.load("qwen3")
    requests = related_requests(seed, 24, max_tokens=70)
    sampler = make_sampler(decoder, tokens=224, prefill_tokens=37)
    assert_matches_plain(reference, requests, run_requests(sampler, requests), backend)
    assert sampler.scheduler.preemptions > 0


@pytest.mark.gpu
def test_long_prompts_and_many_rows_at_a_real_head_shape():
    shape = {"head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.04}
    _, decoder, reference = GPU.load("qwen3", **shape)
    requests = related_requests(1, 150, longest=1500)
    sampler = make_sampler(decoder, tokens=2**17, prefill_tokens=4096)
    assert_matches_plain(reference, requests, run_requests(sampler, requests), GPU)


@pytest.mark.parametrize("backend", [INTERPRETED, pytest.param(GPU_FLOAT32, marks=pytest.mark.gpu)])
def test_a_pass_left_running_changes_no_sample_whatever_happens_meanwhile(backend, monkeypatch):
    _, decoder, reference = backend.load(num_hidden_layers=1)
    pad_little(monkeypatch, backend, rows=4)
    requests = [SampleRequest([number + 3] * 5, 16 - 3 * number, 1.0, number << 32) for number in range(3)]
    requests.append(SampleRequest([9], 2, 1.0, 7, top_logprobs=1))
    # A reply that asks for its likeliest tokens gains one at a time.
    expected = run_requests(make_sampler(decoder, end_ids=()), [replace(r, top_logprobs=1) for r in requests])

    sampler, replies, interrupted = make_sampler(decoder, end_ids=()), {}, 0
    sampler.add(0, requests[0])
    events = [
        lambda: sampler.add(1, requests[1]),
        lambda: sampler.add(3, requests[3]),
        lambda: (sampler.add(2, requests[2]), sampler.clear_cache()),
    ]
    while sampler.busy:
        replies.update(sampler.step())
        if interrupted < len(events) and all(one.ahead for one in sampler.scheduler.running):
            events[interrupted]()
            interrupted += 1
    assert interrupted == len(events)
    assert [replies[number].ids for number in range(4)] == [reply.ids for reply in expected]
    assert_matches_plain(reference, requests, [replies[number] for number in range(4)], backend)


@pytest.mark.parametrize("backend", [INTERPRETED, pytest.param(GPU_FLOAT32, marks=pytest.mark.gpu)])
def test_requests_that_trickle_in_do_not_hold_up_a_reply(backend, monkeypatch):
    _, decoder, reference = backend.load(num_hidden_layers=1)
    pad_little(monkeypatch, backend, rows=4)
    sampler, replies = make_sampler(decoder, end_ids=()), {}
    # Each prompt fills a page, so its last token is shared before the host has seen what follows it.
    requests = [SampleRequest([3] * 16, 6, 1.0, 0)]
    requests += [SampleRequest([4] * 16 + [5] * (n // 3), n % 3 + 1, 1.0, n << 32) for n in range(1, 6)]
    for number, request in enumerate(requests):
        sampler.add(number, request)
        replies.update(sampler.step())
    assert 0 in replies
    while sampler.busy:
        replies.update(sampler.step())
    assert_matches_plain(reference, requests, [replies[number] for number in range(6)], backend)
    assert [len(replies[number].ids) for number in range(6)] == [one.max_tokens for one in requests]
    assert sampler.tokens_decoded == sampler.tokens_sampled - len(requests)


@pytest.mark.gpu
def test_a_graph_is_captured_when_freed_blocks_hold_all_the_memory():
    device, out = torch.device("cuda", 0), torch.zeros((), device="cuda")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 3 * 2**27  # for the work's tensor once, and not twice
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        replay = Graphs(device).get(lambda size: out.copy_(torch.ones(size, device=device).max()), 2**26)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    out.zero_()
    replay()
    assert out == 1


@pytest.mark.gpu
def test_a_graph_that_becomes_garbage_does_not_spoil_a_capture():
    out = torch.zeros((), device="cuda")
    held = [[Graphs(out.device).get(out.fill_, 1)]]
    held[0].append(held[0])  # a cycle, which only the collector frees

    def work(size):
        if torch.cuda.is_current_stream_capturing():
            held.clear()
            if gc.isenabled():  # then any allocation might do this
                gc.collect()
        out.fill_(size)

    replay = Graphs(out.device).get(work, 2)
    out.zero_()
    replay()
    assert out == 2 and not held and gc.isenabled()


def test_a_reply_depends_only_on_its_seed():
    policy, decoder, _ = CPU.load()
    requests = related_requests(3, 16, max_tokens=40)
    alone = [
        reply.ids
        for reply in run_requests(PlainSampler(policy.model, [END_ID], 2048, can_pad=False), requests)
    ]
    for sampler in (make_sampler(decoder), make_sampler(decoder, tokens=160, prefill_tokens=9)):
        assert [reply.ids for reply in run_requests(sampler, requests)] == alone


def test_requests_that_arrive_together_compute_their_prompt_once():
    _, decoder, _ = CPU.load()
    sampler = make_sampler(decoder)
    replies = run_requests(
        sampler, [SampleRequest(list(range(1, 102)), 8, 1.0, seed * 1000) for seed in range(8)]
    )
    assert sampler.tokens_prefilled == 101 + 7
    assert len({tuple(reply.ids) for reply in replies}) == 8


def test_a_later_turn_reuses_the_earlier_prompt_and_reply():
    _, decoder, _ = CPU.load()
    sampler = make_sampler(decoder, end_ids=())
    prompt = list(range(1, 41))
    (reply,) = run_requests(sampler, [SampleRequest(prompt, 21, 1.0, 0)])
    run_requests(sampler, [SampleRequest([*prompt, *reply.ids, 5, 6], 1, 1.0, 0)])
    assert sampler.tokens_prefilled == 40 + 3


@pytest.mark.parametrize("backend", NATIVE_BACKENDS)
def test_new_weights_apply_to_cached_prompts_and_unfinished_replies(backend):
    policy, decoder, before = backend.load()
    _, _, after = backend.load(seed=1)
    sampler = make_sampler(decoder, end_ids=())
    request = SampleRequest(list(range(1, 200)), 30, 1.0, 7)

    def update(step):
        if step == 3:
            sampler.clear_cache()
            policy.model.load_state_dict(after.state_dict())
            sampler.version = 1

    (reply,) = run_requests(sampler, [request], update)
    old = reply.versions.count(0)
    assert 0 < old < 30
    assert reply.versions == [0] * old + [1] * (30 - old)
    expected = [plain_logprobs(model, request.prompt_ids, reply.ids).tolist() for model in (before, after)]
    assert reply.logprobs == pytest.approx(
        expected[0][:old] + expected[1][old:], abs=backend.logprob_tolerance
    )


def test_streamed_pieces_add_up_to_the_reply_and_a_cancel_ends_them():
    _, decoder, _ = CPU.load()
    sampler = make_sampler(decoder, end_ids=())
    (whole,) = run_requests(sampler, [SampleRequest([1, 2, 3], 9, 1.0, 4)])
    sampler.add(0, SampleRequest([1, 2, 3], 9, 1.0, 4, stream=True))
    assert [token for _ in range(5) for _, piece in sampler.step() for token in piece.ids] == whole.ids[:5]
    sampler.cancel(0)
    assert not sampler.busy


def test_the_cache_shrinks_when_its_memory_has_gone(monkeypatch):
    _, decoder, reference = CPU.load()
    allocate = KVCache.allocate

    def allocate_little(cache, slots):
        if slots > 3000:
            raise torch.OutOfMemoryError
        allocate(cache, slots)

    monkeypatch.setattr(KVCache, "allocate", allocate_little)
    requests = related_requests(0, 80)
    assert_matches_plain(reference, requests, run_requests(make_sampler(decoder), requests), CPU)


def test_damaged_weights_stop_sampling():
    policy, decoder, _ = CPU.load()
    policy.model.model.norm.weight.data[0] = float("nan")
    with pytest.raises(RunError, match="not finite"):
        run_requests(make_sampler(decoder), [SampleRequest([1, 2], 2, 1.0, 0)])
