"""`etude init` and `etude demo`."""

import importlib
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import etude
from etude.cli.common import Overrides, require_extra, say

_RECIPES = {
    "basic": "etude.recipes.basic",
    "sql": "etude.recipes.sql.project",
    "tools": "etude.recipes.tools.project",
    "gym": "etude.recipes.gym.project",
    "math": "etude.recipes.math.project",
    "code": "etude.recipes.code.project",
}


commands = typer.Typer()


@commands.command()
def demo(
    overrides: Overrides = None,
    folder: Annotated[Path, typer.Option("--dir", help="Where to put its data and run.")] = Path(
        "etude-demo"
    ),
    seed: Annotated[int, typer.Option(help="Decides the questions and the sampling.")] = 0,
) -> None:
    """Train the SQL agent on generated questions, and print held-out accuracy before and after."""
    run_demo(folder, seed, overrides or [])


@commands.command()
def init(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="[RECIPE] DIR", help="RECIPE is basic (default), sql, tools, gym, math or code."
        ),
    ],
    preset: Annotated[
        str | None, typer.Option(help="sql: fast (default), smol, smol-1.7b, qwen, llama.")
    ] = None,
    spider: Annotated[Path | None, typer.Option(help="sql: a folder with Spider's data.")] = None,
    bird: Annotated[Path | None, typer.Option(help="sql: a folder with BIRD's data.")] = None,
    database: Annotated[
        str | None, typer.Option(help="sql: a SQLite or DuckDB file, or a PostgreSQL URL.")
    ] = None,
    questions: Annotated[Path | None, typer.Option(help="sql: its questions, with their queries.")] = None,
    gsm8k: Annotated[Path | None, typer.Option(help="math: a folder with GSM8K's data.")] = None,
    queries: Annotated[
        Path | None, typer.Option(metavar="LOG", help="sql: in place of --questions, only queries.")
    ] = None,
    writer: Annotated[
        str | None,
        typer.Option(metavar="MODEL_OR_URL", help="sql: writes their questions. A URL may end in #MODEL."),
    ] = None,
    from_verl: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Convert verl's YAML or launch script.")
    ] = None,
) -> None:
    """Write a working config, agent and sample tasks."""
    sources = {"spider": spider, "bird": bird, "gsm8k": gsm8k, "database": database, "questions": questions}
    options = {"preset": preset, **sources, "queries": queries, "writer": writer}
    given = {name: value for name, value in options.items() if value is not None}
    if from_verl is None:
        create_project(names, given)
    elif len(names) > 1 or given:
        raise etude.ConfigError("--from-verl takes only a folder: etude init --from-verl FILE DIR")
    else:
        from etude.peers.verl.project import create_project as convert

        say(convert(from_verl, Path(names[0])))


def create_project(names: list[str], options: dict[str, Any]) -> None:
    if len(names) == 1 and names[0] in _RECIPES:
        raise etude.ConfigError(f"Name a folder too: etude init {names[0]} DIR")
    recipe, folder = " ".join(names[:-1]) or "basic", Path(names[-1])
    if recipe not in _RECIPES:
        raise etude.ConfigError(f"There is no recipe {recipe!r}. Choose one of: {', '.join(_RECIPES)}.")
    for name in options:
        owner, title = ("math", "math") if name == "gsm8k" else ("sql", "SQL")
        if recipe != owner:
            raise etude.ConfigError(f"--{name} belongs to the {title} recipe: etude init {owner} DIR")
    require_extra(recipe)
    if options.keys() & {"queries", "writer"}:
        from etude.cli.sql.writing import open_log

        options["log"] = open_log(options.pop("queries", None), options.pop("writer", None))
    say(importlib.import_module(_RECIPES[recipe]).create_project(folder, **options))
    say(f"Next: etude train {shlex.quote(str(folder / 'config.toml'))}")


def run_demo(folder: Path, seed: int, overrides: list[str]) -> None:
    require_extra("sql")
    from etude.recipes.sql.demo import create_demo

    result = etude.train(create_demo(folder, seed), overrides)
    latest = {validation.stage: validation for validation in result.validations}
    say("Held-out accuracy")
    for stage, label in (
        ("untrained", "untrained"),
        ("warm_start", "after the warm start"),
        ("rl", "after RL"),
    ):
        if stage in latest:
            say(f"  {label:22}{latest[stage].reward_mean:6.1%}")
    say(f"See what it did: etude episodes {shlex.quote(str(result.run_dir))}")
