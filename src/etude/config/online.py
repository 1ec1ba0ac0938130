"""The settings as `etude serve` reads them: outside agents take the place of tasks and runners."""

from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from etude.config import Config
from etude.config.agent import AgentSettings, DataSettings
from etude.config.algorithm import GROUP_BASELINES, PRESETS
from etude.config.train import TrainSettings


class OutsideAgentSettings(AgentSettings):
    must_be_named: ClassVar[bool] = False

    timeout_s: float = Field(3600, gt=0)


class OnlineConfig(Config):
    data: DataSettings = DataSettings()
    agent: OutsideAgentSettings = OutsideAgentSettings()
    train: TrainSettings = Field(default={}, validate_default=True)

    @field_validator("train", mode="before")
    @classmethod
    def _do_without_groups(cls, given: Any) -> Any:
        """Overrides a preset's group settings. The user's own are kept, so that the check refuses them."""
        if not isinstance(given, dict):
            return given
        preset = PRESETS.get(str(given.get("algorithm")), {})
        defaults: dict[str, Any] = {"max_refills": 0}
        if preset.get("advantage") not in ("gae", "zero"):
            is_alone = given.get("tasks_per_step") == (preset | given).get("group_size") == 1
            defaults["advantage"] = "running" if is_alone else "batch"
        return defaults | given

    @model_validator(mode="after")
    def _check_online(self) -> Self:
        train = self.train
        if train.advantage in GROUP_BASELINES:
            raise ValueError(
                f"train.advantage is {train.advantage}, but online episodes come in no groups; remove it, "
                'or set it to "batch" or "running"'
            )
        if train.max_refills:
            raise ValueError("train.max_refills resamples groups, and online there are none; remove it")
        if train.prioritize_tasks:
            raise ValueError("train.prioritize_tasks chooses tasks, and online the agents do; remove it")
        if train.epochs:
            raise ValueError("train.epochs counts passes over a data set; set train.steps, or neither")
        if train.steps is None and train.lr_schedule != "constant":
            raise ValueError("train.lr_schedule needs a last step; set train.steps, or remove the schedule")
        if (self.data.val or self.agent_services) and not self.agent.kinds:
            setting = "data.val" if self.data.val else "[[services]]"
            raise ValueError(f"{setting} needs an agent for Etude to run; set agent.function, or remove it")
        if self.workspace and not self.data.val:
            raise ValueError(
                "[workspace] is for episodes that Etude runs, which online are only those of data.val; "
                "remove it, and let each outside agent make its own folder"
            )
        return self
