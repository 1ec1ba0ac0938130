"""Random batches, and the gradients that one plain row for each call gives."""

import dataclasses
import random

import torch

from etude.config.train import TrainSettings
from etude.learner.batch import Example, MiniBatch, PolicyObjective, TrainStats
from etude.learner.heads import LogprobHead
from etude.learner.learner import Learner
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.network import PassContext, TrainedNetwork
from etude.learner.objective import PolicyLoss
from etude.records import ROUTING
from support.models import VOCAB_SIZE
from support.policies import plain_logprobs, routed_as

OBJECTIVE = PolicyObjective(version=0, temperature=0.8, settings=TrainSettings(clip_high=0.3))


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
    return _scored(reference, calls, rng)


def conversations(reference, count, turns):
    """Episodes of one task. Every other reply comes back in the next prompt as it was sampled."""
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(VOCAB_SIZE), k=length)

    task, calls = text(11), []
    for _ in range(count):
        prompt = task
        for turn in range(turns):
            calls.append((prompt, reply := text(4)))
            prompt = prompt + (reply if turn % 2 else text(2)) + text(4)
    return _scored(reference, calls, rng)


def distinct_tokens(examples):
    rows = [tuple(e.prompt_ids + e.completion_ids[:-1]) for e in examples]
    return len({row[: end + 1] for row in rows for end in range(len(row))})


def _scored(reference, calls, rng):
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
        with routed_as(reference, e.token_values):
            logprobs = plain_logprobs(reference, e.prompt_ids, e.completion_ids, OBJECTIVE.temperature)
        (-e.advantage * logprobs.sum() / batch.loss_tokens).backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in reference.named_parameters()
        if parameter.requires_grad
    }


def make_learner(policy, decoder, limits=None):
    limits = limits or MicroBatchLimits(1536 if policy.device.type == "cpu" else 16384)
    return Learner(TrainedNetwork(policy, decoder, PassContext(limits)))


def accumulate(learner, policy, batch):
    report = TrainStats()
    loss = PolicyLoss(batch, OBJECTIVE, policy.device)
    learner.actor.run(batch.examples, LogprobHead(OBJECTIVE.temperature), loss.score, report)
    return report


def assert_gradients(policy, expected, backend):
    floor = 1e-2 * max(gradient.norm() for gradient in expected.values())  # a key bias has almost none
    for name, master in policy.masters.items():
        assert master.grad.dtype == torch.float32
        error = (master.grad.cpu() - expected[name]).norm() / max(expected[name].norm(), floor)
        assert error < backend.gradient_tolerance, name


def with_random_routing(examples, architecture):
    """Experts that the router would not have chosen. They depend only on a token's context, as its own do."""
    if not architecture.replays_routing:
        return examples

    def routing(ids):
        for length in range(1, len(ids)):
            rng = random.Random(repr(ids[:length]))
            for layer in architecture.experts.values():
                yield from rng.sample(range(layer.experts), layer.top_k)

    return [
        dataclasses.replace(e, token_values={ROUTING: bytes(routing(e.prompt_ids + e.completion_ids))})
        for e in examples
    ]
