"""The SQL parts of an evaluation: the files for the official evaluators, and accuracy by turn."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etude import ConfigError, DataError, read_tasks
from etude.recipes.folder import as_json_lines, refuse_existing, write_new_files
from etude.recipes.sql.matching import ResultMatcher
from etude.recipes.sql.replies import extract_query

NO_ANSWER = "NO ANSWER"  # it cannot run, so it is wrong; a blank line would start a new session

Answered = Sequence[tuple[dict[str, Any], object]]  # each task with its answer, or with None

_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\])|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.S)
_SEPARATOR = re.compile(r"[\t\r\n]")


def require_writable(folder: Path, tasks: Sequence[dict[str, Any]], bird: bool) -> None:
    """Raises if the files could not be written. Call it before the evaluation, which is slow."""
    for number, task in enumerate(tasks, 1):
        for name in ("db_id", "query"):
            if not (isinstance(task.get(name), str) and one_line(task[name])):
                raise DataError(
                    f"Task {number} has no text in {name!r}, which --predictions needs. "
                    "Make the tasks with `etude init sql`."
                )
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ConfigError(f"{existing} is not a folder that can be written. Give --predictions another.")
    refuse_existing(folder, _official_files([], bird))


def write_official_files(folder: Path, answered: Answered, bird: bool) -> list[str]:
    """Returns the files' names."""
    files = _official_files(answered, bird)
    write_new_files(folder, {name: text.encode(errors="replace") for name, text in files.items()})
    return list(files)


def _official_files(answered: Answered, bird: bool) -> dict[str, str]:
    queries = [(isinstance(answer, str) and one_line(answer)) or NO_ANSWER for _, answer in answered]
    tasks = [task | {"db_id": _SEPARATOR.sub(" ", task["db_id"])} for task, _ in answered]
    gold = {"gold.sql": "".join(f"{one_line(task['query'])}\t{task['db_id']}\n" for task in tasks)}
    if not bird:
        return {"predictions.sql": "".join(f"{query}\n" for query in queries)} | gold
    marked = (
        f"{query}\t----- bird -----\t{task['db_id']}" for query, task in zip(queries, tasks, strict=True)
    )
    return gold | {
        "predictions.json": json.dumps(dict(enumerate(marked)), indent=1) + "\n",
        "difficulty.jsonl": as_json_lines({"difficulty": task.get("difficulty")} for task in tasks),
    }


def one_line(query: str) -> str:
    """Puts a query on one line with no tabs. Comments go first, or `--` would hide the later lines."""
    return _SEPARATOR.sub(" ", _QUOTED_OR_COMMENT.sub(lambda found: found[1] or " ", query)).strip()


def verdicts_by_turn(
    matcher: ResultMatcher, gold: str, calls: list[tuple[str, str]], reward: float
) -> list[float]:
    """For each query among an episode's roles and replies, the score if the agent had stopped there."""
    queries = [extract_query(reply) for role, reply in calls if role != "check"]
    return [*(float(matcher.judge(gold, query).matches) for query in queries[:-1]), reward]


def left_out_by_init(folder: Path) -> dict[str, dict[str, int]]:
    """The records that never became tasks, by their file and the reason."""
    listing = folder / "left_out.jsonl"
    found: dict[str, Counter[str]] = {}
    for row in read_tasks(listing) if listing.is_file() and listing.stat().st_size else []:
        found.setdefault(str(row.get("file")), Counter())[str(row.get("reason"))] += 1
    return {file: dict(reasons.most_common()) for file, reasons in found.items()}
