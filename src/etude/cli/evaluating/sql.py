"""Adds the SQL recipe's figures to an evaluation. The recipe is an extra, so it is imported late."""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Config
from etude.records import Episode, Task
from etude.training.evaluation.estimates import Estimate
from etude.training.evaluation.report import report_rounds
from etude.training.evaluation.rounds import Round, task_index

if TYPE_CHECKING:
    from etude.recipes.sql.matching import ResultMatcher

logger = logging.getLogger(__name__)

BREAKDOWNS = ["db_id", "difficulty", "turns"]


@dataclasses.dataclass(frozen=True)
class SqlReport:
    after_turn: list[Estimate]  # accuracy, had the agent stopped after its first query, its second, ...
    left_out_by_init: dict[str, dict[str, int]]


def report(config: Config, results: Round) -> SqlReport:
    from etude.recipes.sql.report import left_out_by_init, verdicts_by_turn

    def verdicts(episode: Episode) -> list[float | None]:
        if episode.outcome != "scored" or episode.reward is None:
            return [episode.reward]
        matcher, replies = _matcher(config, episode.task), [(call.role, call.reply) for call in episode.calls]
        return [*verdicts_by_turn(matcher, episode.task["query"], replies, episode.reward)]

    def accuracy_after(turn: int) -> Estimate:
        stopped = [dataclasses.replace(episode, reward=found[:turn][-1]) for episode, found in histories]
        return report_rounds([dataclasses.replace(results, episodes=stopped)])[0].figures[0].estimate

    histories = [(episode, verdicts(episode)) for episode in results.episodes]
    turns = max(len(found) for _, found in histories)
    return SqlReport([accuracy_after(turn + 1) for turn in range(turns)], left_out_by_init(config.base_dir))


def vote(config: Config, sampled: Round) -> Round:
    """Each task's winning episode. A task with only unscored episodes keeps one, and so stays left out."""
    from etude.recipes.sql import execution, voting

    def winner(episodes: list[Episode]) -> Episode:
        answers = [episode.answer if episode.outcome == "scored" else None for episode in episodes]
        return episodes[voting.vote(_matcher(config, episodes[0].task), answers)]

    counted = sampled.counted()
    with ThreadPoolExecutor(execution.MAX_SANDBOXES) as threads:
        winners = dict(zip(counted, threads.map(winner, counted.values()), strict=True))
    return Round(sampled.temperature, 1, list((_first_episodes(sampled) | winners).values()))


def require_predictions(config: Config, folder: Path, tasks: list[Task]) -> None:
    from etude.recipes.sql.report import require_writable

    require_writable(folder, tasks, _is_bird(config))


def write_predictions(config: Config, folder: Path, results: Round) -> None:
    from etude.recipes.sql.report import write_official_files

    answered = [(episode.task, episode.answer) for episode in _first_episodes(results).values()]
    logger.info("Wrote %s in %s", ", ".join(write_official_files(folder, answered, _is_bird(config))), folder)


def _first_episodes(results: Round) -> dict[int, Episode]:
    """By task, in the data's order."""
    first = {task_index(episode): episode for episode in reversed(results.episodes)}
    return {index: first[index] for index in sorted(first)}


def _is_bird(config: Config) -> bool:
    return config.agent.scorer == "etude.recipes.sql.scorer:score_bird"


def _matcher(config: Config, task: Task) -> "ResultMatcher":
    from etude.recipes.sql.addresses import locate
    from etude.recipes.sql.matching import ResultMatcher

    return ResultMatcher(locate(task["database"], config.base_dir), bird=_is_bird(config))
