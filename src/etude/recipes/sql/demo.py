"""The project behind `etude demo`: its settings, and a folder that can be used again."""

import tomllib
from pathlib import Path

from etude import ConfigError
from etude.recipes.sql.data.demonstrations import DemonstrationPlan
from etude.recipes.sql.presets import Preset
from etude.recipes.sql.project import CONFIG, create_generated_project

_MARK = "# Settings of etude demo"

_SETTINGS = f"""
{_MARK}
[agent.options]
max_turns = 2
check = "execution"
query_max_tokens = 32

[model]
path = "HuggingFaceTB/SmolLM2-135M-Instruct"

[warm_start]  # just enough to teach the format, so that the rest is left to RL
data = "demonstrations.jsonl"
steps = 1
batch_size = 8
lr = 1e-4

[train]
steps = 12
tasks_per_step = 8
group_size = 6
lr = 1e-5
"""

DEMO = Preset("demo", _SETTINGS, DemonstrationPlan(max_tasks=48, repair_every=4))


def create_demo(folder: Path, seed: int) -> Path:
    """Returns the config's path. A demo with this seed that is already there is kept, so its run resumes."""
    config = folder / CONFIG
    earlier_seed = _demo_seed(config)
    if earlier_seed is None:
        create_generated_project(folder, DEMO, seed)
    elif earlier_seed != seed:
        raise ConfigError(
            f"{folder} holds a demo with seed {earlier_seed}. Use that seed, or another folder."
        )
    return config


def _demo_seed(config: Path) -> object:
    """None unless the file is a demo's config."""
    try:
        text = config.read_text(encoding="utf-8")
        return tomllib.loads(text).get("seed") if _MARK in text else None
    except (OSError, ValueError):
        return None
