"""Reads a model call's body, which its images may make large, and checks them off the event loop."""

import asyncio
import re
from typing import Any

from aiohttp import web

from etude.data.images import image_part, read_image, shared_url
from etude.errors import DataError
from etude.gateway.chat.content import UncheckedImage
from etude.gateway.dialects import Dialect
from etude.gateway.dialects.fields import parse_body
from etude.gateway.errors import ClientError
from etude.gateway.listener import MAX_BODY_BYTES, read_body, too_large
from etude.gateway.request import Json, ModelRequest
from etude.gateway.session import Session

MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20
MAX_IMAGES = 256
MAX_PIXELS_IN_ALL = 2**29  # about as many full-HD screenshots
_BASE64_START = re.compile(rb'"data(?::[^",]{0,100};base64,|"\s{0,9}:\s{0,9}")')  # OpenAI's, or Anthropic's


async def read_request(
    kind: type[Dialect], http: web.BaseRequest, role: str | None, session: Session
) -> Dialect:
    """The limit on all that is not an image holds before parsing, and more exactly after it."""
    body = await read_body(http, MAX_BODY_BYTES_WITH_IMAGES)
    if len(body) > MAX_BODY_BYTES and not await asyncio.to_thread(_is_mostly_base64, body):
        raise too_large(MAX_BODY_BYTES, ", less its images,")
    dialect = kind(parse_body(body), role, session)
    places = _image_places(dialect.request)
    # Some JSON encoders escape Base64's `+` and `/`.
    if len(body) - sum(len(parts[at]["image_url"]["url"]) for parts, at in places) * 5 // 4 > MAX_BODY_BYTES:
        raise too_large(MAX_BODY_BYTES, ", less its images,")
    if places:
        await _check_images(dialect.request, places)
    return dialect


def _is_mostly_base64(body: bytes) -> bool:
    position, room = 0, MAX_BODY_BYTES
    while found := _BASE64_START.search(body, position, position + room):
        room -= found.end() - position
        if (position := body.find(b'"', found.end())) < 0:
            return False
    return len(body) - position <= room


def _image_places(request: ModelRequest) -> list[tuple[list[Json], int]]:
    contents = (message["content"] for message in request.messages)
    return [
        (parts, at)
        for parts in contents
        if isinstance(parts, list)
        for at, part in enumerate(parts)
        if part["type"] == "image_url"
    ]


async def _check_images(request: ModelRequest, places: list[tuple[list[Json], int]]) -> None:
    """Changes the parts in place, because Responses also keeps these messages for a later request."""
    images = [parts[at] for parts, at in places]
    if len(images) > MAX_IMAGES:
        raise _refusal(
            images[MAX_IMAGES], f"A request may hold {MAX_IMAGES} images; leave out the older ones."
        )
    for (parts, at), url in zip(places, await asyncio.to_thread(_checked_urls, images), strict=True):
        if isinstance(part := parts[at], UncheckedImage):
            request.sampling |= {part.overridden: True} if part.overridden else {}
            parts[at] = image_part(url)


def _checked_urls(images: list[Json]) -> list[str]:
    urls, pixels = [], 0
    for part in images:
        try:
            urls.append(url := shared_url(part["image_url"]["url"]))
        except DataError as error:
            raise _refusal(part, str(error), "invalid_image") from None
        image = read_image(url)
        if (pixels := pixels + image.width * image.height) > MAX_PIXELS_IN_ALL:
            raise _refusal(
                part,
                f"A request's images may have {MAX_PIXELS_IN_ALL:,} pixels in all; scale them down, "
                "or leave out the older ones.",
            )
    return urls


def _refusal(part: Any, message: str, code: str = "invalid_value") -> ClientError:
    param = part.param if isinstance(part, UncheckedImage) else "previous_response_id"
    return ClientError(f"'{param}' is refused. {message}", param, code=code)
