"""The scheduler and the attention plan, against a cache that holds token histories in place of tensors."""

import random

import pytest

from etude.model.delta_net import NO_STATE
from etude.sampler.embedded.base import Sequence
from etude.sampler.embedded.plan import make_plan
from etude.sampler.embedded.scheduler import Scheduler, SchedulerLimits
from etude.sampler.protocol import SampleRequest


def check_pass(cache, spans, limits, tile, window):
    """Every token must see each of its own prefixes within the window exactly once, and nothing else."""
    plan = make_plan(spans, limits.page_size, tile, window=window)
    histories = [
        tuple(span.sequence.tokens[: at + 1]) for span in spans for at in range(span.start, span.stop)
    ]
    assert len(set(plan.slots[0])) == len(histories)
    cache.update(zip(plan.slots[0].tolist(), histories, strict=True))
    for token, history in enumerate(histories):
        entries = plan.entries[plan.offsets[token // tile] : plan.offsets[token // tile + 1]].tolist()
        seen = [
            cache[page * limits.page_size + within]
            for page, position, first, end in entries
            for within in range(limits.page_size)
            if first <= token < end and 0 <= plan.positions[token] - position - within < (window or 10**6)
        ]
        assert sorted(seen) == [history[: length + 1] for length in range(len(history))][-(window or 0) :]
        if window and tile == 1:
            assert len(entries) <= window // limits.page_size + 2


def check_states(states, spans):
    """Each span must start from the state of its own history, and no other may write what it reads."""
    for sequence, start, _, source, _ in spans:
        assert (states[source] if start else source) == (tuple(sequence.tokens[:start]) or NO_STATE)
        assert not any(other.target == source for other in spans if other.sequence is not sequence)
    assert len({span.target for span in spans}) == len({span.sequence for span in spans}) == len(spans)
    states.update({span.target: tuple(span.sequence.tokens[: span.stop]) for span in spans})


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("state_slots", [0, 2, 5, 40])
def test_random_traffic_always_ends_and_reads_the_right_keys_and_states(seed, state_slots):
    rng = random.Random(seed)
    limits = SchedulerLimits(
        rng.randint(12, 30),
        rng.choice([2, 4]),
        rng.randint(1, 9),
        rng.randint(1, 30),
        rng.randint(1, 3),
        state_slots,
    )
    scheduler, cache, states, live = Scheduler(limits), {}, {}, []
    arrivals = 30
    for _ in range(5000):
        while arrivals and (not live or rng.random() < 0.4):
            prompt = rng.choices([1, 2], [5, 1], k=rng.randint(1, limits.max_context - 1))
            request = SampleRequest(prompt, rng.randint(1, limits.max_context - len(prompt)), 1.0, 0)
            live.append(Sequence(arrivals := arrivals - 1, request))
            scheduler.add(live[-1])
        if not live:
            return
        if (spans := scheduler.schedule_prefill()) and seed % 2:
            spans += scheduler.schedule_piggyback_decodes(spans)
        spans = spans or scheduler.schedule_decode(limits.decode_steps)
        check_pass(cache, spans, limits, tile=rng.choice([1, 3, 8]), window=rng.choice([None, 1, 7]))
        if state_slots:
            check_states(states, spans)
        for sequence, _, stop, *_ in spans:
            if stop == len(sequence.tokens):
                sequence.extend([rng.choice([1, 2])], [0.0], 0, ())
                scheduler.advance(sequence, stop)
        for sequence in [s for s in live if s.finish_reason or rng.random() < 0.005]:
            scheduler.remove(sequence)
            live.remove(sequence)
        if rng.random() < 0.01:
            scheduler.clear_cache()
            cache.clear()
            states.clear()
    pytest.fail("the scheduler made no progress")


def test_a_group_lists_its_shared_pages_once():
    limits = SchedulerLimits(100, 4, 8, 1000, 1)
    scheduler = Scheduler(limits)
    for index in range(4):
        scheduler.add(Sequence(index, SampleRequest([7] * 41, 5, 1.0, 0)))
    for sequence, *_ in scheduler.schedule_prefill():
        sequence.extend([sequence.id], [0.0], 0, ())
    plan = make_plan(scheduler.schedule_decode(1), 4, tile=8)
    assert len(plan.entries) == 10 + 4
