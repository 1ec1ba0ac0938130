"""Writes a user's project folder from a recipe's `template` folder: all of the files, or none."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path

from etude import ConfigError


def read_template(package: str, *names: str) -> dict[str, str]:
    """A command's `"python"` becomes this interpreter: the one on PATH may lack what a server imports."""
    template = resources.files(package) / "template"
    python = json.dumps(sys.executable, ensure_ascii=False)
    return {name: (template / name).read_text(encoding="utf-8").replace('"python"', python) for name in names}


def as_json_lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_project(folder: Path, files: Mapping[str, str]) -> str:
    write_new_files(folder, {name: text.encode() for name, text in files.items()})
    top_level = dict.fromkeys("".join(name.partition("/")[:2]) for name in files)
    return f"Wrote {', '.join(top_level)} to {folder}."


def refuse_existing(folder: Path, names: Iterable[str]) -> None:
    top_level = dict.fromkeys(name.partition("/")[0] for name in names)
    if taken := [name for name in top_level if os.path.lexists(folder / name)]:
        raise ConfigError(
            f"{folder} already has {', '.join(taken)}. Choose another folder, or move them away."
        )


def write_new_files(folder: Path, files: Mapping[str, bytes]) -> None:
    refuse_existing(folder, files)
    try:
        with contextlib.ExitStack() as undo:
            for directory in sorted({parent for name in files for parent in (folder / name).parents}):
                if not directory.is_dir():
                    directory.mkdir()
                    undo.callback(directory.rmdir)
            for name, content in files.items():
                with (folder / name).open("xb") as file:
                    undo.callback((folder / name).unlink)
                    file.write(content)
            undo.pop_all()
    except OSError as error:
        raise ConfigError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from error
