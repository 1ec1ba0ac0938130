import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.groups import call, configure, episode, group

from etude import ConfigError
from etude.learner.batch import TrainStats
from etude.training.advantages import AdvantageEstimator
from etude.training.batching import note_critic_advantages, split_into_mini_batches

GROUP_PRESETS = ["grpo", "dr_grpo", "rloo"]


def advantages_of(*groups, **train):
    """Each call's advantage, by episode."""
    AdvantageEstimator(configure(**train)).assign(list(groups))
    return [[call.advantage for call in episode.calls] for one in groups for episode in one]


def first_calls(*groups, **train):
    return [calls[0] for calls in advantages_of(*groups, **train)]


def test_unscored_episodes_stay_out_of_the_baseline_and_the_loss():
    assert first_calls(group("unscored", -1, -1, "unscored")) == [None, 0, 0, None]


@pytest.mark.parametrize("algorithm", GROUP_PRESETS)
def test_constant_and_single_groups_get_exactly_zero(algorithm):
    groups = [group(1, 0, 0, 1), group(5.0, 5.0, 5.0), group(3.0), group(*[0.1] * 7)]
    advantages = first_calls(*groups, algorithm=algorithm, discount=0.9)
    assert all(advantages[:4])
    assert advantages[4:] == [0.0] * 11


def test_the_one_that_scored_is_advantaged_over_crashes():
    assert first_calls(group(1, "failed", "failed", "failed")) == pytest.approx([1.5, -0.5, -0.5, -0.5], 1e-4)


def test_an_episode_counts_once_however_many_calls_it_made():
    short, long = episode(0), episode(1, *(call() for _ in range(9)))
    assert advantages_of(group(short, long), algorithm="dr_grpo") == [[-0.5], [0.5] * 9]


rewards = st.floats(-100, 100)


@given(st.lists(st.tuples(rewards, rewards, rewards), min_size=1, max_size=5), st.floats(-10, 10))
def test_crashing_never_pays(scored, failure_reward):
    others = [episode(r, call(reward=own, tokens=10), role_rewards={"role": role}) for r, own, role in scored]
    crashed, *rest = first_calls(group("failed", *others, failure_reward=failure_reward), algorithm="dapo")
    assert crashed <= min(rest)


@pytest.mark.parametrize(
    "train",
    [{"algorithm": "reinforce"}, {"algorithm": "reinforce", "advantage": "running"}, {"algorithm": "ppo"}],
)
def test_crashing_never_pays_in_groups_of_one(train):
    crashed, wrong, right = first_calls(group("failed"), group(-1), group(1), **train)
    assert crashed == wrong < right


def test_a_reward_reaches_its_call_and_earlier_ones_with_the_discount():
    rewarded = episode(0, call("plan"), call("tool", reward=1.0), call("answer"))
    plain = episode(0, call("plan"), call("tool"), call("answer"))
    advantages = advantages_of(
        group(rewarded, plain), algorithm="rloo", discount=0.5, roles=["plan", "answer"]
    )
    assert advantages == [[0.5, None, 0], [-0.5, None, 0]]


def test_a_roles_reward_reaches_only_that_role():
    praised = episode(1, call("write"), call("check"), role_rewards={"check": 0.25})
    assert advantages_of(group(praised, episode(0, call("write"))), algorithm="rloo") == [[1, 1.25], [-1]]


def test_baselines_for_groups_of_one():
    assert first_calls(group(1), group(0), algorithm="reinforce") == pytest.approx([0.707, -0.707], 1e-3)
    running = AdvantageEstimator(configure(algorithm="reinforce", advantage="running"), baseline=0.5)
    running.assign([only := group(1.5)])
    assert (only[0].advantage, running.baseline) == (1.0, pytest.approx(0.6))


def test_length_is_penalised_but_makes_no_group_useful():
    def episodes():
        return group(
            episode(1, call(tokens=2)), episode(1, call(tokens=9), call(tokens=10, finish_reason="length"))
        )

    shaped = episodes()
    assert first_calls(shaped, algorithm="dapo", advantage="leave_one_out") == [1, -1]
    assert [(e.reward, e.scores["overlong_penalty"]) for e in shaped] == [(1, 0), (1, 1)]
    assert AdvantageEstimator(configure(algorithm="dapo")).has_zero_variance(shaped)
    short, cut = advantages_of(episodes(), algorithm="dapo", drop_truncated=True)
    assert short[0] > 0
    assert cut == [None, None]


@pytest.mark.parametrize(
    ("calls", "train", "penalty"),
    [
        ([call(tokens=5, max_tokens=5)], {}, 1),
        ([call(tokens=10), call(tokens=1)], {}, 1),
        ([call(tokens=9), call(tokens=9)], {}, 0.5),
        ([call(tokens=10, trainable=False), call(tokens=8)], {}, 0),
        ([call(tokens=10), call(tokens=8)], {"episode_tokens": 20}, 0.5),
    ],
)
def test_each_call_is_judged_against_its_own_limit_unless_the_episode_has_one(calls, train, penalty):
    advantages_of(group(long := episode(1, *calls), 1), algorithm="dapo", **train)
    assert long.scores["overlong_penalty"] == penalty


