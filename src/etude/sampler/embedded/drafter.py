"""Guesses each next token from the text before it, with hash tables of n-grams that stay on the device.

A wrong guess only costs time, so an entry simply replaces whatever had its place.
"""

import itertools
import zlib
from collections import deque
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from etude.model.device import upload
from etude.sampler.embedded.base import Sequence

CONTEXT = 8  # the tokens that a guess may depend on
# The first that has been seen decides: a suffix's length, and whether it is looked for in the group's own
# prompts and replies (1) or in all replies (0).
_NGRAMS = ((6, 1), (6, 0), (3, 1), (3, 0), (2, 1), (2, 0), (1, 1), (1, 0))
# An entry is an n-gram's key and then the token that followed. A key's top bits are its place.
KEY_BITS, TOKEN_BITS, PLACE_BITS = 38, 24, 21
_KEY_MASK, _TOKEN_MASK = (1 << KEY_BITS) - 1, (1 << TOKEN_BITS) - 1
_MOST_RECORDED = 2048  # of a text at once, from its end. A conversation's start came with its earlier calls
_ENDED_KEPT = 512

# A group, and some of its text after the `CONTEXT` tokens that led to it.
_Passage = tuple[int, tuple[int, ...]]


def group_key(sequence: Sequence) -> int:
    return zlib.crc32((sequence.request.affinity or str(sequence.id)).encode()) << KEY_BITS - 32


def with_context(tokens: list[int], start: int, stop: int) -> list[int]:
    return [0] * (CONTEXT - start) + tokens[max(0, start - CONTEXT) : stop]


def _passage(sequence: Sequence, start: int, stop: int) -> _Passage:
    return group_key(sequence), tuple(with_context(sequence.tokens, max(start, stop - _MOST_RECORDED), stop))


class Drafter:
    def __init__(self, device: torch.device) -> None:
        self.table = torch.zeros(2**PLACE_BITS, dtype=torch.int64, device=device)
        random = np.random.default_rng(0).integers(2**KEY_BITS, size=CONTEXT + len(_NGRAMS))
        self.weights = torch.from_numpy(random[:CONTEXT]).to(device)  # of each token, the latest first
        # Rows of lengths, of whether each is the group's own, and of salts.
        self.ngrams = torch.tensor([*zip(*_NGRAMS, strict=True), random[CONTEXT:].tolist()], device=device)
        self._of_group = torch.tensor([n for n, (_, own) in enumerate(_NGRAMS) if own], device=device)
        self._ended: deque[_Passage] = deque(maxlen=_ENDED_KEPT)

    def keep_reply(self, sequence: Sequence) -> None:
        """For a sequence that has ended. This costs next to nothing until the tables are needed."""
        start = max(sequence.recorded, len(sequence.request.prompt_ids))
        if start < len(sequence.tokens):
            self._ended.append(_passage(sequence, start, len(sequence.tokens)))

    def record(self, sequences: Collection[Sequence], held_out: int = 0) -> None:
        """Brings the tables up to date, but for the last `held_out` tokens of each of these replies."""
        prompts: dict[_Passage, None] = {}  # a group's is recorded once
        replies = list(self._ended)
        self._ended.clear()
        for sequence in sequences:
            if not sequence.recorded:
                sequence.recorded = len(sequence.request.prompt_ids)
                prompts[_passage(sequence, 0, sequence.recorded)] = None
            if sequence.recorded < (stop := len(sequence.tokens) - held_out):
                replies.append(_passage(sequence, sequence.recorded, stop))
                sequence.recorded = stop
        for passages, kinds in ((list(prompts), self._of_group), (replies, slice(None))):
            if passages:
                contexts, groups, followers = self._upload(passages)
                keys = self._keys(contexts, groups)[:, kinds]
                self.table[keys >> KEY_BITS - PLACE_BITS] = keys << TOKEN_BITS | followers[:, None]

    def measure_acceptance(self, sequences: Collection[Sequence], tokens: int) -> tuple[int, int]:
        """Guesses up to `tokens` that each has just sampled. Returns the right guesses and all guesses."""
        self.record(sequences, held_out=tokens)
        passages = [_passage(one, one.recorded, len(one.tokens)) for one in sequences]
        contexts, groups, followers = self._upload(passages)
        return int((self.guess(contexts, groups) == followers).sum()), len(followers)

    def guess(self, contexts: Tensor, groups: Tensor) -> Tensor:
        """The token to follow each row of `CONTEXT` tokens, or token 0."""
        keys = self._keys(contexts, groups)
        entries = self.table[keys >> KEY_BITS - PLACE_BITS]
        ranks = torch.arange(len(_NGRAMS), 0, -1, device=keys.device)
        found = torch.where(entries >> TOKEN_BITS == keys, ranks << TOKEN_BITS | entries & _TOKEN_MASK, 0)
        return found.amax(1) & _TOKEN_MASK

    def _keys(self, contexts: Tensor, groups: Tensor) -> Tensor:
        lengths, is_own, salts = self.ngrams
        suffixes = (contexts.flip(1) * self.weights).cumsum(1)
        return torch.bitwise_and(suffixes[:, lengths - 1] + groups[:, None] * is_own + salts, _KEY_MASK)

    def _upload(self, passages: list[_Passage]) -> tuple[Tensor, Tensor, Tensor]:
        """For each token of the passages: its context, its group and itself."""
        groups, texts = zip(*passages, strict=True)
        counts = [len(text) - CONTEXT for text in texts]
        tokens = np.fromiter(itertools.chain.from_iterable(texts), np.int64)
        owners = np.repeat(np.arange(len(texts)), counts)
        packed = np.concatenate([tokens, np.arange(len(owners)) + CONTEXT * owners, np.array(groups)[owners]])
        on_device = upload(packed, self.table.device)
        text, starts, group_of_each = on_device.split([len(tokens), len(owners), len(owners)])
        windows = text[starts[:, None] + torch.arange(CONTEXT + 1, device=text.device)]
        return windows[:, :CONTEXT], group_of_each, windows[:, CONTEXT]
