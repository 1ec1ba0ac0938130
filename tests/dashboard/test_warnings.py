import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.dashboard.warnings import find_warnings

RISING = [0.3 + step / 100 for step in range(40)]


def steps(**columns):
    rows = enumerate(zip(*columns.values(), strict=True), 1)
    return [{"step": step, **dict(zip(columns, row, strict=True))} for step, row in rows]


def validated(*results, episodes=500):
    return [{"step": step, "reward_mean": reward, "episodes_scored": episodes} for step, reward in results]


def titles(metrics, validations=()):
    return [warning.title for warning in find_warnings(metrics, list(validations), {})]


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (steps(no_signal_share=[0.2, 1, 1, 0.9, 1, 0.8]), ["No signal"]),
        (steps(signal_share=[0, 0, 0.1]), ["No signal"]),
        (steps(no_signal_share=[1, 1]), []),
        (steps(episodes_without_calls=[0, 3]), ["Episodes with no model call"]),
        (steps(episodes_without_calls=[3] + [0] * 5), []),
        (steps(no_signal_share=[1] * 20 + [0.5] * 3), []),
        (steps(entropy=[0.8] * 5 + [None, 0.4] + [0.05] * 5), ["Entropy collapse"]),
        (steps(entropy=[0.8] * 5 + [0.05] * 5, teacher_kl=[0.3] * 10), []),
        (steps(entropy=[0.8] * 5 + [0.05] * 5, teacher_kl=[None] * 10), ["Entropy collapse"]),
        (steps(entropy=[0.08] * 5 + [0.05] * 5), []),
        (steps(entropy=[5.0] * 5 + [0.5] * 5), []),
        (steps(entropy=[0.8] * 9 + [0.0]), []),
    ],
)
def test_warnings_from_the_training_metrics(metrics, expected):
    assert titles(metrics) == expected


@pytest.mark.parametrize(
    ("rewards", "validations", "warned"),
    [
        (RISING, validated((0, 0.3), (20, 0.5), (40, 0.4)), True),
        (RISING, validated((0, 30), (20, 50), (40, 40)), True),
        (RISING, validated((0, 0.3), (20, 0.5), (40, 0.4), episodes=10), False),  # one task in ten
        (RISING, validated((0, 0.3), (20, 0.2), (40, 0.4)), False),
        (RISING, validated((0, 0.9), (0, 0.3), (40, 0.4)), False),  # the warm start lost it
        (RISING[::-1], validated((0, 0.3), (20, 0.5), (40, 0.4)), False),
    ],
)
def test_validation_falling_while_training_reward_rises(rewards, validations, warned):
    expected = ["Training reward rises while validation falls"] if warned else []
    assert titles(steps(reward_mean=rewards), validations) == expected


@pytest.mark.parametrize(
    ("train", "can_clip"),
    [
        ({"updates_per_step": 1, "epochs_per_step": 1}, False),
        ({"updates_per_step": 4}, True),
        ({"epochs_per_step": 2, "loss": "gspo"}, True),
        ({"updates_per_step": 4, "loss": "mine.py:loss"}, False),
    ],
)
def test_clip_high_is_advised_only_where_it_acts(train, can_clip):
    (warning,) = find_warnings(steps(entropy=[0.8] * 5 + [0.05] * 5), [], train)
    assert "train.entropy_coef" in warning.text
    assert ("clip_high" in warning.text) == can_clip


@pytest.mark.parametrize("drops", [False, True])
def test_cut_replies_are_blamed_only_where_they_are_dropped(drops):
    (warning,) = find_warnings(steps(no_signal_share=[1] * 3), [], {"drop_truncated": drops})
    assert ("cut off" in warning.text) == drops


def test_sampling_noise_in_a_run_that_improves_seldom_warns():
    def noisy(rng):
        rates = {step: 0.3 + step / 500 for step in range(0, 101, 20)}
        return validated(
            *((step, sum(rng.random() < rate for _ in range(200)) / 200) for step, rate in rates.items()),
            episodes=200,
        )

    metrics = steps(reward_mean=[step / 100 for step in range(100)])
    assert sum(bool(titles(metrics, noisy(random.Random(seed)))) for seed in range(100)) <= 5


@given(st.data())
def test_null_metrics_change_nothing(data):
    values = st.lists(st.none() | st.floats(0, 1), min_size=12, max_size=12)
    metrics = steps(**{name: data.draw(values) for name in ("reward_mean", "entropy", "no_signal_share")})
    absent = [{name: value for name, value in row.items() if value is not None} for row in metrics]
    validations = validated((0, 0.9), (6, None), (12, 0.1))
    assert find_warnings(metrics, validations, {}) == find_warnings(absent, validations[::2], {})
