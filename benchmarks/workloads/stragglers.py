"""Slow tools, slow scoring and a few very slow episodes: asynchronous training against synchronous."""

from workloads.floor import device_rates
from workloads.step import SHAPES, Shape, project
from workloads.training import time_steps

_MAX_STALENESS = 6


def run(arguments):
    """On a CPU a two-layer model stands in for a fast device, or computing would hide the waits."""
    shape = SHAPES["cuda"] if arguments.device == "cuda" else Shape(32, 4, 12, 2)
    config, _ = project(arguments, shape, agent="slow_tools.py", steps=48, small=True)
    overrides = shape.overrides | {"agent.options.group_size": shape.group_size, "agent.concurrency": 1024}
    # The warm-up outlasts the first stragglers, so that the timed steps carry their full share of them.
    steady = {"steps": arguments.steps or 12, "warm_up": 24}
    result = time_steps(
        config, overrides | {"train.max_staleness": _MAX_STALENESS}, arguments.device, **steady
    )
    result = device_rates(arguments) | result | {"max_staleness": _MAX_STALENESS}
    if not arguments.no_peer:
        synchronous = time_steps(config, overrides, arguments.device, steps=1, warm_up=1)
        result |= {"peer": "Etude, synchronous", "peer_s": synchronous["etude_s"]}
        result |= {"peer_gpu_busy": synchronous["gpu_busy"]}
    return result