def choices(*rewards, turn=0):
    return [call(reward=reward, turn=turn, choice=index) for index, reward in enumerate(rewards)]


def test_choices_with_their_own_rewards_are_compared_with_all_at_their_turn():
    one, other = episode(0, *choices(1, 0, 0, 1)), episode(0, *choices(0, 0, 0, 0))
    assert advantages_of(group(one, other), algorithm="dr_grpo", discount=0.5) == [
        [0.75, -0.25, -0.25, 0.75],
        [-0.25] * 4,
    ]
    assert (one.advantage, other.advantage) == (0.25, -0.25)
    assert not AdvantageEstimator(configure()).has_zero_variance(group(one, one))


def test_choices_with_none_share_their_episodes_advantage_and_delay_no_reward():
    many, single = episode(1, *choices(0, 0, 0), call(turn=1)), episode(0, call(), call())
    assert advantages_of(group(many, single), algorithm="rloo", discount=0.5) == [[0.5] * 3 + [1], [-0.5, -1]]


def test_a_long_choice_pays_its_own_penalty():
    both = episode(1, call(tokens=10, turn=0), call(turn=0, choice=1))
    assert advantages_of(group(both), algorithm="ppo", overlong_penalty=1.0) == [[0, 1]]


def test_a_critic_never_takes_one_choice_for_the_sequel_of_another():
    train = {"algorithm": "ppo", "discount": 0.5}
    groups = [group(episode(1, call(turn=0), *choices(1, 0, turn=1), call(turn=2), call(turn=3)))]
    advantages_of(*groups, **train)
    (batch,) = split_into_mini_batches(groups, configure(**train))
    assert [(e.reward, e.discount) for e in batch.examples] == [
        (0.375, 0),
        (1.25, 0),
        (0.25, 0),
        (0, 0.5),
        (1, 0),
    ]


def test_calls_with_no_gradient_count_in_the_denominator_and_run_only_when_a_term_needs_them():
    def batch(**train):
        groups = [group(episode(1, call(tokens=3)), 0), group(1, 1), group(episode(1, call(trainable=False)))]
        advantages_of(*groups, **train)
        (only,) = split_into_mini_batches(groups, configure(**train))
        return len(only.examples), only.loss_tokens

    assert batch() == (2, 6)
    assert batch(kl_coef=0.1) == batch(entropy_coef=0.1) == (4, 6)


def test_a_critic_is_given_rewards_that_add_up_to_each_calls_return():
    calls = [call("a", 0.5), call("untrained", 2.0), call("b", 0.25)]
    train = {"algorithm": "ppo", "discount": 0.5, "roles": ["a", "b"]}
    groups = [group(episode(1, *calls, role_rewards={"b": 4.0}))]
    assert advantages_of(*groups, **train) == [[0.5 + 0.5 * (2 + 0.5 * 1.25), None, 5.25]]
    ((first, last),) = (batch.examples for batch in split_into_mini_batches(groups, configure(**train)))
    assert (last.reward, first.discount) == (5.25, 0.25)
    assert first.reward + first.discount * last.reward == first.advantage
    note_critic_advantages(groups, TrainStats(advantages={0: [1.0, -2.0]}))
    assert [one.advantage for one in calls] == [1.0, None, -2.0]


def misshapen(groups):
    return [[math.nan] for _ in groups]


def test_a_users_advantage_that_breaks_its_contract_is_named():
    with pytest.raises(ConfigError, match=r"train\.advantage: .*misshapen failed.*same shape"):
        advantages_of(group(1, 0), advantage=f"{__file__}:misshapen")


@pytest.mark.parametrize(
    ("train", "fix"),
    [
        ({"group_size": 1}, 'set group_size to 2 or more, or use algorithm = "reinforce"'),
        ({"algorithm": "reinforce", "max_refills": 2}, "raise group_size, or set max_refills = 0"),
        ({"algorithm": "ppo", "prioritize_tasks": True}, "raise group_size, or remove it"),
        ({"algorithm": "distill", "prioritize_tasks": True}, "which are not used; remove it"),
        ({"algorithm": "reinforce", "tasks_per_step": 1}, 'set advantage = "running"'),
        (
            {"critic_lr": 1e-4},
            'critic_lr would be ignored by this algorithm; remove it, or set algorithm = "ppo"',
        ),
        ({"algorithm": "gspo", "dual_clip": 3.0}, "dual_clip would be ignored"),
        ({"kl_estimator": "k1"}, "set kl_coef"),
        ({"dual_clip": 0.5}, "set it above 1"),
        ({"advantage": "grpo"}, "choose group_std"),
    ],
)
def test_impossible_and_ignored_settings_are_refused_with_the_fix(train, fix):
    with pytest.raises(ValueError, match=fix):
        configure(**train)


def test_a_preset_is_only_defaults():
    train = configure(algorithm="dapo", clip_high=0.5, tasks_per_step=2).train
    assert (train.clip_high, train.dual_clip, train.updates_per_step) == (0.5, 10, 2)
