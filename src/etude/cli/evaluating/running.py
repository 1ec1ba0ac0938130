"""Validates the arguments of `etude eval`, evaluates each model, and builds the report."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

from etude.cli.common import require_extra
from etude.cli.evaluating import sql
from etude.config import Config
from etude.errors import ConfigError
from etude.processes.interrupts import run_interruptibly
from etude.records import Evaluation
from etude.store.run_folder import RunFolder
from etude.training.display import reporting
from etude.training.evaluation.evaluator import (
    Evaluator,
    read_validation_tasks,
    require_new_file,
    write_episodes,
)
from etude.training.evaluation.report import RoundReport, report_rounds
from etude.training.evaluation.rounds import Round
from etude.training.evaluation.targets import Recorded, find_baseline, find_target
from etude.training.inputs import is_sql

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalRequest:
    checkpoint: str | None
    model: str | None
    endpoint: str | None
    samples: int | None
    pass_reward: float
    against: str | None
    by: list[str]
    episodes: Path | None
    predictions: Path | None
    vote: bool = False


@dataclass(frozen=True)
class EvalReport:
    model: str
    against: str | None
    tasks: int
    tasks_run: int
    pass_reward: float
    rounds: list[RoundReport]
    sql: sql.SqlReport | None


def run_evaluation(config: Config, request: EvalRequest) -> tuple[Evaluation, EvalReport]:
    tasks = read_validation_tasks(config)
    if not math.isfinite(request.pass_reward):
        raise ConfigError(f"--pass-reward is {request.pass_reward}. Give a finite number.")
    if request.vote and not request.samples:
        raise ConfigError("--vote chooses among samples. Give their number too, as in --samples 16 --vote.")
    if request.vote and not is_sql(config):
        raise ConfigError("--vote compares the results of queries, so it needs the SQL recipe's scorer.")
    if request.episodes:
        require_new_file(request.episodes)
    if request.predictions:
        require_extra("sql")
        sql.require_predictions(config, request.predictions, tasks)

    log_dir = RunFolder(config.run_dir).logs / "eval"
    with reporting(log_dir) as show:
        evaluator = Evaluator(config, tasks, log_dir, show)
        target = find_target(config, request.checkpoint, request.model, request.endpoint)
        baseline = None if request.against is None else find_baseline(config, tasks, request.against)
        others: list[Round] = []
        if isinstance(baseline, Recorded):
            others = [baseline.results]
        elif baseline:  # first, since its name is the likelier to be wrong
            _, others = run_interruptibly(evaluator.run(baseline, request.samples))
        result, rounds = run_interruptibly(evaluator.run(target, request.samples))

        if request.episodes:
            write_episodes(request.episodes, [episode for each in rounds for episode in each.episodes])
        voted = sql.vote(config, rounds[1]) if request.vote else None
        if request.predictions:
            sql.write_predictions(config, request.predictions, voted or rounds[0])
        by = _known_names(rounds[0], request.by, sql.BREAKDOWNS if is_sql(config) else [])
        reports = report_rounds(rounds, others, request.pass_reward, by)
        if voted:
            theirs = [sql.vote(config, sampled) for sampled in others[1:]]
            accuracy = report_rounds([voted], theirs)[0].figures[0]
            reports[1].figures.append(replace(accuracy, name="majority vote"))
        report = EvalReport(
            model=target.name,
            against=baseline.name if baseline else None,
            tasks=len(tasks),
            tasks_run=len(rounds[0].episodes) // rounds[0].samples,
            pass_reward=request.pass_reward,
            rounds=reports,
            sql=sql.report(config, rounds[0]) if is_sql(config) else None,
        )
    return result, report


def _known_names(results: Round, asked: list[str], usual: list[str]) -> list[str]:
    """Unknown names only warn: a scorer's names are not known until the evaluation has finished."""
    known = results.names()
    for name in asked:
        if name not in known:
            logger.warning(
                "No task or score has %r, so --by skips it. Use one of: %s.", name, ", ".join(known)
            )
    return [name for name in dict.fromkeys([*asked, *usual]) if name in known]
