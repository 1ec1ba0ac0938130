"""From the command to the first sampled token, model on disk, before and after kernels are cached."""

import os
import time

from workloads.floor import device_rates
from workloads.step import SHAPES, project
from workloads.training import training, wait_for_lines


def run(arguments):
    shape = SHAPES[arguments.device]
    config, _ = project(arguments, shape, steps=1)
    environment = os.environ | {"TRITON_CACHE_DIR": str(arguments.scratch / "kernels")}
    seconds = {}
    for state in ("cold", "warm"):
        stamp = arguments.scratch / state
        overrides = shape.overrides | {"sampling.max_tokens": 1, "agent.options.stamp": str(stamp)}
        started = time.time()
        with training(config, overrides, environment) as process:
            seconds[state] = float(wait_for_lines(process, stamp, 1)[0]) - started
    return device_rates(arguments) | {"etude_s": seconds["warm"], "cold_s": seconds["cold"]}
