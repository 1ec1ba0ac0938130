"""Fingerprints of a run's model and data, so that resuming with different ones is refused."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from etude.data.files import name_files
from etude.data.image_files import ImageFile
from etude.errors import ConfigError

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class Fingerprint(TypedDict):
    name: str
    fingerprint: str


Identity = dict[str, Fingerprint]  # by setting


def fingerprint_text(text: str) -> Fingerprint:
    return Fingerprint(name=text, fingerprint=text)


def fingerprint_rows(path: Path | list[Path], rows: Iterable[object]) -> Fingerprint:
    """Hashes the parsed rows, so the file may be moved or saved in another format."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=ImageFile.fingerprint).encode())
    return Fingerprint(name=name_files(path), fingerprint=digest.hexdigest())


def fingerprint_model(path: str) -> Fingerprint:
    """Uses a hub model's name, or hashes samples of a folder's weights, which are too large to read whole."""
    if not Path(path).is_dir():
        return fingerprint_text(path)
    digest = hashlib.sha256()
    for weights in sorted([*Path(path).glob("*.safetensors"), *Path(path).glob("pytorch_model*.bin")]):
        size = weights.stat().st_size
        with weights.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return Fingerprint(name=path, fingerprint=digest.hexdigest())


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
