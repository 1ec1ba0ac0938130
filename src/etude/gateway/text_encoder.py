"""Text to token ids, without tokenizing again what earlier prompts held.

A byte-level tokenizer splits text with a regular expression and encodes each match alone. In the
expressions listed here, no match has a space after a non-space, none looks behind, and only whitespace
looks ahead. So text that is cut between a non-space and a space gives the same ids in pieces as whole.
With any other tokenizer, a prompt is never cut and only whole prompts are reused.
"""

import asyncio
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

Ids = tuple[int, ...]

_PASSAGES = re.compile(r".{256,}?\S(?= )|.+", re.DOTALL)
_WORDS = re.compile(r".*?\S(?= )|.+", re.DOTALL)
_PASSAGE_CACHE_CHARS = 8_000_000
_WORD_CACHE_CHARS = 500_000
_INLINE_CHARS = 16_384  # a few milliseconds; more new text than this goes to a thread

_SAFE_EXPRESSIONS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen's and Llama 3's
]


class _Cache:
    """Ids by text. It is emptied when full, which costs less than tracking use and refills quickly."""

    def __init__(self, max_chars: int) -> None:
        self._ids: dict[str, Ids] = {}
        self._chars = 0
        self._max_chars = max_chars

    def lookup(self, texts: list[str]) -> tuple[dict[str, Ids], list[str]]:
        """The ids that are known, and the texts that are not."""
        ids, distinct = self._ids, set(texts)
        known = {text: found for text in distinct if (found := ids.get(text)) is not None}
        return known, list(distinct.difference(known))

    def store(self, new: dict[str, Ids]) -> dict[str, Ids]:
        chars = sum(map(len, new))
        if chars <= self._max_chars:
            if self._chars + chars > self._max_chars:
                self._ids, self._chars = {}, 0
            self._ids.update(new)
            self._chars += chars
        return new


class TextEncoder:
    """Gives the ids of `tokenizer(text, add_special_tokens=False)`."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers import TokenizersBackend

        self._tokenizer = tokenizer
        tokenizer("a", verbose=False)  # any call clears truncation and padding saved in tokenizer.json
        self._is_plain = getattr(type(tokenizer), "_encode_plus", None) is TokenizersBackend._encode_plus
        self.cuts_text = self._is_plain and _can_cut(tokenizer.backend_tokenizer)
        self._passages = _Cache(_PASSAGE_CACHE_CHARS)
        self._words = _Cache(_WORD_CACHE_CHARS)

    def encode_blocking(self, text: str) -> list[int]:
        if not self.cuts_text:
            return list(self._tokenize([text])[text])
        return _through(self._passages, _PASSAGES.findall(text), self._tokenize_by_word)

    async def encode(self, text: str) -> list[int]:
        passages = _PASSAGES.findall(text) if self.cuts_text else [text]
        known, missing = self._passages.lookup(passages)
        if sum(map(len, missing)) > _INLINE_CHARS:
            known |= self._passages.store(await asyncio.to_thread(self._tokenize, missing))
        elif missing:
            tokenize = self._tokenize_by_word if self.cuts_text else self._tokenize
            known |= self._passages.store(tokenize(missing))
        return _join(map(known.__getitem__, passages))

    def _tokenize_by_word(self, texts: list[str]) -> dict[str, Ids]:
        return {text: tuple(_through(self._words, _WORDS.findall(text), self._tokenize)) for text in texts}

    def _tokenize(self, texts: list[str]) -> dict[str, Ids]:
        if not self._is_plain:
            rows = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            return dict(zip(texts, map(tuple, rows), strict=True))
        # One text a call keeps the library's thread pool off the cores that agents and the sampler need.
        encode = self._tokenizer.backend_tokenizer.encode_batch_fast
        batches = [texts] if sum(map(len, texts)) > _INLINE_CHARS else [[text] for text in texts]
        rows = [tuple(row.ids) for batch in batches for row in encode(batch, add_special_tokens=False)]
        return dict(zip(texts, rows, strict=True))


def _through(cache: _Cache, texts: list[str], tokenize: Callable[[list[str]], dict[str, Ids]]) -> list[int]:
    known, missing = cache.lookup(texts)
    if missing:
        known |= cache.store(tokenize(missing))
    return _join(map(known.__getitem__, texts))


def _join(pieces: Iterable[Ids]) -> list[int]:
    ids: list[int] = []
    for piece in pieces:
        ids += piece
    return ids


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
