"""Reads the log of `etude init sql --queries`, and runs the model that writes its questions."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openai

from etude.config.loading import load_config
from etude.data.files import format_of, read_text, require_file
from etude.errors import ConfigError, RunError
from etude.processes.concurrency import run_together
from etude.processes.interrupts import run_interruptibly
from etude.recipes.sql import ask
from etude.recipes.sql.data.query_log import QueryLog
from etude.recipes.sql.data.sources import Problem
from etude.recipes.sql.prompts import Messages
from etude.records import Episode, EpisodeSpec
from etude.runtime.runtime import Runtime
from etude.runtime.status import Status
from etude.store.checkpoints import TrainState
from etude.training.display import reporting, temporary_logs
from etude.training.evaluation.targets import ENDPOINT_KEY_VARIABLE, EvalTarget, find_model_or_run

logger = logging.getLogger(__name__)

_TABLE_FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx")
_LOCAL_TOKENS, _ENDPOINT_TOKENS = 160, 2048  # a served model may think first, and cannot be told not to


def open_log(path: Path | None, writer: str | None) -> QueryLog:
    if path is None or not writer:
        raise ConfigError("--queries and --writer go together. Give a log, and a model or an endpoint's URL.")
    require_file(path)
    text = None if format_of(path) in _TABLE_FORMATS else read_text(path)
    if writer.startswith(("http://", "https://")):
        url, _, name = writer.partition("#")
        name = name or _only_model(url)
        target = EvalTarget(name, name, TrainState(0), url)
    else:
        target = find_model_or_run(writer, None)
    return QueryLog(path, text, target.name, functools.partial(_ask_writer, target))


def _only_model(url: str) -> str:
    key = os.environ.get(ENDPOINT_KEY_VARIABLE, "").strip() or "none"
    fix = "Name the model after the URL, as in --writer http://HOST:PORT/v1#NAME."
    try:
        with openai.OpenAI(base_url=url, api_key=key, timeout=30, max_retries=0) as client:
            names = [model.id for model in client.models.list()]
    except (openai.APIConnectionError, openai.AuthenticationError) as error:
        cause = "it refused the key" if isinstance(error, openai.AuthenticationError) else "it did not answer"
        raise ConfigError(
            f"Cannot use the writer: {cause}. Check its URL and {ENDPOINT_KEY_VARIABLE}."
        ) from None
    except (openai.OpenAIError, AttributeError, TypeError, ValueError):
        raise ConfigError(f"The writer's endpoint does not list its models. {fix}") from None
    if len(names) != 1:
        raise ConfigError(f"The writer's endpoint has {len(names)} models ({', '.join(names[:10])}). {fix}")
    return names[0]


def _ask_writer(target: EvalTarget, prompts: list[Messages]) -> list[str | Problem]:
    with temporary_logs("etude-writer-") as log_dir, reporting(log_dir) as show:
        logger.info("Asking %s for the questions of %s queries.", target.name, len(prompts))
        episodes = run_interruptibly(_run_episodes(target, prompts, log_dir, show))
    return [_reply(episode) for episode in episodes]


def _reply(episode: Episode) -> str | Problem:
    if not isinstance(episode.answer, str):
        return Problem("no question written", episode.error or "")
    if episode.calls[-1].finish_reason == "length":  # only its whole lines can be trusted
        return episode.answer.rpartition("\n")[0] or Problem("no question written", "the reply was cut off")
    return episode.answer


async def _run_episodes(
    target: EvalTarget, prompts: list[Messages], log_dir: Path, show: Callable[[Status], None]
) -> list[Episode]:
    max_tokens = _ENDPOINT_TOKENS if target.endpoint else _LOCAL_TOKENS
    settings: dict[str, Any] = {
        "run_dir": "unused",
        "data": {},
        "model": {"path": target.model},
        "agent": {"function": "etude.recipes.sql.chat:reply_to", "scorer": ask.SCORER, "workers": 1},
    }
    if target.endpoint:
        settings["agent"]["concurrency"] = 8  # a hosted model has rate limits
    else:
        settings["model"]["chat_template_kwargs"] = {"enable_thinking": False}
    tasks = [{"messages": messages, "max_tokens": max_tokens} for messages in prompts]
    first, *others = (
        EpisodeSpec(f"val-writer-{n}-0", f"val-writer-{n}", "val", task, 0, 0.0, max_tokens)
        for n, task in enumerate(tasks)
    )

    async def run_all() -> list[Episode]:
        episode = await runtime.run_episode(first)  # alone, so that a wrong key or name fails at once
        if episode.outcome == "unscored" and "context" not in (episode.error or ""):
            raise RunError(f"The writer gave no reply: {episode.error}")
        return [episode, *await run_together(map(runtime.run_episode, others))]

    async with Runtime.open(load_config(settings), log_dir, show) as runtime:
        return await target.run(runtime, run_all)
