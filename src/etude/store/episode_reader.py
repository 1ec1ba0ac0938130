"""Read-only search of the episode tables, a row at a time, so that a whole run is never loaded."""

import contextlib
import json
import re
import sqlite3
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.records import Message
from etude.store.episodes import COLUMNS
from etude.store.files import Row, explaining_sqlite_errors
from etude.store.images import holds_image
from etude.trie import NO_BASE, Trie

_SEARCHED = ("episode_id", "task", "answer", "error", "messages", "reply", "reasoning", "tool_calls")
_CONDITIONS = {
    "step": "step = :step",
    "split": "split = :split",
    "stage": "stage = :stage",
    "outcome": "outcome = :outcome",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "before": "number < :before",
}
# LIKE is quick but also finds keys and escapes, so `_mentions` confirms each match.
_HAS_TEXT = """CASE WHEN :needle = ''
    OR details LIKE :pattern ESCAPE '!' AND mentions(details, :needle)
    OR EXISTS (
        SELECT 1 FROM calls WHERE episode = number
        AND calls.details LIKE :pattern ESCAPE '!' AND mentions(calls.details, :needle)
    )
THEN 1 END"""


@dataclass(frozen=True)
class EpisodeFilter:
    """Which episodes to list. The dashboard's `assets/source.js` applies the same filter in a report."""

    step: int | None = None
    split: str | None = None
    stage: str | None = None
    outcome: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    before: int | None = None  # an episode's number, to go on from the page before
    text: str | None = None

    def as_sql(self) -> tuple[str, dict[str, Any]]:
        """The WHERE clause for all but the text, and the parameters of both it and `_HAS_TEXT`."""
        given = {name: value for name in _CONDITIONS if (value := getattr(self, name)) is not None}
        where = " AND ".join(_CONDITIONS[name] for name in given) or "1"
        text = self.text or ""
        return where, given | {"needle": text.lower(), "pattern": f"%{''.join(map(_as_stored, text))}%"}


class EpisodeReader:
    """Gives episodes and calls as dicts. An episode has its row's `number`, and comes without its calls."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def scan(self, wanted: EpisodeFilter) -> Iterator[tuple[int, Row | None]]:
        """Numbers and episodes, newest first. One without the text is None, so a search can stop on time."""
        rows = self._select(_HAS_TEXT, *wanted.as_sql())
        return ((row["number"], _episode(row) if row["wanted"] else None) for row in rows)

    def group(self, step: int, group_id: str) -> list[Row]:
        """The group's episodes, oldest first."""
        parameters = {"step": step, "id": json.dumps(group_id)}
        found = map(_episode, self._select("1", "step = :step AND instr(details, :id)", parameters))
        return [episode for episode in found if episode["group_id"] == group_id][::-1]

    def calls(self, episode: int) -> Iterator[Row]:
        """The episode's calls in order, each with the length of its prompt in place of the prompt's ids.

        A call lacks what its `repeats` names (see `calls.py`). For messages, that holds in older formats too.
        """
        messages: Trie[Message] = Trie([])
        query = "SELECT details, length(prompt_ids), completion_ids, logprobs FROM calls WHERE episode = ?"
        for details, size, ids, logprobs in self._database.execute(f"{query} ORDER BY rowid", [episode]):
            call = json.loads(details)
            repeats = call.setdefault("repeats", {})
            base, shared = repeats.get("messages", NO_BASE)
            delta = messages.extend(base, shared, call["messages"]).delta
            repeats["messages"] = delta.base, delta.shared
            yield call | {
                "messages": delta.rest,
                "prompt_tokens": repeats.pop("prompt_ids", NO_BASE)[1] + size // 4,
                "completion_ids": struct.unpack(f"<{len(ids) // 4}i", ids),
                "logprobs": struct.unpack(f"<{len(logprobs) // 4}f", logprobs),
            }

    def first_messages(self, episode: int) -> list[Message]:
        query = "SELECT details FROM calls WHERE episode = ? ORDER BY rowid"
        call = self._database.execute(query, [episode]).fetchone()
        return list(json.loads(call["details"])["messages"]) if call else []

    def _select(self, wanted: str, where: str, parameters: dict[str, Any]) -> Iterable[sqlite3.Row]:
        if not self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'calls'").fetchone():
            return []  # the run has not made its tables yet
        query = f"SELECT number, {', '.join(COLUMNS)}, details, {wanted} AS wanted FROM episodes"
        return self._database.execute(f"{query} WHERE {where} ORDER BY number DESC", parameters)


@contextlib.contextmanager
def open_reader(path: Path, is_training: Callable[[], bool]) -> Iterator[EpisodeReader]:
    # Even a read-only connection makes files beside the database, unless it is told that nobody writes.
    in_use = path.with_name(f"{path.name}-wal").exists() or is_training()
    uri = f"{path.as_uri()}?{'mode=ro' if in_use else 'immutable=1'}" if path.exists() else ":memory:"
    with (
        explaining_sqlite_errors(path),
        contextlib.closing(sqlite3.connect(uri, uri=True, timeout=10)) as database,
    ):
        database.create_function("mentions", 2, _mentions, deterministic=True)
        database.row_factory = sqlite3.Row
        yield EpisodeReader(database)


def _episode(row: sqlite3.Row) -> Row:
    episode: Row = json.loads(row["details"])
    return episode | {name: row[name] for name in ("number", *COLUMNS)}


def _as_stored(character: str) -> str:
    """A LIKE pattern for a character in escaped JSON. LIKE itself ignores only the case of ASCII letters."""
    stored = re.sub("[!%_]", r"!\g<0>", json.dumps(character)[1:-1])
    return stored if character.lower() == character.upper() else re.sub(r"(?<=\\u)....", "____", stored)


def _mentions(details: str, needle: str) -> bool:
    record = json.loads(details)
    return _contains([record.get(name) for name in _SEARCHED], needle)


def _contains(value: object, needle: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(_contains(item, needle) for item in value)
    return isinstance(value, str) and not holds_image(value) and needle in value.lower()
