"""The kernel runner's bookkeeping under random events, far more of them than Triton's interpreter could take.

The model is a checksum of the cache slots that the plan lets each token see. So a slot that is stale,
unwritten or another sequence's changes the reply.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from etude.model.architecture import AttentionLayer
from etude.sampler.embedded.drafts import Drafts
from etude.sampler.embedded.paged import PagedSampler
from etude.sampler.embedded.scheduler import SchedulerLimits
from etude.sampler.protocol import SampleRequest

kernel_runner = pytest.importorskip("etude.sampler.embedded.kernel_runner")

PRIME = 1_000_003


def key_of(ids, positions, version):
    return (ids * 7919 + positions * 104_729 + version * 31_337 + 1) % PRIME


def draw(checksum, last, seed):
    """Mostly the next token in a cycle, so that many drafts are right."""
    return last % 7 + 1 if (checksum + seed) % 5 else (checksum * 7 + seed) % 9 + 1


class ChecksumDecoder:
    uses_kernels = True

    def __init__(self, window, context):
        self.version, self.window, self.context = 0, window or context, context
        layer = AttentionLayer(0, 1, 1, 16, 1.0, window, None, 0)
        self.key = kernel_runner._plan_key(layer)
        self.architecture = SimpleNamespace(
            attention={"only": layer}, recurrent={}, experts={}, routing_shape=(0, 0), routing_dtype=np.uint8
        )
        head = SimpleNamespace(in_features=2)
        self.model = SimpleNamespace(
            device=torch.device("cpu"), dtype=torch.float64, get_output_embeddings=lambda: head
        )

    def logits(self, hidden):
        return hidden

    def __call__(self, ids, positions, mixer, rows=None):
        keys, ids, positions = mixer.cache.layers[0].numpy()[:, 0, 0, 0], ids.numpy(), positions.numpy()
        assert positions.max() < self.context
        keys[mixer.slots.numpy()] = key_of(ids, positions, self.version)
        tile, within = kernel_runner._tile(self.key, mixer.decode_tile), np.arange(mixer.page_size)
        offsets, entries = (part.numpy() for part in mixer.plans[self.key])
        checksums = np.zeros(len(ids))
        for index, start in enumerate(range(0, len(ids), tile)):
            page, position, first, stop = entries[offsets[index] : offsets[index + 1]].T[:, :, None]
            token = np.arange(start, min(len(ids), start + tile))[:, None, None]
            distance = positions[token] - (position + within)
            visible = (distance >= 0) & (distance < self.window) & (first <= token) & (token < stop)
            checksums[start : start + tile] = (visible * keys[page * len(within) + within]).sum(
                (1, 2)
            ) % PRIME
        hidden = torch.from_numpy(np.stack([checksums, ids], 1))
        return hidden if rows is None else hidden[rows]

    def expected(self, tokens, seed, version):
        seen = np.arange(len(tokens))[-self.window :]
        checksum = int(key_of(np.array(tokens)[seen], seen, version).sum() % PRIME)
        return draw(checksum, tokens[-1], seed + len(tokens)), -checksum


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    def sample_tokens(logits, _, seeds):
        ids = [draw(*row, seed) for row, seed in zip(logits.long().tolist(), seeds.tolist(), strict=True)]
        return torch.tensor(ids), -logits[:, 0].float()

    def capture(_, work):
        work()  # as a real capture does, on whatever the buffers hold
        return work

    monkeypatch.setattr(kernel_runner, "sample_tokens", sample_tokens)
    monkeypatch.setattr(kernel_runner, "process_logits", lambda logits, _: logits)
    monkeypatch.setattr(kernel_runner.Graphs, "_capture", capture)
    monkeypatch.setattr("etude.sampler.embedded.paged.Drafts", lambda *given: Drafts(*given[:2], False))


def random_request(rng, texts, context, page_size):
    prompt = rng.choice(texts)[: rng.randint(1, context)] + rng.choices(range(1, 9), k=rng.randint(0, 17))
    prompt = prompt[: context - 1]
    if rng.random() < 0.3:
        prompt = prompt[: max(1, len(prompt) // page_size * page_size)]
    max_tokens = min(context - len(prompt), rng.choice([1, 2, 3, 9, 10, rng.randint(1, 60), context]))
    asks = {"stream": rng.random() < 0.4, "top_logprobs": int(rng.random() < 0.04)}
    return SampleRequest(prompt, max_tokens, 1.0, rng.getrandbits(40), **asks)


@pytest.mark.parametrize("widths", [(1,), (1, 2, 4, 8)])
@pytest.mark.parametrize("seed", range(20))
def test_no_event_changes_a_reply(seed, widths):
    rng = random.Random(seed)
    page_size, context = rng.choice([4, 16]), rng.choice([40, 64, 130])
    pages = rng.choice([1, 2, 20]) * ((context + 8) // page_size + 2)
    decoder = ChecksumDecoder(rng.choice([None, None, 5, 20]), context)
    limits = SchedulerLimits(pages, page_size, rng.choice([3, 20]), rng.choice([7, 37, 200]), 8)
    sampler = PagedSampler(decoder, rng.choice([(), (9,)]), context, limits, widths)
    if len(widths) > 1:
        sampler.chooser.choose = lambda *_: rng.choice([4, 4, *widths])
    texts, running, unsent, finished = [[1]], {}, 25, 0
    while unsent or sampler.busy:
        for _ in range(min(unsent, rng.choice([0, 0, 1, 1, 4]))):
            unsent -= 1
            request = random_request(rng, texts, context, page_size)
            sampler.add(unsent, request)
            running[unsent] = request, list(request.prompt_ids)
            texts.append(running[unsent][1])
        if running and rng.random() < 0.05:
            sampler.cancel(running.popitem()[0])
        if rng.random() < 0.03:
            sampler.clear_cache()
            sampler.version = decoder.version = decoder.version + 1
        for number, piece in sampler.step():
            request, tokens = running[number]
            for token, logprob, version in zip(piece.ids, piece.logprobs, piece.versions, strict=True):
                assert (token, logprob) == decoder.expected(tokens, request.seed, version)
                tokens.append(token)
            if piece.finish_reason:
                assert tokens[-1] == 9 or len(tokens) == len(request.prompt_ids) + request.max_tokens
                del running[number]
                finished += 1
    assert finished and not running
