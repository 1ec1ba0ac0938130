import itertools
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.training.evaluation.estimates import (
    Z,
    compare,
    critical_value,
    estimate_mean,
    estimate_proportion,
    pass_at_k,
    sign_test,
    t_central_probability,
    wilson,
)

counts = st.integers(1, 2000).flatmap(lambda total: st.tuples(st.integers(0, total), st.just(total)))


@given(counts)
def test_wilsons_bounds_are_the_shares_that_the_score_test_just_accepts(count):
    right, total = count
    estimate = estimate_proportion([1] * right + [0] * (total - right), total)
    assert estimate.interval == pytest.approx(wilson(right / total, total))
    assert 0 <= estimate.interval[0] <= estimate.value <= estimate.interval[1] <= 1
    for bound in estimate.interval:
        assert (right / total - bound) ** 2 == pytest.approx(Z**2 * bound * (1 - bound) / total, abs=1e-12)


@pytest.mark.parametrize(
    ("freedom", "expected"),
    [(1, 12.706205), (2, 4.302653), (3, 3.182446), (10, 2.228139), (29, 2.045230), (1000, 1.962339)],
)
def test_students_critical_values_are_the_tabulated_ones(freedom, expected):
    assert critical_value(0.95, freedom) == pytest.approx(expected, abs=1e-6)


@given(st.floats(-6, 6), st.integers(1, 60))
def test_students_series_is_the_integral_of_its_density(t, freedom):
    scale = math.gamma((freedom + 1) / 2) / math.gamma(freedom / 2) / math.sqrt(freedom * math.pi)
    width = abs(t) / 500
    heights = ((1 + ((i + 0.5) * width) ** 2 / freedom) ** (-(freedom + 1) / 2) for i in range(500))
    assert t_central_probability(t, freedom) == pytest.approx(2 * scale * width * sum(heights), abs=1e-5)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    expected = statistics.mean(map(any, itertools.combinations(passes, k)))
    assert pass_at_k(len(passes), sum(passes), k) == pytest.approx(expected)


@given(st.floats(0, 1), st.integers(1, 16))
def test_pass_at_k_is_unbiased(chance, k):
    odds = [math.comb(16, c) * chance**c * (1 - chance) ** (16 - c) for c in range(17)]
    mean = sum(odd * pass_at_k(16, passed, k) for passed, odd in enumerate(odds))
    assert mean == pytest.approx(1 - (1 - chance) ** k, abs=1e-9)


def test_samples_that_only_repeat_their_task_do_not_narrow_the_interval():
    values = [1.0] * 12 + [0.0] * 28
    assert estimate_proportion(values, 40 * 16) == estimate_proportion(values, 40)
    assert estimate_proportion([0.25] * 40, 40 * 16).interval == pytest.approx(wilson(0.25, 40 * 16))


@given(st.integers(0, 6), st.integers(0, 6))
def test_the_sign_test_counts_the_coin_tosses_that_are_as_uneven(better, worse):
    tosses = itertools.product((1, -1), repeat=better + worse)
    expected = statistics.mean(abs(sum(signs)) >= abs(better - worse) for signs in tosses)
    assert sign_test(better, worse) == pytest.approx(expected)


def test_the_paired_t_test_gives_the_known_result_on_students_sleep_data():
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    found = compare(second, first)
    assert (found.test, found.better, found.worse) == ("paired t", 9, 0)
    assert (found.p_value, *found.interval) == pytest.approx((0.00283289, 0.7001142, 2.4598858), rel=1e-5)


def test_values_with_no_spread_get_no_false_certainty():
    assert estimate_mean([0.3] * 5).interval is None
    assert estimate_mean([7.0]).interval is None
    shifted = compare([2.5, 3.5, 4.5], [2, 3, 4])
    assert (shifted.test, shifted.interval, shifted.p_value) == ("sign", None, 0.25)
    same = compare([1, 0, 1], [1, 0, 1])
    assert same.p_value == 1
    assert same.interval[0] < 0 < same.interval[1]


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 0, 1, 0.5, -3])] * 2), min_size=1, max_size=30))
def test_swapping_the_models_mirrors_the_comparison(pairs):
    ours, theirs = zip(*pairs, strict=True)
    forward, backward = compare(ours, theirs), compare(theirs, ours)
    assert (forward.difference, forward.better) == (-backward.difference, backward.worse)
    assert 0 <= forward.p_value == backward.p_value <= 1
    assert forward.interval == (backward.interval and (-backward.interval[1], -backward.interval[0]))


def sampled_accuracy(rng):
    chances = [rng.betavariate(0.3, 0.7) for _ in range(50)]
    means = [sum(rng.random() < chance for _ in range(8)) / 8 for chance in chances]
    return estimate_proportion(means, 400).interval, 0.3


def graded_rewards(rng):
    return estimate_mean([10 * rng.betavariate(2, 3) for _ in range(15)]).interval, 4


def paired_accuracy(rng):
    pairs = rng.choices([(1, 1), (1, 0), (0, 1), (0, 0)], [0.3, 0.12, 0.05, 0.53], k=100)
    return compare(*zip(*pairs, strict=True)).interval, 0.07


@pytest.mark.parametrize("experiment", [sampled_accuracy, graded_rewards, paired_accuracy])
def test_an_interval_holds_the_truth_19_times_in_20(experiment):
    rng = random.Random(0)
    results = (experiment(rng) for _ in range(1500))
    assert 0.93 < statistics.mean(low <= truth <= high for (low, high), truth in results) < 0.97
