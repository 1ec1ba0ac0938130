"""Runs a command under bubblewrap: in new namespaces, with few files, no environment and no capabilities."""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from etude.errors import ConfigError, RunError
from etude.processes.concurrency import cancel_all, uninterrupted
from etude.processes.tree import ProcessTree
from etude.rollout.workspace.limits import POLL_S, TEMPORARY_FOLDERS, find_excess, limit_command
from etude.rollout.workspace.links import remove_unsafe_entries
from etude.rollout.workspace.mounts import View, plan_mounts
from etude.rollout.workspace.tunnel import Tunnel

_EXIT_TIMEOUT_S = 10.0
_NOT_ALLOWED = (
    "Allow unprivileged user namespaces: docs/workspaces.md says how, for Ubuntu, other systems and Docker. "
    "Or set workspace.sandbox = false, if the model's commands may run with your rights."
)


@dataclass(frozen=True)
class SandboxedCommand:
    arguments: Sequence[str]
    variables: Mapping[str, str]
    stdin: str
    workspace: Path
    cwd: Path
    files: tuple[str, ...] = ()  # that this command alone may read
    gateway_url: str | None = None  # if it must reach that


@dataclass(frozen=True)
class Sandbox:
    view: View
    network: bool
    memory_bytes: int

    def require_working(self) -> None:
        try:
            command = [*self._wrapper((), []), sys.executable, "-I", "-S", "-c", ""]
        except RunError as error:
            raise ConfigError(str(error)) from None
        trial = subprocess.run(command, env=self._environment(()), capture_output=True, errors="replace")
        if trial.returncode:
            raise ConfigError(
                f"workspace.sandbox is true, but bubblewrap does not work on {os.uname().nodename} "
                f"({trial.stderr.strip()[-300:]}). {_NOT_ALLOWED}"
            )

    async def run(self, tree: ProcessTree, command: SandboxedCommand) -> int | None:
        """As `tree.run`. When it returns, every process has ended and the workspace is safe to open."""
        workspace, cwd = str(command.workspace), str(command.cwd)
        async with contextlib.AsyncExitStack() as stack:
            status = os.memfd_create("bubblewrap")
            stack.callback(os.close, status)
            own = ["--json-status-fd", str(status), "--bind", workspace, workspace]
            own += ["--dir", cwd, "--chdir", cwd]
            arguments, descriptors = self._wrapper(command.files, own), [status]
            helpers = [asyncio.create_task(self._enforce_limits(tree, status))]
            if command.gateway_url and not self.network:
                tunnel = stack.enter_context(contextlib.closing(Tunnel(command.gateway_url)))
                arguments += tunnel.command
                descriptors.append(tunnel.descriptor)
                helpers.append(asyncio.create_task(tunnel.serve()))
            stack.push_async_callback(cancel_all, helpers)
            stack.push_async_callback(lambda: uninterrupted(_clean_up(tree, status, command.workspace)))
            environment = {**self._environment(command.files), **command.variables}
            code = await tree.run(
                [*arguments, *command.arguments], environment, command.stdin, None, descriptors
            )
            if cause := _find_failure(tree, code, status, helpers):
                raise RunError(f"The sandbox failed: {cause}. On a busy machine, lower agent.concurrency.")
            return code

    def _wrapper(self, files: tuple[str, ...], own: list[str]) -> list[str]:
        if not (program := shutil.which("bwrap")):
            raise RunError(
                f"workspace.sandbox is true, but {os.uname().nodename} has no bubblewrap (bwrap), which "
                "needs Linux. Install it, as with `apt-get install bubblewrap` or `dnf install bubblewrap`."
            )
        mounts = plan_mounts(self.view, files)
        # Root could change the kernel's settings through a writable /proc, even with no capabilities.
        read_only = [*mounts.covers, "/proc", "/dev", "/"]
        return [
            *(program, "--unshare-all", "--unshare-user", *(["--share-net"] if self.network else [])),
            *("--cap-drop", "ALL", "--new-session", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"),
            *(word for folder in TEMPORARY_FOLDERS for word in ("--tmpfs", folder)),
            *mounts.arguments,
            *own,
            *(word for folder in read_only for word in ("--remount-ro", folder)),
            "--",
            *limit_command(self.memory_bytes),
        ]

    def _environment(self, files: tuple[str, ...]) -> dict[str, str]:
        """It is bubblewrap's own too, since the command can read that in /proc."""
        return {"PATH": plan_mounts(self.view, files).search_path, "HOME": "/tmp", "LANG": "C.UTF-8"}

    async def _enforce_limits(self, tree: ProcessTree, status: int) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            init = _read_status(status, "child-pid")
            if not (init and find_excess(init, self.memory_bytes, exact=False)):
                continue
            if excess := await asyncio.to_thread(find_excess, init, self.memory_bytes, exact=True):
                tree.stop(excess)
                await _end_namespace(status)
                return


def _find_failure(tree: ProcessTree, code: int | None, status: int, helpers: list[asyncio.Task[None]]) -> str:
    """What went wrong that is not the command's doing, if anything did."""
    if errors := [error for task in helpers if task.done() and (error := task.exception())]:
        return repr(errors[0].exceptions[0] if isinstance(errors[0], ExceptionGroup) else errors[0])
    # bubblewrap reports an exit code only if it got as far as the command, and was not killed.
    if code is None or _read_status(status, "exit-code") is not None:
        return ""
    return f"bubblewrap ended with code {code} ({tree.stderr.text().strip()[-300:]})"


def _read_status(status: int, key: str) -> int | None:
    found = re.search(rf'"{key}": (\d+)\D', os.pread(status, 4096, 0).decode())
    return int(found[1]) if found else None


async def _end_namespace(status: int) -> None:
    """The first process of a PID namespace takes all the others with it, and is the last to go."""
    if pid := _read_status(status, "child-pid"):
        with contextlib.suppress(psutil.Error, TimeoutError):
            init = psutil.Process(pid)
            init.kill()
            async with asyncio.timeout(_EXIT_TIMEOUT_S):
                while init.status() != psutil.STATUS_ZOMBIE:
                    await asyncio.sleep(0.002)


async def _clean_up(tree: ProcessTree, status: int, workspace: Path) -> None:
    await _end_namespace(status)
    if notes := await asyncio.to_thread(remove_unsafe_entries, workspace):
        tree.stderr.add(f"{notes}\n".encode())
