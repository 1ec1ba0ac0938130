"""A temporary folder that is removed however the run ends.

Usage: python scratch.py FOLDER PREFIX RUN_PID

That is the folder's cleaner. The run holds the other end of its standard input, so it sees even a SIGKILL.
It has no guard, which would allow it only two seconds. If it is killed too, the next one removes its folder.
"""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_WRITERS_GONE_S = 3.0  # after a run's death, by when its guards have killed whatever might still write


def remove_tree(path: Path) -> None:
    """Removes what it can, whatever its permissions or depth, and follows no symlink."""
    try:
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        else:
            shutil.rmtree(path)
    except (OSError, RecursionError):
        # Only folders are unlocked: a file may be a hard link to one outside.
        unlock = ["-type", "d", "!", "-perm", "-700", "-execdir", "chmod", "700", "{}", ";"]
        for command in (["find", str(path), *unlock], ["rm", "-rf", str(path)]):
            with contextlib.suppress(OSError):
                subprocess.run(command, env={"PATH": os.defpath}, capture_output=True)


class ScratchFolder:
    """Only this user can enter `path`. It is locked for as long as the run or the cleaner lives."""

    def __init__(self, parent: Path, name: str) -> None:
        prefix = f"{name}-{socket.gethostname()}-"  # a lock on a shared disk may not reach other machines
        unlocked = Path(tempfile.mkdtemp(prefix=".", dir=parent)).resolve()
        self._lock = os.open(unlocked, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        self.path = unlocked.rename(unlocked.with_name(prefix + unlocked.name[1:]))
        self._cleaner = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(self.path), prefix, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._lock],
            start_new_session=True,
        )

    def remove(self) -> None:
        """Blocks until it is done."""
        self._cleaner.communicate(b".")
        remove_tree(self.path)  # in case the cleaner was killed
        os.close(self._lock)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        closing.callback(os.close, descriptor)
        if os.fstat(descriptor).st_uid == os.getuid():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_tree(folder)


def _wait_for_run(pid: int) -> bool:
    """Returns whether it said that it is done. A fork of the run can keep the pipe open after its death."""
    while os.getppid() == pid:
        if select.select([0], [], [], 1.0)[0]:
            return bool(os.read(0, 1))
    return False


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(
            number, signal.SIG_IGN
        )  # a scheduler signals every process, and the run goes on a while
    folder, prefix = Path(sys.argv[1]), sys.argv[2]
    for other in folder.parent.glob(prefix + "?" * (len(folder.name) - len(prefix))):
        _remove_if_abandoned(other)
    is_orderly = _wait_for_run(int(sys.argv[3]))
    remove_tree(folder)
    if not is_orderly:
        time.sleep(_WRITERS_GONE_S)
        remove_tree(folder)


if __name__ == "__main__":
    main()
