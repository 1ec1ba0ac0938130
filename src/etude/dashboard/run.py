"""The dashboard's view of a run: state, settings, curves and warnings. It never writes or takes the lock."""

import contextlib
import dataclasses
import hmac
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import psutil

from etude.dashboard.state import find_state
from etude.dashboard.warnings import find_warnings, no_signal_share
from etude.errors import ConfigError, EtudeError, RunError
from etude.store import layout
from etude.store.files import JsonLog, Row
from etude.store.run_folder import RunFolder
from etude.store.settings import flatten
from etude.store.validations import Validation, find_best, rank_scores

_DESCRIBED_BY = (
    layout.RUN_FILE,
    layout.METRICS_FILE,
    layout.VALIDATION_FILE,
    layout.WARM_START_FILE,
    layout.EPISODES_FILE,  # a step that fails leaves its episodes, and no metrics
    layout.CHECKPOINTS_DIR,
)
_CHECKSUM_KEY = secrets.token_bytes()  # a page can compare the runs' secrets, and learns nothing else of them


class Run:
    def __init__(self, path: Path, name: str, skipped: Sequence[str] = ()) -> None:
        self.path = path
        self.name = name
        self.skipped = skipped  # why other paths that were given with it are not shown
        self.folder = RunFolder(path)
        self._progress: Row = {"step": 0, "steps": None, "step_s": []}  # as of the latest overview

    @classmethod
    def open_all(cls, paths: Sequence[Path]) -> list[Self]:
        """Names each run by the shortest end of its path that differs from the others."""
        refusals = {path: _refusal(path) for path in paths}
        folders = list(dict.fromkeys(path.resolve() for path in paths if not refusals[path]))
        skipped = list(filter(None, refusals.values()))
        if not folders:
            raise ConfigError(skipped[0])
        depth = 1
        while len({folder.parts[-depth:] for folder in folders}) < len(folders):
            depth += 1
        return [cls(folder, str(Path(*folder.parts[-depth:])), skipped) for folder in folders]

    def is_training(self) -> bool:
        """Whether a local process has the lock file open. Testing the lock could block a starting run."""
        lock = self.path / layout.LOCK_FILE
        try:
            return any(file.path == str(lock) for file in psutil.Process(int(lock.read_text())).open_files())
        except (OSError, ValueError, psutil.Error):
            return False

    def state(self) -> Row:
        holds_lock = self.is_training()  # first, since a run records its end before it lets go
        state = find_state(self.folder.status.read(), holds_lock, time.time(), self._progress)
        return state | {"logs": str(self.folder.logs)}

    def version(self) -> str:
        """Changes whenever the overview may have, but for its state."""
        files = [file.stat() for name in _DESCRIBED_BY if (file := self.path / name).exists()]
        return f"{hash((self, *((file.st_mtime_ns, file.st_size) for file in files))):x}"

    def overview(self) -> Row:
        """What is damaged is left out, and named in `notes`."""
        version, notes = self.version(), list[str]()
        description = self._description(notes)
        settings = description.get("config", {})
        metrics = _read_numbers(self.folder.metrics, notes)
        records = self._validations(notes)
        self._progress = {
            "step": metrics[-1]["step"] if metrics else 0,
            "steps": settings.get("train", {}).get("steps"),
            "step_s": [row["step_s"] for row in metrics[-10:] if row.get("step_s")],
        }
        ranked = _as_ranked(records, records[-1]) if records else []
        warnings = find_warnings(metrics, ranked, settings.get("train", {}))
        checksums = description.get("checksums")
        return {
            "name": self.name,
            "version": version,
            "history": description.get("started_at"),  # a resume may give old numbers to new episodes
            "state": self.state(),
            "settings": flatten(settings),
            "hidden": checksums and {name: _keyed_hash(value) for name, value in checksums.items()},
            "changes": description.get("changes", []),
            "metrics": _columns([row | {"no_signal_share": no_signal_share(row)} for row in metrics]),
            "warm_start": _columns(_read_numbers(self.folder.warm_start_log, notes)),
            "validations": [
                dataclasses.asdict(r.result) | {"comparable": r.is_comparable(records[-1])} for r in records
            ],
            "best": self._best(records),
            "warnings": [dataclasses.asdict(warning) for warning in warnings],
            "notes": [*self.skipped, *notes],
        }

    def _description(self, notes: list[str]) -> Row:
        try:
            return self.folder.description() or {}
        except (EtudeError, OSError) as error:
            notes.append(str(error))
            return {}

    def _validations(self, notes: list[str]) -> list[Validation]:
        records = []
        for row in _read(self.folder.validation_log, notes):
            try:
                records.append(Validation.from_row(row))
            except (KeyError, TypeError):
                notes.append(_not_whole(self.folder.validation_log, row))
        return records

    def _best(self, records: list[Validation]) -> Row | None:
        """That of `--checkpoint best`. Where no validated checkpoint can be read, the best of all."""
        kept = []
        with contextlib.suppress(RunError):
            kept = [(each.state.stage, each.state.step) for each in self.folder.checkpoints.all()]
        by_moment = {record.moment: record for record in records}
        if not (best := find_best(records, kept) or find_best(records, by_moment)):
            return None
        stage, step = moment = best[0]
        reward = rank_scores(records, by_moment[moment])[moment]
        return {"stage": stage, "step": step, "reward": reward, "saved": moment in kept}


