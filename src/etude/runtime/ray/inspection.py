"""Checks that a node has the same source and files as the run's machine, and describes the node."""

import functools
import hashlib
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

_PACKAGE = Path(__file__).parents[2]
_NETWORK_DELAY_S = 3.0  # for a new file to show on another machine


@dataclass(frozen=True)
class NodeRequirements:
    run_dir: Path
    log_dir: Path
    paths: dict[str, Path]  # that must exist, by their name in an error
    source: str  # a `source_digest`


@dataclass(frozen=True)
class NodeReport:
    problem: str | None
    gpus: list[str]  # those that Ray gave to the relay
    interface: str | None  # on which other nodes reach it
    memory_bytes: int


@functools.cache
def source_digest() -> str:
    """Messages are pickled, so a version number is not enough: two checkouts may share one."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def find_problem(required: NodeRequirements, marker: Path) -> str | None:
    """Runs on the node. The run has just made `marker`, in `required.log_dir`."""
    if source_digest() != required.source:
        return f"has a different Etude, in {_PACKAGE}. Install the same version on every node."
    deadline = time.monotonic() + _NETWORK_DELAY_S
    while True:
        try:
            marker.open("r+b").close()
            break
        except FileNotFoundError:
            if time.monotonic() > deadline:
                return (
                    f"does not share run_dir ({required.run_dir}) with this machine. "
                    "Set run_dir to a folder that every node mounts at the same path."
                )
            time.sleep(0.1)
        except OSError as error:
            return (
                f"cannot write to run_dir ({required.run_dir}): {error.strerror}. "
                "Run Ray and Etude as the same user, with the folder mounted for writing."
            )
    for name, path in required.paths.items():
        if not path.exists():
            return f"cannot see {name} ({path}). Put it where every node finds it at the same path."
    return None


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(e.family in (socket.AF_INET, socket.AF_INET6) and e.address == address for e in entries):
            return name
    return None
