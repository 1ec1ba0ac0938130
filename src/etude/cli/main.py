"""The `etude` command. Each command imports what it needs, so that `--help` is instant."""

import dataclasses
import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import etude
from etude.cli.output import say

app = typer.Typer(
    help="Train the model inside any LLM agent by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[key.sub=value ...]", help="Settings to change.")
]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A config's run_dir.")]
_CHECKPOINT_HELP = "last, best or a step."


class SplitName(StrEnum):
    TRAIN = "train"
    VAL = "val"


@app.command()
def demo(
    overrides: Overrides = None,
    folder: Annotated[Path, typer.Option("--dir", help="Where to put its data and run.")] = Path(
        "etude-demo"
    ),
    seed: Annotated[int, typer.Option(help="Decides the questions and the sampling.")] = 0,
) -> None:
    """Train the SQL agent on generated questions, and print held-out accuracy before and after."""
    from etude.cli.projects import run_demo

    run_demo(folder, seed, overrides or [])


@app.command()
def init(
    names: Annotated[
        list[str], typer.Argument(metavar="[RECIPE] DIR", help="RECIPE is basic (default) or sql.")
    ],
    preset: Annotated[str | None, typer.Option(help="sql: fast (default), qwen, llama or smol.")] = None,
    spider: Annotated[Path | None, typer.Option(help="sql: a folder with Spider's data.")] = None,
    database: Annotated[Path | None, typer.Option(help="sql: your own SQLite file.")] = None,
    questions: Annotated[Path | None, typer.Option(help="sql: its questions, with their queries.")] = None,
) -> None:
    """Write a working config, agent and sample tasks."""
    from etude.cli.projects import create_project

    options = {"preset": preset, "spider": spider, "database": database, "questions": questions}
    create_project(names, {name: value for name, value in options.items() if value is not None})


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run a few real episodes, and say whether training would work."""
    from etude.cli.checking import run_check

    if not run_check(config, overrides or []):
        raise typer.Exit(1)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train, or resume."""
    result = etude.train(config, overrides or [])
    say(f"Trained to step {result.step} in {result.run_dir}")


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[str | None, typer.Option(help=f"{_CHECKPOINT_HELP} Default: last.")] = None,
    model: Annotated[str | None, typer.Option(help="Another model, or the endpoint's model name.")] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="An OpenAI-style URL. Key: $ETUDE_ENDPOINT_KEY.")
    ] = None,
    episodes: Annotated[Path | None, typer.Option(help="Write the episodes to this new file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score a checkpoint, a model or an outside endpoint through the same agent, on data.val."""
    from etude.training.validation import describe_result

    result = etude.evaluate(
        config, overrides or [], checkpoint=checkpoint, model=model, endpoint=endpoint, episodes_file=episodes
    )
    if as_json:
        say(json.dumps(dataclasses.asdict(result)))
    else:
        say(
            "\n".join(
                [describe_result(result), *(f"{name} {mean:.3f}" for name, mean in result.scores.items())]
            )
        )


@app.command()
def export(
    run_dir: RunDir,
    out_dir: Annotated[Path, typer.Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    checkpoint: Annotated[str, typer.Option(help=_CHECKPOINT_HELP)] = "last",
) -> None:
    """Write a model folder that plain transformers loads."""
    from etude.store.export import export_checkpoint
    from etude.store.run_folder import RunFolder

    found = RunFolder.open(run_dir).find_checkpoint(checkpoint)
    export_checkpoint(found, out_dir.resolve())
    say(f"Exported {found.progress.name} to {out_dir}. Reloaded, it gives the same logits.")


@app.command()
def episodes(
    run_dir: RunDir,
    step: Annotated[int | None, typer.Option(min=0, max=2**62, help="Only this step.")] = None,
    split: Annotated[SplitName | None, typer.Option(help="Only this split.")] = None,
) -> None:
    """Print a run's episodes as JSON Lines."""
    from etude.store.episodes import as_json
    from etude.store.run_folder import RunFolder

    for episode in RunFolder.open(run_dir).episodes.read(step, split.value if split else None):
        print(as_json(episode))


def main() -> None:
    try:
        app()
    except etude.EtudeError as error:
        say(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
