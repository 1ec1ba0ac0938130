"""Puts a demonstration's images into its messages, however its data set holds and marks them."""

import os
import re
from pathlib import Path
from typing import Any

from etude.data.image_files import ImageFinder
from etude.data.images import image_part, join_parts, shared_url, split_parts
from etude.errors import DataError
from etude.records import Message, Task

_MARK = re.compile(r"<image>\n?|\n<image>\Z")  # LLaVA parts it from the text by a line break
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif")


class UnusableImage(DataError):
    """Its row is left out and counted: data sets often come without some of their images."""


def given_image(part: dict[str, Any]) -> dict[str, Any]:
    """An image's part in any API's or trainer's form. Its `url` may still be a path, or None for a mark."""
    match part:
        case {"source": {"media_type": kind, "data": data}}:
            return image_part(f"data:{kind};base64,{data}")
        case {"image_url": {"url": url}} | {"source": {"url": url}}:
            return image_part(url)
    given: Any = next(
        (part[key] for key in ("image_url", "image", "url", "path", "value") if part.get(key)), None
    )
    return image_part(given)


class MessageImages:
    """For the rows of one file."""

    def __init__(self, data_file: Path) -> None:
        self._folder = data_file.parent
        self._finder = ImageFinder(data_file)
        self._urls: dict[str, str] = {}  # so that each image is in memory once

    def place(self, messages: list[Message], row: Task) -> None:
        """The row's images go to its marks in order. With no mark, they open the first user's message."""
        listed = self._listed(row, messages)
        shown = [message for message in messages if message["role"] in ("user", "tool")]
        for message in shown if listed else ():
            message["content"] = _split_marks(message["content"])
        parts = [
            part for message in shown for part in split_parts(message["content"]) if isinstance(part, dict)
        ]
        if listed and shown and not parts:
            parts = [given_image({}) for _ in listed]
            shown[0]["content"] = join_parts([*parts, shown[0]["content"]])
        if marks := [part for part in parts if part["image_url"]["url"] is None]:
            if not listed:
                raise DataError(
                    "a part of type 'image' has no image. Give it there, or in the row's 'images'."
                )
            if len(marks) != len(listed):
                raise UnusableImage(
                    f"The row marks {len(marks)} places for images, and has {len(listed)} in 'images' or "
                    "'image'; give one for each."
                )
            for mark, image in zip(marks, listed, strict=True):
                mark["image_url"]["url"] = image
        for part in parts:
            part["image_url"]["url"] = self._url(part["image_url"]["url"])

    def _listed(self, row: Task, messages: list[Message]) -> list[Any]:
        given = row.get("images") or row.get("image") or []
        if isinstance(given, str | dict) and not row.get("images"):  # it may name a container
            name = str(given.get("path") if isinstance(given, dict) else given)
            is_file = name.lower().endswith(_SUFFIXES) and os.path.isfile(self._folder / name)  # noqa: PTH113
            is_marked = any(isinstance(m["content"], list) or "<image>" in m["content"] for m in messages)
            given = given if is_file or is_marked or name.startswith("data:image/") else []
        return given if isinstance(given, list) else [given]

    def _url(self, given: Any) -> str:
        try:
            if isinstance(given, str) and given.startswith("data:"):
                url = shared_url(given)
            else:
                url = self._finder.find(given).url()
        except DataError as error:
            raise UnusableImage(str(error)) from None
        return self._urls.setdefault(url, url)


def _split_marks(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    pieces = []
    for part in split_parts(content):
        first, *others = _MARK.split(part) if isinstance(part, str) else [part]
        pieces += [first, *(piece for text in others for piece in (given_image({}), text))]
    return join_parts(pieces)
