"""The reward: 1 if the answer returns what the gold query returns, else 0."""

from typing import Any

from etude import DataError, EpisodeView
from etude.recipes.sql.matching import ResultMatcher


def score(task: dict[str, Any], answer: object, episode: EpisodeView) -> dict[str, float]:
    """Training keeps DISTINCT, so omitting it earns nothing. Validation ignores it, as Spider does."""
    return _score(task, answer, episode, bird=False)


def score_bird(task: dict[str, Any], answer: object, episode: EpisodeView) -> dict[str, float]:
    """BIRD's verdict, in training too: the same set of rows, with the columns in the same order."""
    return _score(task, answer, episode, bird=True)


def _score(task: dict[str, Any], answer: object, episode: EpisodeView, bird: bool) -> dict[str, float]:
    for name in ("database", "query"):
        if not isinstance(task.get(name), str):
            raise DataError(f"The task has no text in {name!r}. Make the tasks with `etude init sql`.")
    predicted = answer if isinstance(answer, str) else ""
    matcher = ResultMatcher(task["database"], keep_distinct=episode.split == "train", bird=bird)
    verdict = matcher.judge(task["query"], predicted)
    return {
        "reward": float(verdict.matches),
        "runs": float(verdict.runs),
        "turns": sum(call.role != "check" for call in episode.calls),
    }
