"""Every logged metric, worked out by hand. One that is added fails here until it is worked out too."""

import asyncio
import math
import re
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.batches import make_learner
from support.commands import DOCS
from support.demonstrations import encode_demonstration
from support.groups import call, configure, episode, group
from support.models import tiny_model, tiny_tokenizer
from support.policies import CPU, plain_logprobs
from support.projects import Project, write_rows
from transformers import AutoModelForCausalLM

import etude
from etude.gateway import ChatTokenizer
from etude.learner.network import Network
from etude.model.policy import add_value_head, place
from etude.runtime.model_process.protocol import Counters
from etude.runtime.status import Status
from etude.store.run_folder import RunFolder
from etude.training import metrics
from etude.training.advantages import AdvantageEstimator
from etude.training.batching import make_train_batch
from etude.training.dynamic_sampling import StepGroups

STEP = 3
PROMPT = [5, 6, 7]


def sampled(model, ids, off_by=0.0, version=STEP - 1, **more):
    """A call whose sampler gave log-probabilities that are `off_by` too low."""
    logprobs = (plain_logprobs(model, PROMPT, ids) - off_by).tolist()
    tokens = {"completion_ids": ids, "logprobs": logprobs, "versions": [version] * len(ids)}
    return replace(call(**more), prompt_ids=PROMPT, **tokens)


def logged(folder, learner, groups, **train):
    """The row of a step of 10 s, through the loop's own parts."""
    config = configure(**train)
    estimator = AdvantageEstimator(config)
    estimator.assign(groups.kept)
    batch = asyncio.run(make_train_batch(groups.kept, config, STEP, 10, None))
    stats = learner.learn(batch)
    runtime = SimpleNamespace(status=Status(), counters=Counters(100, 1.0, 1.0, 1.0, 0, 90, 10))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "time", SimpleNamespace(monotonic=iter([50.0, 60.0]).__next__))
        recorder = metrics.StepRecorder(
            runtime, RunFolder(folder), SimpleNamespace(log=lambda *_: None), 2, 10
        )
        runtime.counters = Counters(350, 5.0, 4.0, 1.5, 3 * 2**29, 330, 100, 0.25)
        recorder.record_step(STEP, groups, estimator.count_zero_advantage(groups.all), batch, stats)
    (row,) = recorder.folder.metrics.read()
    return row


def norm_of_gradient(loss, model):
    return math.hypot(*(float(part.norm()) for part in torch.autograd.grad(loss, list(model.parameters()))))


