"""An episode's calls as they are stored: each without what it repeats of an earlier one.

A stored call's `repeats` says what was left out. `messages` and `prompt_ids` there each give an earlier
call's index and a count of first items, and `tools` gives an index. Formats 1 and 2 have only whole calls.

A call with images has `image_spans`: for each, its index among the messages' images, its digest, and where it
starts and stops in `prompt_ids`.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from etude.data.images import image_urls
from etude.records import Call, PromptImage
from etude.store.files import Row
from etude.trie import NO_BASE, Trie, token_array


def whole_fields(call: Call) -> Row:
    return _logged_fields(call) | {"messages": call.messages[:], "prompt_ids": call.prompt_ids[:]}


def pack_calls(calls: Iterable[Call]) -> Iterator[Row]:
    """Each call's fields, with its new prompt ids in an array."""
    tries = _tries()
    first_with_tools: dict[str, int] = {}
    for index, call in enumerate(calls):
        fields = _logged_fields(call)
        repeats: Row = {}
        for name, trie in tries.items():
            base, shared, fields[name] = trie.add(fields[name]).delta
            if shared:
                repeats[name] = base, shared
        if call.tools and (first := first_with_tools.setdefault(json.dumps(call.tools), index)) < index:
            fields["tools"], repeats["tools"] = [], first
        yield fields | {"repeats": repeats} if repeats else fields


def unpack_calls(stored: Iterable[Row]) -> list[Call]:
    tries = _tries()
    calls: list[Call] = []
    for fields in stored:
        repeats = fields.pop("repeats", {})
        for name, trie in tries.items():
            base, shared = repeats.get(name, NO_BASE)
            fields[name] = trie.extend(base, shared, fields[name])
        if "tools" in repeats:
            fields["tools"] = calls[repeats["tools"]].tools
        if spans := fields.pop("image_spans", None):
            urls = image_urls(fields["messages"])
            fields["images"] = tuple(
                PromptImage(digest, urls[index], *span) for index, digest, *span in spans
            )
        calls.append(Call(**fields))
    return calls


def _logged_fields(call: Call) -> Row:
    fields = {name: value for name, value in vars(call).items() if name not in ("images", "token_values")}
    if not call.teacher_log_ratios:
        del fields["teacher_log_ratios"]
    if call.images:
        urls = image_urls(call.messages)
        fields["image_spans"] = [[urls.index(url), digest, *span] for digest, url, *span in call.images]
    return fields


def _tries() -> dict[str, Trie[Any]]:
    return {"messages": Trie([]), "prompt_ids": Trie(token_array())}
