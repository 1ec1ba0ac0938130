"""`etude eval`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from etude.cli.common import CHECKPOINT_HELP, ConfigFile, Overrides, say

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[str | None, typer.Option(help=f"{CHECKPOINT_HELP} Default: last.")] = None,
    model: Annotated[str | None, typer.Option(help="Another model, or the endpoint's model name.")] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="An OpenAI-style URL. Key: $ETUDE_ENDPOINT_KEY.")
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, metavar="K", help="Also sample each task K times, for the mean and pass@k."),
    ] = None,
    vote: Annotated[
        bool, typer.Option("--vote", help="sql: also score the sample whose result most of the K share.")
    ] = False,
    pass_reward: Annotated[float, typer.Option(help="The least reward that counts as a pass.")] = 1.0,
    against: Annotated[
        str | None, typer.Option(help="Compare with untrained, last, best, a step or another model.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Split by a task field or a scorer's number. Repeatable."),
    ] = None,
    episodes: Annotated[Path | None, typer.Option(help="Write the episodes to this new file.")] = None,
    predictions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="sql: write the official evaluator's files.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score a checkpoint, a model or an outside endpoint through the same agent, on data.val."""
    from etude.cli.evaluating.running import EvalRequest, run_evaluation
    from etude.cli.evaluating.text import describe
    from etude.config.loading import load_for_evaluation

    request = EvalRequest(
        checkpoint, model, endpoint, samples, pass_reward, against, by or [], episodes, predictions, vote
    )
    result, report = run_evaluation(load_for_evaluation(config, overrides or []), request)
    if as_json:
        say(json.dumps(dataclasses.asdict(result) | {"report": dataclasses.asdict(report)}))
    else:
        say(describe(result, report))
