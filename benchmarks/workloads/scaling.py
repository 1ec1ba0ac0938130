"""The step at ten times the prompt length, the group size, the number of tasks and the turns."""

import dataclasses

from workloads.floor import device_rates
from workloads.step import SHAPES, project, time_etude
from workloads.training import chosen_cases
from workloads.turns import SHAPES as TURNS


def run(arguments):
    base, steps = SHAPES[arguments.device], arguments.steps or 1
    shapes = {"base": base} | {
        f"{field}_x10": dataclasses.replace(base, **{field: 10 * getattr(base, field)})
        for field in ("prompt_tokens", "group_size", "tasks")
    }
    talk = dataclasses.replace(TURNS[arguments.device], turns=3)
    shapes |= {"turns": talk, "turns_x10": dataclasses.replace(talk, turns=30)}
    chosen = chosen_cases(arguments, shapes)
    results = {
        name: time_etude(
            arguments, shape, project(arguments, shape, name, steps=steps + 2)[0], steps, warm_up=1
        )
        for name, shape in shapes.items()
        if name in chosen
    }
    return device_rates(arguments) | results
