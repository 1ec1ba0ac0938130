"""What is evaluated or compared with: a checkpoint, a model, an endpoint or a recorded validation."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from etude.config import Config
from etude.data.image_files import load_images
from etude.errors import ConfigError
from etude.gateway import EndpointBackend
from etude.records import Evaluation, Task
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.runtime import Runtime
from etude.store.checkpoints import Hold, TrainState
from etude.store.run_folder import RunFolder
from etude.training.evaluation.rounds import Round, task_index
from etude.training.inputs import require_model_folder

logger = logging.getLogger(__name__)

T = TypeVar("T")

ENDPOINT_KEY_VARIABLE = "ETUDE_ENDPOINT_KEY"


@dataclass(frozen=True)
class EvalTarget:
    name: str
    model: str
    state: TrainState
    endpoint: str | None = None
    revision: str = "main"
    hold: Hold | None = None  # keeps a live run from pruning the checkpoint
    quantization: str | None = None  # a checkpoint has its own

    async def run(self, runtime: Runtime, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Starts the runtime with this model, and then does the work."""
        settings = runtime.config.model
        if self.endpoint:
            key = os.environ.get(ENDPOINT_KEY_VARIABLE)
            await runtime.start_with_endpoint(
                EndpointBackend(self.endpoint, self.model, key, settings.chat_template_kwargs)
            )
            return await work()
        await runtime.start_with_model(
            LoadRequest(
                self.model,
                settings.device,
                settings.max_context,
                False,
                version=self.state.step,
                revision=self.revision,
                trust_remote_code=settings.trust_remote_code,
                speculate=runtime.config.sampling.speculate,
                image_kwargs=settings.image_kwargs,
                quantization=self.quantization,
            )
        )
        return await runtime.supervise(work())


def find_target(
    config: Config, checkpoint: str | None = None, model: str | None = None, endpoint: str | None = None
) -> EvalTarget:
    if checkpoint is not None and (model or endpoint):
        raise ConfigError("Give a checkpoint, or a model or an endpoint, not both.")
    if endpoint:
        if not (model and endpoint.startswith(("http://", "https://"))):
            raise ConfigError(
                "An endpoint needs a URL and a model: --endpoint http://HOST:PORT/v1 --model NAME."
            )
        return EvalTarget(f"{model} at an endpoint", model, TrainState(config.seed), endpoint)
    if model:
        return model_target(model)
    if checkpoint is None and not RunFolder(config.run_dir).checkpoints.last():
        logger.info("%s has no checkpoint yet, so the untrained model is used.", config.run_dir)
        return untrained_target(config)
    return checkpoint_target(RunFolder.open(config.run_dir).hold_checkpoint(checkpoint or "last"))


def find_model_or_run(name: str, checkpoint: str | None) -> EvalTarget:
    """A run folder's checkpoint, a model's folder or a hub name."""
    if RunFolder(Path(name)).exists():
        return checkpoint_target(RunFolder.open(Path(name).resolve()).hold_checkpoint(checkpoint or "last"))
    if checkpoint is not None:
        raise ConfigError(f"{name} is not a run folder, so it has no checkpoints. Leave out --checkpoint.")
    return model_target(name)


def checkpoint_target(hold: Hold) -> EvalTarget:
    folder, state = hold.checkpoint.folder, hold.checkpoint.state
    return EvalTarget(f"checkpoint {state.name}", str(folder), state, hold=hold)


def untrained_target(config: Config) -> EvalTarget:
    require_model_folder(config.model.path)
    model, state = config.model, TrainState(config.seed)
    name = f"untrained {model.path}"
    return EvalTarget(name, model.path, state, revision=model.revision, quantization=model.quantization)


def model_target(model: str) -> EvalTarget:
    """A folder, from the current one, or else a hub name."""
    folder = Path(model)
    if not (model.startswith((".", "/")) or os.path.lexists(folder)):
        return EvalTarget(model, model, TrainState(0))
    if not (folder / "config.json").is_file():
        raise ConfigError(
            f"There is no model in {folder.resolve()}: it has no config.json. "
            "Give a model's folder, such as `etude export` writes, or a hub name."
        )
    return EvalTarget(model, str(folder.resolve()), TrainState(0))


@dataclass(frozen=True)
class Recorded:
    name: str
    results: Round


def find_baseline(config: Config, tasks: list[Task], wanted: str) -> EvalTarget | Recorded:
    if wanted == "untrained":
        return untrained_target(config)
    if wanted in ("last", "best"):
        return find_target(config, checkpoint=wanted)
    if wanted.isdecimal():
        return _at_step(config, tasks, int(wanted))
    if "/" in wanted or os.path.lexists(wanted):
        return model_target(wanted)
    raise ConfigError(
        f"There is nothing named {wanted!r} to compare with. "
        "Give untrained, last, best, a step, a model's folder or a hub name such as OWNER/MODEL."
    )


def _at_step(config: Config, tasks: list[Task], step: int) -> EvalTarget | Recorded:
    """Most checkpoints are pruned, but their validation episodes stay."""
    folder = RunFolder.open(config.run_dir)
    kept = {checkpoint.state.step for checkpoint in folder.checkpoints.all()}
    validated = {validation.step: validation for validation in folder.validations()}
    if step in kept:
        return find_target(config, checkpoint=str(step))
    if step in validated:
        return _read_recorded(config, tasks, folder, validated[step])
    steps = ", ".join(map(str, sorted(kept | validated.keys())))
    raise ConfigError(f"Step {step} has no checkpoint and no validation. Use one that has: {steps}.")


def _read_recorded(config: Config, tasks: list[Task], folder: RunFolder, validation: Evaluation) -> Recorded:
    stored = folder.episodes.read(validation.step, "val")
    episodes = [episode for episode in stored if episode.stage == validation.stage]
    known, temperature = dict(enumerate(tasks)), config.validation.temperature
    same_tasks = all(load_images(known.get(task_index(episode))) == episode.task for episode in episodes)
    temperatures = {call.temperature for episode in episodes for call in episode.calls}
    if not same_tasks or temperatures != {temperature}:
        raise ConfigError(
            f"Step {validation.step} has no checkpoint, and its validation had other tasks or another "
            "temperature. Use the run's own data.val and validation.temperature."
        )
    moment = {"untrained": "before training", "warm_start": "after the warm start"}
    samples = max(Counter(map(task_index, episodes)).values())
    return Recorded(
        f"the validation recorded {moment.get(validation.stage, f'at step {validation.step}')}",
        Round(temperature, samples, episodes),
    )
