"""Read-only access to the episode tables, a part at a time, so that a whole run is never loaded."""

import contextlib
import json
import sqlite3
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from etude.records import Message
from etude.store.episodes import COLUMNS
from etude.store.files import Row, explaining_sqlite_errors
from etude.store.search import as_haystack, as_needle, searched_text
from etude.trie import NO_BASE, Trie


class EpisodeReader:
    """Gives episodes and calls as dicts. An episode has its row's `number`, and comes without its calls."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}

    def numbers(self, step: int | None = None) -> range:
        """From the first to the last episode of the run, or of a step."""
        if "calls" not in self._tables:  # the run has not made its tables yet
            return range(0)
        where = "" if step is None else f"WHERE step = {step:d}"
        first, last = (self._one(f"SELECT {end}(number) FROM episodes {where}") for end in ("min", "max"))
        return range(0) if first is None or last is None else range(first, last + 1)

    def newest_first(self, numbers: range, step: int | None = None) -> Iterator[Row]:
        where = "number >= ? AND number < ? AND step = coalesce(?, step)"
        query = f"SELECT number, {', '.join(COLUMNS)}, details FROM episodes WHERE {where} ORDER BY 1 DESC"
        for row in self._database.execute(query, [numbers.start, numbers.stop, step]) if numbers else ():
            yield json.loads(row["details"]) | {name: row[name] for name in ("number", *COLUMNS)}

    def episode(self, number: int) -> Row | None:
        return next(self.newest_first(range(number, number + 1)), None) if number in self.numbers() else None

    def search(self, text: str, numbers: range) -> set[int]:
        """The episodes that have the text. A group that the range splits may give its earlier ones too."""
        needle, found = as_needle(text), set[int]()
        indexed_from = self._one("SELECT min(last) FROM search") if "search" in self._tables else None
        if indexed_from:
            query = "SELECT first, last FROM search WHERE last >= ? AND last < ? AND instr(text, ?)"
            for first, last in self._database.execute(query, [numbers.start, numbers.stop, needle]):
                found.update(range(first, last + 1))
        in_older_formats = range(numbers.start, min(numbers.stop, indexed_from or numbers.stop))
        for episode in self.newest_first(in_older_formats):
            if needle in as_haystack(searched_text(episode, self.calls(episode["number"]))):
                found.add(episode["number"])
        return found

    def steps_of(self, numbers: set[int]) -> dict[int, int]:
        query = "SELECT number, step FROM episodes WHERE number BETWEEN ? AND ?"
        rows = self._database.execute(query, [min(numbers), max(numbers)]) if numbers else ()
        return {number: step for number, step in rows if number in numbers}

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

    def _one(self, query: str) -> int | None:
        value: int | None = self._database.execute(query).fetchone()[0]
        return value


@contextlib.contextmanager
def open_reader(path: Path, is_training: Callable[[], bool]) -> Iterator[EpisodeReader]:
    # Even a read-only connection makes files beside the database, unless it is told that nobody writes.
    in_use = path.with_name(f"{path.name}-wal").exists() or is_training()
    uri = f"{path.as_uri()}?{'mode=ro' if in_use else 'immutable=1'}" if path.exists() else ":memory:"
    with (
        explaining_sqlite_errors(path),
        contextlib.closing(sqlite3.connect(uri, uri=True, timeout=10)) as database,
    ):
        database.row_factory = sqlite3.Row
        yield EpisodeReader(database)
