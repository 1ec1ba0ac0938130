import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.algorithms.advantages import assign_advantages, reward_failures
from etude.records import Call, Episode


def credit(results, failure_reward=0.0, calls=None):
    group = [
        Episode("e", "g", "train", {}, outcome=result)
        if isinstance(result, str)
        else Episode("e", "g", "train", {}, outcome="scored", reward=result)
        for result in results
    ]
    for episode, count in zip(group, calls or [], strict=False):
        episode.calls = [Call("c", "role", [], "", "stop", 1.0, 1)] * count
    reward_failures(group, failure_reward)
    assign_advantages(group)
    return [episode.advantage for episode in group]


def test_advantages_are_standard_scores_with_the_sample_deviation():
    assert credit([1, 0, 0, 1]) == pytest.approx([0.866, -0.866, -0.866, 0.866], abs=1e-3)


def test_unscored_episodes_stay_out_of_the_baseline():
    assert credit(["unscored", -1, -1, "unscored"]) == [None, 0, 0, None]


@pytest.mark.parametrize("rewards", [[5.0] * 3, [0.1] * 7, [3.0]])
def test_constant_and_single_groups_get_exactly_zero(rewards):
    assert credit(rewards) == [0.0] * len(rewards)


def test_the_one_that_scored_is_advantaged_over_crashes():
    assert credit([1, "failed", "failed", "failed"]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-4)


def test_an_episode_counts_once_however_many_calls_it_made():
    low, high = credit([0, 1], calls=[1, 9])
    assert low == -high != 0


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=6), st.floats(-10, 10))
def test_crashing_never_pays(scores, failure_reward):
    crashed, *others = credit(["failed", *scores], failure_reward)
    assert crashed <= min(others)
