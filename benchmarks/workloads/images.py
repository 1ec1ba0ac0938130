"""One GRPO step of SmolVLM-256M, with a new image for each task, beside TRL."""

import base64
import sys
from dataclasses import asdict

import numpy as np
import PIL.Image

from workloads.models import in_own_process, vision_model_for
from workloads.step import Shape
from workloads.training import time_steps, write_project
from workloads.trl_peer import time_trl

_QUESTION = "Describe this picture in detail."
# The prompt's tokens are a bound for the peer's context. The processor decides them.
SHAPES = {"cuda": Shape(32, 4, 1200, 64), "cpu": Shape(2, 8, 100, 24)}
_WARM_UP = {"cuda": 2, "cpu": 1}


def _write_images(folder, count):
    """Blocks of random colours, 512 pixels square."""
    folder.mkdir()
    rng, files = np.random.default_rng(0), [folder / f"{number}.png" for number in range(count)]
    for file in files:
        blocks = PIL.Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        blocks.resize((512, 512), PIL.Image.Resampling.NEAREST).save(file)
    return files


def _task(file):
    url = f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
    return {"prompt": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": _QUESTION}]}


def run(arguments):
    device, model = arguments.device, vision_model_for(arguments)
    shape, steps, warm_up = SHAPES[device], arguments.steps or 4, _WARM_UP[device]
    files = _write_images(arguments.scratch / "images", shape.tasks * (warm_up + steps + 1))
    tasks = list(map(_task, files))
    config = write_project(arguments.scratch / "project", model, device, tasks, "single_turn.py")
    result = asdict(shape) | time_steps(config, shape.overrides, device, steps, warm_up)
    result["prompt_tokens"] = result["tokens_total"] / (shape.tasks * shape.group_size) - shape.reply_tokens
    print(f"Etude: {result['steps_s']} s, {result['phases']}", file=sys.stderr, flush=True)
    if not arguments.no_peer:
        work = (model, [[_QUESTION]] * len(files), shape, device, steps, warm_up)
        result |= in_own_process(time_trl, *work, arguments.peer, arguments.scratch, files)
    return result
