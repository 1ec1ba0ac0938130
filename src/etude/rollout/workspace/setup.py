"""Fills a new workspace. It runs in workers of its own, so it uses none of the agent's time."""

import asyncio
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from etude.errors import RunError
from etude.records import Task
from etude.rollout.worker.tracebacks import log
from etude.rollout.workspace.folder import AttemptFolder
from etude.rollout.workspace.links import remove_unsafe_entries

_LOGGED_CHARACTERS = 2**13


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
    result = await workspace.execute(command, None, json.dumps(plan.task) + "\n", tuple(scripts.values()))
    if result.exit_code:
        log(f"workspace.setup wrote:\n{(result.stdout + result.stderr)[-_LOGGED_CHARACTERS:]}")
        cause = (result.stderr.strip() or result.stdout.strip() or "it wrote nothing").splitlines()[-1]
        raise RunError(f"workspace.setup exited with code {result.exit_code}: {cause}")
    if result.stderr:
        log(f"workspace.setup wrote:\n{result.stderr[-_LOGGED_CHARACTERS:]}")


def _copy(source: Path, workspace: AttemptFolder) -> None:
    try:
        shutil.copytree(source, workspace.path, symlinks=True, dirs_exist_ok=True)
        workspace.path.chmod(0o700)  # it took the source's mode, which may be read-only
    except OSError as error:
        cause = error.args[0][0][2] if isinstance(error, shutil.Error) else error
        raise RunError(f"workspace.copy: cannot copy {source}: {cause}") from None
    if workspace.sandbox and (notes := remove_unsafe_entries(workspace.path)):
        log(f"In the copy of {source}:{notes}")
