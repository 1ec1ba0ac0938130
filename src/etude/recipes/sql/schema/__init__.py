"""A database's schema in few tokens: one line a table, such as `pet(id, name, owner -> person.id)`."""

import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from etude import DataError
from etude.recipes.sql.addresses import locate, version_of
from etude.recipes.sql.execution import dialect_of
from etude.recipes.sql.schema import sqlite, typed
from etude.recipes.sql.schema.table import Table

T = TypeVar("T")


def describe_schema(database: str | Path) -> str:
    """Every table, view, column and foreign key. Nothing is cut, however long it is."""
    return "\n".join(table.line for table in read_tables(database))


def read_once(read: Callable[[str], T]) -> Callable[[str | Path], T]:
    """Caches a function of a database's address. It runs again only when the database's file changes."""
    locks: dict[str, threading.Lock] = {}  # a step's episodes all start at once

    @functools.lru_cache(maxsize=1024)
    def read_version(address: str, _version: int) -> T:
        return read(address)

    def read_database(database: str | Path) -> T:
        address = locate(database)
        with locks.setdefault(address, threading.Lock()):
            return read_version(address, version_of(address))

    return read_database


@read_once
def read_tables(address: str) -> list[Table]:
    return (sqlite.list_tables if dialect_of(address) == "SQLite" else typed.list_tables)(address)


def read_texts(address: str, rows: int) -> Iterator[tuple[str, str, list[str]]]:
    """A table, a column, and the distinct short texts in its first rows that are more than numbers."""
    read = sqlite.list_texts if dialect_of(address) == "SQLite" else typed.list_texts
    return read(address, read_tables(address), rows)


def require_tables(database: str | Path) -> None:
    if not read_tables(database):
        raise DataError(
            f"{database} has no tables that can be read. Give the database that is being asked about, "
            "and on a server a role that may SELECT from it."
        )
