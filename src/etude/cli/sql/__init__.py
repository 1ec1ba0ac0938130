"""`etude sql`."""

from pathlib import Path
from typing import Annotated

import typer

from etude.cli.common import CHECKPOINT_HELP, Overrides, require_extra, say
from etude.errors import ConfigError, RunError

commands = typer.Typer()
_group = typer.Typer(help="Use a trained SQL agent.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(_group, name="sql")


@_group.command()
def ask(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An exported folder, a hub name, a run folder or a config.")
    ],
    database: Annotated[
        str,
        typer.Argument(
            metavar="DATABASE", help="A SQLite or DuckDB file, or a PostgreSQL URL. It is only read."
        ),
    ],
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    overrides: Overrides = None,
    config: Annotated[Path | None, typer.Option(help="Use this config's agent and options.")] = None,
    preset: Annotated[str | None, typer.Option(help="Use this preset's options.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help=f"Of a run: {CHECKPOINT_HELP}")] = None,
    rows: Annotated[int, typer.Option(min=0, max=100_000, help="Most rows to show.")] = 50,
    as_json: Annotated[bool, typer.Option("--json", help="Print the query and rows as JSON.")] = False,
) -> None:
    """Answer a question from a database, and show the query and its rows."""
    if stray := [word for word in overrides or [] if "=" not in word]:
        raise ConfigError(f"{stray[0]!r} is not a key=value override. Put the question in quotes.")
    require_extra("sql")
    from etude.cli.sql.asking import as_json_text, as_text, find_query
    from etude.cli.sql.settings import find_setup
    from etude.recipes.sql.ask import fetch_rows, make_task

    task = make_task(database, question)
    query = find_query(find_setup(model, checkpoint, config, preset, overrides or []), task)
    result = fetch_rows(database, query, rows)
    say((as_json_text if as_json else as_text)(query, result))
    if result.error:
        raise RunError(
            f"The agent's query does not run: {result.error}. "
            "Reword the question with the names of the tables and columns."
        )
