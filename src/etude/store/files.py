"""Writes that survive a crash."""

import contextlib
import json
import math
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etude.errors import RunError

Row = dict[str, Any]

RESTORE_OR_MOVE = "Restore it, or move it away to go on without the records that it held."
_CHECK_DISK = "Check the disk's space and permissions, then run the same command."


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    """Replaces the file atomically, so a reader never sees part of it."""
    draft = path.with_name(path.name + ".partial")
    with explaining_write_errors(path):
        draft.write_text(text, encoding="utf-8")
        sync(draft)
    draft.replace(path)
    sync(path.parent)


@contextlib.contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. {_CHECK_DISK}") from error


@contextlib.contextmanager
def explaining_sqlite_errors(database: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        is_damaged = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        fix = f"It is cut short or damaged. {RESTORE_OR_MOVE}" if is_damaged else _CHECK_DISK
        raise RunError(f"Cannot use {database}: {error}. {fix}") from error


class JsonLog:
    """An append-only JSON Lines file. Only a resume removes rows, with `split` and `replace`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, row: Row) -> None:
        strict = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        with explaining_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(strict) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def read(self, damaged: list[int] | None = None) -> list[Row]:
        """Leaves out a last line that a crash cut short. Other bad lines raise, or are noted in `damaged`."""
        if not self.path.exists():
            return []
        rows = []
        for number, line in enumerate(self.path.read_bytes().split(b"\n")[:-1], 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                rows.append(row)
            elif damaged is not None:
                damaged.append(number)
            else:
                raise RunError(
                    f"{self.path}, line {number}, is not a JSON object with a step. "
                    "Restore or delete that line."
                )
        return rows

    def split(self, wanted: Callable[[Row], bool]) -> tuple[list[Row], bytes]:
        """The wanted rows, and the text of all the rest, which includes a line that was cut short."""
        rows = self.read()
        lines = self.path.read_bytes().split(b"\n") if self.path.exists() else [b""]
        rest = [line for line, row in zip(lines, rows, strict=False) if not wanted(row)]
        return list(filter(wanted, rows)), b"\n".join([*rest, lines[-1]])

    def replace(self, rows: list[Row]) -> None:
        """With no rows there is no file, so an empty file is one that was cut."""
        if rows:
            replace_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))
        else:
            self.path.unlink(missing_ok=True)
