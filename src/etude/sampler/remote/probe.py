"""Checks a server by its log-probabilities: that they are the learner's, and that new weights move them."""

import asyncio
import logging
import operator
import random
import statistics

from etude.sampler.protocol import SampleRequest
from etude.sampler.remote.api import EngineApi
from etude.sampler.remote.http_client import EngineTimeout, Misconfigured, RemoteError
from etude.sampler.remote.weights import RemoteLearner, Weights

logger = logging.getLogger(__name__)

_TEMPERATURE = 2.0  # at 1, scaled and unscaled log-probabilities are the same
_TOKENS = 16
_FINGERPRINT_REQUEST = SampleRequest([20], 4, temperature=0.0, seed=0)  # no cache can hold its prompt
_VISIBLE_SHARE = 5e-4  # if fewer weights change, bfloat16's rounding might hide them all


class LogprobProbe:
    def __init__(self, learner: RemoteLearner, vocab_size: int, max_context: int, max_gap: float) -> None:
        tokens = min(_TOKENS, max_context // 2)
        prompt_ids = random.Random(0).choices(range(vocab_size), k=tokens)
        self._request = SampleRequest(prompt_ids, tokens, _TEMPERATURE, seed=0)
        self._learner = learner
        self._vocab_size = vocab_size
        self._max_gap = max_gap

    async def run(self, api: EngineApi, weights: Weights, model: str) -> float:
        """Returns the mean absolute difference in log-probability. The learner must hold `weights`."""
        wrong_model = f"Start it on model.path, unquantized; it says that it serves {model}."
        try:
            pieces = [piece async for piece in api.generate(self._request, weights)]
        except RemoteError as error:
            raise Misconfigured(f"{error} {wrong_model}") if error.status == 400 else error from None
        ids = [token for tokens, _ in pieces for token in tokens]
        logprobs = [value for _, values in pieces for value in values]
        if not ids:
            raise RemoteError("ended a reply that had no tokens.")
        if max(ids) >= self._vocab_size:
            raise Misconfigured(f"sampled token {max(ids)}, which the model does not have. {wrong_model}")

        async def gap_at(temperature: float) -> float:
            ours = await self._learner.score(self._request.prompt_ids[:], ids, temperature)
            return statistics.fmean(abs(a - b) for a, b in zip(ours, logprobs, strict=True))

        gap, unscaled_gap = await gap_at(_TEMPERATURE), await gap_at(1.0)
        if unscaled_gap < min(gap / 2, self._max_gap) or max(logprobs) > 0:
            raise Misconfigured(
                f"does not give log-probabilities at the sampling temperature. Start it {api.logprobs_fix}."
            )
        if not gap <= self._max_gap:
            raise Misconfigured(
                f"disagrees with the learner: their log-probabilities differ by {gap:.2g}, and "
                f"train.max_logprob_gap is {self._max_gap:g}. {wrong_model}"
                + (" Restart it if an earlier run replaced its weights." if weights.is_adapter else "")
            )
        return gap


class WeightUpdateCheck:
    """Shows that a server took an update, however small.

    At a rate of 1e-6 an update moves log-probabilities less than two programs' rounding does, so the
    learner's cannot tell. But a server that runs one request alone repeats itself to the last bit, until
    its weights change. An adapter needs no proof, since each request names its version.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._sample: list[float] = []
        self._fingerprint: list[tuple[int, float]] = []

    async def check(self, api: EngineApi, weights: Weights) -> bool:
        """Is called after each load, before the server gets any other request."""
        if weights.is_adapter:
            return True
        fingerprint = await self._ask(api, weights)
        if not self._fingerprint and fingerprint != await self._ask(api, weights):
            logger.warning("A sampling server does not repeat itself, so a lost update might not be noticed.")
        changed = sum(map(operator.ne, weights.sample, self._sample))
        if fingerprint == self._fingerprint and changed > _VISIBLE_SHARE * len(weights.sample):
            return False
        self._sample, self._fingerprint = weights.sample, fingerprint
        return True

    async def _ask(self, api: EngineApi, weights: Weights) -> list[tuple[int, float]]:
        try:
            async with asyncio.timeout(self._timeout_s):
                pieces = [piece async for piece in api.generate(_FINGERPRINT_REQUEST, weights)]
        except TimeoutError:
            raise EngineTimeout(self._timeout_s) from None
        return [pair for ids, logprobs in pieces for pair in zip(ids, logprobs, strict=True)]
