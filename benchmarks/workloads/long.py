"""One GRPO step of long replies, beside TRL."""

from workloads.step import Shape, compare

SHAPES = {"cuda": Shape(16, 8, 300, 2048), "cpu": Shape(1, 4, 32, 128)}
_PEER = {"cuda": {"per_device_train_batch_size": 2, "vllm_gpu_memory_utilization": 0.5}, "cpu": {}}
_ASYNC_PEER = {"cache": "30G", "token_budget": 4500}  # the cache holds a step's replies at once


def run(arguments):
    return compare(
        arguments,
        SHAPES[arguments.device],
        arguments.steps or 2,
        _PEER[arguments.device],
        _ASYNC_PEER,
        warm_up=1,
    )
