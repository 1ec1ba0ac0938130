"""The run's side of workspaces: makes a folder for each attempt, and removes it afterwards."""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from etude.config import Config
from etude.errors import ConfigError, RunError
from etude.processes.concurrency import cancel_all
from etude.processes.scratch import ScratchFolder, remove_tree
from etude.records import Task
from etude.rollout.workspace.folder import AttemptFolder
from etude.rollout.workspace.mounts import View
from etude.rollout.workspace.sandbox import Sandbox
from etude.rollout.workspace.setup import SetupPlan
from etude.rollout.workspace.source import CopySource, data_files
from etude.store.layout import LOGS_DIR

logger = logging.getLogger(__name__)

_RECIPES = Path(__file__).parents[2] / "recipes"  # their generators could give the answers again
_SWEEP_EVERY_S = 10.0
_REMOVALS_AT_ONCE = 2  # they take threads that the rest of the run needs too


class WorkspaceManager:
    """With `shared`, an agent and its scorer may be on two machines, so the folders go in the run folder."""

    def __init__(self, config: Config, shared: bool) -> None:
        assert config.workspace
        self._setup = tuple(config.workspace.setup or ())
        self._source = CopySource(config)
        self._parent = config.run_dir / LOGS_DIR if shared else Path(tempfile.gettempdir())
        # So that a command that hangs costs the policy a reward, and does not leave the episode unscored.
        self._timeout_s = config.agent.timeout_s / 2
        self.sandbox = _sandbox(config, self._parent, self._source.root)
        self._in_use: set[Path] = set()
        self._removals = asyncio.Semaphore(_REMOVALS_AT_ONCE)
        self._scratch: ScratchFolder | None = None

    def start(self) -> None:
        try:
            self._parent.mkdir(parents=True, exist_ok=True)
            self._scratch = ScratchFolder(self._parent, "etude-workspaces")
        except OSError as error:
            raise self._cannot_create(error) from None
        self._sweeper = asyncio.create_task(self._sweep(self._scratch.path))

    async def stop(self) -> None:
        if scratch := self._scratch:
            self._scratch = None
            await cancel_all([self._sweeper])
            await asyncio.to_thread(scratch.remove)
            if os.path.lexists(scratch.path):
                logger.warning("Some files in %s could not be removed. Remove them yourself.", scratch.path)

    def plan(self, task: Task) -> SetupPlan:
        """Raises `DataError` if the task names no folder that may be copied."""
        return SetupPlan(self._source.find(task), self._setup, task if self._setup else {})

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[AttemptFolder]:
        if not self._scratch:
            raise RunError("The run is stopping.")
        try:
            path = Path(tempfile.mkdtemp(prefix="w", dir=self._scratch.path))
        except OSError as error:
            raise self._cannot_create(error) from None
        self._in_use.add(path)
        try:
            yield AttemptFolder(path, self._timeout_s, self.sandbox)
            await self._remove(path)
        finally:
            self._in_use.remove(path)  # if the attempt was cancelled, the sweep or `stop` removes it

    async def _remove(self, path: Path) -> None:
        async with self._removals:
            await asyncio.to_thread(remove_tree, path)

    async def _sweep(self, root: Path) -> None:
        """An agent that is past its deadline may write to its folder for a while after that was removed."""
        while True:
            await asyncio.sleep(_SWEEP_EVERY_S)
            with contextlib.suppress(OSError):
                for path in set(root.iterdir()) - self._in_use:
                    await self._remove(path)

    def _cannot_create(self, error: OSError) -> RunError:
        return RunError(
            f"Cannot make a workspace in {self._parent}: {error.strerror}. "
            "Free some space there, or set TMPDIR to another folder."
        )


def _sandbox(config: Config, parent: Path, copy_root: Path | None) -> Sandbox | None:
    settings = config.workspace
    if not (settings and settings.sandbox):
        return None
    if missing := [path for path in settings.visible if not path.exists()]:
        raise ConfigError(f"workspace.visible: there is no {missing[0]}. Name it from the config's folder.")
    private = [config.base_dir, _RECIPES, *([copy_root] if copy_root else [])]
    secret = [config.run_dir, parent, *data_files(config)]
    if refused := {path.resolve() for path in settings.visible} & {path.resolve() for path in secret}:
        raise ConfigError(
            f"workspace.visible: {min(refused)} is always hidden, since it holds tasks, the run or "
            "other attempts. Name only the files that are needed."
        )
    view = View(*(tuple(map(str, paths)) for paths in (settings.visible, private, secret)))
    return Sandbox(view, settings.network, int(settings.memory_gib * 2**30))