def _read(log: JsonLog, notes: list[str]) -> list[Row]:
    damaged: list[int] = []
    try:
        rows = log.read(damaged)
    except OSError as error:
        notes.append(f"Cannot read {log.path}: {error.strerror}.")
        return []
    if damaged:
        more = f", as are {len(damaged) - 1:,} more" if damaged[1:] else ""
        notes.append(f"{log.path}: line {damaged[0]} is damaged and left out{more}.")
    return rows


def _read_numbers(log: JsonLog, notes: list[str]) -> list[Row]:
    """Each row has only numbers, among them its scores under `scores/`."""
    rows = []
    for row in _read(log, notes):
        scores = row.pop("scores", None) or {}
        if isinstance(scores, dict) and _are_numbers(row) and _are_numbers(scores):
            rows.append(row | {f"scores/{name}": value for name, value in scores.items()})
        else:
            notes.append(_not_whole(log, row))
    return rows


def _are_numbers(row: Row) -> bool:
    return all(isinstance(value, int | float | None) for value in row.values())


def _not_whole(log: JsonLog, row: Row) -> str:
    return f"{log.path}: the line of step {row['step']} is not whole, and is left out."


def _keyed_hash(checksum: str) -> str:
    return hmac.digest(_CHECKSUM_KEY, checksum.encode(), "sha256")[:4].hex()


def _as_ranked(records: list[Validation], like: Validation) -> list[Row]:
    """Those comparable to `like`, with unscored episodes counted as wrong."""
    scores = rank_scores(records, like)
    return [r.as_row() | {"reward_mean": scores[r.moment]} for r in records if r.is_comparable(like)]


def _refusal(path: Path) -> str | None:
    """Why it cannot be shown as a run, if it cannot."""
    before_any_record = (layout.LOGS_DIR, layout.LOCK_FILE, f"{layout.RUN_FILE}.", ".")
    try:
        if not RunFolder(path).exists() and (inner := next(path.glob(f"*/{layout.RUN_FILE}"), None)):
            return f"{path} holds run folders, such as {inner.parent}. Give one, or {path}/*."
        if not path.is_dir() or not all(file.name.startswith(before_any_record) for file in path.iterdir()):
            RunFolder.open(path)
    except (EtudeError, OSError) as error:
        return str(error)
    return None


def _columns(rows: list[Row]) -> dict[str, list[float | None]]:
    """One list for each metric that has a value."""
    names = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    return {name: [row.get(name) for row in rows] for name in names}
