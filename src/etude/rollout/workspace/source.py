"""Finds the folder that `workspace.copy` names for a task, and keeps the task's fields inside its root."""

import contextlib
import os
import re
from pathlib import Path

from etude.config import Config
from etude.data.files import find_files
from etude.errors import ConfigError, DataError
from etude.records import Task

_FIELD = re.compile(r"\{([^{}/]+)\}")


def data_files(config: Config) -> list[Path]:
    """The files that hold the answers: tasks and demonstrations."""
    found = []
    for files in (config.data.train, config.data.val, config.warm_start and config.warm_start.data):
        for name in files if isinstance(files, list) else [files]:
            if isinstance(name, Path):
                # An evaluation reads only data.val, so the others may be missing.
                with contextlib.suppress(DataError):
                    found += [path.resolve() for path in find_files(name)]
    return found


class CopySource:
    """`root` is the part of the setting before the first name that has a field in it."""

    def __init__(self, config: Config) -> None:
        assert config.workspace
        self.root: Path | None = None
        if not (template := config.workspace.copy):
            return
        parts = Path(template).parts
        fixed = next((number for number, part in enumerate(parts) if _FIELD.search(part)), len(parts))
        self.root = Path(os.path.realpath(config.base_dir / os.path.expanduser(Path(*parts[:fixed]))))  # noqa: PTH111
        self._rest = "/".join(parts[fixed:])
        self._run_dir = config.run_dir
        private = [config.run_dir, *(data_files(config) if config.workspace.sandbox else [])]
        self._holders = {folder: path for path in private for folder in path.parents}
        if not os.path.isdir(self.root):  # noqa: PTH112
            raise ConfigError(
                f"workspace.copy: there is no folder {self.root}. Name it from the config's folder."
            )
        if not self._rest:
            try:
                self.find({})
            except DataError as error:
                raise ConfigError(str(error)) from None

    def find(self, task: Task) -> Path | None:
        if self.root is None:
            return None
        name = _FIELD.sub(lambda field: _read_field(task, field[1]), self._rest)
        try:
            source = (self.root / name).resolve()
            exists = source.is_dir()
        except (OSError, ValueError, RuntimeError):  # too long, a zero byte, a loop of links
            source, exists = self.root / name, False
        if self._rest and self.root not in source.parents:
            raise DataError(
                f"workspace.copy: the task's {name[:200]!r} leads to {source}, which is not inside "
                f"{self.root}. Put a real folder there, or correct the task."
            )
        if not exists:
            raise DataError(
                f"workspace.copy: there is no folder {name[:200]!r} in {self.root}. Correct the task."
            )
        if private := self._run_dir if source.is_relative_to(self._run_dir) else self._holders.get(source):
            raise DataError(
                f"workspace.copy: copying {source} would give the agent {private}. Name another folder."
            )
        return source


def _read_field(task: Task, name: str) -> str:
    value = task.get(name)
    if type(value) not in (str, int) or value == "":
        raise DataError(
            f"workspace.copy needs the field {name!r}. Give every task text or a whole number there."
        )
    if str(value).startswith("/") or ".." in str(value).split("/"):
        raise DataError(
            f"workspace.copy: the task's {name!r} is {str(value)[:200]!r}, which could lead outside "
            "the folder to copy from. Give a relative path with no '..'."
        )
    return str(value)
