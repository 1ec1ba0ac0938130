"""Samples one reply and decodes it incrementally, until an end token, the token limit or a stop string."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from etude.errors import RunError
from etude.gateway.chat.tokenizer import ChatTokenizer
from etude.gateway.errors import grammar_refused
from etude.gateway.request import Choice, ModelRequest
from etude.gateway.session import Session
from etude.model.image_processor import ImagesUnsupported
from etude.records import ROUTING, Call
from etude.sampler.protocol import Grammar, Sampler, SampleRequest
from etude.trie import SharedSequence

_UNFINISHED = "\ufffd"  # what a character decodes to until its last byte arrives
_MAX_WINDOW = 32
_MAX_TOKENS_IN_CHARACTER = 4


async def sample_reply(
    sampler: Sampler,
    tokenizer: ChatTokenizer,
    request: ModelRequest,
    call: Call,
    seed: int,
    session: Session,
    grammar: Grammar | None,
    on_text: Callable[[str], Awaitable[None]] | None,
) -> Choice:
    """Fills in the call's tokens and reply. `on_text` gets the text so far, less a possible stop string."""
    stop = request.stop
    end_ids = tokenizer.end_ids  # a base model's generation config may not list them
    stream = bool(stop or on_text)
    prompt = call.prompt_ids
    assert isinstance(prompt, SharedSequence)
    known_routing = session.routing.find(prompt, call.images)
    sample_request = SampleRequest(
        prompt,
        call.max_tokens,
        call.temperature,
        seed,
        stream,
        end_ids,
        affinity=session.spec.group_id,
        grammar=grammar,
        filters=request.filters,
        top_logprobs=request.top_logprobs,
        routing_from=known_routing.tokens,
        images=call.images,
    )
    matcher = StopStringMatcher(stop, tokenizer.decode) if stop else None
    decoder = IncrementalDecoder(tokenizer.decode)
    withheld_chars = max(map(len, stop)) - 1 if stop else 0
    text_ids: list[int] = []
    top_logprobs: list[list[tuple[str, float]]] = []
    token_values: defaultdict[str, list[bytes]] = defaultdict(list)
    tokens_sampled = 0
    async with aclosing(sampler.sample(sample_request)) as pieces:
        async for piece in pieces:
            if piece.grammar_error:
                raise grammar_refused(piece.grammar_error)
            if piece.image_error:
                raise ImagesUnsupported(piece.image_error)
            # The end token is not always marked special, so decoding alone might show it.
            shown = piece.ids[:-1] if piece.finish_reason == "stop" else piece.ids
            kept = matcher.tokens_until_stop(shown) if matcher else None
            text_ids += shown[:kept]
            call.completion_ids += piece.ids[:kept]
            call.logprobs += piece.logprobs[:kept]
            call.versions += piece.versions[:kept]
            for likeliest in piece.top_logprobs[: len(shown[:kept])]:
                top_logprobs.append(
                    [(tokenizer.decode([token]), value) for token, value in likeliest.items()]
                )
            for name, values in piece.token_values.items():  # the learner ignores any past the last token
                token_values[name].append(values)
            tokens_sampled += len(piece.ids)
            if reason := piece.finish_reason if kept is None else "stop":
                call.token_values = {name: b"".join(parts) for name, parts in token_values.items()}
                if (rest := call.token_values.get(ROUTING)) is not None:
                    call.token_values[ROUTING] = session.routing.add(
                        prompt, known_routing, rest, tokens_sampled, call.images
                    )
                text = tokenizer.decode(text_ids)
                call.finish_reason, call.reply = reason, cut_at_stop(text, stop)
                found = next((string for string in stop if text.startswith(string, len(call.reply))), None)
                tokens = [tokenizer.decode([token]) for token in text_ids] if request.logprobs else None
                return Choice(call, stop=found, tokens=tokens, top_logprobs=top_logprobs)
            if on_text:
                call.reply += decoder.add(shown)
                await on_text(call.reply[: max(0, len(call.reply) - withheld_chars)])
    raise RunError("The sampler ended a reply without finishing it.")


class IncrementalDecoder:
    """Decodes each chunk together with the previous one, since a token's text depends on its neighbours."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._before: list[int] = []
        self._pending: list[int] = []

    def add(self, ids: list[int]) -> str:
        """Returns the new text, which is empty while a character still lacks its last bytes."""
        self._pending += ids
        text = self._decode(self._before + self._pending)[len(self._decode(self._before)) :]
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._before, self._pending = self._pending, []
        return text


def cut_at_stop(text: str, stop: tuple[str, ...]) -> str:
    return text[: min((at for string in stop if (at := text.find(string)) >= 0), default=len(text))]


class StopStringMatcher:
    """Finds the token that completes a stop string, in time linear in the reply's length."""

    def __init__(self, stop: tuple[str, ...], decode: Callable[[list[int]], str]) -> None:
        self._stop = stop
        self._longest = max(map(len, stop))
        self._decode = decode
        self._recent_text = ""
        # A token's text depends on its neighbours, so it is decoded after the last finished ones.
        self._window: list[int] = []
        self._context_tokens = 0
        self._seen_chars = 0

    def tokens_until_stop(self, ids: list[int]) -> int | None:
        """Takes the next ids. If one completes a stop string, returns how many to keep, including it."""
        for count, token in enumerate(ids, 1):
            self._recent_text = self._recent_text[-self._longest :] + self._new_text(token)
            if any(string in self._recent_text for string in self._stop):
                return count
        return None

    def _new_text(self, token: int) -> str:
        if not self._decode([token, token]):  # twice, as some decoders strip a single leading space
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        finished = text.rstrip(_UNFINISHED)
        new_text = finished[self._seen_chars :]
        if finished == text:
            self._slide(self._window[self._context_tokens :], is_context=True)
        elif len(self._window) > _MAX_WINDOW:  # a run of invalid bytes never finishes
            self._slide(self._window[-_MAX_TOKENS_IN_CHARACTER:], is_context=False)
        else:
            self._seen_chars += len(new_text)
        return new_text

    def _slide(self, window: list[int], is_context: bool) -> None:
        self._window = window
        self._context_tokens = len(window) if is_context else 0
        self._seen_chars = len(self._decode(window).rstrip(_UNFINISHED))
