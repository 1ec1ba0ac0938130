"""The project behind `etude init gym`."""

import random
import tomllib
from pathlib import Path

from etude.recipes.chat import Message
from etude.recipes.folder import as_json_lines, read_template, write_project
from etude.recipes.gym.agent import GymOptions
from etude.recipes.gym.template.errands import FIRST_HELD_OUT, Errand

_TRAINING_TASKS, _VALIDATION_TASKS, _DEMONSTRATIONS = 512, 48, 32


def create_project(folder: Path) -> str:
    files = read_template("etude.recipes.gym", "config.toml", "errands.py")
    options = GymOptions(**tomllib.loads(files["config.toml"])["agent"]["options"])
    rng = random.Random(0)
    files["train.jsonl"] = as_json_lines({"index": index} for index in range(_TRAINING_TASKS))
    files["val.jsonl"] = as_json_lines({"index": FIRST_HELD_OUT + n} for n in range(_VALIDATION_TASKS))
    files["demonstrations.jsonl"] = as_json_lines(
        {"messages": _play_at_random(Errand(index), options, rng)} for index in range(_DEMONSTRATIONS)
    )
    return write_project(folder, files)


def _play_at_random(errand: Errand, options: GymOptions, rng: random.Random) -> list[Message]:
    room = rng.choice(list(errand.contents))
    messages: list[Message] = [{"role": "system", "content": options.system_prompt}]
    for action in (f"go {room}", f"take {rng.choice(errand.contents[room])}"):
        messages.append({"role": "user", "content": errand.observation})
        messages.append({"role": "assistant", "content": f"Action: {action}"})
        errand.step(action)
    return messages
