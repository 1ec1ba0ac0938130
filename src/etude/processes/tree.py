"""Runs one of an episode's processes in its own process group, and kills any that it leaves behind."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from etude.processes.concurrency import uninterrupted

_DRAIN_S = 0.5
_MARK = "ETUDE_ATTEMPT"


class Output:
    """Keeps the first `head` and the last `tail` bytes of a stream."""

    def __init__(self, head: int = 0, tail: int = 0) -> None:
        self.dropped = 0
        self._head, self._tail = head, tail
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._head - self._tail) > 0:
            del self._kept[self._head : self._head + excess]
            self.dropped += excess

    def text(self) -> str:
        gap = f"\n[{self.dropped} bytes left out]\n".encode() if self.dropped else b""
        return (self._kept[: self._head] + gap + self._kept[self._head :]).decode(errors="replace")


class ProcessTree(asyncio.SubprocessProtocol):
    """With `needs_whole_stdout`, it is stopped as soon as any of that is dropped."""

    def __init__(self, stdout: Output, stderr: Output, needs_whole_stdout: bool = False) -> None:
        self.stdout, self.stderr = stdout, stderr
        self.stop_reason: str | None = None
        self._needs_whole_stdout = needs_whole_stdout
        self._mark = os.urandom(8).hex()
        self._transport: asyncio.SubprocessTransport | None = None
        self._finished = asyncio.Event()
        self._closed = asyncio.Event()

    async def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        text: str,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> int | None:
        """Returns its exit code, or None if it was stopped. `text` is its standard input."""
        try:
            with tempfile.TemporaryFile() as stdin:  # unlike a pipe, a file need not be read
                stdin.write(text.encode())
                stdin.seek(0)
                starting = asyncio.get_running_loop().subprocess_exec(
                    lambda: self,
                    *command,
                    stdin=stdin,
                    env={**env, _MARK: self._mark},
                    cwd=cwd,
                    pass_fds=pass_fds,
                    process_group=0,
                )
                # If it were cancelled, asyncio would kill only the first process, and wait for the others.
                await uninterrupted(starting)
            await self._finished.wait()
        finally:
            code = await self._end(self._transport) if self._transport else None
        return None if self.stop_reason else code

    def stop(self, reason: str) -> None:
        if not self._finished.is_set():
            self.stop_reason = reason
            self._finished.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self.stdout if fd == 1 else self.stderr).add(data)
        if self._needs_whole_stdout and self.stdout.dropped:
            self.stop_reason = "it wrote too much"  # also if it has exited since
            self._finished.set()

    def process_exited(self) -> None:
        self._finished.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()

    async def _end(self, transport: asyncio.SubprocessTransport) -> int | None:
        """Returns the exit code, if it had ended by itself."""
        if (code := transport.get_returncode()) is None:
            self._kill_descendants(transport.get_pid())
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(transport.get_pid(), signal.SIGKILL)
        with contextlib.closing(transport), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):  # a daemon that it started may hold the pipes open
                await self._closed.wait()
        return code

    def _kill_descendants(self, pid: int) -> None:
        """Includes those that left the group: the guard adopts them, and `_MARK` identifies them."""
        targets = set()
        with contextlib.suppress(psutil.Error):
            targets.update(psutil.Process(pid).children(recursive=True))
        for orphan in psutil.Process(os.getppid()).children():
            with contextlib.suppress(psutil.Error):
                if orphan.environ().get(_MARK) == self._mark:
                    targets.update([orphan, *orphan.children(recursive=True)])
        for process in targets:
            with contextlib.suppress(psutil.Error):
                process.kill()
