"""What the paged and the plain sampler have in common: the sequences in progress."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

import torch
from llguidance import LLMatcher

from etude.errors import RunError
from etude.model.decoder import Decoder
from etude.model.delta_net import NO_STATE
from etude.model.image_encoder import EncodedImage, require_encoder, unwrap
from etude.model.image_inputs import PlacedImages, place_images
from etude.model.image_processor import ImagesUnsupported
from etude.records import MASKS, FinishReason, TokenValues
from etude.sampler.embedded.grammars import GrammarCompiler, Matcher
from etude.sampler.protocol import SampledTokens, SampleRequest

PASSES_AHEAD = 2  # the last of a round of decoding passes, which run on while the host plans the next
_IDLE_WAIT_S = 0.002  # for a grammar or an image; new requests are taken in between


@dataclass(eq=False)
class Sequence:
    id: int
    request: SampleRequest
    tokens: list[int] = field(init=False)  # the prompt, then what was sampled
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    reported: int = 0  # sampled tokens already sent

    needs_logits: bool = field(init=False)  # then it gains one token at a time, by way of `process_logits`
    matcher: Matcher | None = None
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    grammar_error: str = ""

    pages: list[int] = field(default_factory=list)
    prefixes: list[int] = field(default_factory=list)  # the pool's name for the text up to each full page
    computed: int = 0  # tokens whose keys and values are cached
    values_reported: int = 0  # tokens, from the prompt's first, whose named values were sent
    recorded: int = 0  # tokens that the drafter knows
    ahead: int = 0  # its next tokens that are on the device, in passes that the host has not waited for
    ahead_row: int = 0  # where those are
    # Likewise with drafts: its row in such passes, and how many of that row's tokens it has taken.
    ahead_with_drafts: tuple[int, int] | None = None
    images: PlacedImages = field(default_factory=list)

    # With recurrent layers:
    own_slot: int = NO_STATE
    state_slot: int = NO_STATE  # holds the state after `computed` tokens: its own slot, or a snapshot
    snapshots: tuple[int, ...] = ()  # the lengths at which to take one

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt_ids)
        self.needs_logits = self.request.needs_logits
        self.values_reported = self.request.routing_from

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.logprobs)

    @property
    def next_seed(self) -> int:
        """Each token has its own seed, so neither batching nor pre-emption changes a reply."""
        return (self.request.seed + len(self.tokens)) % 2**62

    def cache_key(self, start: int, stop: int) -> list[Any]:
        """These tokens, with each image's digest in place of its first one. Their ids tell no two apart."""
        key: list[Any] = self.tokens[start:stop]
        for image in self.request.images:
            if start <= image.start < stop:
                key[image.start - start] = image.digest
        return key

    def extend(self, tokens: list[int], logprobs: list[float], version: int, end_ids: Collection[int]) -> int:
        """Takes tokens up to the reply's end, and returns how many that was."""
        taken = min(len(tokens), self.tokens_left)
        if ends := [tokens.index(end) for end in (*end_ids, *self.request.end_ids) if end in tokens[:taken]]:
            taken, self.finish_reason = min(ends) + 1, "stop"
        elif taken == self.tokens_left:
            self.finish_reason = "length"
        if self.matcher:
            self.matcher.advance(tokens[0])
            if error := self.matcher.error:
                self.grammar_error, self.finish_reason = error, "length"
        self.tokens += tokens[:taken]
        self.logprobs += logprobs[:taken]
        self.versions += [version] * taken
        return taken

    def report(self, token_values: TokenValues) -> SampledTokens:
        """What was sampled since the last report."""
        start, self.reported = self.reported, len(self.logprobs)
        ids = self.tokens[len(self.request.prompt_ids) + start :]
        return SampledTokens(
            ids,
            self.logprobs[start:],
            self.versions[start:],
            self.finish_reason,
            token_values | {MASKS: self.matcher.recorder.take()} if self.matcher else token_values,
            self.top_logprobs[start:],
            self.grammar_error,
        )


