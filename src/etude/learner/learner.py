"""Turns a lesson into weight updates."""

import math
import sys
from collections.abc import Callable

import torch

from etude.errors import RunError
from etude.learner.batch import Example, Lesson, LessonRefused, LessonReport
from etude.learner.budget import Budget, choose_budget
from etude.learner.objective import MiniBatchLoss
from etude.learner.optimizer import Optimizer
from etude.learner.passes import PlainPass, Scorer, TreePass
from etude.learner.tree import pack_trees, single_rows
from etude.model.decoder import Decoder
from etude.model.device import is_out_of_memory
from etude.model.policy import Policy

_TOKENS_FOR_A_FAIR_GAP = 64


class Learner:
    def __init__(
        self,
        policy: Policy,
        decoder: Decoder | None,
        optimizer: Optimizer,
        micro_batch_tokens: int | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """With no decoder, each example takes the model's own forward pass."""
        self.optimizer = optimizer
        self.budget = choose_budget(decoder, micro_batch_tokens) if decoder else Budget(1, 0, sys.maxsize)
        self._pass = TreePass(decoder, self.budget) if decoder else PlainPass(policy.model)
        self._shares_tokens = decoder is not None
        self._device = policy.device
        self._on_progress = on_progress

    def learn(self, lesson: Lesson, update: bool = True) -> LessonReport:
        """Without `update`, the gradients are measured and thrown away."""
        report = LessonReport()
        if not lesson.mini_batches:
            return report
        temperature = lesson.objective.temperature if lesson.objective else 1.0
        losses = [MiniBatchLoss(batch, lesson.objective, self._device) for batch in lesson.mini_batches]
        with torch.no_grad():
            for loss in losses[1:]:
                self.run(loss.batch.examples, temperature, loss.record_old, report)
        norms = []
        for loss in losses:
            has_signal = any(example.advantage for example in loss.batch.examples)
            with torch.set_grad_enabled(has_signal):
                score = loss.score if has_signal else loss.record_old
                self.run(loss.batch.examples, temperature, score, report)
            if lesson.objective and loss is losses[0]:
                self._check_gap(losses, lesson.objective.max_logprob_gap if update else math.inf, report)
            if has_signal:
                norms.append(self._update(lesson, report) if update else self._measure())
        report.grad_norm = sum(norms) / max(1, len(norms))
        report.loss = sum(loss.loss for loss in losses) / len(losses)
        loss_tokens = sum(batch.loss_tokens for batch in lesson.mini_batches)
        report.clip_fraction = sum(loss.tokens_clipped for loss in losses) / loss_tokens
        return report

    def run(self, examples: list[Example], temperature: float, score: Scorer, report: LessonReport) -> None:
        """Accumulates the gradient of `score`. Out of memory, it starts again with smaller trees."""
        while failed_tokens := self._try_run(examples, temperature, score, report):
            self.optimizer.discard_gradients()
            if failed_tokens > self.budget.tokens_kept and failed_tokens > self.budget.tokens:
                raise (RunError if report.updates else LessonRefused)(
                    f"Out of memory while learning from one call of {failed_tokens} tokens. Shorten the "
                    "agent's prompts, lower sampling.max_tokens, or use a smaller model or more memory."
                )
            self.budget.halve(failed_tokens)
            report.warnings.append(f"Out of memory; going on with {self.budget.tokens} tokens in a pass.")

    def _try_run(
        self, examples: list[Example], temperature: float, score: Scorer, report: LessonReport
    ) -> int:
        """Returns the size of the tree that did not fit, or 0."""
        trees = pack_trees(examples, self.budget.tokens) if self._shares_tokens else single_rows(examples)
        for tree in trees:
            try:
                self._pass(tree, temperature, score)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                return len(tree.ids)
            report.tokens_computed += len(tree.ids)
            self._on_progress()
        return 0

    def _check_gap(self, losses: list[MiniBatchLoss], limit: float, report: LessonReport) -> None:
        gaps = torch.cat([loss.logprob_gaps() for loss in losses])
        if not len(gaps):
            return
        report.logprob_gap = float(gaps.mean())
        # Rounding can put a handful of tokens past the limit; a real fault puts them far past it.
        allowed = limit * max(1.0, math.sqrt(_TOKENS_FOR_A_FAIR_GAP / len(gaps)))
        if limit < math.inf and not report.logprob_gap <= allowed:
            self.optimizer.discard_gradients()
            raise LessonRefused(
                f"The sampler's and the learner's log-probabilities differ by {report.logprob_gap:.3g} on "
                f"average, past train.max_logprob_gap = {limit:g}, so this step was not trained. A very low "
                "sampling.temperature magnifies rounding: raise it, or the limit. Otherwise, report a bug."
            )

    def _update(self, lesson: Lesson, report: LessonReport) -> float:
        norm = self.optimizer.step(lesson.lr, lesson.max_grad_norm)
        if math.isfinite(norm):
            report.updates += 1
        else:
            report.skipped_updates += 1
            report.warnings.append("A gradient was not finite, so its update was skipped.")
        return norm

    def _measure(self) -> float:
        norm = self.optimizer.gradient_norm()
        self.optimizer.discard_gradients()
        return norm
