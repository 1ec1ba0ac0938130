"""Turns a batch into weight updates. Every rank takes the same steps, on its part of the examples."""

import dataclasses
import math
import statistics
from dataclasses import dataclass

from torch import Tensor

from etude.learner import critic, heads
from etude.learner.batch import (
    Example,
    MiniBatch,
    OptimizerSettings,
    PolicyObjective,
    TrainBatch,
    TrainStats,
    UpdateAborted,
    by_call,
)
from etude.learner.network import Network, TrainedNetwork
from etude.learner.objective import CustomLoss, MiniBatchLoss, PolicyLoss, TeacherScores, ValueLoss
from etude.learner.process_group import ProcessGroup
from etude.learner.teacher import LocalTeacher, served_scores
from etude.model.lora import adapter_off

_TOKENS_FOR_A_FAIR_GAP = 64
_WORST_CALL_FACTOR = 3  # one call may be this much further off than the limit on the mean


@dataclass(frozen=True)
class Learner:
    actor: TrainedNetwork
    process_group: ProcessGroup = dataclasses.field(default_factory=ProcessGroup)
    reference: Network | None = None  # may be the actor's own model, whose adapter is then switched off
    critic: TrainedNetwork | None = None
    custom_loss: CustomLoss | None = None
    teacher: LocalTeacher | None = None  # None also if a server has scored the examples

    def __post_init__(self) -> None:
        self.actor.replays_routing = True

    def learn(self, batch: TrainBatch, update: bool = True) -> TrainStats:
        """Without `update`, the gradients are measured and thrown away."""
        stats = TrainStats()
        adam = batch.optimizer if update else None
        if batch.objective:
            self._rl_step(batch.mini_batches, batch.objective, adam, stats)
            return stats
        for mini_batch in batch.mini_batches:
            loss = MiniBatchLoss(mini_batch, self.actor.policy.device)
            self.actor.run(mini_batch.examples, heads.LogprobHead(), loss.score, stats)
            stats.loss, stats.grad_norm = loss.loss, self._update_actor(adam, stats)
        return stats

    def _rl_step(
        self,
        batches: list[MiniBatch],
        objective: PolicyObjective,
        adam: OptimizerSettings | None,
        stats: TrainStats,
    ) -> None:
        settings, device = objective.settings, self.actor.policy.device
        plain = heads.LogprobHead(objective.temperature)
        trained = heads.LogprobHead(objective.temperature, with_entropy=bool(settings.entropy_coef))
        losses = [PolicyLoss(batch, objective, device, self.custom_loss) for batch in batches]
        probes = [PolicyLoss(MiniBatch([objective.probe], 1), objective, device)] if objective.probe else []
        for loss in losses[1:] + probes:
            loss.old, loss.old_is_known = self.actor.read(loss.batch.examples, plain, stats), True
        if not losses:
            self._check_gap(probes, settings.max_logprob_gap, stats)
            return
        for loss in losses:
            loss.reference = self._reference_logprobs(loss.batch.examples, plain, stats)
            loss.teacher = self._teacher_scores(loss.batch.examples, objective, stats)
        value_losses = self._estimate_advantages(losses, objective, stats)

        measured = []
        for number, loss in enumerate(losses * settings.epochs_per_step):
            if settings.loss == "gspo" and number:
                loss.note_current(self.actor.read(loss.batch.examples, plain, stats))
            self.actor.run(loss.batch.examples, trained, loss.score, stats)
            loss.old_is_known = True
            if not number:
                self._check_gap(losses + probes, settings.max_logprob_gap, stats, abort=bool(adam))
            measured.append((loss.loss, loss.clip_fraction, loss.kl, self._update_actor(adam, stats)))
        stats.loss, stats.clip_fraction, kl, stats.grad_norm = (
            sum(column) / len(column) for column in zip(*measured, strict=True)
        )
        stats.kl = kl if self.reference else None
        if objective.teacher_coef is not None:
            tokens = [loss.batch.loss_tokens for loss in losses]
            stats.teacher_kl = statistics.fmean([loss.teacher_kl for loss in losses], tokens)
            for loss in losses:
                stats.teacher_log_ratios |= by_call(loss.batch.examples, loss.teacher_log_ratios())
        if adam:  # the critic follows the same schedule
            adam = dataclasses.replace(adam, lr=adam.lr * settings.critic_lr / settings.lr)
        self._fit_critic(value_losses * settings.epochs_per_step, adam, stats)

    def _reference_logprobs(
        self, examples: list[Example], head: heads.LogprobHead, stats: TrainStats
    ) -> Tensor | None:
        if not self.reference:
            return None
        with adapter_off(self.reference.policy.model):
            return self.reference.read(examples, head, stats)

    def _teacher_scores(
        self, examples: list[Example], objective: PolicyObjective, stats: TrainStats
    ) -> TeacherScores | None:
        if objective.teacher_coef is None:
            return None
        if self.teacher:
            return self.teacher.score(examples, objective.temperature, self.process_group, stats)
        return served_scores(examples, objective.temperature, self.actor, self.process_group, stats)

    def _estimate_advantages(
        self, losses: list[PolicyLoss], objective: PolicyObjective, stats: TrainStats
    ) -> list[ValueLoss]:
        if not self.critic:
            return []
        settings = objective.settings
        raw, value_losses = [], []
        for loss in losses:
            values = self.critic.read(loss.batch.examples, heads.values, stats)
            raw.append(critic.estimate(loss.batch, values, settings.gae_lambda))
            value_losses.append(ValueLoss(loss.batch, values, values + raw[-1], settings.value_clip))
        for loss, advantages in zip(losses, critic.whiten(raw, self.process_group), strict=True):
            loss.advantages = advantages
            for episode, calls in by_call(loss.batch.examples, advantages.tolist()).items():
                stats.advantages[episode] = list(map(statistics.fmean, calls))
        return value_losses

    def _fit_critic(self, losses: list[ValueLoss], adam: OptimizerSettings | None, stats: TrainStats) -> None:
        if not self.critic:
            return
        measured = []
        for loss in losses:
            self.critic.run(loss.batch.examples, heads.values, loss.score, stats)
            measured.append(loss.loss)
            if not math.isfinite(_step(self.critic, adam)):
                stats.warnings.append("A gradient of the critic was not finite, so its update was skipped.")
        stats.value_loss = statistics.fmean(measured)

    def _check_gap(
        self, losses: list[PolicyLoss], limit: float, stats: TrainStats, abort: bool = True
    ) -> None:
        def allowed(tokens: float) -> float:
            """Rounding can put a few tokens past the limit; a real fault puts them far past it."""
            return limit * max(1.0, math.sqrt(_TOKENS_FOR_A_FAIR_GAP / tokens))

        calls = [gaps for loss in losses for gaps in loss.logprob_gaps() if len(gaps)]
        tokens, total = self.process_group.sum(sum(map(len, calls)), sum(float(gaps.sum()) for gaps in calls))
        if not tokens:
            return
        means = [(float(gaps.mean()), allowed(len(gaps))) for gaps in calls]
        stats.logprob_gap = total / tokens
        stats.logprob_gap_worst = self.process_group.max(max((mean for mean, _ in means), default=0.0))
        (far_off,) = self.process_group.sum(sum(mean > _WORST_CALL_FACTOR * most for mean, most in means))
        stats.calls_past_gap = int(far_off)
        if abort and (far_off or not stats.logprob_gap <= allowed(tokens)):
            self.actor.optimizer.discard_gradients()
            raise UpdateAborted(
                f"The sampler's and the learner's log-probabilities differ by {stats.logprob_gap:.3g} on "
                f"average and by {stats.logprob_gap_worst:.3g} in the worst call. train.max_logprob_gap = "
                f"{limit:g} allows {_WORST_CALL_FACTOR} times that in one call, so this step was not "
                "trained. A very low sampling.temperature magnifies rounding: raise it, or the limit. "
                "Otherwise, report a bug."
            )

    def _update_actor(self, adam: OptimizerSettings | None, stats: TrainStats) -> float:
        norm = _step(self.actor, adam)
        if not math.isfinite(norm):
            stats.skipped_updates += 1
            stats.warnings.append("A gradient was not finite, so its update was skipped.")
        elif adam:
            stats.updates += 1
        return norm


def _step(network: TrainedNetwork, adam: OptimizerSettings | None) -> float:
    """Returns the gradient's norm. With no settings, that is all it does."""
    if adam:
        return network.optimizer.step(adam)
    norm = network.optimizer.gradient_norm()
    network.optimizer.discard_gradients()
    return norm
