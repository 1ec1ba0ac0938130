"""The prefix tree on each family, against one plain row for each call."""

import dataclasses

import pytest
from support.batches import (
    OBJECTIVE,
    accumulate,
    as_batch,
    assert_gradients,
    conversations,
    distinct_tokens,
    make_learner,
    random_forest,
    row_gradients,
    with_random_routing,
)
from support.families import MIXTURES, REAL_HEADS
from support.policies import CPU, GPU_FAMILIES, GPU_FLOAT32, INTERPRETED, each_family, with_adapter

from etude.learner.batch import OptimizerSettings, TrainBatch, TrainStats
from etude.learner.heads import LogprobHead
from etude.learner.micro_batch import MicroBatchLimits


def check_forest(backend, policy, decoder, reference, seed, count, length=40, limits=None):
    examples = with_random_routing(random_forest(reference, seed, count, length), decoder.architecture)
    learner, batch = make_learner(policy, decoder, limits), as_batch(examples)
    stats = accumulate(learner, policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), backend)
    return stats, examples


@each_family()
def test_tree_gradients_equal_plain_rows_and_each_shared_token_is_computed_once(backend, family):
    size = (5, 12) if backend is INTERPRETED else (24, 40)
    stats, examples = check_forest(backend, *backend.load(family), 1, *size)
    assert stats.tokens_computed == distinct_tokens(examples)


@each_family(interpreted=())
def test_an_adapters_gradient_ignores_micro_batches_and_pieces(backend, family):
    check_forest(backend, *backend.load(family, with_adapter), 2, 10, limits=MicroBatchLimits(120, 50, 16))


@each_family(interpreted=("qwen3_5",))
def test_a_conversation_in_pieces_has_the_plain_gradient_and_computes_each_token_once(backend, family):
    policy, decoder, reference = backend.load(family)
    turns, piece = (2, 9) if backend is INTERPRETED else (5, 15)
    examples = with_random_routing(conversations(reference, 2, turns), decoder.architecture)
    learner, batch = make_learner(policy, decoder, MicroBatchLimits(piece, piece)), as_batch(examples)
    stats = accumulate(learner, policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), backend)
    assert stats.tokens_computed == distinct_tokens(examples) > 3 * piece


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_reading_in_pieces_gives_the_plain_logprobs(family):
    policy, decoder, reference = CPU.load(family)
    examples = conversations(reference, 3, 4)
    actor = make_learner(policy, decoder, MicroBatchLimits(11, 11)).actor
    read = actor.read(examples, LogprobHead(OBJECTIVE.temperature), TrainStats())
    assert read.tolist() == pytest.approx([value for e in examples for value in e.logprobs], abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("limits", [None, MicroBatchLimits(333, 333)], ids=["whole", "pieces"])
@pytest.mark.parametrize("family", REAL_HEADS)
@pytest.mark.parametrize("backend", [GPU_FAMILIES, GPU_FLOAT32], ids=["bfloat16", "float32"])
def test_long_trees_at_real_head_shapes(backend, family, limits):
    check_forest(backend, *backend.load(family, **REAL_HEADS[family]), 0, 12, length=300, limits=limits)


@pytest.mark.parametrize("family", MIXTURES)
def test_calls_with_no_routing_take_the_routers_own_and_replayed_routing_decides_the_gap(family):
    policy, decoder, reference = CPU.load(family)
    examples = random_forest(reference, 3, 8)
    learner = make_learner(policy, decoder)
    accumulate(learner, policy, as_batch(examples))
    assert_gradients(policy, row_gradients(reference, as_batch(examples)), CPU)
    batch = TrainBatch([as_batch(examples)], OptimizerSettings(1e-3, 1.0), OBJECTIVE)
    rerouted = dataclasses.replace(
        batch, mini_batches=[as_batch(with_random_routing(examples, decoder.architecture))]
    )
    assert learner.learn(batch, update=False).logprob_gap < 1e-5
    assert learner.learn(rerouted, update=False).logprob_gap > 1e-3
