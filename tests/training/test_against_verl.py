"""Etude's numbers beside verl's, on seeded random inputs."""

import importlib.util
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from etude.config.train import TrainSettings
from etude.learner import critic, losses
from etude.learner.batch import Example, MiniBatch, PolicyObjective
from etude.learner.heads import LogprobHead
from etude.learner.objective import PolicyLoss, ValueLoss
from etude.learner.process_group import ProcessGroup
from etude.training import advantages
from etude.training.batching import lr_multiplier, token_weights
from etude.training.returns import overlong_penalty

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl; see .ci/run")

MODES = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
EPISODES, WIDTH, VOCAB = 12, 9, 7


@pytest.fixture(scope="module")
def verl():
    from verl.trainer.ppo import core_algos

    return core_algos


def assert_close(ours, theirs):
    ours, theirs = (torch.as_tensor(value, dtype=torch.float64) for value in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


class Rows:
    """verl's padded rows. Gaps in the mask are the prompts and tool results between an episode's calls."""

    def __init__(self, seed, mode="token-mean"):
        torch.manual_seed(seed)
        self.mask = torch.rand(EPISODES, WIDTH) < 0.7
        self.mask[:, 0] = True
        self.weights = token_weights(self.mask.sum(1).tolist(), mode, WIDTH)

    def batch(self, **by_token):
        """One call for each token, which is the most that an episode can be split."""
        examples = [
            Example([0], [0], logprobs=[0.0], versions=[0], episode=row, weight=self.weights[row], **more)
            for row, column in self.mask.nonzero().tolist()
            for more in [{name: float(values[row, column]) for name, values in by_token.items()}]
        ]
        return MiniBatch(examples, len(examples))


def score_in_pieces(loss, read):
    return sum(loss.score(piece, read[piece]) for piece in torch.randperm(len(read)).chunk(3))


def assert_same_loss_and_gradient(ours, theirs, inputs):
    assert_close(ours.detach(), theirs.detach())
    gradient, expected = (torch.autograd.grad(loss, inputs, retain_graph=True)[0] for loss in (ours, theirs))
    assert expected.abs().max() > 1e-4
    assert_close(gradient, expected)


@pytest.mark.parametrize("name", ["group_std", "group_mean", "leave_one_out"])
def test_group_advantages(verl, name):
    for seed in range(20):
        rng = random.Random(seed)
        groups = [[rng.choice([0, 1, rng.gauss(0, 2)]) for _ in range(rng.randint(2, 8))] for _ in range(6)]
        rewards = torch.tensor([[reward] for group in groups for reward in group], dtype=torch.float64)
        ids = np.array([index for index, group in enumerate(groups) for _ in group])
        inputs = (rewards, torch.ones_like(rewards), ids)
        if name == "leave_one_out":
            theirs, _ = verl.compute_rloo_outcome_advantage(*inputs)
        else:
            theirs, _ = verl.compute_grpo_outcome_advantage(*inputs, 1e-6, name == "group_std")
        assert_close([a for group in advantages.ESTIMATORS[name](groups) for a in group], theirs[:, 0])


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0.95), (0.9, 0.8), (0.99, 0)])
def test_gae(verl, gamma, lam):
    for seed in range(5):
        rows = Rows(seed)
        rewards, values = torch.randn(2, EPISODES, WIDTH, dtype=torch.float64) * rows.mask
        theirs, returns = verl.compute_gae_advantage_return(rewards, values, rows.mask.double(), gamma, lam)
        batch = rows.batch(reward=rewards, discount=torch.full_like(rewards, gamma))
        raw = critic.estimate(batch, values[rows.mask], lam)
        assert_close(raw + values[rows.mask], returns[rows.mask])
        assert_close(torch.cat(critic.whiten(list(raw.chunk(3)), ProcessGroup())), theirs[rows.mask])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "settings",
    [
        {"dual_clip": 3.0},
        {"clip_high": 0.28, "dual_clip": 1.5, "kl_coef": 0.1, "kl_estimator": "k1"},
        {"dual_clip": 10.0, "kl_coef": 0.3, "kl_estimator": "k2", "entropy_coef": 0.05},
        {"dual_clip": 3.0, "kl_coef": 0.2, "kl_estimator": "k3"},
        {"loss": "gspo", "clip_low": 0.1, "clip_high": 0.15},
    ],
)
def test_policy_losses_and_their_gradients(verl, mode, settings):
    from verl.workers.config import ActorConfig

    train = TrainSettings(**settings)
    clips = {"clip_ratio_low": train.clip_low, "clip_ratio_high": train.clip_high}
    config = ActorConfig(
        strategy="fsdp",
        rollout_n=1,
        ppo_micro_batch_size_per_gpu=1,
        clip_ratio_c=train.dual_clip or 3,
        **clips,
    )
    for seed in range(3):
        rows = Rows(seed, mode)
        mask = rows.mask
        logits = torch.randn(EPISODES, WIDTH, VOCAB, requires_grad=True)
        targets = torch.randint(VOCAB, (EPISODES, WIDTH))
        new = (logits / 0.8).log_softmax(2).gather(2, targets[..., None])[..., 0]
        old, reference = new.detach() + 0.5 * torch.randn(2, EPISODES, WIDTH)
        advantage = 0.3 * torch.randn(EPISODES, WIDTH)

        their_loss = verl.get_policy_loss_fn("gspo" if train.loss == "gspo" else "vanilla")
        theirs, metrics = their_loss(old, new, advantage, mask.float(), mode, config)
        kl = verl.agg_loss(verl.kl_penalty(new, reference, train.kl_estimator), mask.float(), mode)
        entropy = verl.compute_entropy_loss(logits / 0.8, mask.float(), mode)
        theirs = theirs + train.kl_coef * kl - train.entropy_coef * entropy

        loss = PolicyLoss(rows.batch(advantage=advantage), PolicyObjective(0, 0.8, train), logits.device)
        loss.old, loss.old_is_known = old[mask], True
        loss.reference = reference[mask] if train.kl_coef else None
        read = LogprobHead(0.8, with_entropy=True)(logits[mask], targets[mask], False)
        loss.note_current(read[:, 0].detach())
        assert_same_loss_and_gradient(score_in_pieces(loss, read), theirs, logits)
        assert loss.clip_fraction == pytest.approx(metrics["actor/pg_clipfrac"], abs=1e-6)
        assert loss.clip_fraction > 0


