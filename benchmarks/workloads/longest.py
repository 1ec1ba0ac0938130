"""One episode of 128,000 tokens, sampled and learned."""

from workloads.floor import device_rates
from workloads.step import Shape, project, time_etude
from workloads.training import AGENTS

SHAPES = {"cuda": Shape(1, 1, 15_952, 48, turns=8), "cpu": Shape(1, 1, 996, 4, turns=4)}


def run(arguments):
    shape = SHAPES[arguments.device]
    config, _ = project(arguments, shape, steps=2)
    changes = {"train.algorithm": "reinforce", "train.advantage": f"{AGENTS / 'many_turns.py'}:no_baseline"}
    result = time_etude(arguments, shape, config, steps=1, warm_up=0, changes=changes)
    return device_rates(arguments) | result | {"etude_s": result["steps_s"][0]}
