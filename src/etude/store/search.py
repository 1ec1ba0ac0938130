"""The text of episodes that a search looks in. The dashboard's `assets/search.js` follows the same rules.

It is what the dashboard shows, without case and with each run of white space as one space. A run stores it
beside its episodes, so that a search is one scan of plain bytes.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from etude.store.files import Row
from etude.store.images import holds_image

Pieces = dict[str, None]  # a set that keeps its order, so that the same run stores the same bytes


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
    if value is None:
        return []
    strings: list[str] = []
    shown = json.dumps(_as_in_browser(value, strings), ensure_ascii=False, indent=0)
    return [shown, *(text for text in strings if text not in shown)]


def _as_in_browser(value: Any, strings: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _as_in_browser(item, strings) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_browser(item, strings) for item in value]
    if isinstance(value, str):
        strings.append(value := "" if holds_image(value) else value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
