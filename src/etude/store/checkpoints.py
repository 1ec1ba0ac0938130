"""Saves, checks, holds and prunes checkpoint folders. Each is published by an atomic rename."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from etude.errors import RunError
from etude.records import Stage
from etude.store.files import sync
from etude.store.layout import OPTIMIZER_FILE, PROGRESS_FILE, SHARDED_OPTIMIZER
from etude.store.task_state import TaskSamplerState

_UNFINISHED = ".partial-"
_NAME = re.compile(r"(step|warm-start)-(\d{6,})")  # exactly, so that a user's copy is never pruned
_ONLY_TO_RESUME = (OPTIMIZER_FILE, SHARDED_OPTIMIZER)


@dataclass(frozen=True)
class TrainState:
    """A run's progress. Every random choice follows from these fields, so no RNG state is saved."""

    seed: int
    step: int = 0
    warm_start_step: int = 0
    warm_started: bool = False
    next_group: int = 0  # groups are numbered in the order that they start
    unfinished_groups: tuple[int, ...] = ()  # earlier ones that are still to be trained
    baseline: float | None = None  # the running mean of returns, if that is the baseline
    # What counts towards `epochs`, since a resume may change a step's size. Formats 1 and 2 have neither.
    tasks_done: int | None = None
    demonstrations_done: int | None = None
    task_sampler: TaskSamplerState | None = None  # none before the first step, online, or in formats 1 and 2

    @property
    def stage(self) -> Stage:
        return "rl" if self.step else "warm_start" if self.warm_start_step else "untrained"

    @property
    def name(self) -> str:
        if self.step or self.warm_started:
            return f"step-{self.step:06d}"
        return f"warm-start-{self.warm_start_step:06d}"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: TrainState
    sizes: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)  # of its files when saved

    @property
    def has_optimizer(self) -> bool:
        return any((self.folder / name).exists() for name in _ONLY_TO_RESUME)

    def find_damage(self, with_optimizer: bool) -> str | None:
        """Names a file that is missing or cut short. Formats 1 and 2 have no sizes to compare with."""
        present = (str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file())
        for name in self.sizes or sorted(present):
            wanted = with_optimizer or Path(name).parts[0] not in _ONLY_TO_RESUME
            if wanted and (damage := _find_damage(self.folder / name, self.sizes.get(name))):
                return f"{self.folder / name} {damage}"
        return None


class Hold:
    """Keeps a checkpoint from being pruned, by any process, until it is released or collected."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Raises `FileNotFoundError` if it has just been pruned."""
        self.checkpoint = checkpoint
        progress = checkpoint.folder / PROGRESS_FILE
        descriptor = os.open(progress, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        progress.stat()


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """Oldest first. If a live run prunes one meanwhile, it lists again, to find the newer one."""
        while True:
            folders = self._folders()
            with contextlib.suppress(FileNotFoundError):
                return [self._read(folder) for folder in folders]

    def last(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def recovery_advice(self, damaged: Path) -> str:
        """What to do about a checkpoint that cannot be used."""
        others = [folder for folder in self._folders() if folder != damaged]
        if whole := [f for f in others if any((f / name).exists() for name in _ONLY_TO_RESUME)]:
            return f"Restore it, or move {damaged.name} out of {self.folder} to go on from {whole[-1].name}."
        weights = f", with model.path set to {others[-1]} to keep those weights" if others else ""
        return f"No other checkpoint can be resumed. Restore it, or start a new run_dir{weights}."

    def begin(self) -> Path:
        """A folder to write the next checkpoint in."""
        self.folder.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.folder))
        draft.chmod(self.folder.stat().st_mode)
        return draft

    def commit(self, draft: Path, state: TrainState) -> None:
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        sizes = {str(file.relative_to(draft)): file.stat().st_size for file in files}
        fields = vars(state) | {"sizes": sizes}
        (draft / PROGRESS_FILE).write_text(json.dumps(fields, indent=2, default=TaskSamplerState.to_json))
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        draft.rename(self.folder / state.name)
        sync(self.folder)

    def prune(self, keep_whole: int, keep_weights: Collection[str]) -> None:
        """Keeps the latest in full, and those named as weights only. Do not call it during a save."""
        for checkpoint in self.all()[:-keep_whole]:
            folder = checkpoint.folder
            # One that a reader holds is left for the next time.
            with contextlib.suppress(BlockingIOError), (folder / PROGRESS_FILE).open("r+") as progress:
                fcntl.flock(progress, fcntl.LOCK_EX | fcntl.LOCK_NB)
                unwanted = [folder / n for n in _ONLY_TO_RESUME] if folder.name in keep_weights else [folder]
                for path in filter(Path.exists, unwanted):
                    # Moved first, so that a crash cannot leave half of it under a good name.
                    (trash := self.folder / f"{_UNFINISHED}{folder.name}").mkdir(exist_ok=True)
                    path.rename(trash / path.name)
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        for partial in self.folder.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(partial, ignore_errors=True)

    def _folders(self) -> list[Path]:
        names = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.glob("*")))
        return [self.folder / name[0] for name in sorted(names, key=lambda n: (n[1] == "step", int(n[2])))]

    def _read(self, folder: Path) -> Checkpoint:
        try:
            fields = json.loads((folder / PROGRESS_FILE).read_text())
            sizes = fields.pop("sizes", {})
            if sampler := fields.get("task_sampler"):
                fields["task_sampler"] = TaskSamplerState.from_json(sampler)
            state = TrainState(**fields)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            folder.lstat()  # raises if it was pruned
            raise RunError(
                f"{folder} is not a whole checkpoint: its {PROGRESS_FILE} cannot be read ({error}). "
                + self.recovery_advice(folder)
            ) from error
        state = dataclasses.replace(state, unfinished_groups=tuple(state.unfinished_groups))
        return Checkpoint(folder, state, sizes)


def _find_damage(file: Path, size: int | None) -> str | None:
    from safetensors import SafetensorError, safe_open

    if not file.is_file():
        return "is missing"
    try:
        if file.suffix == ".json":  # not by size, since users edit these
            json.loads(file.read_bytes())
        elif size is None and file.suffix == ".safetensors":
            safe_open(file, "numpy")
    except (ValueError, SafetensorError) as error:
        return f"is cut short or damaged ({error})"
    if file.suffix != ".json" and size and file.stat().st_size < size:
        return f"is cut short, to {file.stat().st_size:,} of its {size:,} bytes"
    return None
