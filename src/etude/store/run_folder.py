"""A run folder: opened by any number of readers, and claimed by one run."""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from etude.errors import ConfigError, RunError
from etude.records import Evaluation
from etude.store import layout
from etude.store.checkpoints import Checkpoint, Checkpoints, Hold
from etude.store.episodes import EpisodeStore
from etude.store.files import RESTORE_OR_MOVE, JsonLog, explaining_write_errors, replace_text
from etude.store.identity import Identity, require_same
from etude.store.inbox import Inbox
from etude.store.rewind import Cutoff, rewind_records
from etude.store.settings import find_changes
from etude.store.status import StatusFile
from etude.store.validations import Validation, conditions_in, find_best

logger = logging.getLogger(__name__)

_GIB = 2**30


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / layout.LOGS_DIR
        self.status = StatusFile(self.logs / layout.STATUS_FILE)
        self.episodes = EpisodeStore(path / layout.EPISODES_FILE)
        self.inbox = Inbox(path / layout.INBOX_FILE)
        self.metrics = JsonLog(path / layout.METRICS_FILE)
        self.validation_log = JsonLog(path / layout.VALIDATION_FILE)
        self.warm_start_log = JsonLog(path / layout.WARM_START_FILE)
        self.checkpoints = Checkpoints(path / layout.CHECKPOINTS_DIR)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Opens an existing run folder for reading."""
        folder = cls(path)
        if folder.description() is None:
            raise ConfigError(
                f"{path} is not a run folder: it has no {layout.RUN_FILE}. Give a config's run_dir."
            )
        return folder

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the folder for writing. The system releases the lock however the process ends."""
        self.require_ours()
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock = (self.path / layout.LOCK_FILE).open("a+b", buffering=0)
        except OSError as error:
            raise ConfigError(
                f"Cannot write to run_dir {self.path}: {error.strerror}. Choose another."
            ) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                raise RunError(
                    f"Another run (process {lock.read().decode()}) is using {self.path}. "
                    "Stop it, or set another run_dir."
                ) from None
            lock.truncate(0)
            with contextlib.suppress(OSError):  # a full disk is reported by the first write that matters
                lock.write(str(os.getpid()).encode())
            yield

    def require_ours(self) -> None:
        if self.path.is_dir() and self.description() is None:
            ours = (layout.LOGS_DIR, layout.LOCK_FILE, layout.RUN_FILE, ".")
            if foreign := sorted(p.name for p in self.path.iterdir() if not p.name.startswith(ours)):
                raise ConfigError(
                    f"run_dir {self.path} holds other files ({foreign[0]}). Choose an empty folder."
                )

    def resume_point(self, identity: Identity) -> Checkpoint | None:
        """The last checkpoint, if it is whole and from the same model and data. This changes nothing."""
        description, checkpoint = self.description(), self.checkpoints.last()
        if description and (checkpoint or self.inbox.last_number()):  # queued episodes hold its token ids
            require_same(description["identity"], identity, self.path)
        if description and description["checkpointed"] and not checkpoint:
            raise ConfigError(
                f"{self.path} has lost its checkpoints, and starting again would erase its records. "
                "Restore them, or set run_dir to a new folder."
            )
        if checkpoint:
            self._require_resumable(checkpoint)
        return checkpoint

    def _require_resumable(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.has_optimizer:
            raise RunError(
                f"{checkpoint.folder} has no {layout.OPTIMIZER_FILE}, so it cannot be resumed. Restore that, "
                "or a later checkpoint. Or start a new run_dir, with model.path set to this one."
            )
        if damage := checkpoint.find_damage(with_optimizer=True):
            raise RunError(f"{damage}. {self.checkpoints.recovery_advice(checkpoint.folder)}")
        state = checkpoint.state
        for log, step in ((self.metrics, state.step), (self.warm_start_log, state.warm_start_step)):
            last = max((row["step"] for row in log.read()), default=0)
            if last < step and log.path.exists():
                raise RunError(f"{log.path} is cut short, at step {last} of {step}. {RESTORE_OR_MOVE}")
        if state.step:
            self.episodes.require_whole()
        self.validation_records()

    def rewind(
        self,
        checkpoint: Checkpoint | None,
        identity: Identity,
        settings: dict[str, Any],
        checksums: dict[str, str] | None = None,
    ) -> None:
        """Sets aside what was recorded after the checkpoint. Call it only once that has loaded."""
        earlier = (self.description() or {}) if checkpoint else {}
        cutoff = Cutoff(checkpoint.state if checkpoint else None)
        if checkpoint:
            self._warn_of_losses(checkpoint)
        self.checkpoints.remove_unfinished()
        logs = {self.metrics: cutoff.holds, self.validation_log: cutoff.holds}
        logs[self.warm_start_log] = cutoff.holds_warm_start
        with explaining_write_errors(rewound := self.path / layout.REWOUND_DIR):
            rewind_records(cutoff, logs, self.episodes, rewound)
        if earlier and earlier["format_version"] < 3:  # its validations were made with its stored settings
            conditions = {"conditions": conditions_in(earlier["config"])}
            self.validation_log.replace([row | conditions for row in self.validation_log.read()])
        description = {
            "format_version": layout.FORMAT_VERSION,
            "started_at": time.time(),
            "checkpointed": checkpoint is not None,
            "best": earlier.get("best", []),
            "identity": earlier.get("identity", {}) | identity,
            "config": settings,
            "checksums": checksums or {},
        }
        changes = find_changes(earlier, description, cutoff.step) if earlier else []
        self._write_description(description | {"changes": earlier.get("changes", []) + changes})

    def _warn_of_losses(self, checkpoint: Checkpoint) -> None:
        for path in (self.metrics.path, self.episodes.path):
            if checkpoint.state.step and not path.exists():
                logger.warning("%s is missing. Stop and restore it, or it will lack the earlier steps.", path)
        for name in self._unranked():
            logger.warning(
                "%s has lost the validation of %s, which was best. That checkpoint is kept until you restore "
                "the file or delete the checkpoint.",
                *(self.validation_log.path, name),
            )
        for other in self.checkpoints.all()[:-1]:
            if damage := other.find_damage(with_optimizer=other.has_optimizer):
                logger.warning("%s. Restore it, or delete that checkpoint.", damage)

    def prune(self, keep_whole: int) -> None:
        """Keeps the latest checkpoints, and the weights of each that is best or may be."""
        best = [checkpoint.state.name for checkpoint in self._best()] + self._unranked()
        description = self.description() or {}
        # The names outlive a lost validation log.
        notes = {"checkpointed": description["checkpointed"] or bool(self.checkpoints.last()), "best": best}
        if description | notes != description:
            self._write_description(description | notes)
        self.checkpoints.prune(keep_whole, best)

    def _best(self) -> list[Checkpoint]:
        """One for each set of comparable validations, from the latest set."""
        kept = {(each.state.stage, each.state.step): each for each in self.checkpoints.all()}
        return [kept[moment] for moment in find_best(self.validation_records(), kept)]

    def _unranked(self) -> list[str]:
        """The checkpoints that were kept as best, and whose validation is gone."""
        noted = (self.description() or {}).get("best", [])
        validated = {validation.moment for validation in self.validation_records()}
        return [
            each.state.name
            for each in self.checkpoints.all()
            if (each.state.name in noted or not each.has_optimizer)
            and (each.state.stage, each.state.step) not in validated
        ]

    def validation_records(self) -> list[Validation]:
        records = []
        for number, row in enumerate(self.validation_log.read(), 1):
            try:
                records.append(Validation.from_row(row))
            except (KeyError, TypeError) as error:
                raise RunError(
                    f"{self.validation_log.path}, line {number}, is not a whole validation. "
                    "Restore or delete that line."
                ) from error
        return records

    def validations(self) -> list[Evaluation]:
        return [validation.result for validation in self.validation_records()]

    def find_checkpoint(self, wanted: str) -> Checkpoint:
        """By `last`, `best` or a step."""
        kept = self.checkpoints.all()
        if not kept:
            raise ConfigError(f"{self.path} has no checkpoint yet. Train first.")
        if wanted == "last":
            return kept[-1]
        if wanted == "best":
            if best := self._best():
                return best[0]
            if lost := self._unranked():
                raise ConfigError(
                    f"{self.validation_log.path} has lost its validations, so none is best. "
                    f"Restore it, or give the step of one that was: {', '.join(lost)}."
                )
            raise ConfigError(
                "No checkpoint has been validated, so none is best. Use the last, or set data.val."
            )
        for checkpoint in reversed(kept):
            if wanted.isdecimal() and int(wanted) == checkpoint.state.step:
                return checkpoint
        steps = ", ".join(str(checkpoint.state.step) for checkpoint in kept)
        raise ConfigError(f"There is no checkpoint {wanted!r}. Use last, best or a kept step: {steps}.")

    def hold_checkpoint(self, wanted: str) -> Hold:
        """Finds one whose weights are whole, and keeps a live run from pruning it."""
        while True:
            with contextlib.suppress(FileNotFoundError):  # pruned meanwhile, so there is a newer one
                hold = Hold(self.find_checkpoint(wanted))
                break
        if damage := hold.checkpoint.find_damage(with_optimizer=False):
            hold.release()
            raise RunError(f"{damage}. Restore it, or choose another checkpoint.")
        return hold

    def require_space(self, checkpoint_bytes: int, keep_whole: int = 1) -> None:
        """Raises unless there is room for the whole checkpoints, the next one, and the best's weights."""
        kept = sum(path.stat().st_size for path in self.checkpoints.folder.rglob("*") if path.is_file())
        needed = checkpoint_bytes * (keep_whole + 1) + checkpoint_bytes // 3 - kept
        if needed > (free := shutil.disk_usage(self.path).free):
            raise RunError(
                f"Checkpoints need {needed / _GIB:.1f} GiB more in {self.path}, "
                f"but {free / _GIB:.1f} GiB is free. Free some space, or set run_dir to a larger disk."
            )

    def _write_description(self, description: dict[str, Any]) -> None:
        replace_text(self.path / layout.RUN_FILE, json.dumps(description, indent=2) + "\n")

    def exists(self) -> bool:
        return (self.path / layout.RUN_FILE).is_file()

    def settings(self) -> dict[str, Any]:
        """The stored config, which leaves out settings that may hold secrets. Empty until a run starts."""
        return dict(description["config"]) if (description := self.description()) else {}

    def description(self) -> dict[str, Any] | None:
        """The contents of `run.json`, or None if no run has started here."""
        file = self.path / layout.RUN_FILE
        if not self.exists():
            return None
        try:
            description: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
            newer = description["format_version"] > layout.FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{file} is damaged or is not Etude's. Restore it, or use another folder."
            ) from error
        if newer:
            raise ConfigError(
                f"{self.path} has format version {description['format_version']}, and this Etude reads up to "
                f"{layout.FORMAT_VERSION}. Upgrade Etude."
            )
        return description
