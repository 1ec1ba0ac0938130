"""Reads and checks images. In a message or a task, an image is a `data:` URL that holds its file."""

import base64
import hashlib
import io
import itertools
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, cached

from etude.errors import DataError
from etude.records import Message

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 2**25  # an 8K screen fits
DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)  # how one starts
IMAGE_PARTS = ("image_url", "input_image", "image")  # of chat completions, Responses and Anthropic
SEND_INLINE = 'send the file itself, as "data:image/png;base64," and then its bytes in Base64'
_CACHE_BYTES = 256 * 2**20
_BASE64_PIECE = 3 * 2**16  # coded at once, while no other thread can run; a multiple of 3 and of 4
_SIGNATURES = re.compile(
    rb"(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF.{4}WEBP)|(?P<gif>GIF8[79]a)", re.DOTALL
)
_TOO_MANY_PIXELS = f"The limit is {MAX_IMAGE_PIXELS:,} pixels; scale it down."


@dataclass(frozen=True)
class Image:
    """An image file that is known to decode. Two are equal if their files are."""

    digest: str  # the file's SHA-256, in hex
    media_type: str = field(compare=False)  # by its contents, whatever its URL says
    data: bytes = field(compare=False)
    width: int = field(compare=False)  # when upright
    height: int = field(compare=False)

    def __repr__(self) -> str:
        return f"Image({self.media_type}, {self.width}x{self.height}, {self.digest[:12]})"

    def pixels(self) -> "PIL.Image.Image":
        """The first frame in RGB, turned as its EXIF data says, with any transparency on white."""
        import PIL.Image

        frame = _decode(self.data)
        if frame.mode == "I;16":  # `convert` would clip it to white
            levels, clear = frame.convert("I"), frame.info.get("transparency")
            frame = levels.point([255 if level == clear else level // 257 for level in range(2**16)], "L")
            frame.info.pop("transparency", None)
        if frame.has_transparency_data:
            white = PIL.Image.new("RGBA", frame.size, "white")
            frame = PIL.Image.alpha_composite(white, frame.convert("RGBA"))
        return frame.convert("RGB")


def read_image(url: str) -> Image:
    """The image in a `data:` URL. It blocks while it decodes one that it has not seen lately."""
    return _read(url)[0]


def shared_url(url: str) -> str:
    """Checks the image, and gives its URL with its true type. Equal images get the same string object."""
    return _read(_read(url)[1])[1]


def check_image(data: bytes) -> Image:
    """Decodes a file, to prove that it is whole and within the limits."""
    require_size(len(data))
    if not (kind := image_type(data)):
        raise DataError("The image is not a PNG, JPEG, WebP or GIF file; save it as one of them.")
    digest = hashlib.sha256(data).hexdigest()
    return Image(digest, f"image/{kind}", data, *_upright_size(digest, data))


def require_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise DataError(
            f"The image has {size:,} bytes. The limit is {MAX_IMAGE_BYTES // 2**20} MiB; "
            "scale it down, or save it as JPEG."
        )


def image_type(data: bytes) -> str | None:
    """`png`, `jpeg`, `webp` or `gif`, by a file's first bytes."""
    return found.lastgroup if (found := _SIGNATURES.match(data)) else None


def is_image_url(text: str) -> bool:
    """Reads only its start, so the rest may be broken."""
    header = DATA_URL.match(text)
    try:
        return bool(header and image_type(from_base64(text[header.end() : header.end() + 16])))
    except ValueError:
        return False


def short_name(digest: str) -> str:
    return f"image {digest[:16]}"


def name_image(text: str) -> str:
    """For an image's URL, its file's SHA-256 in short. Any other text is its own name."""
    try:
        return short_name(read_image(text).digest) if is_image_url(text) else text
    except DataError:
        return text


def data_url(data: bytes) -> str:
    return f"data:image/{image_type(data)};base64,{to_base64(data)}"


def to_base64(data: bytes) -> str:
    pieces = range(0, len(data), _BASE64_PIECE)
    return "".join(base64.b64encode(data[at : at + _BASE64_PIECE]).decode() for at in pieces)


def from_base64(text: str) -> bytes:
    pieces = range(0, len(text), _BASE64_PIECE)
    return b"".join(base64.b64decode(text[at : at + _BASE64_PIECE], validate=True) for at in pieces)


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def image_urls(messages: Iterable[Message]) -> list[str]:
    """In the order in which the messages hold them, with repeats."""
    return [
        part["image_url"]["url"]
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if part["type"] == "image_url"
    ]


def join_parts(parts: list[Any]) -> str | list[dict[str, Any]]:
    """A message's content, from strings and image parts in order. With no image it is one string."""
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    joined: list[dict[str, Any]] = []
    for is_text, found in itertools.groupby(filter(None, parts), lambda part: isinstance(part, str)):
        run = list(found)
        joined += [{"type": "text", "text": "".join(run)}] if is_text else run
    return joined


def split_parts(content: str | list[dict[str, Any]]) -> list[Any]:
    """The inverse of `join_parts`."""
    return [content] if isinstance(content, str) else [part.get("text", part) for part in content]


def replace_data_urls(value: Any, replace: Callable[[str], Any]) -> Any:
    """A copy of a JSON value, with a replacement for each string that starts with `data:`."""
    if isinstance(value, str):
        return replace(value) if value.startswith("data:") else value
    if isinstance(value, dict):
        return {name: replace_data_urls(item, replace) for name, item in value.items()}
    return [replace_data_urls(item, replace) for item in value] if isinstance(value, list | tuple) else value


@cached(
    LRUCache(_CACHE_BYTES, getsizeof=lambda found: 1024 + len(found[0].data) + len(found[1])),
    key=lambda url: url,
    condition=threading.Condition(),  # a group's episodes send one image at once, and one decodes it
)
def _read(url: str) -> tuple[Image, str]:
    if not (header := DATA_URL.match(url)):
        raise DataError(f"The image is not inline, and Etude fetches no URL or path; {SEND_INLINE}.")
    text = url[header.end() :].replace("\n", "").replace("\r", "")
    require_size(len(text) * 3 // 4 - text[-2:].count("="))
    try:
        data = from_base64(text)
    except ValueError as error:
        raise DataError(f"The image is not valid Base64 ({error}); {SEND_INLINE}.") from None
    image, usual = check_image(data), data_url(data)
    return image, url if usual == url else usual


# Outlasts the cache of whole images, since each turn of an episode sends the earlier images again.
@cached(LRUCache(2**16), key=lambda digest, data: digest, lock=threading.Lock())
def _upright_size(digest: str, data: bytes) -> tuple[int, int]:
    return _decode(data).size


def _decode(data: bytes) -> "PIL.Image.Image":
    import PIL.Image  # slow to import, and most runs have no images
    import PIL.ImageOps

    try:
        frame = PIL.Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF"))
        if frame.width * frame.height > MAX_IMAGE_PIXELS:
            raise DataError(f"The image is {frame.width:,} x {frame.height:,} pixels. {_TOO_MANY_PIXELS}")
        frame.load()
        PIL.ImageOps.exif_transpose(frame, in_place=True)
    except DataError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise DataError(f"The image has too many pixels. {_TOO_MANY_PIXELS}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = "its header cannot be read" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise DataError(f"The image's file is broken or cut short ({cause}); save it again.") from None
    return frame
