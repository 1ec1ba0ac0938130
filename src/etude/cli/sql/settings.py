"""Finds the agent and options that a model was trained with, since a small model needs the same prompts."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.cli.sql.exports import CARRIED, OPTIONS_FILE, find_config
from etude.config import Config
from etude.config.loading import load_config
from etude.errors import ConfigError
from etude.recipes.sql import ask
from etude.recipes.sql.options import parse_options
from etude.recipes.sql.presets import PRESETS
from etude.training.evaluation.targets import EvalTarget, find_model_or_run, find_target


@dataclass(frozen=True)
class AgentSetup:
    target: EvalTarget
    config: Config
    origin: str  # of the options, in words


def find_setup(
    model: str, checkpoint: str | None, config_file: Path | None, preset: str | None, overrides: list[str]
) -> AgentSetup:
    path = Path(model)
    is_config = path.suffix == ".toml"
    if sum([is_config, config_file is not None, preset is not None]) > 1:
        raise ConfigError("The options were named twice. Give one config, or one preset.")
    if is_config:
        config = load_config(path, overrides)
        return AgentSetup(find_target(config, checkpoint), config, f"the agent and options of {path}")
    target = find_model_or_run(model, checkpoint)
    if target.hold and not preset:
        config_file = config_file or find_config(path)
    if config_file:
        return AgentSetup(
            target, load_config(config_file, overrides), f"the agent and options of {config_file}"
        )
    settings, origin = _find_options(model, preset)
    bare: dict[str, Any] = {
        "run_dir": "unused",
        "data": {},
        "model": {"path": target.model},
        "agent": {"function": ask.AGENT},
    }
    for section, key in CARRIED.items():
        if isinstance(table := settings.get(section), dict) and key in table:
            bare.setdefault(section, {})[key] = table[key]
    config = load_config(bare, overrides)
    parse_options(config.agent.options)  # before the model is loaded
    return AgentSetup(target, config, origin)


def _find_options(model: str, preset: str | None) -> tuple[dict[str, Any], str]:
    presets = {name: tomllib.loads(each.settings) for name, each in PRESETS.items()}
    if preset is None and (exported := Path(model, OPTIONS_FILE)).is_file():
        try:
            return dict(json.loads(exported.read_bytes())), f"the options in {exported}"
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError(f"Cannot read {exported}: {error}. Export again, or give --config.") from None
    if preset is None:
        preset = {settings["model"]["path"]: name for name, settings in presets.items()}.get(model)
    if preset is None:
        return {}, "the default options. If it was trained with others, give --config or --preset"
    if preset not in presets:
        raise ConfigError(f"There is no preset {preset!r}. Choose one of: {', '.join(presets)}.")
    return presets[preset], f"the options of the {preset} preset"
