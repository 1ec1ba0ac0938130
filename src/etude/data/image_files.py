"""The images of a data file. They stay on the disk until an episode needs them, so any number fits."""

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache, cached

from etude.data.files import require_file
from etude.data.images import check_image, data_url, is_image_url, read_image, require_size
from etude.errors import DataError

_CACHE_CHARS = 128 * 2**20


class Spool:
    """A temporary file with no name, for images that were inside a data file, which may be compressed."""

    def __init__(self) -> None:
        self._descriptor = -1
        self._size = 0

    def keep(self, data: bytes) -> "ImageFile":
        try:
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            with open(self._descriptor, "ab", closefd=False) as file:
                file.write(data)
        except OSError as error:
            raise DataError(
                f"Cannot copy images to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk."
            ) from None
        self._size += len(data)
        return ImageFile(self, self._size - len(data), len(data))

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)


@dataclass(eq=False, slots=True)
class ImageFile:
    """Stands for an image in a row, until `load_images` puts its `data:` URL there."""

    source: Path | Spool
    start: int = 0
    size: int = 0
    digest: str = ""  # set by `check`

    def check(self) -> None:
        self._read()

    def fingerprint(self) -> str:
        """The file's SHA-256. A demonstration that is left out may have an image that was never checked."""
        if not self.digest and isinstance(self.source, Spool):
            return hashlib.sha256(self.source.read(self.start, self.size)).hexdigest()
        return self.digest

    @cached(LRUCache(_CACHE_CHARS, getsizeof=len), condition=threading.Condition())
    def url(self) -> str:
        """The episodes of a group get one string."""
        return data_url(self._read())

    def _read(self) -> bytes:
        if isinstance(self.source, Spool):
            return self._checked(self.source.read(self.start, self.size))
        require_file(self.source)
        try:
            require_size(self.source.stat().st_size)
            return self._checked(self.source.read_bytes())
        except OSError as error:
            raise DataError(f"{self.source}: {error.strerror}. Check that you may read it.") from None
        except DataError as error:
            raise DataError(f"{self.source}: {error}") from None

    def _checked(self, data: bytes) -> bytes:
        digest = check_image(data).digest
        if self.digest not in ("", digest):
            raise DataError("The image has changed since the tasks were read; put it back.")
        self.digest = digest
        return data


class ImageFinder:
    """Finds the images that the rows of one data file name."""

    def __init__(self, data_file: Path) -> None:
        self._folder = data_file.parent
        self._spool = Spool()
        self._known: dict[str, ImageFile] = {}

    def find(self, value: Any) -> ImageFile:
        match value:
            case ImageFile():
                return value
            case {"path": str(name)} if not value.get("bytes"):  # Hugging Face's form
                return self.find(name)
            case str() if value.startswith("data:"):
                return self._spool.keep(read_image(value).data)
            case str() if is_image_url(f"data:;base64,{value}"):
                raise DataError('The image is Base64 with no header; put "data:image/png;base64," before it.')
            case str() if "://" in value:
                raise DataError("Etude fetches no URL. Download the image, and give its path.")
            case str():
                return self._known.setdefault(value, ImageFile((self._folder / value).absolute()))
        raise DataError(f'{str(value)[:40]} is no image. Give a path, such as "images/a.png".')


def check_images(places: dict[ImageFile, str]) -> None:
    """Decodes each now, since a file that is repaired later makes other tasks, and the run cannot resume."""

    def check(image: ImageFile) -> None:
        try:
            image.check()
        except DataError as error:
            raise DataError(f"{places[image]}: {error}") from None

    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        list(pool.map(check, places))
    finally:
        pool.shutdown(cancel_futures=True)


def image_files_in(value: Any) -> Iterable[ImageFile]:
    if isinstance(value, ImageFile):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from image_files_in(item)


def load_images(value: Any) -> Any:
    """A copy that is plain JSON. It blocks while it reads the images."""
    if isinstance(value, ImageFile):
        return value.url()
    if isinstance(value, dict):
        return {name: load_images(item) for name, item in value.items()}
    return [load_images(item) for item in value] if isinstance(value, list) else value