class EmbeddedSampler(ABC):
    def __init__(self, end_ids: Collection[int], max_context: int, decoder: Decoder | None = None) -> None:
        self.max_context = max_context
        self.version = 0  # of the weights
        self.tokens_sampled = 0
        self.tokens_decoded = 0  # those after the first of each reply
        self.drafts_accepted = 0
        self._end_ids = frozenset(end_ids)
        self._sequences: dict[int, Sequence] = {}
        self._grammars = GrammarCompiler()
        self._compiling: dict[int, tuple[Sequence, Future[tuple[LLMatcher, int]]]] = {}
        self._decoder = decoder
        self._encoding: dict[int, tuple[Sequence, dict[str, EncodedImage]]] = {}  # with the images so far

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._compiling or self._encoding)

    def add(self, request_id: int, request: SampleRequest) -> None:
        sequence = Sequence(request_id, request)
        if request.images:
            self._encoding[request_id] = sequence, {}
        if request.grammar:
            compiled = self._grammars.compile(request.grammar, self._end_ids.union(request.end_ids))
            self._compiling[request_id] = sequence, compiled
        self._admit_if_ready(sequence)

    def cancel(self, request_id: int) -> None:
        self._compiling.pop(request_id, None)
        self._encoding.pop(request_id, None)
        if sequence := self._sequences.pop(request_id, None):
            self._end(sequence)

    @torch.no_grad()
    def step(self) -> list[tuple[int, SampledTokens]]:
        """Does one pass of work. Returns finished replies, and the new tokens of streamed ones."""
        if (refused := self._admit_encoded() + self._admit_compiled()) or not self._sequences:
            return refused
        due = [sequence for sequence in self._extend() if sequence.finish_reason or sequence.request.stream]
        reports = [
            (one.id, one.report(values)) for one, values in zip(due, self._token_values(due), strict=True)
        ]
        for sequence in due:
            if sequence.finish_reason:
                self.cancel(sequence.id)
        return reports

    def _admit_if_ready(self, sequence: Sequence) -> None:
        if sequence.id not in self._compiling and sequence.id not in self._encoding:
            self._sequences[sequence.id] = sequence
            self._start(sequence)

    def _admit_encoded(self) -> list[tuple[int, SampledTokens]]:
        """Returns the replies of those whose images could not be used."""
        if not self._encoding:
            return []
        waiting, refused = list(self._encoding.values()), []
        wanted = [
            image for one, known in waiting for image in one.request.images if image.digest not in known
        ]
        try:
            found = require_encoder(self._decoder).poll(wanted, 0 if self._sequences else _IDLE_WAIT_S)
        except ImagesUnsupported as error:
            found = {image.digest: error for image in wanted}
        for sequence, known in waiting:
            images = sequence.request.images
            try:
                known |= {
                    image.digest: unwrap(found[image.digest]) for image in images if image.digest in found
                }
                if any(image.digest not in known for image in images):
                    continue
                sequence.images = place_images(sequence.tokens, images, known)
            except ImagesUnsupported as error:
                self.cancel(sequence.id)
                refused.append((sequence.id, SampledTokens([], [], [], "length", image_error=str(error))))
            else:
                del self._encoding[sequence.id]
                self._admit_if_ready(sequence)
        return refused

    def _admit_compiled(self) -> list[tuple[int, SampledTokens]]:
        """Returns the replies of those whose grammars were refused."""
        if not self._sequences:
            wait({compiled for _, compiled in self._compiling.values()}, _IDLE_WAIT_S, FIRST_COMPLETED)
        refused = []
        for sequence, compiled in [pair for pair in self._compiling.values() if pair[1].done()]:
            del self._compiling[sequence.id]
            sequence.matcher = Matcher(*compiled.result())
            if error := sequence.matcher.error:
                self.cancel(sequence.id)
                refused.append((sequence.id, SampledTokens([], [], [], "length", grammar_error=error)))
            else:
                self._admit_if_ready(sequence)
        return refused

    def _token_values(self, sequences: list[Sequence]) -> list[TokenValues]:
        return [{} for _ in sequences]

    @abstractmethod
    def clear_cache(self) -> None:
        """Gives the cache's memory back. Call it before the weights change."""

    @abstractmethod
    def _start(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def _end(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def _extend(self) -> list[Sequence]:
        """Returns the sequences that gained tokens."""

    def _append(self, sequence: Sequence, tokens: list[int], logprobs: list[float]) -> int:
        """Returns how many of them the reply took."""
        if not math.isfinite(sum(logprobs)):
            raise RunError(
                "The model's outputs are not finite, so its weights are damaged or training diverged. "
                "Lower the learning rate and start a new run."
            )
        is_first = not sequence.logprobs
        taken = sequence.extend(tokens, logprobs, self.version, self._end_ids)
        self.tokens_sampled += taken
        self.tokens_decoded += taken - is_first
        return taken
