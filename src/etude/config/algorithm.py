"""The part of `[train]` that chooses the algorithm. A preset is only a set of defaults."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ModelWrapValidatorHandler, ValidationInfo, model_validator

from etude.config.base import Section, base_dir

Aggregation = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]
KlEstimator = Literal["k1", "k2", "k3"]

GROUP_BASELINES = ("group_std", "group_mean", "leave_one_out")

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "group_mean", "aggregation": "seq-mean-token-sum-norm"},
    "rloo": {"advantage": "leave_one_out"},
    "gspo": {
        "loss": "gspo",
        "aggregation": "seq-mean-token-mean",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
        "updates_per_step": 4,
    },
    "reinforce": {"advantage": "batch", "group_size": 1},
    "dapo": {
        "clip_high": 0.28,
        "dual_clip": 10.0,
        "max_refills": 10,
        "overlong_penalty": 1.0,
        "updates_per_step": 4,
    },
    "ppo": {"advantage": "gae", "group_size": 1, "dual_clip": 3.0, "updates_per_step": 4},
    "distill": {"advantage": "zero"},
}


def is_plugged_in(choice: str) -> bool:
    return ":" in choice


def _built_in_or_own(*names: str) -> AfterValidator:
    def check(choice: str, info: ValidationInfo) -> str:
        source, _, function = choice.rpartition(":")
        if choice not in names and not (source and function.isidentifier()):
            raise ValueError(f'choose {", ".join(names)}, or your own as "file.py:function"')
        return (
            f"{base_dir(info) / Path(source).expanduser()}:{function}" if source.endswith(".py") else choice
        )

    return AfterValidator(check)


class AlgorithmSettings(Section):
    algorithm: Literal["grpo", "dr_grpo", "rloo", "gspo", "reinforce", "dapo", "ppo", "distill"] = "grpo"
    """A [preset](algorithms.md) for the defaults below."""
    tasks_per_step: int = Field(32, ge=1)
    """Groups in one step."""
    group_size: int = Field(4, ge=1)
    """Episodes of each task."""
    advantage: Annotated[str, _built_in_or_own(*GROUP_BASELINES, "batch", "running", "gae", "zero")] = (
        "group_std"
    )
    """`group_std`, `group_mean`, `leave_one_out`, `batch`, `running`, `gae`, `zero` or `file.py:function`."""
    loss: Annotated[str, _built_in_or_own("clipped", "gspo")] = "clipped"
    """`clipped`, `gspo` or `file.py:function`."""
    aggregation: Aggregation = "token-mean"
    """Or `token-sum`, `seq-mean-token-sum`, `seq-mean-token-mean` or `seq-mean-token-sum-norm`."""
    updates_per_step: int = Field(1, ge=1)
    """Optimiser updates in one step, each on a mini-batch of the groups."""
    epochs_per_step: int = Field(1, ge=1)
    """Passes over a step's mini-batches."""
    clip_low: float = Field(0.2, gt=0, lt=1)
    """The policy ratio is clipped below 1 minus this. It acts from a step's second update."""
    clip_high: float = Field(0.2, gt=0)
    """The policy ratio is clipped above 1 plus this."""
    dual_clip: float = Field(0.0, ge=0)
    """Where the advantage is negative, the ratio is capped at this. 0 is off."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight in the loss of the KL divergence from `model.path`."""
    kl_estimator: KlEstimator = "k3"
    """`k1`, `k2` or `k3`."""
    entropy_coef: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    discount: float = Field(1.0, gt=0, le=1)
    """Multiplies a reward for each earlier turn."""
    max_refills: int = Field(0, ge=0)
    """Dynamic sampling: up to this many more steps' worth of groups replace those with zero variance."""
    prioritize_tasks: bool = False
    """[Favours tasks that had signal](algorithms.md#prioritized-tasks)."""
    episode_tokens: int | None = Field(None, ge=1)
    """An episode's limit of trained tokens, for the length penalty and the norm. Default: a call's limit."""
    overlong_penalty: float = Field(0.0, ge=0)
    """Subtracted from the return of an episode at its token limit."""
    overlong_buffer: float = Field(0.2, gt=0, le=1)
    """The last share of that limit, where the penalty grows from zero."""
    drop_truncated: bool = False
    """An episode with a truncated reply counts in the baseline but is not trained."""
    gae_lambda: float = Field(1.0, ge=0, le=1)
    """GAE's lambda, for each token."""
    critic_lr: float = Field(1e-5, gt=0)
    """The critic's learning rate."""
    value_clip: float = Field(0.5, gt=0)
    """How far a step may move the critic's values before their loss is clipped."""

    @property
    def episodes_per_step(self) -> int:
        return self.tasks_per_step * self.group_size

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def uses_rewards(self) -> bool:
        return self.advantage != "zero"

    @model_validator(mode="wrap")
    @classmethod
    def _apply_preset(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        preset = dict(PRESETS.get(str(given.get("algorithm")), {}))
        if "updates_per_step" in preset and type(tasks := given.get("tasks_per_step")) is int:
            preset["updates_per_step"] = max(1, min(preset["updates_per_step"], tasks))
        settings = validate(preset | given)
        for name, fix in settings._ignored():
            if name in given:
                raise ValueError(f"{name} would be ignored by this algorithm; remove it, or {fix}")
        for problem in settings._impossible():
            raise ValueError(problem)
        return settings

    def _ignored(self) -> Iterator[tuple[str, str]]:
        if not self.has_critic:
            yield from ((name, 'set algorithm = "ppo"') for name in ("gae_lambda", "critic_lr", "value_clip"))
        if not self.uses_rewards:
            rewarded = "choose an algorithm that uses rewards"
            yield from ((name, rewarded) for name in ("discount", "overlong_penalty"))
        if not self.kl_coef:
            yield "kl_estimator", "set kl_coef"
        if not self.overlong_penalty:
            yield "overlong_buffer", "set overlong_penalty"
            if self.aggregation != "seq-mean-token-sum-norm":
                yield "episode_tokens", "set overlong_penalty"
        if self.loss != "clipped":
            yield "dual_clip", 'set loss = "clipped"'
        if is_plugged_in(self.loss):
            yield from ((name, "clip in your loss") for name in ("clip_low", "clip_high"))

    def _impossible(self) -> Iterator[str]:
        if self.group_size < 2 and self.advantage in GROUP_BASELINES:
            yield (
                f"{self.algorithm.upper()} compares the episodes of a group; set group_size to 2 or more, "
                'or use algorithm = "reinforce" or "ppo" with its own advantage'
            )
        if self.max_refills and not self.uses_rewards:
            yield "dynamic sampling chooses groups by their rewards, which are not used; set max_refills = 0"
        if self.group_size < 2 and self.max_refills:
            yield "dynamic sampling would drop every group of one; raise group_size, or set max_refills = 0"
        if self.prioritize_tasks and not self.uses_rewards:
            yield "prioritize_tasks chooses tasks by their rewards, which are not used; remove it"
        if self.group_size < 2 and self.prioritize_tasks:
            yield "prioritize_tasks looks for rewards that differ in a group; raise group_size, or remove it"
        if self.advantage == "batch" and self.episodes_per_step < 2:
            yield 'a batch baseline needs two episodes; raise tasks_per_step, or set advantage = "running"'
        if self.has_critic and self.episodes_per_step < 2:
            yield (
                "a critic's advantages are centred over the step, which cancels a lone episode's reward; "
                "raise tasks_per_step, or use another algorithm"
            )
        if self.updates_per_step > self.tasks_per_step:
            yield "each update needs a group; lower updates_per_step to tasks_per_step or less"
        if 0 < self.dual_clip <= 1:
            yield "dual_clip caps a ratio that starts at 1; set it above 1, or to 0 for none"
