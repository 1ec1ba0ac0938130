"""Starts, watches and stops child processes. Each runs under `guard.py`, so that it ends with the run."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import psutil

from etude.processes.channel import Channel
from etude.processes.guard import session_members

_GUARD = Path(__file__).with_name("guard.py")
_STOP_TIMEOUT_S = 6.0
_KILL_TIMEOUT_S = 1.0
_NO_PROXY_VARIABLES = ("no_proxy", "NO_PROXY")


class Process(ABC):
    """A command and its descendants, on this machine or another. Its output is appended to `log`."""

    def __init__(self, name: str, log: Path) -> None:
        self.name = name
        self.log = log
        self.is_lost = False  # it ended with its machine, through no fault of its own
        self._log_start = 0
        with contextlib.suppress(OSError):
            self._log_start = log.stat().st_size

    @property
    @abstractmethod
    def exit_code(self) -> int | None:
        """None while it runs; negative for a signal."""

    @property
    def unresponsive_s(self) -> float:
        """Seconds since its machine last answered, which is always zero for a local process."""
        return 0.0

    @abstractmethod
    async def wait(self) -> None:
        """Returns once the command and its descendants are gone."""

    @abstractmethod
    async def stop(self) -> None:
        """Sends SIGTERM to the whole tree, then SIGKILL after a short grace."""

    @abstractmethod
    async def has_descendants(self) -> bool:
        """Whether any process that the command started still runs."""

    @abstractmethod
    def describe_exit(self) -> str:
        """How it ended, the last lines that it wrote, and where the rest is."""

    def describe_log(self) -> str:
        """The last lines that it wrote and the log's path, each on a new line."""
        tail: list[str] = []
        with contextlib.suppress(OSError), self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - 2000))
            tail = file.read().decode(errors="replace").strip().splitlines()[-5:]
        return "".join(f"\n  {line}" for line in tail) + f"\nIts log: {self.log}"


class Child(Process):
    """A process on this machine. `pid` is its guard's."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        log: Path,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        super().__init__(name, log)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            # Its own session keeps a terminal's Ctrl-C from reaching it before the run has saved.
            self._guard = subprocess.Popen(
                [sys.executable, "-P", str(_GUARD), ",".join(map(str, pass_fds)), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self.pid = self._guard.pid
        self._exited = asyncio.Event()
        threading.Thread(target=self._watch, args=[asyncio.get_running_loop()], daemon=True).start()

    @property
    def exit_code(self) -> int | None:
        return self._guard.returncode

    async def wait(self) -> None:
        await self._exited.wait()

    async def stop(self) -> None:
        self._close_guard_stdin()
        for timeout_s in (_STOP_TIMEOUT_S, _KILL_TIMEOUT_S):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):  # 3.11's wait_for can swallow a cancellation
                    await self.wait()
                return
            self._guard.kill()

    async def has_descendants(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return len(psutil.Process(self.pid).children(recursive=True)) > 1
        return False

    def describe_exit(self) -> str:
        code = self.exit_code
        if code is None:
            reason = "stopped answering"
        elif code == -signal.SIGKILL:
            reason = "was killed by SIGKILL, which is also how a system that is out of memory ends a process"
        elif code < 0:
            reason = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            reason = f"exited with code {code}"
        return f"{self.name} {reason}.{self.describe_log()}"

    def _close_guard_stdin(self) -> None:
        if self._guard.stdin:
            self._guard.stdin.close()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._guard.wait() < 0:
            # The guard itself may have been the one killed, leaving its session behind.
            for process in session_members(self.pid):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):  # any forked meanwhile
                os.killpg(self.pid, signal.SIGKILL)
        self._close_guard_stdin()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._exited.set)


class Launch(Protocol):
    """A function like `start_module`, which may start the process on another machine."""

    async def __call__(
        self, name: str, module: str, log: Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> tuple[Process, Channel]: ...


async def start_module(
    name: str, module: str, log: Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> tuple[Child, Channel]:
    """Runs `python -m module`, which opens a `ParentChannel` to talk to the returned channel."""
    ours, theirs = socket.socketpair()
    with theirs:
        channel = await Channel.open(ours)
        command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
        try:
            return Child(name, command, log, cwd, env, [theirs.fileno()]), channel
        except BaseException:
            channel.close()
            raise


def bypass_proxies(*hosts: str) -> dict[str, str]:
    """Returns environment variables that add loopback and `hosts` to the hosts that skip an HTTP proxy.

    Each of `hosts` is a name or a comma-separated list.
    """
    lists = [*(os.environ.get(name, "") for name in _NO_PROXY_VARIABLES), *hosts, "127.0.0.1,localhost,::1"]
    exempt = dict.fromkeys(filter(None, map(str.strip, ",".join(lists).split(","))))
    return dict.fromkeys(_NO_PROXY_VARIABLES, "*" if "*" in exempt else ",".join(exempt))
