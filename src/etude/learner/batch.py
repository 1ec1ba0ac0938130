"""The learner's input and output. No tensors: the training loop builds these."""

from dataclasses import dataclass, field
from itertools import islice

from etude.config.train import TrainSettings
from etude.errors import RunError
from etude.records import PromptIds, PromptImage, TokenValues

OUT_OF_MEMORY = "Out of memory"  # begins the warning that passes were made smaller


@dataclass(frozen=True)
class Example:
    """A reply to learn from. A demonstration has no sampler's log-probabilities or versions."""

    prompt_ids: PromptIds
    completion_ids: list[int]
    advantage: float = 1.0
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    episode: int = 0  # an episode's examples stand together, in the order of its calls
    weight: float = 1.0  # of each token in the loss
    # For a critic: the reward at its last token, and the discount on what follows.
    reward: float = 0.0
    discount: float = 1.0
    token_values: TokenValues = field(default_factory=dict, repr=False)
    images: tuple[PromptImage, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class MiniBatch:
    """The examples of one optimiser update, or one rank's part of them."""

    examples: list[Example]
    loss_tokens: int  # the loss's denominator, which counts other ranks' and skipped replies too


@dataclass(frozen=True)
class PolicyObjective:
    version: int  # of the weights before this step
    temperature: float
    settings: TrainSettings
    probe: Example | None = None  # scored only to compare the sampler with the learner
    teacher_coef: float | None = None  # None if there is no teacher


@dataclass(frozen=True)
class OptimizerSettings:
    lr: float
    max_grad_norm: float
    weight_decay: float = 0.0


@dataclass(frozen=True)
class TrainBatch:
    """One step's work. With no objective it is supervised."""

    mini_batches: list[MiniBatch]
    optimizer: OptimizerSettings
    objective: PolicyObjective | None = None


@dataclass
class TrainStats:
    # These add up across ranks.
    loss: float = 0.0
    clip_fraction: float = 0.0
    kl: float | None = None
    teacher_kl: float | None = None
    value_loss: float | None = None
    tokens_computed: int = 0
    # These are the same on every rank.
    grad_norm: float = 0.0
    logprob_gap: float | None = None
    logprob_gap_worst: float | None = None  # the mean over one call
    calls_past_gap: int = 0  # further off than one call may be
    updates: int = 0
    skipped_updates: int = 0  # for a gradient that was not finite
    warnings: list[str] = field(default_factory=list)
    advantages: dict[int, list[float]] = field(default_factory=dict)  # a critic's, by episode and example
    teacher_log_ratios: dict[int, list[list[float]]] = field(default_factory=dict)  # and these by token


def by_call(examples: list[Example], values: list[float]) -> dict[int, list[list[float]]]:
    """Splits a value for each reply token by episode, and then by example."""
    parts: dict[int, list[list[float]]] = {}
    remaining = iter(values)
    for example in examples:
        parts.setdefault(example.episode, []).append(list(islice(remaining, len(example.completion_ids))))
    return parts


class UpdateAborted(RunError):
    """The learner stopped before it changed anything, so its weights are still worth saving."""
