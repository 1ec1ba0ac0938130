"""Fingerprints of what a run is made from, so that a resume with something else is refused."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from etude.errors import ConfigError

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class Source(TypedDict):
    name: str
    fingerprint: str


Identity = dict[str, Source]  # by setting


def rows_source(path: Path, rows: Iterable[object]) -> Source:
    """By content, so a file may be moved or saved in another format."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True).encode())
    return Source(name=str(path), fingerprint=digest.hexdigest())


def model_source(path: str) -> Source:
    """A hub model by its name. A folder by samples of its weights, which are too large to read whole."""
    if not Path(path).is_dir():
        return Source(name=path, fingerprint=path)
    digest = hashlib.sha256()
    for weights in sorted([*Path(path).glob("*.safetensors"), *Path(path).glob("pytorch_model*.bin")]):
        size = weights.stat().st_size
        with weights.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return Source(name=path, fingerprint=digest.hexdigest())


def require_same(stored: Identity, current: Identity, run_dir: Path) -> None:
    """Validation tasks may be added or left out; they may not change, or `best` would mean nothing."""
    changes = []
    for setting in sorted(stored.keys() | current.keys()):
        before, now = stored.get(setting), current.get(setting)
        if before and now:
            if before["fingerprint"] != now["fingerprint"]:
                moved = f"was {before['name']} and is now {now['name']}"
                changes.append(
                    f"{setting} "
                    + (f"({now['name']}) has changed" if before["name"] == now["name"] else moved)
                )
        elif setting != "data.val":
            changes.append(f"{setting} was {'removed' if before else 'added'}")
    if changes:
        raise ConfigError(
            f"Cannot resume {run_dir}: {'; '.join(changes)}. Put it back, or set run_dir to a new folder."
        )
