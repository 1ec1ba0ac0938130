"""Sampling alone, with no gateway or agent, beside vLLM's offline engine. Both give log-probabilities."""

import random
import statistics
import sys
import time

from workloads.models import in_own_process, model_for
from workloads.step import Shape

SHAPES = {
    "cuda": [
        Shape(32, 4, 800, 64),
        Shape(16, 8, 300, 2048),
        Shape(4, 1, 300, 1024),
        Shape(8, 4, 16_000, 256),
    ],
    "cpu": [Shape(2, 8, 256, 24)],
}
_WARM_UP_TOKENS = 32
_ENOUGH_S = 5  # a workload is repeated with new prompts until it has taken this long, up to five times
_PEER = {"gpu_memory_utilization": 0.85, "enable_prefix_caching": True, "max_num_batched_tokens": 16384}


def _time_each(name, shapes, sample):
    """`sample` takes prompts, a group size and a reply's length, and returns the number of tokens sampled."""
    rng, medians = random.Random(0), []

    def timed(shape, reply_tokens):
        prompts = [rng.choices(range(100, 40_000), k=shape.prompt_tokens) for _ in range(shape.tasks)]
        started = time.perf_counter()
        sampled = sample(prompts, shape.group_size, reply_tokens)
        if sampled != shape.tasks * shape.group_size * reply_tokens:
            raise SystemExit(f"{name} sampled {sampled} tokens for {shape}.")
        return time.perf_counter() - started

    for shape in shapes:
        timed(shape, min(_WARM_UP_TOKENS, shape.reply_tokens))
        times = []
        while sum(times) < _ENOUGH_S and len(times) < 5:
            times.append(timed(shape, shape.reply_tokens))
        print(f"{name}, {shape}: {[round(one, 3) for one in times]} s", file=sys.stderr, flush=True)
        medians.append(statistics.median(times))
    return medians


def _context(shapes):
    return max(shape.prompt_tokens + shape.reply_tokens for shape in shapes) + 32


def time_etude(model, shapes, device):
    from etude.runtime.model_process.loading import load_parts
    from etude.runtime.model_process.protocol import LoadRequest
    from etude.sampler.protocol import SampleRequest

    sampler = load_parts(
        LoadRequest(str(model), device, _context(shapes), False, speculate=False), lambda: None
    ).sampler

    def sample(prompts, group_size, reply_tokens):
        for number in range(len(prompts) * group_size):
            sampler.add(number, SampleRequest(prompts[number // group_size], reply_tokens, 1.0, number << 32))
        sampled = 0
        while sampler.busy:
            sampled += sum(len(reply.logprobs) for _, reply in sampler.step())
        return sampled

    return _time_each("Etude", shapes, sample)


def time_vllm(model, shapes, changes):
    import vllm

    engine = vllm.LLM(str(model), max_model_len=_context(shapes), **_PEER | changes)

    def sample(prompts, group_size, reply_tokens):
        settings = vllm.SamplingParams(n=group_size, max_tokens=reply_tokens, logprobs=0, detokenize=False)
        results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        return sum(len(reply.token_ids) for result in results for reply in result.outputs)

    return vllm.__version__, _time_each("vLLM", shapes, sample)


def run(arguments):
    model, shapes = model_for(arguments), SHAPES[arguments.device]
    result = {"workloads": [vars(shape).copy() for shape in shapes]}
    for row, own in zip(
        result["workloads"], in_own_process(time_etude, model, shapes, arguments.device), strict=True
    ):
        row["etude_s"] = own
    if arguments.device == "cuda" and not arguments.no_peer:
        version, times = in_own_process(time_vllm, model, shapes, arguments.peer)
        for row, peer in zip(result["workloads"], times, strict=True):
            row |= {"peer_s": peer, "ratio": peer / row["etude_s"]}
        result |= {"peer": f"vLLM {version}", "peer_settings": _PEER | arguments.peer}
    return result
