"""A table or a view, whichever kind of database it is in."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAX_VALUE_CHARS = 60


class ForeignKey(NamedTuple):
    column: str
    parent: str
    target: str  # empty if it means the parent's primary key


@dataclass(frozen=True)
class Table:
    """An identifier is a name's standard spelling: quoted if it must be, in lower case if it may be."""

    name: str
    identifier: str
    line: str
    """What a plain prompt shows."""
    columns: dict[str, str] = field(default_factory=dict)
    """Their names, by identifier."""
    sampled: list[str] = field(default_factory=list)
    """The columns to look for texts in. A view has none, since it may take any time to read."""
    primary_key: list[str] = field(default_factory=list)
    foreign_keys: list[ForeignKey] = field(default_factory=list)
    is_stored: bool = False


def fold(name: str) -> str:
    """SQLite and DuckDB ignore the case of ASCII letters only."""
    return name.encode(errors="replace").lower().decode()
