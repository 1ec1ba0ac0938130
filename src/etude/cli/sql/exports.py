"""Saves a SQL run's agent options beside its exported model. It imports without the `sql` extra."""

import contextlib
import json
import os
from pathlib import Path

from etude.config.loading import load_config
from etude.errors import ConfigError
from etude.training.inputs import is_sql

OPTIONS_FILE = "etude-sql.json"
# Only these are read back: a model's folder may be a download, so it must not name code to run.
CARRIED = {"agent": "options", "model": "chat_template_kwargs", "sampling": "max_tokens"}
_MOST_FOLDERS_UP = 3


def export_options(run_dir: Path, out_dir: Path) -> None:
    """Saves only the recipe's own options, which hold no secrets. An agent with others needs --config."""
    file = find_config(run_dir)
    if file and is_sql(config := load_config(file)):
        with contextlib.suppress(ConfigError, ImportError):
            from etude.recipes.sql.options import parse_options

            settings = config.model_dump(mode="json", include={name: {key} for name, key in CARRIED.items()})
            settings["agent"]["options"] = parse_options(config.agent.options).model_dump(mode="json")
            (out_dir / OPTIONS_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def find_config(run_dir: Path) -> Path | None:
    """A run folder keeps no options, but its config is usually a folder or two above it."""
    run_dir = run_dir.resolve()
    for folder in run_dir.parents[:_MOST_FOLDERS_UP]:
        for file in sorted(folder.glob("*.toml"), key=lambda file: (file.name != "config.toml", file.name)):
            with contextlib.suppress(ConfigError, OSError):
                # A config names code to run, so one that someone else left there is passed over.
                if file.lstat().st_uid == os.getuid() and load_config(file).run_dir == run_dir:
                    return file
    return None