@pytest.fixture(scope="module")
def worked_step(tmp_path_factory):
    policy, decoder, model = CPU.load()
    right, wrong = sampled(model, [10, 11, 12], 0.01), sampled(model, [20], 0.05)
    stale = sampled(model, [30, 31], math.log(2), version=0)
    flat, left_out = sampled(model, [40, 41]), sampled(model, [50, 51, 52, 53])
    kept = [
        group(episode(1, right, scores={"length": 3}), episode("failed", wrong, stale)),
        group(episode(0.5, flat, scores={"length": 8}), episode("unscored", left_out)),
    ]
    cached = group(replace(episode(1), calls=[]), replace(episode(1), calls=[]))
    train = {"algorithm": "dr_grpo", "aggregation": "token-mean", "lr": 0.02, "warmup_steps": 4}
    row = logged(
        tmp_path_factory.mktemp("run"),
        make_learner(policy, decoder),
        StepGroups([*kept, cached], kept),
        **train,
    )

    # Advantages are 0.5 and -0.5, a stale token weighs 2, and the 2 tokens with no advantage count too.
    sums = [plain_logprobs(model, PROMPT, one.completion_ids).sum() for one in (right, wrong, stale)]
    surrogate = -(0.5 * sums[0] - 0.5 * sums[1] - 2 * 0.5 * sums[2]) / 8
    return row, {
        "step": STEP,
        "reward_mean": (1 + 0 + 0.5 + 1 + 1) / 5,
        "episodes_scored": 4,
        "episodes_failed": 1,
        "episodes_unscored": 1,
        "episodes_without_calls": 2,
        "scores": {"length": 5.5},
        "signal_share": 1 / 3,
        "no_signal_share": 2 / 3,
        "groups_dropped": 1,
        "entropy": -sum(sum(one.logprobs) for one in (right, wrong, stale, flat, left_out)) / 12,
        "reply_tokens_mean": 12 / 5,
        "stale_share": 2 / 8,
        "max_lag": 2,
        "tokens_total": 4 * 3 + 8,
        "tokens_computed": 3 + 2 + 0 + 1,  # the prompt once, and each reply with an advantage less its last
        "loss": -(0.5 * 3 - 0.5 * 1 - 2 * 0.5 * 2) / 8,
        "grad_norm": norm_of_gradient(surrogate, model),
        "clip_fraction": 0,
        "kl": None,
        "teacher_kl": None,
        "value_loss": None,
        "logprob_gap": (3 * 0.01 + 0.05) / 4,
        "logprob_gap_worst": 0.05,
        "updates": 1,
        "skipped_updates": 0,
        "lr": 0.02 * 3 / 4,
        "step_s": 10,
        "sample_s": 4,
        "learn_s": 3,
        "save_s": 0.5,
        "sync_s": 0.25,
        "agent_wait_s": 2.25,
        "busy_share": 0.7,
        "tokens_per_s": 25,
        "tokens_per_pass": 240 / 150,
        "peak_memory_gib": 1.5,
    }


def assert_row(row, by_hand):
    assert row.keys() == by_hand.keys()
    for name, value in by_hand.items():
        assert row[name] == (pytest.approx(value, rel=1e-3) if isinstance(value, float) else value), name


def test_every_metric_of_a_step(worked_step):
    assert_row(*worked_step)


@pytest.fixture
def pair():
    """A learner, a copy of its model, and one group: a right reply of three tokens and a wrong one of one."""
    policy, decoder, model = CPU.load()
    groups = [group(episode(1, sampled(model, [10, 11, 12])), episode(0, sampled(model, [20])))]
    return make_learner(policy, decoder), model, StepGroups(groups, groups)


def logprobs_of(model):
    return torch.cat([plain_logprobs(model, PROMPT, ids) for ids in ([10, 11, 12], [20])])


def test_clip_fraction_is_the_mean_over_updates(tmp_path, pair):
    learner, model, groups = pair
    row = logged(tmp_path, learner, groups, algorithm="dr_grpo", epochs_per_step=2, lr=0.01, clip_low=0.999)
    before, adam = logprobs_of(model), torch.optim.Adam(model.parameters(), 0.01)
    (-before @ torch.tensor([1.0, 1, 1, -1])).backward()
    adam.step()
    ratios = (logprobs_of(model) - before).exp()
    assert (int((ratios[:3] > 1.2).sum()), bool(ratios[3] < 0.001)) == (3, False)
    assert (row["clip_fraction"], row["updates"]) == ((0 + 3 / 4) / 2, 2)


def test_kl_is_the_mean_over_tokens(tmp_path, pair):
    learner, model, groups = pair
    policy, decoder, other = CPU.load(prepare=lambda model: model.lm_head.weight.data.mul_(3))
    learner = replace(learner, reference=Network(policy, decoder, learner.actor._context))
    apart = (logprobs_of(model) - logprobs_of(other)).tolist()
    expected = statistics.fmean(math.exp(-d) + d - 1 for d in apart)
    assert logged(tmp_path, learner, groups, kl_coef=0.1)["kl"] == pytest.approx(expected, rel=1e-3)


def test_value_loss_of_a_new_critic_is_half_the_mean_squared_return(tmp_path, pair):
    learner, _, groups = pair
    model = tiny_model()
    add_value_head(model)
    critic = make_learner(place(model, torch.device("cpu"), torch.float32, trainable=True), None).actor
    row = logged(tmp_path, replace(learner, critic=critic), groups, algorithm="ppo", updates_per_step=1)
    assert row["value_loss"] == pytest.approx((3 * 1**2 + 0) / 4 / 2)


