"""Requests for the embedded samplers, and the check of their replies."""

import random

import pytest
import torch

from etude.sampler.embedded.paged import PagedSampler
from etude.sampler.embedded.scheduler import SchedulerLimits
from etude.sampler.protocol import SampleRequest
from support.models import END_ID, VOCAB_SIZE
from support.policies import INTERPRETED, plain_logprobs, routed_as


def make_sampler(decoder, tokens=8192, prefill_tokens=256, end_ids=(END_ID,), state_slots=64, widths=(1,)):
    page_size, steps = (16, 4) if decoder.uses_kernels else (4, 1)
    return PagedSampler(
        decoder,
        end_ids,
        2048,
        SchedulerLimits(
            tokens // page_size,
            page_size,
            256,
            prefill_tokens,
            steps,
            state_slots * bool(decoder.architecture.recurrent),
        ),
        widths,
    )


def pad_little(monkeypatch, backend, rows):
    """The interpreter is as slow on padding as on tokens. Other tests keep the real sizes."""
    if backend is INTERPRETED:
        monkeypatch.setattr("etude.sampler.embedded.kernel_runner._DECODE_SIZES", (rows,))
        monkeypatch.setattr("etude.sampler.embedded.kernel_runner._PREFILL_SIZES", (16,))


def related_requests(seed, count, longest=70, max_tokens=12):
    """Prompts that repeat, extend and branch off each other."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(VOCAB_SIZE), k=longest // 2)]
    while len(prompts) < count:
        start = rng.choice(prompts)[: rng.randint(1, longest)]
        prompts.append((start + rng.choices(range(VOCAB_SIZE), k=rng.choice([0, 1, 20])))[:longest])
    return [
        SampleRequest(p, rng.randint(1, max_tokens), rng.choice([0, 0.7, 1]), rng.getrandbits(63))
        for p in prompts
    ]


def assert_matches_plain(reference, requests, replies, backend):
    for request, reply in zip(requests, replies, strict=True):
        with torch.no_grad(), routed_as(reference, reply.token_values):
            expected = plain_logprobs(reference, request.prompt_ids, reply.ids, request.temperature)
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=backend.logprob_tolerance)
        assert reply.finish_reason == ("stop" if reply.ids[-1] == END_ID else "length")
        assert reply.ids[-1] == END_ID or len(reply.ids) == request.max_tokens
