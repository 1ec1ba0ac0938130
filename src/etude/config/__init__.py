"""Typed settings. `config.loading` reads them from TOML."""

from pathlib import Path
from typing import Self

from pydantic import ValidationInfo, model_validator

from etude.config.agent import AgentSettings, DataSettings
from etude.config.base import ConfigPath, Section, base_dir
from etude.config.model import ModelSettings, SamplingSettings
from etude.config.services import ClusterSettings, SamplerSettings, ServiceSettings
from etude.config.teacher import TeacherSettings
from etude.config.train import TrackerSettings, TrainSettings, ValidationSettings, WarmStartSettings
from etude.config.workspace import WorkspaceSettings


class Config(Section):
    run_dir: ConfigPath
    """The run folder."""
    seed: int = 0
    """Decides the order of tasks and every sampled token."""
    model: ModelSettings
    data: DataSettings
    agent: AgentSettings
    workspace: WorkspaceSettings | None = None
    sampling: SamplingSettings = SamplingSettings()
    train: TrainSettings = TrainSettings()
    validation: ValidationSettings = ValidationSettings()
    warm_start: WarmStartSettings | None = None
    teacher: TeacherSettings | None = None
    cluster: ClusterSettings = ClusterSettings()
    sampler: SamplerSettings = SamplerSettings()
    trackers: TrackerSettings = TrackerSettings()
    services: list[ServiceSettings] = []

    _base_dir: Path

    @property
    def base_dir(self) -> Path:
        """The config's folder: relative paths start here, and agents and services run here."""
        return self._base_dir

    @property
    def agent_services(self) -> list[ServiceSettings]:
        return [service for service in self.services if service.name != self.sampler.service]

    @property
    def teacher_coef(self) -> float | None:
        return self.teacher.coef if self.teacher else None

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        self._base_dir = base_dir(info)
        if not self.train.uses_rewards and not self.teacher_coef:
            raise ValueError(
                "this algorithm learns only from a teacher; "
                + ("set teacher.coef above 0" if self.teacher else "set teacher.path or teacher.url")
            )
        names = [service.name for service in self.services]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"two services are named {repeated[0]!r}; rename one")
        if (wanted := self.sampler.service) and wanted not in names:
            raise ValueError(
                f"sampler.service is {wanted!r}, but no [[services]] entry has that name; add one"
            )
        is_offline = self.workspace and self.workspace.sandbox and not self.workspace.network
        if is_offline and self.agent_services and (self.agent.command or self.agent.agent_class):
            raise ValueError(
                f"the agent runs in a sandbox with no network, and so cannot reach the service "
                f"{self.agent_services[0].name!r}; set workspace.network = true"
            )
        if self.model.quantization and not self.model.lora_rank:
            raise ValueError(
                "4-bit weights cannot be trained; set model.lora_rank, or remove model.quantization"
            )
        if self.model.quantization and self.sampler.engine != "embedded":
            raise ValueError(
                f"{self.sampler.engine} would not sample from the learner's 4-bit weights; remove "
                "model.quantization, or remove [sampler] to use the embedded one"
            )
        if self.sampling.speculate is True and self.sampler.engine != "embedded":
            raise ValueError(
                f"sampling.speculate is true, but Etude cannot speculate on {self.sampler.engine}; "
                'set it to "auto" or false'
            )
        return self
