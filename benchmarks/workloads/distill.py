"""What a local teacher of the student's size, and a larger one, add to the GRPO step of `step`."""

from workloads.models import larger_model_for, model_for
from workloads.step import SHAPES, project
from workloads.training import time_steps


def run(arguments):
    shape, steps = SHAPES[arguments.device], arguments.steps or 4
    config, _ = project(arguments, shape, steps=steps + 3, small=True)
    overrides = shape.overrides | {"model.max_context": 4096}

    def measure(changes):
        result = time_steps(config, overrides | changes, arguments.device, steps)
        return {key: result[key] for key in ("etude_s", "phases", "tokens_computed", "peak_memory_gib")}

    results = {"no_teacher": measure({})}
    for name, teacher in (
        ("same", model_for(arguments, small=True)),
        ("larger", larger_model_for(arguments)),
    ):
        result = measure({"teacher.path": teacher})
        results[f"{name}_teacher"] = result | {
            "added_s": result["etude_s"] - results["no_teacher"]["etude_s"]
        }
    return results
