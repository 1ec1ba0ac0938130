"""Fills a new workspace. It runs in workers of its own, so it uses none of the agent's time."""

import asyncio
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from etude.errors import RunError
from etude.processes.tree import Output, ProcessTree
from etude.records import Task
from etude.rollout.worker.tracebacks import log
from etude.rollout.workspace.folder import AttemptFolder
from etude.rollout.workspace.links import remove_unsafe_entries

_LOGGED_BYTES = 2**13  # of each stream


@dataclass(frozen=True)
class SetupPlan:
    source: Path | None
    command: tuple[str, ...]
    task: Task


async def prepare(workspace: AttemptFolder, plan: SetupPlan) -> None:
    if plan.source:
        await asyncio.to_thread(_copy, plan.source, workspace)
    if not plan.command:
        return
    # A script that is not in the copy is looked for in the config's folder, which is the worker's own.
    scripts = {
        name: str(Path(name).absolute())
        for name in plan.command
        if os.path.isfile(name) and (Path(name).is_absolute() or not os.path.lexists(workspace.path / name))  # noqa: PTH113
    }
    command = [scripts.get(name, name) for name in plan.command]
    tree, task = ProcessTree(Output(tail=_LOGGED_BYTES), Output(tail=_LOGGED_BYTES)), json.dumps(plan.task)
    result = None
    try:
        result = await workspace.execute(tree, command, None, f"{task}\n", tuple(scripts.values()))
    finally:  # also if it runs out of time
        stdout = "" if result and not result.exit_code else tree.stdout.text()
        if output := stdout + tree.stderr.text():
            log(f"workspace.setup wrote:\n{output}")
    if result.exit_code:
        cause = (result.stderr.strip() or result.stdout.strip() or "it wrote nothing").splitlines()[-1]
        raise RunError(f"workspace.setup exited with code {result.exit_code}: {cause}")


def _copy(source: Path, workspace: AttemptFolder) -> None:
    try:
        shutil.copytree(source, workspace.path, symlinks=True, dirs_exist_ok=True)
        workspace.path.chmod(0o700)  # it took the source's mode, which may be read-only
    except OSError as error:
        cause = error.args[0][0][2] if isinstance(error, shutil.Error) else error
        raise RunError(f"workspace.copy: cannot copy {source}: {cause}") from None
    if workspace.sandbox and (notes := remove_unsafe_entries(workspace.path)):
        log(f"In the copy of {source}:{notes}")
