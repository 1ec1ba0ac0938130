"""Text to token ids, without tokenizing again what earlier prompts held.

Any tokenizer splits text at its added tokens first, and encodes what lies between them alone. So a prompt
is cut into sections, each of which begins with one of the template's tokens, and only new ones are encoded.

A byte-level tokenizer also splits text with a regular expression and encodes each match alone. In the
expressions listed here, no match has a space after a non-space, none looks behind, and only whitespace
looks ahead. So a section that is cut between a non-space and a space gives the same ids in pieces as whole.
With any other tokenizer, only whole sections are reused.
"""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, MutableMapping
from itertools import pairwise
from typing import Any

from etude.trie import token_array

_PASSAGES = re.compile(r".{256,}?\S(?= )|.+", re.DOTALL)
_WORDS = re.compile(r".*?\S(?= )|.+", re.DOTALL)
_PASSAGE_CACHE_CHARS = 4_000_000
_WORD_CACHE_CHARS = 500_000
_INLINE_CHARS = 16_384  # a few milliseconds; more new text than this goes to a thread

_SAFE_EXPRESSIONS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen's and Llama 3's
]
Ids = bytes  # a `token_array`'s contents, which join fastest


class IdCache(dict[str, Ids]):
    """A bounded map from text to token ids. It is cleared when full, which is cheaper than LRU."""

    def __init__(self, max_chars: int, encode: Callable[[str], Ids] | None = None) -> None:
        self._encode = encode  # fills a miss; hits stay at the speed of a plain dict
        self._max_chars = max_chars
        self._chars = 0

    def __missing__(self, text: str) -> Ids:
        if self._encode is None:
            raise KeyError(text)
        ids = self._encode(text)
        self.store(text, ids)
        return ids

    def store(self, text: str, ids: Ids) -> None:
        if self._chars + len(text) > self._max_chars:
            self.clear()
        self[text] = ids
        self._chars += len(text)

    def clear(self) -> None:
        super().clear()
        self._chars = 0


class TextEncoder:
    """Gives the ids of `tokenizer(text, add_special_tokens=False)`."""

    def __init__(self, tokenizer: Any, sample: str = "") -> None:
        """Sections begin with the added tokens that are found in `sample`."""
        from transformers import TokenizersBackend

        self._tokenizer = tokenizer
        tokenizer("a", verbose=False)  # any call clears truncation and padding saved in tokenizer.json
        self._is_plain = getattr(type(tokenizer), "_encode_plus", None) is TokenizersBackend._encode_plus
        self.cuts_text = self._is_plain and _can_cut(tokenizer.backend_tokenizer)
        starts = _section_starts(tokenizer.backend_tokenizer, sample) if self._is_plain else []
        self._section_start = re.compile("|".join(map(re.escape, starts))) if starts else None
        self._passages = IdCache(_PASSAGE_CACHE_CHARS, self._encode_passage)
        self._words = IdCache(_WORD_CACHE_CHARS, lambda word: self._tokenize([word])[0])

    def clear_caches(self) -> None:
        self._passages.clear()
        self._words.clear()

    def encode_blocking(self, text: str) -> list[int]:
        return token_array(b"".join(map(self._encode_section, self._sections(text)))).tolist()

    async def encode(self, text: str) -> list[int]:
        return token_array(await self.encode_pieces([text], {})).tolist()

    async def encode_pieces(self, pieces: Iterable[str | Ids], encoded: MutableMapping[str, Ids]) -> Ids:
        """Joins ids and the ids of texts. `encoded` keeps sections for the conversation's next prompt."""
        parts = [
            part
            for piece in pieces
            for part in (self._sections(piece) if isinstance(piece, str) else [piece])
        ]
        # Held here, because another call may empty a cache while this one waits.
        known = {part: encoded.get(part) for part in parts if isinstance(part, str)}
        new = [section for section, ids in known.items() if ids is None]
        for section, ids in zip(new, await self._encode_sections(new), strict=True):
            known[section] = ids
            if section is not parts[-1]:  # the next prompt may only make that one longer
                encoded[section] = ids
        return b"".join(known[part] or b"" if isinstance(part, str) else part for part in parts)

    async def _encode_sections(self, sections: list[str]) -> Iterable[Ids]:
        if sum(map(len, sections)) <= _INLINE_CHARS:
            return map(self._encode_section, sections)
        cut = list(map(self._cut, sections))
        passages = {passage for section in cut for passage in section}
        known = {passage: self._passages[passage] for passage in passages if passage in self._passages}
        missing = list(passages.difference(known))
        if sum(map(len, missing)) > _INLINE_CHARS:
            for passage, ids in zip(missing, await asyncio.to_thread(self._tokenize, missing), strict=True):
                self._passages.store(passage, ids)
                known[passage] = ids
        return [
            b"".join(known.get(passage) or self._passages[passage] for passage in section) for section in cut
        ]

    def _sections(self, text: str) -> list[str]:
        starts = (
            [found.start() for found in self._section_start.finditer(text, 1)] if self._section_start else []
        )
        return [text[start:stop] for start, stop in pairwise([0, *starts, len(text)])]

    def _encode_section(self, section: str) -> Ids:
        return b"".join(map(self._passages.__getitem__, self._cut(section)))

    def _cut(self, text: str) -> list[str]:
        return _PASSAGES.findall(text) if self.cuts_text else [text]

    def _encode_passage(self, passage: str) -> Ids:
        if not self.cuts_text:
            return self._tokenize([passage])[0]
        return b"".join(map(self._words.__getitem__, _WORDS.findall(passage)))

    def _tokenize(self, texts: list[str]) -> list[Ids]:
        if not self._is_plain:
            rows = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            return list(map(pack_ids, rows))
        rows = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [pack_ids(row.ids) for row in rows]


def pack_ids(ids: list[int]) -> Ids:
    return token_array(ids).tobytes()


def _section_starts(backend: Any, sample: str) -> list[str]:
    """The sample's added tokens that are matched wherever their text stands, whatever is before it."""
    added = backend.get_added_tokens_decoder().values()
    if backend.encode_special_tokens or any(token.single_word for token in added):
        return []
    texts = [token.content for token in added]

    def is_overlapped(text: str) -> bool:
        beginnings = tuple(text[:length] for length in range(1, len(text)))
        return any(other.endswith(beginnings) or (text in other and text != other) for other in texts)

    return [
        token.content
        for token in added
        if token.content in sample
        and not (
            token.normalized or token.lstrip or token.content[0].isspace() or is_overlapped(token.content)
        )
    ]


def _can_cut(backend: Any) -> bool:
    splitters = _steps(backend.pre_tokenizer, "pretokenizers")
    return (
        all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
        and all(map(_is_safe_splitter, splitters))
        and any(step["type"] == "Split" or step.get("use_regex") for step in splitters)
        and not getattr(backend.model, "dropout", None)
        and not any(
            token.lstrip or token.rstrip or token.single_word or re.search(r"\S ", token.content)
            for token in backend.get_added_tokens_decoder().values()
        )
    )


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state[key]) if state["type"] == "Sequence" else [state]


def _is_safe_splitter(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "Digits"} | {"type": "ByteLevel", "add_prefix_space": False}:
            return True
        case {"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated", "invert": False}:
            return expression in _SAFE_EXPRESSIONS
    return False
