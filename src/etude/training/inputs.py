"""A run's data, read and checked before any process starts."""

import asyncio
import logging
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from etude.config import Config
from etude.config.online import OnlineConfig
from etude.data import read_demonstrations, require_fields
from etude.data.demonstrations import Demonstrations
from etude.data.image_files import load_images
from etude.data.tasks import TaskWithImages, find_password, open_tasks
from etude.errors import ConfigError, DataError
from etude.records import Episode, EpisodeSpec, Task
from etude.rollout.source import RunEpisode
from etude.store.checkpoints import TrainState
from etude.store.identity import Fingerprint, Identity, fingerprint_model, fingerprint_rows, fingerprint_text
from etude.store.layout import ADAPTER_CONFIG_FILE

logger = logging.getLogger(__name__)

ENDLESS = sys.maxsize  # the steps of a run that goes on until it is stopped


def rows_left(epochs: float | None, rows: int, done: int = 0) -> int:
    return max(0, math.ceil(round((epochs or 1) * rows, 9)) - done)


def count_steps(steps: int | None, epochs: float | None, rows: int, rows_per_step: int) -> int:
    return steps if steps is not None else math.ceil(rows_left(epochs, rows) / rows_per_step)


def tasks_done(state: TrainState, config: Config) -> int:
    """Formats 1 and 2 have no count, and their position in the tasks includes any refills."""
    if state.tasks_done is not None:
        return state.tasks_done
    if config.train.max_refills:
        return state.step * config.train.tasks_per_step
    return state.next_group - len(state.unfinished_groups)


def is_sql(config: Config) -> bool:
    return (config.agent.scorer or "").startswith("etude.recipes.sql.")


def read_checked_tasks(config: Config, path: Path | list[Path]) -> list[Task]:
    tasks = open_tasks(path, config.data.images)
    require_fields(tasks, config.data.hidden, path)
    if problem := find_password(tasks, path):
        if is_sql(config):
            raise DataError(problem)
        logger.warning("%s", problem)  # the user's own code may rely on it
    return tasks


def loading_images(run_episode: RunEpisode) -> RunEpisode:
    """Reads a task's images as its episode starts."""

    async def run(spec: EpisodeSpec) -> Episode:
        if isinstance(spec.task, TaskWithImages):
            spec = replace(spec, task=await asyncio.to_thread(load_images, spec.task))
        return await run_episode(spec)

    return run


def require_model_folder(path: str, setting: str = "model.path") -> None:
    if Path(path).is_absolute() and not any(
        (Path(path) / n).is_file() for n in ("config.json", ADAPTER_CONFIG_FILE)
    ):
        raise ConfigError(f"There is no model in {path}: it has no config.json. Correct {setting}.")


@dataclass(frozen=True)
class Inputs:
    train: list[Task]
    val: list[Task]
    demonstrations: Demonstrations
    identity: Identity
    steps: int
    last_step_shortfall: int = 0  # the tasks that it lacks, because the last epoch ends within it

    @classmethod
    def read(cls, config: Config) -> Self:
        require_model_folder(config.model.path)
        if config.teacher and config.teacher.path:
            require_model_folder(config.teacher.path, "teacher.path")
        train, train_source, steps = _read_training(config)
        identity = {
            "model.path": fingerprint_model(config.model.path),
            "data.train": train_source,
            "seed": fingerprint_text(str(config.seed)),
        }
        if lora := config.model.lora:
            identity["model.lora_rank"] = fingerprint_text("{} with alpha {:g}".format(*lora))
        if targets := config.model.lora_targets:
            identity["model.lora_targets"] = fingerprint_text(", ".join(sorted(set(targets))))
        if bits := config.model.quantization:
            identity["model.quantization"] = fingerprint_text(bits)
        if config.model.chat_template:
            template = [config.model.read_chat_template()]
            identity["model.chat_template"] = fingerprint_rows(config.model.chat_template, template)
        # A folder has no revisions.
        if (revision := config.model.revision) != "main" and not Path(config.model.path).is_dir():
            identity["model.revision"] = fingerprint_text(revision)
        val, demonstrations = [], Demonstrations()
        if config.data.val:
            val = read_checked_tasks(config, config.data.val)
            identity["data.val"] = fingerprint_rows(config.data.val, val)
        if warm_start := config.warm_start:
            demonstrations = read_demonstrations(
                warm_start.data, warm_start.min_reward, val, config.train.roles
            )
            identity["warm_start.data"] = fingerprint_rows(warm_start.data, demonstrations.contents)
            if demonstrations.has_episodes:
                identity["warm_start.min_reward"] = fingerprint_text(str(warm_start.min_reward))
        return cls(train, val, demonstrations, identity, steps)

    def resumed_at(self, state: TrainState, config: Config) -> Self:
        """Epochs count tasks, so the steps that are left depend on the tasks that are."""
        train = config.train
        if train.steps is not None or isinstance(config, OnlineConfig):
            return self
        left = rows_left(train.epochs, len(self.train), tasks_done(state, config))
        steps = state.step + math.ceil(left / train.tasks_per_step)
        return replace(self, steps=steps, last_step_shortfall=-left % train.tasks_per_step)


def _read_training(config: Config) -> tuple[list[Task], Fingerprint, int]:
    """The tasks, their fingerprint and the number of steps."""
    settings = config.train
    if isinstance(config, OnlineConfig):
        live = Fingerprint(name="the episodes sent to `etude serve`", fingerprint="online")
        return [], live, ENDLESS if settings.steps is None else settings.steps
    if config.data.train is None:
        raise ConfigError(
            "data.train: missing. Set it to a file of tasks, or train on outside agents with `etude serve`."
        )
    tasks = read_checked_tasks(config, config.data.train)
    steps = count_steps(settings.steps, settings.epochs, len(tasks), settings.tasks_per_step)
    return tasks, fingerprint_rows(config.data.train, tasks), steps
