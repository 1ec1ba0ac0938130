"""Finds a user's file and reads it as text."""

import difflib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from etude.errors import DataError


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    by_folded = {other.casefold(): other for other in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def require_file(path: Path) -> None:
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for an over-long or forbidden path
        return
    if os.path.exists(path):  # noqa: PTH110
        raise DataError(f"{path}: this is a folder or a pipe. Name one file.")
    if "\\" in str(path):
        raise DataError(f"{path}: no such file. Write the path with / in place of \\.")
    try:
        neighbour = nearest(path.name, (other.name for other in path.parent.iterdir() if other.is_file()))
    except (OSError, ValueError):
        neighbour = None
    fix = f"Did you mean {neighbour}?" if neighbour else "Check the path."
    raise DataError(f"{path}: no such file. {fix}")


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with `\\n` line ends."""
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        return _with_plain_line_ends(data.decode(encoding))
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}. Check that you may read it.") from None
    except UnicodeDecodeError as error:
        before = _with_plain_line_ends(error.object[: error.start].decode(encoding, "replace"))
        line = before.count("\n") + 1
        raise DataError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()} "
            'text. Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
