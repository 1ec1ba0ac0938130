"""A run's images: one file for each, named by its contents, however many records hold it.

A stored record has a reference such as `data:image/png;file,DIGEST.png` in place of an image's `data:` URL.
"""

import contextlib
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etude.data.images import DATA_URL, from_base64, image_type, is_image_url, replace_data_urls, to_base64
from etude.errors import RunError
from etude.store.files import explaining_write_errors, sync

Convert = Callable[[Any], Any]

FILE_NAME = re.compile(r"[0-9a-f]{64}\.(?:png|jpeg|webp|gif)")
# A user's own text that looks like a reference is stored with one more `!` at its end.
_REFERENCE = re.compile(rf"(data:[^,]{{0,100}});file,({FILE_NAME.pattern})(!*)")
_REMEMBERED = 512  # images, so that the episodes of a group code each of theirs once


class ImageStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextlib.contextmanager
    def storing(self) -> Iterator[Convert]:
        """Gives what turns a record's images into references. They are on the disk when the block ends."""
        pack = functools.lru_cache(_REMEMBERED)(self._pack)
        yield lambda record: replace_data_urls(record, pack)
        if pack.cache_info().misses and self.folder.is_dir():
            sync(self.folder)
            sync(self.folder.parent)

    def restoring(self) -> Convert:
        """What turns a stored record's references back into the URLs that it had."""
        unpack = functools.lru_cache(_REMEMBERED)(self._unpack)
        return lambda record: replace_data_urls(record, unpack)

    def read(self, name: str) -> bytes:
        path = self.folder / name
        try:
            data = path.read_bytes()
        except OSError as error:
            raise RunError(f"Cannot read the image {path}: {error.strerror}. Restore it.") from error
        if _name_of(data) != name:
            raise RunError(f"The image {path} is cut short or damaged. Restore it.")
        return data

    def _pack(self, text: str) -> str:
        if _REFERENCE.fullmatch(text):
            return f"{text}!"
        if not (is_image_url(text) and (header := DATA_URL.match(text))):
            return text
        kind, encoded = header[0].removesuffix(";base64,"), text[header.end() :]
        try:
            data = from_base64(encoded)
        except ValueError:
            return text
        if text != f"{kind};base64,{to_base64(data)}":  # an unusual spelling would not be restored
            return text
        self._write(name := _name_of(data), data)
        return f"{kind};file,{name}"

    def _unpack(self, text: str) -> str:
        if not (found := _REFERENCE.fullmatch(text)):
            return text
        return text[:-1] if found[3] else f"{found[1]};base64,{to_base64(self.read(found[2]))}"

    def _write(self, name: str, data: bytes) -> None:
        path, draft = self.folder / name, self.folder / f".{threading.get_ident()}.partial"
        with explaining_write_errors(path):
            if not (path.exists() and path.stat().st_size == len(data)):
                self.folder.mkdir(exist_ok=True)
                draft.write_bytes(data)
                sync(draft)
                draft.replace(path)


def files_named_in(record: Any) -> list[str]:
    texts: list[str] = []
    replace_data_urls(record, texts.append)
    return [found[2] for found in map(_REFERENCE.fullmatch, texts) if found and not found[3]]


def holds_image(text: str) -> bool:
    """Of a stored string: a reference, or the URL itself as formats 1 and 2 kept it."""
    return bool(_REFERENCE.fullmatch(text)) or is_image_url(text)


def _name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}.{image_type(data)}"
