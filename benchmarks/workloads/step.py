"""One GRPO step of single-turn episodes, every group trained, beside TRL."""

import sys
from dataclasses import asdict, dataclass

from workloads.floor import device_rates, floor_s
from workloads.models import in_own_process, model_for
from workloads.prompts import exact_prompts
from workloads.training import time_steps, write_project
from workloads.trl_async_peer import time_async_trl
from workloads.trl_peer import time_trl


@dataclass(frozen=True)
class Shape:
    tasks: int
    group_size: int
    prompt_tokens: int
    reply_tokens: int
    turns: int = 1  # each adds a prompt's and a reply's tokens

    @property
    def overrides(self):
        return {
            "train.tasks_per_step": self.tasks,
            "train.group_size": self.group_size,
            "sampling.max_tokens": self.reply_tokens,
        }


SHAPES = {"cuda": Shape(32, 4, 800, 64), "cpu": Shape(2, 8, 256, 24)}


def project(arguments, shape, name="project", steps=16, agent="single_turn.py", small=False):
    """Returns its config, and each task's prompts, one for each turn."""
    model = model_for(arguments, small)
    texts = exact_prompts(model, shape.tasks * steps * shape.turns, shape.prompt_tokens)
    prompts = [texts[start : start + shape.turns] for start in range(0, len(texts), shape.turns)]
    tasks = [{"prompt": turns[0]} if shape.turns == 1 else {"observations": turns} for turns in prompts]
    agent = agent if shape.turns == 1 else "many_turns.py"
    return write_project(arguments.scratch / name, model, arguments.device, tasks, agent), prompts


def time_etude(arguments, shape, config, steps, warm_up=2, changes=None):
    result = time_steps(config, shape.overrides | (changes or {}), arguments.device, steps, warm_up)
    print(f"Etude, {shape}: {result['steps_s']} s, {result['phases']}", file=sys.stderr, flush=True)
    episodes = shape.tasks * shape.group_size
    replied = episodes * shape.turns * shape.reply_tokens
    expected = episodes * (shape.prompt_tokens + shape.reply_tokens) * shape.turns * (shape.turns + 1) // 2
    # A rare reply draws the end token, and one that comes back as text may have a few more or fewer tokens.
    if abs(result["tokens_total"] - expected) > 0.02 * expected:
        raise SystemExit(f"The step trained {result['tokens_total']} tokens, not {expected}.")
    prompts = (shape.tasks + episodes * (shape.turns - 1)) * shape.prompt_tokens
    work = {"prefilled": prompts, "sampled": replied, "learned": prompts + replied, "trained": replied}
    decode_steps = shape.turns * shape.reply_tokens
    floor = floor_s(model_for(arguments), device_rates(arguments), decode_steps=decode_steps, **work)
    return {**asdict(shape), **result, "floor_s": floor}


def compare(arguments, shape, steps, peer_settings, async_settings=None, warm_up=2):
    """With two peers, the ratio is to the faster."""
    config, prompts = project(arguments, shape, steps=steps + 8)  # an asynchronous peer samples ahead
    result = device_rates(arguments) | time_etude(arguments, shape, config, steps, warm_up)
    if arguments.no_peer:
        return result
    peers = [(time_trl, peer_settings | arguments.peer)]
    if arguments.async_peer is not None:
        peers.insert(0, (time_async_trl, async_settings | arguments.async_peer))
    work = (model_for(arguments), prompts, shape, arguments.device, steps, warm_up)
    timed = []
    for peer, settings in peers:
        timed.append(in_own_process(peer, *work, settings, arguments.scratch))
        print(f"{timed[-1]['peer']}: {timed[-1]['peer_s']:.2f} s", file=sys.stderr, flush=True)
    fastest, *slower = sorted(timed, key=lambda one: one["peer_s"])
    return result | fastest | {"slower_peers": slower}


def run(arguments):
    return compare(arguments, SHAPES[arguments.device], arguments.steps or 4, {}, {})
