"""One GRPO step of 30-turn episodes, beside the same with half the turns, and beside TRL."""

import dataclasses

from workloads.floor import device_rates
from workloads.step import Shape, compare, project, time_etude

SHAPES = {"cuda": Shape(1, 4, 950, 48, turns=30), "cpu": Shape(1, 2, 60, 4, turns=4)}
_PEER = {
    "per_device_train_batch_size": 1,
    "gradient_checkpointing": True,  # an episode's activations would not fit beside vLLM
    "vllm_gpu_memory_utilization": 0.3,
    "vllm_importance_sampling_correction": False,  # saves it a forward pass
}


def run(arguments):
    shape, steps = SHAPES[arguments.device], arguments.steps or 2
    half = dataclasses.replace(shape, turns=shape.turns // 2)
    shorter = time_etude(arguments, half, project(arguments, half, "half", steps + 2)[0], steps, warm_up=1)
    # A rollout function of TRL's needs vLLM.
    arguments.no_peer |= arguments.device == "cpu"
    result = device_rates(arguments) | compare(arguments, shape, steps, _PEER, warm_up=1)
    return result | {
        "half_the_turns": shorter,
        "twice_the_turns_cost": result["etude_s"] / shorter["etude_s"],
    }