@pytest.mark.parametrize("mode", MODES)
def test_the_value_loss_and_its_gradient(verl, mode):
    rows = Rows(0, mode)
    values = (0.5 * torch.randn(EPISODES, WIDTH)).requires_grad_()
    old, returns = 0.5 * torch.randn(2, EPISODES, WIDTH)
    theirs, _ = verl.compute_value_loss(values, returns, old, rows.mask.float(), 0.5, mode)
    loss = ValueLoss(rows.batch(), old[rows.mask], returns[rows.mask], 0.5)
    assert_same_loss_and_gradient(score_in_pieces(loss, values[rows.mask][:, None]), theirs, values)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_kl_far_from_the_reference(verl, estimator):
    logprobs, reference = torch.linspace(-40, 0, 81).double(), torch.tensor(-15.0).double()
    ours = losses.kl_divergence(logprobs, reference, estimator)
    assert_close(ours, verl.kl_penalty(logprobs, reference, estimator))


def test_the_overlong_penalty(verl):
    from verl import DataProto
    from verl.workers.reward_manager.dapo import DAPORewardManager

    lengths = torch.arange(1, 21)
    data = DataProto.from_dict(
        {
            "prompts": torch.zeros(20, 1, dtype=torch.long),
            "responses": torch.zeros(20, 20, dtype=torch.long),
            "attention_mask": (torch.arange(21) <= lengths[:, None]).long(),
        },
        {"reward_model": [{"ground_truth": ""}] * 20, "data_source": [""] * 20},
    )
    tokenizer = SimpleNamespace(decode=lambda *_, **__: "", eos_token="$")
    buffer = SimpleNamespace(enable=True, len=5, penalty_factor=0.7, log=False)
    manager = DAPORewardManager(tokenizer, 0, lambda **_: 1.0, max_resp_len=20, overlong_buffer_cfg=buffer)
    assert_close([1 - overlong_penalty(int(n), 20, 0.25, 0.7) for n in lengths], manager(data).sum(1))


def test_the_cosine_schedule_after_its_warm_up(verl):
    from verl.utils.torch_functional import get_cosine_schedule_with_warmup

    (theirs,) = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 4, 30).lr_lambdas
    assert_close(
        [lr_multiplier("cosine", 4, n + 1, 30) for n in range(4, 30)], list(map(theirs, range(4, 30)))
    )
    assert [lr_multiplier("linear", 2, step, 6) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
