"""Scores a checkpoint, a model or an outside endpoint through the config's agent."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from etude.config import Config
from etude.engine.messages import LoadRequest
from etude.errors import ConfigError
from etude.gateway import EndpointBackend
from etude.records import Episode, Evaluation
from etude.store.checkpoints import Progress
from etude.store.run_folder import RunFolder
from etude.training.inputs import read_checked_tasks, require_model_folder
from etude.training.stack import Stack
from etude.training.status import Status
from etude.training.validation import judge, run_validation

logger = logging.getLogger(__name__)

ENDPOINT_KEY_VARIABLE = "ETUDE_ENDPOINT_KEY"


async def evaluate(
    config: Config,
    log_dir: Path,
    show: Callable[[Status], None],
    checkpoint: str | None,
    model: str | None,
    endpoint: str | None,
) -> tuple[Evaluation, list[Episode]]:
    if config.data.val is None:
        raise ConfigError("There are no tasks to evaluate on. Set data.val.")
    if checkpoint is not None and (model or endpoint):
        raise ConfigError("Give a checkpoint, or a model or an endpoint, not both.")
    if endpoint and not (model and endpoint.startswith(("http://", "https://"))):
        raise ConfigError("An endpoint needs a URL and a model: --endpoint http://HOST:PORT/v1 --model NAME.")
    tasks = read_checked_tasks(config, config.data.val)
    model, progress = (model, Progress(config.seed)) if model else _find_model(config, checkpoint)

    async with Stack.open(config, log_dir, show) as stack:
        if endpoint:
            await stack.start_with_endpoint(
                EndpointBackend(
                    endpoint, model, os.environ.get(ENDPOINT_KEY_VARIABLE), config.model.chat_template_kwargs
                )
            )
            episodes = await run_validation(stack, tasks, progress.stage, progress.step)
        else:
            path = str(Path(model).resolve()) if model.startswith(".") or Path(model).exists() else model
            require_model_folder(path)
            request = LoadRequest(
                path, config.model.device, config.model.max_context, False, version=progress.step
            )
            await stack.start_with_model(request)
            episodes = await stack.supervise(run_validation(stack, tasks, progress.stage, progress.step))
    return judge(episodes, progress.stage, progress.step), episodes


def _find_model(config: Config, checkpoint: str | None) -> tuple[str, Progress]:
    if checkpoint is None and not RunFolder(config.run_dir).checkpoints.last():
        logger.info("%s has no checkpoint yet, so the untrained model is evaluated.", config.run_dir)
        return config.model.path, Progress(config.seed)
    found = RunFolder.open(config.run_dir).find_checkpoint(checkpoint or "last")
    return str(found.folder), found.progress
