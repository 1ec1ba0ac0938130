"""What the learner is asked and what it answers. No tensors: the training loop builds these."""

from dataclasses import dataclass, field

from etude.errors import RunError


@dataclass(frozen=True)
class Example:
    """A reply to learn from. A demonstration has no sampler's log-probabilities or versions."""

    prompt_ids: list[int]
    completion_ids: list[int]
    advantage: float = 1.0
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class MiniBatch:
    """The examples of one optimiser update."""

    examples: list[Example]
    loss_tokens: int  # the loss's denominator, which also counts replies skipped for a zero advantage


@dataclass(frozen=True)
class PolicyObjective:
    version: int  # of the weights before this step
    temperature: float
    clip_low: float
    clip_high: float
    max_logprob_gap: float


@dataclass(frozen=True)
class Lesson:
    """One step's work. With no objective it is supervised."""

    mini_batches: list[MiniBatch]
    lr: float
    max_grad_norm: float
    objective: PolicyObjective | None = None


@dataclass
class LessonReport:
    loss: float = 0.0
    grad_norm: float = 0.0
    logprob_gap: float | None = None
    clip_fraction: float = 0.0
    tokens_computed: int = 0
    updates: int = 0
    skipped_updates: int = 0  # for a gradient that was not finite
    warnings: list[str] = field(default_factory=list)


class LessonRefused(RunError):
    """The learner stopped before it changed anything, so its weights are still worth saving."""
