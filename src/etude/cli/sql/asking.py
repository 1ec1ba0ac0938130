"""Runs one episode for `etude sql ask`, and shows its answer."""

import json
import logging
import math
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

from etude.cli.common import count, format_table
from etude.cli.sql.settings import AgentSetup
from etude.config import Config
from etude.config.services import ClusterSettings, SamplerSettings
from etude.errors import RunError
from etude.processes.interrupts import run_interruptibly
from etude.recipes.sql import ask
from etude.recipes.sql.execution import QueryResult
from etude.records import Episode, EpisodeSpec, Task
from etude.runtime.runtime import Runtime
from etude.runtime.status import Status
from etude.training.display import reporting, temporary_logs

logger = logging.getLogger(__name__)


def find_query(setup: AgentSetup, task: Task) -> str:
    with temporary_logs("etude-ask-") as log_dir, reporting(log_dir) as show:
        logger.info("Asking %s, with %s.", setup.target.name, setup.origin)
        episode = run_interruptibly(_run_episode(setup, task, log_dir, show))
        if not isinstance(episode.answer, str):
            raise RunError(f"The agent gave no query: {episode.error or 'its answer is not text.'}")
        return episode.answer


async def _run_episode(
    setup: AgentSetup, task: Task, log_dir: Path, show: Callable[[Status], None]
) -> Episode:
    config = _for_one_question(setup.config)
    spec = EpisodeSpec("val-ask-0-0", "val-ask-0", "val", task, config.seed, 0.0, config.sampling.max_tokens)
    async with Runtime.open(config, log_dir, show) as runtime:
        return await setup.target.run(runtime, lambda: runtime.run_episode(spec))


def _for_one_question(config: Config) -> Config:
    """Drops the cluster and the sampling server that training may have used: one question needs neither."""
    agent = config.agent.model_copy(update={"scorer": ask.SCORER, "workers": 1})
    services = [service for service in config.services if service.name != config.sampler.service]
    return config.model_copy(
        update={
            "agent": agent,
            "services": services,
            "cluster": ClusterSettings(),
            "sampler": SamplerSettings(),
        }
    )


def as_text(query: str, result: QueryResult) -> str:
    if result.error:
        return query
    rows = [["NULL" if cell is None else _cell_text(cell) for cell in row] for row in result.rows]
    header, *body = format_table([result.columns, *rows])
    total = count(result.row_count, "row")
    if len(rows) < result.row_count:
        total = f"{len(rows):,} of {total}; --rows shows more"
    rule = "-" * max(map(len, [header, *body]))
    return "\n".join([query, "", header, rule, *body, f"({total})"])


def as_json_text(query: str, result: QueryResult) -> str:
    rows = [list(map(_plain, row)) for row in result.rows]
    fields = {"columns": result.columns, "rows": rows, "row_count": result.row_count, "error": result.error}
    return json.dumps({"query": query, **fields})


def _cell_text(cell: object) -> str:
    plain = _plain(cell)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, list) else str(plain)


def _plain(cell: object) -> object:
    """Turns what JSON lacks into text: bytes, infinities, NaN, and decimals, which a float would round."""
    if isinstance(cell, tuple):
        return list(map(_plain, cell))
    if isinstance(cell, bytes):
        return f"x'{cell.hex()}'"
    if isinstance(cell, Decimal):
        return f"{cell:f}"
    return str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell
