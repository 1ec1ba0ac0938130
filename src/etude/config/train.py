"""`[train]`, `[warm_start]`, `[validation]` and `[trackers]`: how a run trains and is measured."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etude.config.algorithm import AlgorithmSettings
from etude.config.base import DataFiles, Section

Schedule = Literal["constant", "linear", "cosine"]
TrackerName = Literal["swanlab", "tensorboard", "wandb"]


def _require_one_length(steps: int | None, epochs: float | None) -> None:
    if steps is not None and epochs is not None:
        raise ValueError("steps and epochs are both set; remove one")


class TrainSettings(AlgorithmSettings):
    steps: int | None = Field(None, ge=0)
    """Steps in all, so the same command resumes. Give this or `epochs`."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the training tasks, not counting refills. Default: 1, unless `steps` is given."""
    lr: float = Field(1e-6, gt=0)
    """AdamW's learning rate."""
    lr_schedule: Schedule = "constant"
    """Or `linear` or `cosine`, which fall towards zero at the last step."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the learning rate first rises."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Larger gradients are scaled down to this norm."""
    roles: Annotated[list[str], Field(min_length=1)] | None = None
    """Roles whose calls are trained. Default: all."""
    max_staleness: int = Field(0, ge=0)
    """Steps' worth of groups that may start ahead of the current step. 0 is synchronous."""
    save_every: int | None = Field(None, ge=1)
    """Steps between checkpoints. Default: every 15 minutes. The last step is always saved."""
    keep_checkpoints: int = Field(1, ge=1)
    """The latest checkpoints to keep whole. The best one's weights are kept too."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Most tokens in one pass. The fast path learns a longer call in pieces. Default: by free memory."""
    optimizer_state: Literal["auto", "device", "host"] = "auto"
    """Where the optimiser's state lives. `auto` follows the [memory plan](models.md#memory)."""
    max_logprob_gap: float = Field(0.1, gt=0)
    """The run stops if the sampler's and the learner's log-probabilities differ by more, on average."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_one_length(self.steps, self.epochs)
        return self


class WarmStartSettings(Section):
    data: DataFiles
    """[Demonstrations](data.md#demonstrations): conversations in any usual layout, or recorded episodes."""
    min_reward: float = 1.0
    """A recorded episode with a lower reward is left out."""
    steps: int | None = Field(None, ge=1)
    """Supervised steps. Give this or `epochs`."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the demonstrations. Default: 1, unless `steps` is given."""
    batch_size: int = Field(32, ge=1)
    """Demonstrations in one step."""
    lr: float = Field(1e-4, gt=0)
    """AdamW's learning rate during the warm start."""
    lr_schedule: Schedule = "constant"
    """As in `[train]`."""
    warmup_steps: int = Field(0, ge=0)
    """As in `[train]`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_one_length(self.steps, self.epochs)
        return self


class ValidationSettings(Section):
    every: int = Field(20, ge=1)
    """Steps between validations. One also runs before the first step and after the last."""
    samples: int = Field(1, ge=1)
    """Episodes for each task."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    limit: int | None = Field(None, ge=1)
    """Use only this many tasks, the same random ones each time."""


class TrackerSettings(Section):
    use: list[TrackerName] = []
    """Where metrics also go: any of `swanlab`, `tensorboard` and `wandb`. Each is an extra of that name."""
    project: str = Field("etude", min_length=1)
    """The project in SwanLab and Weights & Biases. The run is named after its folder."""
    offline: bool = False
    """SwanLab and Weights & Biases only write files in the run folder, to upload later."""
