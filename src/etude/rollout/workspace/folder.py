"""The workspace that an agent and its scorer are given: a folder, and commands that run in it."""

import asyncio
import contextlib
import errno
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from etude.errors import RunError
from etude.processes.clock import RunningTimeLoop
from etude.processes.tree import Output, ProcessTree
from etude.records import Command, CommandResult
from etude.rollout.workspace.sandbox import Sandbox, SandboxedCommand

_KEPT_BYTES = 2**19  # at each end of each stream
_TIMED_OUT, _CANNOT_RUN, _NOT_FOUND, _SIGNALLED = 124, 126, 127, 128
_MACHINE_ERRORS = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
_MIN_FREE_BYTES = 2**20


@dataclass(frozen=True)
class AttemptFolder:
    """An `etude.Workspace`. It has no state, so it can be sent from the run to any worker."""

    path: Path
    default_timeout_s: float
    sandbox: Sandbox | None = field(default=None, repr=False)

    def run(self, command: Command, timeout_s: float | None = None) -> CommandResult:
        def run_on_new_loop() -> CommandResult:
            with asyncio.Runner(loop_factory=RunningTimeLoop) as runner:
                return runner.run(self.run_async(command, timeout_s))

        thread = ThreadPoolExecutor(1)  # the caller's may have a loop already
        try:
            return thread.submit(run_on_new_loop).result()
        except (OSError, RuntimeError) as error:  # there is no descriptor or thread to spare
            raise RunError(f"Cannot run a command: {error}. Lower agent.concurrency.") from None
        finally:
            thread.shutdown(wait=False)

    async def run_async(self, command: Command, timeout_s: float | None = None) -> CommandResult:
        arguments = (
            ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
        )
        if not arguments:
            raise ValueError("The command is an empty list. Give a program and its arguments.")
        tree = ProcessTree(Output(_KEPT_BYTES, _KEPT_BYTES), Output(_KEPT_BYTES, _KEPT_BYTES))
        return await self.execute(tree, arguments, self.default_timeout_s if timeout_s is None else timeout_s)

    async def execute(
        self,
        tree: ProcessTree,
        arguments: Sequence[str],
        timeout_s: float | None,
        stdin: str = "",
        files: tuple[str, ...] = (),
    ) -> CommandResult:
        """One that cannot start has a result too, as in a shell, since the model may have written it."""
        overdue = f"it took longer than {timeout_s or 0:g} s"
        loop = asyncio.get_running_loop()
        timer = None if timeout_s is None else loop.call_later(timeout_s, tree.stop, overdue)
        variables = {"ETUDE_WORKSPACE": str(self.path)}
        try:
            if self.sandbox:
                command = SandboxedCommand(arguments, variables, stdin, self.path, self.path, files)
                code = await self.sandbox.run(tree, command)
            else:
                path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
                code = await tree.run(arguments, {**os.environ, **variables, "PATH": path}, stdin, self.path)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and not self._is_commands_fault(error, arguments[0]):
                advice = " Lower agent.concurrency." if error.errno in _MACHINE_ERRORS else ""
                raise RunError(f"Cannot run a command: {error}.{advice}") from None
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
            return CommandResult("", f"Cannot run the command: {error}\n", code)
        finally:
            if timer:
                timer.cancel()
        self.require_space()
        stderr = tree.stderr.text()
        if code is None:
            stderr += f"\n[The command was ended: {tree.stop_reason}.]\n"
            code = _TIMED_OUT if tree.stop_reason == overdue else -signal.SIGKILL
        return CommandResult(tree.stdout.text(), stderr, _SIGNALLED - code if code < 0 else code)

    def _is_commands_fault(self, error: OSError, program: str) -> bool:
        if self.sandbox:  # the program that could not start is bubblewrap
            return error.errno == errno.E2BIG
        return error.errno not in _MACHINE_ERRORS and str(error.filename) in (program, str(self.path))

    def require_space(self) -> None:
        """A result on a full disk says nothing about the model, since another attempt may have filled it."""
        with contextlib.suppress(OSError):
            disk = os.statvfs(self.path)
            free_bytes = (disk.f_bavail if os.getuid() else disk.f_bfree) * disk.f_frsize
            if (disk.f_blocks and free_bytes < _MIN_FREE_BYTES) or (disk.f_files and not disk.f_ffree):
                raise RunError(f"The disk of the workspaces in {self.path.parent} is full. Free some space.")

    async def run_agent(
        self,
        tree: ProcessTree,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        stdin: str,
        gateway: str,
    ) -> int | None:
        """Runs a command agent in the sandbox. Of the config's folder, it sees the files that it names."""
        assert self.sandbox
        names = [shutil.which(arguments[0], path=variables.get("PATH")) or "", *arguments[1:]]
        files = tuple(str(Path(name).absolute()) for name in names if os.path.isfile(name))  # noqa: PTH113
        command = SandboxedCommand(arguments, variables, stdin, self.path, Path.cwd(), files, gateway)
        return await self.sandbox.run(tree, command)
