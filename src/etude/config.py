"""Typed settings. `config_file` reads them from TOML."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator


def _base_dir(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("base_dir") or Path.cwd())


def _resolve(path: Path, info: ValidationInfo) -> Path:
    return (_base_dir(info) / path.expanduser()).resolve()


def _resolve_file(path: Path, info: ValidationInfo) -> Path:
    """A link keeps its name, which gives the format: the files of a download cache have no extension."""
    return _resolve(path.parent, info) / path.name if path.suffix else _resolve(path, info)


def _resolve_model(name: str, info: ValidationInfo) -> str:
    folder = _resolve(Path(name), info)
    return str(folder) if folder.exists() or name.startswith((".", "/", "~")) else name


def _check_reference(reference: str) -> str:
    module, _, name = reference.rpartition(":")
    if not module or not name.isidentifier():
        raise ValueError('write it as "file.py:function" or "package.module:function"')
    return reference


ConfigPath = Annotated[Path, Field(strict=False), AfterValidator(_resolve)]
DataPath = Annotated[Path, Field(strict=False), AfterValidator(_resolve_file)]
Reference = Annotated[str, AfterValidator(_check_reference)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelSettings(Section):
    path: Annotated[str, Field(min_length=1), AfterValidator(_resolve_model)]
    """A Hugging Face model name, or a folder."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes an NVIDIA GPU if there is one."""
    max_context: int | None = Field(None, ge=2)
    """Most tokens in one call, prompt and reply. Default: the model's limit."""


class DataSettings(Section):
    train: DataPath
    """Training tasks: JSON Lines, JSON, Parquet, CSV or TSV."""
    val: DataPath | None = None
    """Validation tasks."""
    hidden: list[str] = []
    """Task fields that the scorer sees and the agent does not."""


class AgentSettings(Section):
    function: Reference
    """The agent, as `file.py:function` or `package.module:function`."""
    scorer: Reference | None = None
    """The scorer, named the same way. Without one, the agent returns its own reward."""
    options: dict[str, Any] = {}
    """A free table, given to the agent as `llm.options` and to the scorer as `options`."""
    timeout_s: float = Field(300, gt=0)
    """Time for the agent, less its waits for the model, and the same again for the scorer."""
    failure_reward: float = 0.0
    """Reward of a failed episode, unless its group has a lower score."""
    retries: int = Field(1, ge=0)
    """Further tries for an unscored episode."""
    max_calls: int = Field(256, ge=1)
    """Most model calls in one episode."""
    concurrency: int = Field(512, ge=1)
    """Most episodes running at once."""
    workers: int | None = Field(None, ge=1)
    """Agent processes, and scorer processes. Default: by the number of cores."""


class SamplingSettings(Section):
    temperature: float = Field(1.0, gt=0)
    """Temperature of training episodes."""
    max_tokens: int = Field(512, ge=1)
    """Most tokens in one reply. An agent may ask for fewer."""


class TrainSettings(Section):
    algorithm: Literal["grpo"] = "grpo"
    """The algorithm."""
    steps: int | None = Field(None, ge=0)
    """Steps in all, so the same command resumes. Give this or `epochs`."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the training tasks. Default: 1, unless `steps` is given."""
    tasks_per_step: int = Field(32, ge=1)
    """Groups in one step."""
    group_size: int = 4
    """Episodes of each task, which are compared with each other."""
    lr: float = Field(1e-6, gt=0)
    """AdamW's learning rate."""
    updates_per_step: int = Field(1, ge=1)
    """Optimiser updates in one step, each on its share of the groups."""
    clip_low: float = Field(0.2, gt=0, lt=1)
    """The policy ratio is clipped below 1 minus this. It acts from a step's second update."""
    clip_high: float = Field(0.2, gt=0)
    """The policy ratio is clipped above 1 plus this."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Larger gradients are scaled down to this norm."""
    roles: Annotated[list[str], Field(min_length=1)] | None = None
    """Roles whose calls are trained. Default: all."""
    max_staleness: int = Field(0, ge=0)
    """Steps' worth of groups that may start ahead of the current step. 0 is synchronous."""
    save_every: int | None = Field(None, ge=1)
    """Steps between checkpoints. Default: every 15 minutes. The last step is always saved."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward and backward pass. Default: by free memory."""
    max_logprob_gap: float = Field(0.1, gt=0)
    """The run stops if the sampler's and the learner's log-probabilities differ by more, on average."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs are both set; remove one")
        if self.group_size < 2:
            raise ValueError("GRPO compares the episodes of a group; set group_size to 2 or more")
        if self.updates_per_step > self.tasks_per_step:
            raise ValueError("each update needs a group; lower updates_per_step to tasks_per_step or less")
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


class WarmStartSettings(Section):
    data: DataPath
    """Demonstrations: rows with `messages`, whose assistant turns are learned."""
    steps: int | None = Field(None, ge=1)
    """Supervised steps. Give this or `epochs`."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the demonstrations. Default: 1, unless `steps` is given."""
    batch_size: int = Field(32, ge=1)
    """Demonstrations in one step."""
    lr: float = Field(1e-4, gt=0)
    """AdamW's learning rate during the warm start."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs are both set; remove one")
        return self


class ClusterSettings(Section):
    devices: int = Field(1, ge=1, le=1)
    """Devices to train on. Only 1 is supported."""


class ServiceSettings(Section):
    name: str = Field(pattern=r"^\w[\w.-]*$")
    """The agent finds its URL at `llm.services[name]`."""
    command: Annotated[list[str], Field(min_length=1)] | None = None
    """Starts the server. `{port}` is replaced, here and in `env`."""
    url: str | None = Field(None, pattern=r"^https?://")
    """In place of `command`: a server that Etude does not own."""
    port: int | None = Field(None, ge=1, le=65535)
    """A fixed port; replicas take the ports after it. Default: a free one."""
    cwd: ConfigPath | None = None
    """Where the command runs. Default: the config's folder."""
    env: dict[str, str] = {}
    """Added to the command's environment."""
    replicas: int = Field(1, ge=1)
    """Copies to start. An episode stays on one."""
    ready_path: str | None = Field(None, pattern=r"^/")
    """A path whose GET status is below 400 while healthy. Default: `/`, where only 502 to 504 fail."""
    start_timeout_s: float = Field(120, gt=0)
    """Time to become ready."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        ignored = sorted(self.model_fields_set & {"port", "cwd", "env", "replicas"})
        if self.url and ignored:
            raise ValueError(f"a server given by url is not started by Etude; remove {', '.join(ignored)}")
        told_port = any("{port}" in text for text in [*(self.command or []), *self.env.values()])
        if self.command and not told_port and (self.port is None or self.replicas > 1):
            raise ValueError('the server cannot learn its port; put "{port}" in command or env')
        return self


class Config(Section):
    run_dir: ConfigPath
    """The run folder."""
    seed: int = 0
    """Decides the order of tasks and every sampled token."""
    model: ModelSettings
    data: DataSettings
    agent: AgentSettings
    sampling: SamplingSettings = SamplingSettings()
    train: TrainSettings = TrainSettings()
    validation: ValidationSettings = ValidationSettings()
    warm_start: WarmStartSettings | None = None
    cluster: ClusterSettings = ClusterSettings()
    services: list[ServiceSettings] = []

    _base_dir: Path

    @property
    def base_dir(self) -> Path:
        """The config's folder: relative paths start here, and agents and services run here."""
        return self._base_dir

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        self._base_dir = _base_dir(info)
        names = [service.name for service in self.services]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"two services are named {repeated[0]!r}; rename one")
        return self
