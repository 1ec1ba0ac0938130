"""The durable queue of `etude serve`: accepted episodes not yet in a checkpoint, and issued ids and keys."""

import contextlib
import hashlib
import json
import sqlite3
import threading
from array import array
from collections.abc import Iterator
from pathlib import Path

from etude.records import MASKS, Episode
from etude.store.calls import pack_calls, unpack_calls
from etude.store.files import Row, explaining_sqlite_errors
from etude.store.images import ImageStore
from etude.store.layout import IMAGES_DIR

KEYS_REMEMBERED = 4096

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS episodes (number INTEGER PRIMARY KEY, episode TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS masks (number INTEGER, call INTEGER, record BLOB, PRIMARY KEY (number, call));
CREATE TABLE IF NOT EXISTS tasks (task_id TEXT PRIMARY KEY, episodes INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS keys (number INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB NOT NULL UNIQUE);
"""


class Inbox:
    """Thread-safe. Every write is on disk by the time its method returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._images = ImageStore(path.with_name(IMAGES_DIR))
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
                self._database = None

    def last_number(self) -> int:
        """Zero if it holds no episode."""
        if not self.path.exists():
            return 0
        with self._transaction() as database:
            return int(database.execute("SELECT coalesce(max(number), 0) FROM episodes").fetchone()[0])

    def append(self, episode: Episode, after: int) -> int:
        """Stores the episode and returns its number, which is above `after` and every stored number."""
        with self._images.storing() as pack:
            fields = vars(episode) | {"calls": list(pack_calls(episode.calls))}
            text = json.dumps(pack(fields), default=array.tolist)
        with self._transaction() as database:
            insert = "INSERT INTO episodes SELECT max(?, coalesce(max(number), 0)) + 1, ? FROM episodes"
            number = database.execute(insert, (after, text)).lastrowid or 0
            # Without its masks, a constrained reply would be trained as if it had been sampled freely.
            records = enumerate(call.token_values.get(MASKS) for call in episode.calls)
            masks = [(number, index, record) for index, record in records if record]
            database.executemany("REPLACE INTO masks VALUES (?, ?, ?)", masks)
        return number

    def read(self, after: int, count: int) -> dict[int, Episode]:
        with self._transaction() as database:
            query = "SELECT number, episode FROM episodes WHERE number > ? ORDER BY number LIMIT ?"
            rows = database.execute(query, (after, count)).fetchall()
            query = "SELECT number, call, record FROM masks WHERE number > ? AND number <= ?"
            masks = database.execute(query, (after, rows[-1][0] if rows else after)).fetchall()
        unpack = self._images.restoring()
        episodes = {number: _parse(unpack(json.loads(text))) for number, text in rows}
        for number, index, record in masks:
            episodes[number].calls[index].token_values[MASKS] = record
        return episodes

    def drop_through(self, number: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM episodes WHERE number <= ?", (number,))
            database.execute("DELETE FROM masks WHERE number <= ?", (number,))

    def knows(self, key: str) -> bool:
        with self._transaction() as database:
            return bool(database.execute("SELECT 1 FROM keys WHERE digest = ?", (_digest(key),)).fetchone())

    def register(self, task_id: str, key: str) -> str:
        """Remembers the key, and returns an episode id that the run has never used."""
        with self._transaction() as database:
            newest = database.execute("REPLACE INTO keys (digest) VALUES (?)", (_digest(key),)).lastrowid or 0
            if newest > KEYS_REMEMBERED:
                oldest_kept = "SELECT number FROM keys ORDER BY number DESC LIMIT 1 OFFSET ?"
                database.execute(f"DELETE FROM keys WHERE number < ({oldest_kept})", (KEYS_REMEMBERED - 1,))
            row = database.execute("SELECT episodes FROM tasks WHERE task_id = ?", (task_id,)).fetchone()
            earlier = row[0] if row else 0
            database.execute("REPLACE INTO tasks VALUES (?, ?)", (task_id, earlier + 1))
        return f"{task_id}-{earlier}"

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with explaining_sqlite_errors(self.path), self._lock:
            if self._database is None:
                database = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
                database.executescript(_SCHEMA)
                self._database = database
            with self._database:
                yield self._database


def _parse(fields: Row) -> Episode:
    fields["calls"] = unpack_calls(fields["calls"])
    return Episode(**fields)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
