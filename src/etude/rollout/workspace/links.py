"""Removes what a sandboxed command could leave in a workspace to misdirect the code that runs outside.

A tool or a scorer that opens `answer.txt` must not get the task file through a symlink, overwrite a file of
the user's through one, or wait forever on a named pipe.
"""

import contextlib
import os
import stat
import sys
from pathlib import Path

from etude.processes.scratch import remove_tree

# Past the system's limit on a path's length, `realpath` stops following links and does not say so.
_MAX_DEPTH, _MAX_PATH_BYTES = 100, 2048
_MAX_NOTES = 10
_READABLE = stat.S_IRUSR | stat.S_IXUSR


def remove_unsafe_entries(workspace: Path) -> str:
    """Returns a line for each. It walks by descriptor, since another command may be running."""
    notes = []
    _unlock(workspace, workspace.stat().st_mode)
    for parent, folders, files, descriptor in os.fwalk(workspace):
        for name in folders + files:
            path = f"{parent}/{name}"
            with contextlib.suppress(OSError):  # another command changed it, and is followed by its own walk
                mode = os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_mode
                if problem := _find_problem(path, mode, workspace, descriptor):
                    _remove(name, descriptor)
                    notes.append(f"\n[Removed {os.path.relpath(path, workspace)[:200]!r}: {problem}.]")
                elif stat.S_ISDIR(mode):
                    _unlock(name, mode, descriptor)
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"\n[Removed {len(notes) - _MAX_NOTES} more.]"]
    return "".join(notes)


def _find_problem(path: str, mode: int, workspace: Path, parent: int) -> str | None:
    if stat.S_ISREG(mode):
        return None
    if stat.S_ISDIR(mode):
        is_deep = path.count("/") > _MAX_DEPTH or len(os.fsencode(path)) > _MAX_PATH_BYTES
        return "it is nested too deeply" if is_deep else None
    if not stat.S_ISLNK(mode):
        return "it is a pipe or a socket"
    folder, _, name = path.rpartition("/")
    try:
        real = os.path.realpath(path)
    except RecursionError:
        return "it starts too long a chain of links"
    # A virtual environment needs this link, and Linux lets nobody write to a program that is running.
    if real == os.path.realpath(sys.executable):
        return None
    written = os.path.normpath(Path(folder, os.readlink(name, dir_fd=parent)))
    is_inside = all(Path(target).is_relative_to(workspace) for target in (real, written))
    return None if is_inside else "it is a link that leads out of the workspace"


def _unlock(folder: Path | str, mode: int, parent: int | None = None) -> None:
    """A folder that cannot be listed would hide its links, and no command can start in a locked workspace."""
    if mode & _READABLE != _READABLE:
        descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            Path(f"/proc/self/fd/{descriptor}").chmod(mode | _READABLE)
        finally:
            os.close(descriptor)


def _remove(name: str, parent: int) -> None:
    os.fchmod(parent, os.fstat(parent).st_mode | stat.S_IWUSR)
    remove_tree(Path(f"/proc/{os.getpid()}/fd/{parent}", name))
