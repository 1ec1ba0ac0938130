"""The text of episodes that a search looks in. The dashboard's `assets/search.js` follows the same rules.

It is what the dashboard shows, without case and with each run of white space as one space. A run stores it
beside its episodes, so that a search is one scan of plain bytes.
"""

import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from etude.store.files import Row
from etude.store.images import holds_image

Pieces = dict[str, None]  # a set that keeps its order, so that the same run stores the same bytes

_encode = json.JSONEncoder(ensure_ascii=False).encode


def as_needle(text: str) -> bytes:
    return " ".join(text.split()).casefold().encode(errors="surrogatepass")


def as_haystack(pieces: Iterable[str]) -> bytes:
    """No needle has a line break, so none matches across two pieces."""
    return b"\n".join(map(as_needle, pieces))


def searched_text(episode: Row, calls: Iterable[Row]) -> Pieces:
    values = [episode["episode_id"], *episode["task"].values(), episode["answer"], episode["error"]]
    for call in calls:
        for message in call["messages"]:
            content = message.get("content")
            parts = content if isinstance(content, list) else [content]
            values += [_text_of(part) for part in parts] + _called(message)
        values += [call["reply"], call.get("reasoning"), *_called(call)]
    return dict.fromkeys(text for value in values for text in _as_shown(value))


def share_within_group(group: dict[int, Pieces]) -> Iterator[tuple[int, int, bytes]]:
    """Texts, each with the first and last number of its episodes. What all have is stored once."""
    first, *others = group.values()
    shared = dict.fromkeys(piece for piece in first if all(piece in other for other in others))
    yield min(group), max(group), as_haystack(shared)
    for number, pieces in group.items() if others else ():
        yield number, number, as_haystack(piece for piece in pieces if piece not in shared)


def _text_of(part: Any) -> Any:
    if isinstance(part, dict):
        return None if "image_url" in part else part.get("text", part)
    return part


def _called(record: Row) -> list[Any]:
    functions = [call.get("function") or {} for call in record.get("tool_calls") or []]
    return [function.get(name) for function in functions for name in ("name", "arguments")]


def _as_shown(value: Any) -> list[str]:
    """A value's JSON, and apart from it each string that the JSON escapes."""
    if isinstance(value, str):
        return [] if holds_image(value) else [value]
    escaped: list[str] = []
    return [] if value is None else [_as_in_browser(value, escaped), *escaped]


def _as_in_browser(value: Any, escaped: list[str]) -> str:
    """What an indented `JSON.stringify` gives, but for the amount of white space."""
    if isinstance(value, dict):
        items = [f"{_encode(str(key))}: {_as_in_browser(item, escaped)}" for key, item in value.items()]
        return f"{{ {', '.join(items)} }}" if items else "{}"
    if isinstance(value, list | tuple):
        return f"[ {', '.join([_as_in_browser(item, escaped) for item in value])} ]" if value else "[]"
    if isinstance(value, float):
        notation = "e" if 0 < abs(value) < 1e-6 or abs(value) >= 1e21 else "zf"
        return format(Decimal(str(value)).normalize(), notation) if math.isfinite(value) else "null"
    if not isinstance(value, str):
        return _encode(value)
    text = "" if holds_image(value) else value
    if (shown := _encode(text))[1:-1] != text:
        escaped.append(text)
    return shown