def test_a_gradient_that_is_not_finite_counts_as_skipped(tmp_path, pair):
    learner, _, groups = pair
    learner = replace(learner, custom_loss=lambda logprobs, *_: logprobs.sqrt())
    row = logged(tmp_path, learner, groups, loss="mine.py:loss", epochs_per_step=2)
    assert (row["updates"], row["skipped_updates"]) == (0, 2)


SHOWN = [{"role": "user", "content": "Task"}, {"role": "assistant", "content": "ok"}]
AGENT = """
from agent import solve as ask

def solve(task, llm):
    answer = "cached" if task["number"] in (0, 100) else ask(task, llm)
    assert task["number"] != 101
    return answer

def score(task, answer):
    return None if task["number"] == 102 else {"reward": task["number"] / 100, "twice": 2 * task["number"]}
"""
# scikit-learn is kept out of the model process's own imports, and must not be kept from the user's.
LOSS = """
import sys
assert "sklearn" not in sys.modules
import sklearn

def loss(logprobs, old_logprobs, advantages):
    return -advantages * logprobs
"""


@pytest.fixture(scope="module")
def real_run(tmp_path_factory, model_dir):
    project = Project(tmp_path_factory.mktemp("project"), model_dir, tasks=2)
    for name, text in {"cached.py": AGENT, "mine.py": LOSS, "sklearn.py": ""}.items():
        (project.folder / name).write_text(text)
    write_rows(project.folder / "shown.jsonl", [{"messages": SHOWN}])
    settings = ["agent.function=cached.py:solve", "agent.scorer=cached.py:score", "agent.retries=0"]
    settings += ["data.val=val.jsonl", "warm_start.data=shown.jsonl", "warm_start.batch_size=1"]
    etude.train(project.config, [*settings, "train.loss=mine.py:loss", "train.steps=5"])
    return project.run


def test_a_real_run_logs_no_metric_that_is_not_worked_out_and_documented(real_run, worked_step):
    names = real_run.metrics.read()[0].keys()
    assert names == worked_step[1].keys()
    table = (DOCS / "runs.md").read_text(encoding="utf-8").partition("| Metric | Meaning |")[2]
    first_cells = re.findall(r"^\|(.*?)\|", table.partition("\n\n")[0], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) == names - {"step"}


def test_every_metric_of_a_validation(real_run):
    by_hand = {
        "stage": "rl",
        "step": 5,
        "reward_mean": (1.00 + 0 + 1.03) / 3,
        "episodes_scored": 2,
        "episodes_failed": 1,
        "episodes_unscored": 1,
        "scores": {"twice": 203},
        "wrong_reward": 0,
    }
    row = real_run.validation_log.read()[-1]
    del row["conditions"]  # settings, not measurements
    assert_row(row, by_hand)


def test_every_metric_of_the_warm_start(real_run, model_dir):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    ((prompt, reply),) = encode_demonstration(ChatTokenizer(tiny_tokenizer(), {}), SHOWN)
    loss = -plain_logprobs(model, prompt, reply).mean()
    by_hand = {"step": 1, "loss": loss.item(), "grad_norm": norm_of_gradient(loss, model)}
    assert_row(real_run.warm_start_log.read()[0], by_hand | {"tokens_computed": len(prompt + reply) - 1})


def test_a_real_run_counts_and_warns_of_cached_answers_and_of_no_signal(real_run):
    assert [row["episodes_without_calls"] for row in real_run.metrics.read()] == [4] * 5
    log = (real_run.path / "logs" / "run.log").read_text()
    assert log.count("WARNING In 4 of 8 episodes the agent was scored without calling the model") == 1
    assert log.count("In 1 of 4 episodes the agent was scored without calling the model") == 3
    assert log.count("4 with no model call") == 5
    assert re.search("Nothing was learned in 5 steps.*DSPy", log)
