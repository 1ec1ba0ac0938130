"""The commands that read a run folder: `etude export`, `etude episodes`, `etude ui` and `etude report`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from etude.cli.common import CHECKPOINT_HELP, Host, Port, RunDir, say

if TYPE_CHECKING:
    from etude.dashboard.run import Run

commands = typer.Typer()


class SplitName(StrEnum):
    TRAIN = "train"
    VAL = "val"


class DtypeName(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


@commands.command()
def export(
    run_dir: RunDir,
    out_dir: Annotated[Path, typer.Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    checkpoint: Annotated[str, typer.Option(help=CHECKPOINT_HELP)] = "last",
    adapter: Annotated[bool, typer.Option("--adapter", help="With LoRA: the adapter, not merged.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
    dtype: Annotated[DtypeName, typer.Option(help="bfloat16 takes half the space.")] = DtypeName.FLOAT32,
) -> None:
    """Write a model folder that plain transformers loads."""
    from etude.cli.sql.exports import export_options
    from etude.runtime.export import describe_base, export_checkpoint
    from etude.store.run_folder import RunFolder

    hold = RunFolder.open(run_dir).hold_checkpoint(checkpoint)
    found = hold.checkpoint
    rounding = export_checkpoint(found, out_dir.resolve(), adapter, trust_remote_code, dtype.value)
    if base := describe_base(found, adapter):
        say(base)
    hold.release()
    export_options(run_dir, out_dir)
    if rounding is None:
        say(
            f"Exported {found.state.name} to {out_dir}. Reloaded, it has the same tensors. Its logits were "
            "not checked, because the model is too large to run in this machine's memory."
        )
        return
    but = "" if dtype == DtypeName.FLOAT32 else f", but for rounding, which moved one by up to {rounding:.2g}"
    say(f"Exported {found.state.name} to {out_dir}. Reloaded, it gives the same logits{but}.")


@commands.command()
def episodes(
    run_dir: RunDir,
    step: Annotated[int | None, typer.Option(min=0, max=2**62, help="Only this step.")] = None,
    split: Annotated[SplitName | None, typer.Option(help="Only this split.")] = None,
) -> None:
    """Print a run's episodes as JSON Lines."""
    from etude.store.episodes import as_json
    from etude.store.run_folder import RunFolder

    folder = RunFolder.open(run_dir)
    if folder.metrics.path.exists():
        folder.episodes.require_whole()
    for episode in folder.episodes.read(step, split.value if split else None):
        print(as_json(episode))


@commands.command()
def ui(
    run_dirs: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="A config's run_dir, or several to compare.")
    ],
    host: Host = "127.0.0.1",
    port: Port = 0,
) -> None:
    """Show runs in a browser, live while they train."""
    import asyncio

    from etude.dashboard.server import serving

    runs = _open_runs(run_dirs)

    async def serve() -> None:
        async with serving(runs, host, port) as url:
            if host not in ("127.0.0.1", "::1", "localhost"):
                say("Warning: anyone who can reach this address can read every episode.", file=sys.stderr)
            say(f"The dashboard is at {url} (Ctrl-C stops it)")
            await asyncio.Event().wait()

    asyncio.run(serve())


@commands.command()
def report(
    run_dir: RunDir,
    out: Annotated[Path, typer.Argument(metavar="OUT.html", help="The file to write.")],
    compare: Annotated[
        list[Path] | None, typer.Option(metavar="RUN_DIR", help="Another run to show. May be repeated.")
    ] = None,
) -> None:
    """Write the dashboard as one file that needs no server."""
    from etude.dashboard.report import write_report

    runs = _open_runs([run_dir, *(compare or [])])
    overviews = write_report(runs, out)
    say(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB).")
    for run in overviews:
        for note in run["notes"][len(runs[0].skipped) :]:
            say(f"Warning: {note}", file=sys.stderr)
        if run["episodes_held"] < run["episodes_in_run"]:
            say(
                f"It has every curve and reward of {run['name']}, and the text of {run['episodes_held']:,} "
                f"of its {run['episodes_in_run']:,} episodes. `etude ui` shows them all."
            )


def _open_runs(paths: list[Path]) -> list["Run"]:
    from etude.dashboard.run import Run

    runs = Run.open_all(paths)
    for note in runs[0].skipped:
        say(f"Warning: {note}", file=sys.stderr)
    return runs
