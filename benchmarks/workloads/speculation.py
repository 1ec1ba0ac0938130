"""The sampler alone, with real weights on the SQL recipe's Spider prompts: speculation off, on and auto.

Each step has new tasks, and all three settings sample it in turn with the same seeds.
"""

import gc
import random
import statistics
import sys
import time
from typing import NamedTuple

import transformers

from etude.learner.batch import Example, MiniBatch, OptimizerSettings, TrainBatch
from etude.recipes.sql.data.sources import read_spider
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.prompts import describe, write_prompt
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.sampler.embedded.paged import PagedSampler
from etude.sampler.embedded.widths import WIDTHS
from etude.sampler.protocol import SampleRequest


class Shape(NamedTuple):
    tasks: int
    group: int
    max_tokens: int
    warm_up_steps: int  # in which graphs are captured and widths are timed
    steps: int


SHAPES = {"cuda": Shape(32, 4, 100, 20, 12), "cpu": Shape(1, 2, 32, 2, 3)}
_SETTINGS = {"off": False, "on": True, "auto": "auto"}
_WARM_START_LR = 1e-4


def spider_examples(folder, model):
    """Each training task's first prompt and its gold query, shuffled."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    records = [record for record in read_spider(folder).train if record.database]
    random.Random(0).shuffle(records)
    for record in records:
        messages = write_prompt(*describe(record.database, record.question, SqlOptions()))
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        texts = [prompt, " ".join(record.query.split()) + tokenizer.eos_token]
        yield tokenizer(texts, add_special_tokens=False).input_ids


def warm_start(learner, examples, steps, batch_size):
    for step in range(steps):
        batch = [Example(*next(examples), episode=number) for number in range(batch_size)]
        mini_batch = MiniBatch(batch, sum(len(example.completion_ids) for example in batch))
        stats = learner.learn(
            TrainBatch([mini_batch], OptimizerSettings(_WARM_START_LR * (1 - step / steps), 1.0)), True
        )
    print(f"After {steps} supervised steps the loss is {stats.loss:.2f}.", file=sys.stderr)


def sample(sampler, requests):
    """The replies, and what they took. The cache is then emptied, as an update would."""
    decoded, accepted = sampler.tokens_decoded, sampler.drafts_accepted
    replies, started = {}, time.perf_counter()
    for number, request in enumerate(requests):
        sampler.add(number, request)
    while sampler.busy:
        replies.update(sampler.step())
    row = {"sample_s": time.perf_counter() - started}
    sampler.clear_cache()
    decoded, accepted = sampler.tokens_decoded - decoded, sampler.drafts_accepted - accepted
    row["tokens_per_pass"] = decoded / (decoded - accepted)
    return [replies[number].ids for number in range(len(requests))], row


def pass_costs(chooser):
    """Milliseconds, by batch size and width."""
    costs = {
        f"{size} x {width}": chooser.cost(size, width) for size in range(513) for width in WIDTHS["auto"]
    }
    return {name: 1000 * cost for name, cost in costs.items() if cost}


def run(arguments):
    if not arguments.spider:
        raise SystemExit("This benchmark needs Spider: give --spider FOLDER.")
    shape, examples = SHAPES[arguments.device], spider_examples(arguments.spider, arguments.model)
    load = LoadRequest(arguments.model, arguments.device, None, bool(arguments.warm_start), speculate=False)
    parts = load_parts(load, lambda: None)
    if parts.info.why_no_speculation:
        raise SystemExit(f"There is nothing to measure: {parts.info.why_no_speculation}.")
    if arguments.warm_start:
        warm_start(parts.learner, examples, arguments.warm_start, shape.tasks)
    common = parts.whole._decoder, parts.info.end_ids, parts.info.max_context, parts.sampler.scheduler.limits
    samplers = {name: PagedSampler(*common, WIDTHS[setting]) for name, setting in _SETTINGS.items()}
    gc.freeze()  # as the model process does
    rows, rng = {name: [] for name in samplers}, random.Random(0)
    for step in range(shape.warm_up_steps + (arguments.steps or shape.steps)):
        prompts = [next(examples)[0] for _ in range(shape.tasks)]
        requests = [
            SampleRequest(prompt, shape.max_tokens, 1.0, rng.getrandbits(62), affinity=f"{step}.{task}")
            for task, prompt in enumerate(prompts)
            for _ in range(shape.group)
        ]
        replies, shown = {}, []
        for name, sampler in samplers.items():
            replies[name], row = sample(sampler, requests)
            row["same_share"] = statistics.fmean(map(list.__eq__, replies[name], replies["off"]))
            row["prompt_tokens"] = statistics.fmean(map(len, prompts))
            row["reply_tokens"] = statistics.fmean(map(len, replies[name]))
            rows[name].append(row)
            shown.append(
                "{} {sample_s:.3f} s, {tokens_per_pass:.2f} a pass, {same_share:.0%} the same".format(
                    name, **row
                )
            )
        print(f"Step {step + 1}: {'; '.join(shown)}", file=sys.stderr, flush=True)
    result = {
        name: {key: statistics.median(row[key] for row in each[shape.warm_up_steps :]) for key in each[0]}
        for name, each in rows.items()
    }
    for name in ("on", "auto"):
        result[name]["speedup"] = result["off"]["sample_s"] / result[name]["sample_s"]
    return {"model": arguments.model, **result, "pass_ms": pass_costs(samplers["auto"].chooser)}
