"""Reads each task file with the reader for its format, checks the tasks, and shuffles them by epoch."""

import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from etude.data.files import Files, find_files, format_of, is_packed, name_files, nearest, place, require_file
from etude.data.image_files import ImageFile, ImageFinder, check_images, image_files_in, load_images
from etude.data.json_files import read_json
from etude.data.tables import read_table
from etude.errors import DataError
from etude.records import Task, derive_seed

_PASSWORD_IN_URL = re.compile(r"://.*:.*@", re.DOTALL)
_PASSWORD_AS_PARAMETER = re.compile(r"(?:password|[?&]\w*(?:secret|_key))\s*=", re.IGNORECASE)


def read_rows(path: Path) -> Iterable[tuple[int, Task]]:
    """Each row of one file, with its line, or for Parquet and Excel its row number."""
    require_file(path)
    match format_of(path):
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path)
        case ".csv" | ".tsv":
            return read_table(path)
        case ".parquet" | ".pq" if not is_packed(path):
            from etude.data.parquet import read_parquet  # pyarrow and openpyxl are slow to import

            return read_parquet(path)
        case ".xlsx" if not is_packed(path):
            from etude.data.workbook import read_workbook

            return read_workbook(path)
    raise DataError(
        f"{path}: unknown format. Save or unpack it as .parquet or .xlsx, or as .jsonl, .json, .csv or "
        ".tsv, which may be packed as .gz or .xz."
    )


def read_tasks(path: Files, images: Sequence[str] = ()) -> list[Task]:
    """The tasks of a file, a pattern such as `shards/*.jsonl.gz`, or a list of them, in order.

    A file is JSON Lines, JSON, Parquet, CSV, TSV or Excel, and holds at least one task. The fields in
    `images` name image files. Each of those, and each image inside a Parquet file, becomes a `data:` URL.
    """
    tasks = open_tasks(path, images)
    return [load_images(task) if isinstance(task, TaskWithImages) else task for task in tasks]


class TaskWithImages(dict[str, Any]):
    """Holds `ImageFile`s, so an episode needs the copy that `load_images` makes."""


def open_tasks(files: Files, images: Sequence[str] = ()) -> list[Task]:
    """As `read_tasks`, but the images are only checked, and stay on the disk."""
    tasks: list[Task] = []
    places: dict[ImageFile, str] = {}
    for file in find_files(files):
        finder, before = ImageFinder(file), len(tasks)
        may_hold_images = images or format_of(file) in (".parquet", ".pq")
        for number, task in read_rows(file):
            for name in images:
                try:
                    task |= {name: _find_images(task[name], finder)} if name in task else {}
                except DataError as error:
                    raise DataError(f"{place(file, number)}, {name!r}: {error}") from None
            found = list(image_files_in(task)) if may_hold_images else ()
            for image in found:
                places.setdefault(image, place(file, number))
            tasks.append(TaskWithImages(task) if found else task)
        if len(tasks) == before:
            raise DataError(f"{file}: it holds no tasks. Add some; in a table they go below a header.")
    require_fields(tasks, images, files, "data.images")
    check_images(places)
    return tasks


def _find_images(value: Any, finder: ImageFinder) -> Any:
    if isinstance(value, list):
        return [_find_images(item, finder) for item in value]
    return value if value in (None, "") else finder.find(value)


def require_fields(
    tasks: Sequence[Task], fields: Iterable[str], files: Files, setting: str = "data.hidden"
) -> None:
    """Refuses a field that no task has, since a misspelt hidden one would show the agent the answer."""
    missing = [field for field in fields if not any(field in task for task in tasks)]
    if missing:
        known = list(dict.fromkeys(name for task in tasks for name in task))
        where = f"{name_files(files)}: {setting}"
        raise DataError("\n".join(_describe_missing(field, known, where) for field in missing))


def _describe_missing(field: str, known: list[str], where: str) -> str:
    outer = field.partition(".")[0]
    if outer in known:
        fix = f"It takes only whole fields: name {outer!r}."
    elif match := nearest(field, known):
        fix = f"Did you mean {match!r}?"
    else:
        fix = f"Name one of: {', '.join(known[:20])}."
    return f"{where} names {field!r}, but no task has that field. {fix}"


def find_password(tasks: Sequence[Task], files: Files) -> str | None:
    """Describes the first task whose `database` holds a password, without repeating it."""
    for number, task in enumerate(tasks, 1):
        address = task.get("database")
        if isinstance(address, str) and (
            _PASSWORD_IN_URL.search(address) or _PASSWORD_AS_PARAMETER.search(unquote(address))
        ):
            return (
                f"{name_files(files)}: in task {number} the database's URL holds a password, and a task is "
                "stored with each of its episodes. Remove it, and put it in PGPASSWORD or ~/.pgpass."
            )
    return None


class ShuffledIndices:
    """An endless stream of indices, reshuffled each epoch. Each depends only on the seed and position."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._seed = seed
        self._epoch = -1
        self._order: list[int] = []

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self._size)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(range(self._size))
            random.Random(derive_seed(self._seed, epoch)).shuffle(self._order)
        return self._order[offset]
