"""Finds the questions and databases in Spider's folder, in BIRD's, or in a user's own files."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from etude import DataError, read_tasks
from etude.recipes.sql.addresses import is_url, short_name
from etude.recipes.sql.schema import require_tables

VALIDATION_SHARE = 0.2

# Of each list, the first file that exists is read. The Parquet names are those of Agent Lightning's example.
_TRAIN_FILES = ["train_spider.parquet", "train.parquet", "train_spider.json"]
_VAL_FILES = ["test_dev_500.parquet", "test_dev.parquet", "dev.parquet", "dev.json", "test.parquet"]
# Spider repeats the question and the gold query in these, as tokens and as a tree.
_SPIDER_REPEATS = {"query_toks", "query_toks_no_value", "question_toks", "sql"}


@dataclass(frozen=True)
class Record:
    """A question as it was read, still unchecked. `number` counts from 1."""

    file: str
    number: int
    database: str | Path | None
    db_id: Any
    question: Any
    query: Any
    other_fields: dict[str, Any] = field(default_factory=dict)


class Problem(NamedTuple):
    reason: str
    detail: str = ""


@dataclass(frozen=True)
class RecordSplits:
    train: list[Record]
    val: list[Record]
    bird: bool = False  # they are scored by BIRD's verdict
    left_out: list[tuple[Record, Problem]] = field(default_factory=list)  # before they were split


def read_spider(folder: Path) -> RecordSplits:
    train_file = _first_file(folder, _TRAIN_FILES)
    if train_file is None:
        raise DataError(f"{folder} has no {' or '.join(_TRAIN_FILES)}. Give the folder that holds one.")
    if not (folder / "database").is_dir():
        raise DataError(f"{folder} has no database folder. Unpack Spider's databases there.")
    train = _read_spider_file(train_file)
    if (others := train_file.with_stem("train_others")).is_file():
        train += _read_spider_file(others)
    val_file = _first_file(folder, _VAL_FILES)
    return RecordSplits(train, _read_spider_file(val_file) if val_file else [])


def read_bird(folder: Path) -> RecordSplits:
    """BIRD comes as an archive for each split, which may be unpacked into folders of their own."""
    train = _find_below(folder, "train.json")
    if train is None:
        raise DataError(
            f"{folder} has no train.json. Give the folder that holds BIRD's train and dev folders."
        )
    val = _find_below(folder, "dev.json") or _find_below(folder, "mini_dev_sqlite.json")
    return RecordSplits(
        _read_bird_file(train, "train"), _read_bird_file(val, "dev") if val else [], bird=True
    )


def _find_below(folder: Path, name: str) -> Path | None:
    found = sorted(path for depth in range(3) for path in folder.glob("*/" * depth + name))
    if len(found) > 1:
        raise DataError(f"There are two of {name}: {found[0]} and {found[1]}. Move one away.")
    return found[0] if found else None


def _read_bird_file(path: Path, split: str) -> list[Record]:
    folder = path.with_name(f"{split}_databases")
    found = _list_databases(folder) or _list_databases(folder / folder.name)
    if not found:
        raise DataError(f"{folder} has no databases. Unpack {folder.name}.zip beside {path.name}.")
    rows = enumerate(read_rows(path, ["db_id", "question", "query"]), 1)
    return [_record(path, number, found.get(str(row.get("db_id"))), row) for number, row in rows]


def read_own(database: str | Path, questions: Path) -> RecordSplits:
    require_tables(database)
    return hold_out(own_records(database, questions, read_rows(questions, ["question", "query"])))


def own_records(database: str | Path, file: Path, rows: list[dict[str, Any]]) -> list[Record]:
    address = database if is_url(database) else Path(database).resolve()
    named = {"db_id": short_name(database)}
    return [_record(file, number, address, named | row) for number, row in enumerate(rows, 1)]


def hold_out(records: list[Record]) -> RecordSplits:
    """Holds out whole gold queries, so that no validation question is a rewording of a training one."""
    queries = sorted({_folded(record.query) for record in records})
    count = max(1, round(VALIDATION_SHARE * len(queries))) if len(queries) > 1 else 0
    held_out = set(random.Random(0).sample(queries, count))
    return RecordSplits(
        train=[record for record in records if _folded(record.query) not in held_out],
        val=[record for record in records if _folded(record.query) in held_out],
    )


def _folded(query: object) -> str:
    return "".join(str(query).lower().split()).rstrip(";")


def _first_file(folder: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_rows(path: Path, fields: list[str]) -> list[dict[str, Any]]:
    rows = read_tasks(path)
    # BIRD's name for the query. A table's header is read in lower case.
    alias = "sql" if {".csv", ".tsv", ".xlsx"} & {suffix.lower() for suffix in path.suffixes} else "SQL"
    for row in rows:
        if alias in row and not row.get("query"):
            row["query"] = row.pop(alias)
    for name in fields:
        if not any(name in row for row in rows):
            found = ", ".join(rows[0]) if rows else "none"
            raise DataError(f"{path} has no {name!r} field (found: {found}). It needs: {', '.join(fields)}.")
    return rows


def _record(path: Path, number: int, database: str | Path | None, row: dict[str, Any]) -> Record:
    named = ("db_id", "question", "query")
    others = {name: value for name, value in row.items() if name not in (*named, "database")}
    db_id, question, query = map(row.get, named)
    return Record(path.name, number, database, db_id, question, query, others)


def _read_spider_file(path: Path) -> list[Record]:
    databases = _list_databases(path.parent / "database")
    test_databases = _list_databases(path.parent / "test_database")
    found = databases | test_databases if path.name.startswith("test") else test_databases | databases
    records = []
    for number, row in enumerate(read_rows(path, ["db_id", "question", "query"]), 1):
        kept = {name: value for name, value in row.items() if name not in _SPIDER_REPEATS}
        records.append(_record(path, number, found.get(str(row.get("db_id"))), kept))
    return records


def _list_databases(folder: Path) -> dict[str, Path]:
    return {path.stem: path.resolve() for path in folder.glob("*/*.sqlite") if path.stem == path.parent.name}
