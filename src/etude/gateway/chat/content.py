"""Parses a message's content in any dialect: into a string, or into chat parts if it holds an image."""

from typing import Any

from etude.data.images import DATA_URL, IMAGE_PARTS, SEND_INLINE, image_part, join_parts
from etude.gateway.errors import ClientError, unsupported
from etude.gateway.request import Json

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_SEND_SOURCE = (
    'send the file itself, as "source": {"type": "base64", "media_type": "image/png", "data": "..."}'
)


class UncheckedImage(dict[str, Any]):
    """An image's part as it was sent. `gateway/inline_images.py` decodes it, off the event loop."""

    def __init__(self, url: str, param: str, overridden: str = "") -> None:
        super().__init__(image_part(url))
        self.param = param
        self.overridden = overridden  # a field of the part that has no effect


def parse_content(content: Any, param: str, allows_images: bool = True) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list):
        raise ClientError(f"'{param}' must be a string, a list of parts or null.", param)
    return join_parts(
        [
            part if isinstance(part, str) else parse_part(part, f"{param}[{index}]", allows_images)
            for index, part in enumerate(content)  # LangChain allows strings among them
        ]
    )


def parse_text(content: Any, param: str) -> str:
    return str(parse_content(content, param, allows_images=False))


def parse_part(part: Any, param: str, allows_images: bool) -> str | UncheckedImage:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in IMAGE_PARTS:
        if not allows_images:
            raise unsupported(
                f"an image in '{param}'", param, "move it to a user's message or a tool's result"
            )
        return _parse_anthropic_image(part, param) if kind == "image" else _parse_openai_image(part, param)
    if isinstance(kind, str) and kind not in _TEXT_PARTS:
        raise unsupported(f"content of type {kind[:40]!r}", param, "send text or an inline image")
    if kind not in _TEXT_PARTS or not isinstance(text := part.get("text"), str):
        raise ClientError(f'\'{param}\' must be {{"type": "text", "text": "..."}}.', param)
    return text


def _parse_openai_image(part: Json, param: str) -> UncheckedImage:
    given = part.get("image_url")
    fields = given if isinstance(given, dict) else {"url": given, "detail": part.get("detail")}
    if not isinstance(url := fields.get("url"), str) or not DATA_URL.match(url):
        raise _not_inline(param, f"in 'image_url', {SEND_INLINE}")
    return UncheckedImage(url, param, "" if fields.get("detail") in (None, "auto") else "detail")


def _parse_anthropic_image(part: Json, param: str) -> UncheckedImage:
    match part.get("source"):
        case {"type": "base64", "media_type": str(kind), "data": str(data)}:
            overridden = "transformations" if part.get("transformations") else ""
            return UncheckedImage(f"data:{kind};base64,{data}", param, overridden)
    raise _not_inline(param, _SEND_SOURCE)


def _not_inline(param: str, fix: str) -> ClientError:
    return ClientError(
        f"'{param}' holds no inline image, and Etude fetches no URL, path or file id; {fix}.",
        param,
        code="unsupported_parameter",
    )
