"""Finds a user's files and reads them as text."""

import difflib
import glob
import gzip
import json
import lzma
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from etude.errors import DataError

MAX_UNPACKED_BYTES = 2**30
_PACKERS = {".gz": "gzip", ".xz": "xz"}

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A path, a pattern, or a list of them."""


def _as_paths(files: Files) -> list[Path]:
    return [Path(files)] if isinstance(files, str | os.PathLike) else [Path(each) for each in files]


def name_files(files: Files) -> str:
    return ", ".join(map(str, _as_paths(files)))


def find_files(files: Files) -> list[Path]:
    """The files in the order given, with each pattern's matches sorted by name."""
    if not (paths := _as_paths(files)):
        raise DataError("The list of files is empty. Name at least one.")
    return [match for path in paths for match in _expand(path)]


def _expand(path: Path) -> list[Path]:
    # A name that exists is no pattern, so a file or folder may be called "tasks [old]".
    root = next((each for each in (path, *path.parents) if os.path.lexists(each)), path)
    pattern = str(path.relative_to(root))
    if glob.escape(pattern) == pattern:
        return [path]
    matches = {root / name for name in glob.glob(pattern, root_dir=root, recursive=True)}  # noqa: PTH207
    if found := sorted(match for match in matches if not match.is_dir()):
        return found
    raise DataError(f"{path}: no file matches this pattern. Check the path.")


def format_of(path: Path) -> str:
    """The extension that gives the format: `.csv` for both `a.csv` and `a.csv.gz`."""
    return Path(path.stem if is_packed(path) else path.name).suffix.lower()


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in _PACKERS


def place(path: Path, number: int) -> str:
    return f"{path}, {'row' if format_of(path) in ('.parquet', '.pq', '.xlsx') else 'line'} {number}"


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    by_folded = {other.casefold(): other for other in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def require_file(path: Path) -> None:
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for an over-long or forbidden path
        return
    if os.path.exists(path):  # noqa: PTH110
        raise DataError(f"{path}: this is a folder or a pipe. Name a file, or a pattern such as *.jsonl.")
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
        data = _unpack(path) if is_packed(path) else path.read_bytes()
        encoding = json.detect_encoding(data)
        return with_plain_line_ends(data.decode(encoding))
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}. Check that you may read it.") from None
    except UnicodeDecodeError as error:
        before = with_plain_line_ends(error.object[: error.start].decode(encoding, "replace"))
        line = before.count("\n") + 1
        raise DataError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()} "
            'text. Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None


def _unpack(path: Path) -> bytes:
    suffix = path.suffix.lower()
    try:
        with gzip.open(path) if suffix == ".gz" else lzma.open(path) as file:
            while file.read(2**20):  # measured first, so that a file past the limit takes no memory
                if file.tell() > MAX_UNPACKED_BYTES:
                    raise too_large(path)
            file.seek(0)
            return file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(
            f"{path}: not readable as {_PACKERS[suffix]} ({error}). Download it again, or if it is not "
            f"packed, remove {suffix} from its name."
        ) from None


def too_large(path: Path) -> DataError:
    return DataError(
        f"{path}: it unpacks to more than {MAX_UNPACKED_BYTES / 2**30:g} GiB, the limit for one file. "
        "Split it, or save it unpacked as .jsonl or .csv."
    )


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
