"""A teacher on a vLLM server (as of 0.30), which scores a call's tokens as part of a prompt."""

import asyncio
import contextlib
import logging
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from etude.config.teacher import TeacherSettings
from etude.errors import ConfigError, RunError
from etude.processes.concurrency import run_together
from etude.processes.services.instance import without_credentials
from etude.records import TEACHER_LOGPROBS, Call
from etude.sampler.remote.http_client import (
    EngineHttpClient,
    EngineTimeout,
    Misconfigured,
    RemoteError,
    open_session,
    root_url,
)
from etude.trie import SharedSequence, Trie, token_array

logger = logging.getLogger(__name__)

KEY_VARIABLE = "ETUDE_TEACHER_KEY"
RETRY_WAITS_S: tuple[float, ...] = (1, 4, 15, 40, 60)  # long enough for a server to restart
_REQUESTS_AT_ONCE = 64
_IDS_IN_A_REQUEST = 8192
_RETRIED_STATUSES = (None, 408, 429, *range(500, 600))


class RemoteTeacher:
    max_context: int

    def __init__(self, settings: TeacherSettings, timeout_s: float) -> None:
        assert settings.url
        url = root_url(settings.url)
        self._model = settings.model
        self._place = without_credentials(url)
        self._session = open_session(os.environ.get(KEY_VARIABLE, "").strip())
        self._http = EngineHttpClient(self._session, url, timeout_s)
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._vocab_size = math.inf
        self._has_warned = False

    @property
    def name(self) -> str:
        return f"{self._model} at {self._place}" if self._model else f"at {self._place}"

    async def stop(self) -> None:
        await self._session.close()

    async def connect(self) -> None:
        with self._failing_as(ConfigError, "Start it first, or correct teacher.url."):
            cards = {card["id"]: card for card in (await self._http.call("GET", "/v1/models"))["data"]}
            self._model = self._model or next(iter(cards), None)
            if self._model not in cards:
                served = f"{self._place} serves {', '.join(cards)}"
                raise ConfigError(f"teacher.model is {self._model!r}, but {served}. Name one of those.")
            base = cards[cards[self._model].get("parent") or self._model]  # an adapter's card has no length
            self.max_context = int(base["max_model_len"])

    async def find_other_token(self, decode: Callable[[list[int]], str], size: int) -> tuple[int, str] | None:
        """The first id that the server reads as other text than `decode` does, and that text."""

        async def search(ids: list[int]) -> tuple[int, str] | None:
            body = {"model": self._model, "tokens": ids}
            text = (await self._http.call("POST", "/detokenize", body))["prompt"]
            if text.replace(" ", "") == decode(ids).replace(" ", ""):  # some tokenizers tidy spaces away
                return None
            half = len(ids) // 2
            return (half and (await search(ids[:half]) or await search(ids[half:]))) or (ids[0], text[:40])

        with self._failing_as(ConfigError, "Give teacher.url the address of vLLM itself."):
            for start in range(0, size, _IDS_IN_A_REQUEST):
                if found := await search(list(range(start, min(size, start + _IDS_IN_A_REQUEST)))):
                    return found
        return None

    async def probe(self, tokenizer_size: int, student_vocab_size: int) -> None:
        """A model pads its vocabulary with ids that no text has, and the student may have more of them."""
        with self._failing_as(ConfigError, "Check that it serves a model that generates text."):
            try:
                await self._request([0, 1, 2, student_vocab_size - 1])
            except RemoteError as error:
                if error.status != 400:
                    raise
                self._vocab_size = tokenizer_size
                await self._request([0, 1, 2])

    async def score(self, groups: list[list[Call]]) -> None:
        """Gives each call its `TEACHER_LOGPROBS`. Calls that may share text are in one list."""
        if any(call.images for calls in groups for call in calls):
            raise RunError(
                f"The teacher {self.name} is sent only token ids, so it cannot see the agent's images. "
                "Set teacher.path in place of teacher.url."
            )
        self._has_warned = False
        with self._failing_as(RunError, "This step was not trained. Once it works, run the same command."):
            await run_together(self._score_chain(*chain) for calls in groups for chain in _chains(calls))

    async def _score_chain(self, ids: SharedSequence[int], chain: list[Call]) -> None:
        async with self._slots:
            # The server must have room to write a token, so one that fills its context goes unscored.
            known = [token if token < self._vocab_size else 0 for token in ids[: self.max_context - 1]]
            logprobs = [*await self._request_with_retries(known), math.nan]
        for call in chain:
            own = enumerate(call.completion_ids, len(call.prompt_ids))
            values = (logprobs[at] if token < self._vocab_size else -math.inf for at, token in own)
            call.token_values[TEACHER_LOGPROBS] = array("f", values).tobytes()

    async def _request_with_retries(self, ids: list[int]) -> list[float]:
        for wait_s in RETRY_WAITS_S:
            try:
                return await self._request(ids)
            except (Misconfigured, EngineTimeout):
                raise
            except RemoteError as error:
                if error.status not in _RETRIED_STATUSES:
                    raise
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("The teacher %s %s Trying again.", self.name, error)
            await asyncio.sleep(wait_s)
        return await self._request(ids)

    async def _request(self, ids: list[int]) -> list[float]:
        """Each token's log-probability, which for the first is NaN."""
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        answer: Any = await self._http.call("POST", "/v1/completions", body)
        entries = zip(answer["choices"][0]["prompt_logprobs"][1:], ids[1:], strict=True)
        logprobs = [entry[str(token)]["logprob"] for entry, token in entries]
        if not all(isinstance(value, int | float) and value <= 0 for value in logprobs):
            fix = "Check its weights, and start it without --logprobs-mode."
            raise RemoteError(f"gave numbers that are no log-probabilities. {fix}", 200)
        return [math.nan, *logprobs]

    @contextlib.contextmanager
    def _failing_as(self, kind: type[ConfigError | RunError], fix: str) -> Iterator[None]:
        try:
            yield
        except Misconfigured:
            raise kind(
                f"The teacher {self.name} refused the request. Put its key in {KEY_VARIABLE}."
            ) from None
        except RemoteError as error:
            raise kind(f"The teacher {self.name} {error} {fix}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise kind(
                f"The teacher {self.name} gave an answer that is not vLLM's ({error!r}). {fix}"
            ) from None


def _chains(calls: list[Call]) -> list[tuple[SharedSequence[int], list[Call]]]:
    """The fewest texts, each with the calls that it starts with, so that one request scores them all.

    vLLM does not use its prefix cache for such requests, so it would read each turn's history again.
    """
    trie = Trie(token_array())
    texts = [trie.extend(trie.add(c.prompt_ids).number, len(c.prompt_ids), c.completion_ids) for c in calls]
    longest = list(range(len(trie.deltas)))  # for each sequence, one that starts with it and has no sequel
    for number, (base, shared, rest) in reversed(list(enumerate(trie.deltas))):
        if rest and base >= 0 and shared == len(SharedSequence(trie, base)):
            longest[base] = longest[number]
    chains: defaultdict[int, list[Call]] = defaultdict(list)
    for call, text in zip(calls, texts, strict=True):
        chains[longest[text.number if text.delta.rest else text.delta.base]].append(call)
    return [(SharedSequence(trie, number), chain) for number, chain in chains.items()]
