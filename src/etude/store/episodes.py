"""Episodes and their calls in SQLite. Readers can come and go while a run writes."""

import contextlib
import itertools
import json
import os
import sqlite3
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.errors import RunError
from etude.records import Call, Episode, Split, Stage
from etude.store.calls import pack_calls, unpack_calls, whole_fields
from etude.store.files import RESTORE_OR_MOVE, Row, explaining_sqlite_errors
from etude.store.images import Convert, ImageStore
from etude.store.layout import IMAGES_DIR
from etude.store.search import Pieces, searched_text, share_within_group

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS episodes (
    number INTEGER PRIMARY KEY,
    step INTEGER NOT NULL,
    split TEXT NOT NULL,
    stage TEXT NOT NULL,
    outcome TEXT NOT NULL,
    reward REAL,
    advantage REAL,
    details TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS episodes_by_step ON episodes (step, split, stage);
CREATE TABLE IF NOT EXISTS calls (
    episode INTEGER NOT NULL REFERENCES episodes ON DELETE CASCADE,
    details TEXT NOT NULL,
    prompt_ids BLOB NOT NULL,
    completion_ids BLOB NOT NULL,
    logprobs BLOB NOT NULL,
    versions BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS calls_by_episode ON calls (episode);
CREATE TABLE IF NOT EXISTS search (
    first INTEGER NOT NULL,
    last INTEGER NOT NULL REFERENCES episodes ON DELETE CASCADE,
    text BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS search_by_episode ON search (last);
"""
_LATER = "step > ? OR ? AND step = 0 AND stage = 'warm_start'"
COLUMNS = ("step", "split", "stage", "outcome", "reward", "advantage")
_ARRAYS = {
    "prompt_ids": "i",
    "completion_ids": "i",
    "logprobs": "f",
    "versions": "i",
}  # little-endian, 4 bytes


def as_json(episode: Episode) -> str:
    """With each call's whole messages and prompt. They are expanded a call at a time, to save memory."""
    calls = ", ".join(json.dumps(whole_fields(call)) for call in episode.calls)
    return f'{_details(vars(episode), ("calls",)).removesuffix("}")}, "calls": [{calls}]}}'


def _unchanged(record: Any) -> Any:
    return record


def _details(fields: Row, stored_apart: tuple[str, ...], pack: Convert = _unchanged) -> str:
    return json.dumps(pack({name: value for name, value in fields.items() if name not in stored_apart}))


def _call_row(episode: int, fields: Row, pack: Convert) -> tuple[Any, ...]:
    blobs = (array(kind, fields[name]).tobytes() for name, kind in _ARRAYS.items())
    return episode, _details(fields, tuple(_ARRAYS), pack), *blobs


def _insert(database: sqlite3.Connection, episode: Episode, pack: Convert) -> tuple[int, Pieces]:
    """Returns its number, and the text that a search finds it by."""
    row = *(getattr(episode, name) for name in COLUMNS), _details(vars(episode), (*COLUMNS, "calls"), pack)
    number = database.execute("INSERT INTO episodes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
    assert number
    calls = list(pack_calls(episode.calls))
    rows = (_call_row(number, call, pack) for call in calls)
    database.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)", rows)
    return number, searched_text(vars(episode), calls)


def _read_calls(database: sqlite3.Connection, episode: int, unpack: Convert) -> list[Call]:
    query = f"SELECT details, {', '.join(_ARRAYS)} FROM calls WHERE episode = ? ORDER BY rowid"
    return unpack_calls(
        unpack(json.loads(details))
        | {
            name: array(kind, blob).tolist()
            for (name, kind), blob in zip(_ARRAYS.items(), blobs, strict=True)
        }
        for details, *blobs in database.execute(query, (episode,))
    )


class EpisodeStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.images = ImageStore(path.with_name(IMAGES_DIR))

    def put(self, step: int, split: Split, stage: Stage, episodes: list[Episode]) -> None:
        """Stores one step's or one validation's episodes, replacing any from an interrupted attempt."""
        with self._writing() as database, self.images.storing() as pack:
            database.execute(
                "DELETE FROM episodes WHERE (step, split, stage) = (?, ?, ?)", (step, split, stage)
            )
            for episode in episodes:
                episode.step, episode.stage = step, stage
            for _, group in itertools.groupby(episodes, lambda episode: episode.group_id):
                texts = dict(_insert(database, episode, pack) for episode in group)
                database.executemany("INSERT INTO search VALUES (?, ?, ?)", share_within_group(texts))

    def read(self, step: int | None = None, split: str | None = None) -> Iterator[Episode]:
        where = "step = coalesce(?, step) AND split = coalesce(?, split)"
        return self._select(self.images.restoring(), where, step, split)

    def read_after(self, step: int, with_warm_start: bool) -> Iterator[Episode]:
        """With references to their images, whose files stay in the run folder."""
        return self._select(_unchanged, _LATER, step, with_warm_start)

    def count_after(self, step: int, with_warm_start: bool) -> int:
        with self._reading() as database:
            query = f"SELECT count(*) FROM episodes WHERE {_LATER}"
            return int(database.execute(query, (step, with_warm_start)).fetchone()[0]) if database else 0

    def drop_after(self, step: int, with_warm_start: bool) -> None:
        with self._writing() as database:
            database.execute(f"DELETE FROM episodes WHERE {_LATER}", (step, with_warm_start))

    def require_whole(self) -> None:
        """For a run that has stored episodes. SQLite notices missing pages, but not part of one, or all."""
        if not self.path.exists():
            return
        with self._reading() as database:
            page_size = database.execute("PRAGMA page_size").fetchone()[0] if database else None
        if not page_size or self.path.stat().st_size % page_size:
            raise RunError(f"{self.path} is cut short. {RESTORE_OR_MOVE}")

    def _select(self, unpack: Convert, where: str, *parameters: object) -> Iterator[Episode]:
        with self._reading() as database:
            if not database:
                return
            query = (
                f"SELECT number, details, {', '.join(COLUMNS)} FROM episodes WHERE {where} ORDER BY number"
            )
            for number, details, *columns in database.execute(query, parameters):
                fields = unpack(json.loads(details)) | dict(zip(COLUMNS, columns, strict=True))
                yield Episode(**fields, calls=_read_calls(database, number, unpack))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        """None until the run has made its tables."""
        if not self.path.exists():
            yield None
            return
        # Even a reader makes files beside the database, unless it is told that nobody writes.
        can_share = os.access(self.path.parent, os.W_OK) or Path(f"{self.path}-wal").exists()
        with self._connect("" if can_share else "?immutable=1") as database:
            has_tables = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'calls'").fetchone()
            yield database if has_tables else None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._connect() as database, database:
            database.executescript(_SCHEMA + "PRAGMA foreign_keys = ON;")
            yield database

    @contextlib.contextmanager
    def _connect(self, options: str = "") -> Iterator[sqlite3.Connection]:
        uri = self.path.absolute().as_uri() + options
        with (
            explaining_sqlite_errors(self.path),
            contextlib.closing(sqlite3.connect(uri, uri=True, timeout=60)) as database,
        ):
            yield database
