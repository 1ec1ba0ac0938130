"""Takes a conversation's images through the chat template, and gives each the tokens that its model expects.

A message's images first become markers in its text, so that tool results and system messages are rewritten
as in any other conversation. The template is then given image parts where it can show them.
"""

import re
import secrets
from collections.abc import Callable, Iterator, MutableSequence
from functools import cached_property
from typing import Any, NamedTuple

from etude.data.images import image_urls, read_image
from etude.gateway.chat.conversation import Conversation, TemplateInput
from etude.gateway.chat.message_parser import tool_call
from etude.gateway.chat.sampled_turns import TextPiece
from etude.gateway.chat.template import ChatTemplate
from etude.gateway.errors import ApiError
from etude.gateway.request import Json
from etude.model.image_processor import Expansion, ImageProcessor, ImagesUnsupported
from etude.records import Message, PromptImage

# Neither can be guessed by a message's author.
_MARK, _ESCAPED = (f"image{secrets.token_hex(8)}" for _ in range(2))
_MARKER = re.compile(rf"{_MARK}(\d+)x")
_IMAGE_PART = {"type": "image"}


class ExpandedImage(NamedTuple):
    digest: str
    url: str
    expansion: Expansion

    def append_to(self, ids: MutableSequence[int]) -> PromptImage:
        start = len(ids)
        ids.extend(self.expansion.span)
        return PromptImage(self.digest, self.url, start, len(ids))


def with_markers(messages: list[Message]) -> list[Message]:
    """The images are numbered as `image_urls` lists them."""
    markers = iter([f"{_MARK}{number}x" for number in range(len(image_urls(messages)))])

    def text_of(parts: list[Json]) -> str:
        return "".join(part["text"] if part["type"] == "text" else next(markers) for part in parts)

    return [m | {"content": text_of(m["content"])} if isinstance(m["content"], list) else m for m in messages]


class ImageRenderer:
    def __init__(self, processor: ImageProcessor, template: ChatTemplate) -> None:
        self._processor = processor
        self._template = template

    def expand(self, urls: list[str]) -> list[ExpandedImage]:
        """Blocks. Raises `DataError` for an image that the model cannot take."""
        images = zip(map(read_image, urls), urls, strict=True)
        return [ExpandedImage(i.digest, url, self._processor.expand(i.width, i.height)) for i, url in images]

    def render(self, given: TemplateInput, prompt: bool, variables: Json) -> str:
        """The template's text, with a marker in place of each image's placeholder."""
        placeholder = self._processor.placeholder
        messages, tools = _replaced([given.messages, given.tools], placeholder, _ESCAPED)
        markers = [found[0] for message in messages for found in _MARKER.finditer(message["content"] or "")]
        messages = [self._with_images(message, self._roles_with_parts) for message in messages]
        first, *rest = self._template.render_with_tools(messages, tools, prompt, variables).split(placeholder)
        if len(rest) != len(markers):
            raise ImagesUnsupported(
                f"The chat template shows {len(rest)} images for a conversation's {len(markers)}. "
                f"Set model.chat_template to one that writes {placeholder} once for each."
            )
        return (first + "".join(map(str.__add__, markers, rest))).replace(_ESCAPED, placeholder)

    def _with_images(self, message: Message, roles_with_parts: set[str]) -> Message:
        if _MARK not in (message["content"] or ""):
            return message
        first, *rest = _MARKER.split(message["content"])[::2]
        if message["role"] not in roles_with_parts:
            return message | {"content": self._image_text.join([first, *rest])}
        parts = [_text_part(first), *(part for text in rest for part in (_IMAGE_PART, _text_part(text)))]
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """Many templates show an image part in a user's message, and drop or print one in a tool's."""
        marked = f"{_MARK}0x"
        with_result: list[Message] = [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": "", "tool_calls": [tool_call("1", "look", "{}")]},
            {"role": "tool", "tool_call_id": "1", "content": marked},
        ]
        probes = {"user": [{"role": "user", "content": marked}], "tool": with_result}
        return {
            role for role, probe in probes.items() if self._processor.placeholder in self._try(probe, role)
        }

    @cached_property
    def _image_text(self) -> str:
        """What the template writes for an image, such as the placeholder between two other tokens."""
        text = self._try([{"role": "user", "content": f"{_ESCAPED}{_MARK}0x{_ESCAPED}"}], "user")
        written, placeholder = "".join(text.split(_ESCAPED)[1:-1]), self._processor.placeholder
        return written if placeholder in written else placeholder

    def _try(self, messages: list[Message], role: str) -> str:
        try:
            turns = Conversation(messages).for_template(self._template).messages
            return self._template.render([self._with_images(turn, {role, "user"}) for turn in turns])
        except ApiError:
            return ""


def split_at_images(
    pieces: list[TextPiece], images: list[ExpandedImage], decode: Callable[[list[int]], str]
) -> Iterator[tuple[list[TextPiece], ExpandedImage | None]]:
    """The prompt in parts, each with the image whose span follows it.

    What the processor puts around a span stays text, since a newline there may join with its neighbours.
    """
    part: list[TextPiece] = []
    for piece in pieces:
        text, *rest = _MARKER.split(piece.text) if images and piece.ids is None else [piece.text]
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            image = images[int(number)]
            before, _, after = image.expansion
            yield [*part, TextPiece(text + decode(before))], image
            part, text = [], decode(after) + following
        part.append(TextPiece(text, piece.ids))
    yield part, None


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _replaced(value: Any, old: str, new: str) -> Any:
    """In every string, however deep."""
    if isinstance(value, dict):
        return {_replaced(key, old, new): _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
