"""Keeps the run's state in step with its weights, and saves both in the background, one save at a time."""

import asyncio
import contextlib
import dataclasses
import logging
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from etude.errors import RunError
from etude.learner.batch import UpdateAborted
from etude.processes.concurrency import uninterrupted
from etude.runtime.runtime import Runtime
from etude.sampler.remote.weights import WholeModelNeeded
from etude.store.checkpoints import TrainState
from etude.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

_SAVE_EVERY_S = 15 * 60


class Checkpointer:
    def __init__(
        self,
        runtime: Runtime,
        folder: RunFolder,
        state: TrainState,
        on_saved: Callable[[TrainState], Awaitable[None]],
    ) -> None:
        self.state = self._saved = state  # always describes the weights that the model process holds
        self._runtime = runtime
        self._folder = folder
        self._on_saved = on_saved
        self._saved_at = time.monotonic()
        self._saving: asyncio.Task[None] | None = None
        self._mid_update = False

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """From here until `advance`, the weights may be ahead of the state, and are not saved."""
        self._mid_update = True
        try:
            yield
        except (UpdateAborted, WholeModelNeeded):  # both come before any weight changes
            self._mid_update = False
            raise

    def advance(self, **changes: Any) -> None:
        self.state = dataclasses.replace(self.state, **changes)
        self._mid_update = False

    def is_due(self, step: int) -> bool:
        every = self._runtime.config.train.save_every
        return step % every == 0 if every else time.monotonic() - self._saved_at > _SAVE_EVERY_S

    async def save(self) -> None:
        """Returns once the model process has the command, so no later update can get into this checkpoint."""
        if self.state.name != self._saved.name:
            await self._wait_for_save()
            self._saved, self._saved_at = self.state, time.monotonic()
            self._saving = asyncio.create_task(self._save(self.state))
            await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def saving_on_exit(self, stop_rollouts: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """However training ends, the last whole step is saved."""

        async def save_last() -> None:
            await stop_rollouts()
            if not self._mid_update:
                await self.save()
            await self._wait_for_save()
            self._prune()

        try:
            yield
        except asyncio.CancelledError:
            await uninterrupted(save_last())
            raise
        except Exception:
            try:
                await uninterrupted(save_last())
            except (Exception, asyncio.CancelledError):  # neither may hide the first cause
                logger.debug("Could not save after the failure", exc_info=True)
            raise
        await uninterrupted(save_last())

    async def _wait_for_save(self) -> None:
        if self._saving:
            self._runtime.status.activity = "saving"
            await asyncio.shield(self._saving)

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self._saving.result()

    async def _save(self, state: TrainState) -> None:
        draft = None
        try:
            draft = self._folder.checkpoints.begin()
            await self._runtime.workers.save(draft)
            await asyncio.to_thread(self._commit, draft, state)
        except OSError as error:
            if draft:
                shutil.rmtree(draft, ignore_errors=True)
            raise RunError(
                f"Cannot save {state.name} in {self._folder.checkpoints.folder}: {error}\n"
                "Earlier checkpoints are whole. Free some space, then run the same command to resume."
            ) from error
        await self._on_saved(state)
        logger.info("Saved %s", state.name)

    def _commit(self, draft: Path, state: TrainState) -> None:
        try:
            self._runtime.tokenizer.save(draft)
        except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
            raise OSError(str(error)) from error
        self._folder.checkpoints.commit(draft, state)
        self._prune()

    def _prune(self) -> None:
        self._folder.prune(self._runtime.config.train.keep_checkpoints)
