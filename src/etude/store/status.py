"""What the latest command in a run folder is doing, or how it ended. Readers on any machine can see it."""

import contextlib
import json
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etude.errors import EtudeError
from etude.store.files import Row

WRITE_EVERY_S = 2.0


class StatusFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Row | None:
        """None in formats 1 and 2, and if it is lost or damaged: no record depends on it."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            status: Row = json.loads(self.path.read_bytes())
            return status | {"state": str(status["state"]), "updated_at": float(status["updated_at"])}
        return None

    @contextlib.contextmanager
    def recording(self) -> Iterator[Callable[..., None]]:
        """Gives a function that takes the latest fields. How the block ends is the final state."""
        status: Row = {"state": "starting", "host": socket.gethostname()}
        written_at = time.monotonic()

        def update(**fields: Any) -> None:
            nonlocal written_at
            status.update(fields)
            if time.monotonic() - written_at >= WRITE_EVERY_S:
                written_at = time.monotonic()
                self._write(status)

        self._write(status)
        ending = {"state": "stopped"}  # by a signal, which is no Exception
        try:
            yield update
            ending = {"state": "finished"}
        except Exception as error:
            cause = str(error) if isinstance(error, EtudeError) else f"{type(error).__name__}: {error}"
            ending = {"state": "failed", "error": cause}
            raise
        finally:
            self._write(status | ending)

    def _write(self, status: Row) -> None:
        """Not synced, since the event loop waits for it. A full disk is reported by a record's write."""
        draft = self.path.with_suffix(".partial")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(status | {"updated_at": time.time()}), encoding="utf-8")
            draft.replace(self.path)
