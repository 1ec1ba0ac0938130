"""The smallest working project, to edit into your own."""

import json
import random
from importlib import resources
from pathlib import Path

import etude

_VALIDATION_TASKS, _TRAINING_TASKS = 32, 256


def create_project(folder: Path) -> str:
    pairs = [(a, b) for a in range(1, 21) for b in range(1, 21)]
    random.Random(0).shuffle(pairs)
    rows = [json.dumps({"question": f"What is {a} + {b}?", "answer": str(a + b)}) + "\n" for a, b in pairs]
    template = resources.files(__name__) / "template"
    files = {name: (template / name).read_text(encoding="utf-8") for name in ("config.toml", "agent.py")}
    files["val.jsonl"] = "".join(rows[:_VALIDATION_TASKS])
    files["train.jsonl"] = "".join(rows[-_TRAINING_TASKS:])
    if taken := [name for name in files if (folder / name).exists()]:
        raise etude.ConfigError(f"{folder / taken[0]} exists already. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise etude.ConfigError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from error
    return f"Wrote {', '.join(files)} to {folder}."
