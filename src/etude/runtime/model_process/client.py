"""The run's handle on one model process. Every wait ends if that process dies or stops making progress."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import Any, Self

from etude.errors import RunError
from etude.processes.channel import Channel
from etude.processes.child import Launch, Process
from etude.runtime.model_process.protocol import (
    Command,
    Counters,
    JoinFailed,
    ModelMessage,
    ProcessLost,
    RequestPacker,
)
from etude.sampler.protocol import Grammar, SampledTokens, SampleRequest

# The longest silence allowed, by the work that is owed. Joining includes imports, and loading a download.
SILENCE_LIMITS_S = {
    "join": 300.0,
    "load": 7200.0,
    "save": 3600.0,
    "write_weights": 3600.0,
    "help_gather": 3600.0,
}
USUAL_SILENCE_LIMIT_S = 900.0

_JOIN_FIX = (
    "If PCIe's ACS blocks transfers between the GPUs, NCCL_P2P_DISABLE=1 avoids them. Between machines, "
    "check the firewall and NCCL_SOCKET_IFNAME. With NCCL_DEBUG=INFO, the ranks' logs say where they stopped."
)
_ENVIRONMENT = {
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",  # the cache and activations take turns in one memory
    # glibc would hand each large tensor back to the system, and fault every page of the next one in again.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}"
        for setting in (f"mmap_threshold={2**25}", f"trim_threshold={2**32}", "hugetlb=1")
    ),
    "GOMP_SPINCOUNT": "20000",  # idle threads that spin for long take the cores that the agents need
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class ModelClient:
    def __init__(self, child: Process, channel: Channel) -> None:
        self.counters = Counters()
        self._child = child
        self._channel = channel
        self._ids = itertools.count()
        self._pending: dict[int, tuple[str, asyncio.Queue[Any]]] = {}
        self._silent_s = 0
        self._has_vocabulary = False
        self._packer = RequestPacker()
        # Is set once the process can no longer be used.
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch_silence())]

    @classmethod
    async def start(cls, launch: Launch, name: str, log: Path, more_environment: dict[str, str]) -> Self:
        """Starts the process, which imports torch while the rest of the run gets ready."""
        environment = {key: value for key, value in _ENVIRONMENT.items() if key not in os.environ}
        return cls(
            *await launch(name, "etude.runtime.model_process", log, env=environment | more_environment)
        )

    async def stop(self) -> None:
        self._fail(RunError("The run is ending."))
        for task in self._tasks:
            task.cancel()
        self._channel.close()
        await self._child.stop()

    async def sample(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        if request.grammar and self._has_vocabulary:  # which is megabytes long
            request = dataclasses.replace(request, grammar=Grammar(request.grammar.lark, None))
        self._has_vocabulary |= bool(request.grammar)
        with self._command("sample", self._packer.pack(request)) as (command_id, answers):
            finished = False
            try:
                while not finished:
                    piece: SampledTokens = await self._answer(answers)
                    finished = piece.finish_reason is not None
                    yield piece
            finally:
                if not finished:
                    self._channel.send(Command(command_id, "cancel", ()))

    def call(self, method: str, *arguments: Any) -> asyncio.Task[Any]:
        """A method of `server.ModelServer`. It is sent before this returns, so commands keep their order."""
        if method == "learn":  # most episodes are over
            self._packer.forget()
        pending = contextlib.ExitStack()
        _, answers = pending.enter_context(self._command(method, *arguments))
        task = asyncio.create_task(self._answer(answers))
        task.add_done_callback(lambda _: pending.close())
        return task

    def tell(self, method: str, *arguments: Any) -> None:
        """As `call`, with no wait for the answer and no error if the process has gone."""
        self._channel.send(Command(next(self._ids), method, arguments))

    @contextlib.contextmanager
    def _command(self, method: str, *arguments: Any) -> Iterator[tuple[int, asyncio.Queue[Any]]]:
        if self.failure.done():
            raise self.failure.result()
        if not self._pending:
            self._silent_s = 0
        command_id = next(self._ids)
        self._pending[command_id] = (method, asyncio.Queue())
        self._channel.send(Command(command_id, method, arguments))
        try:
            yield command_id, self._pending[command_id][1]
        finally:
            del self._pending[command_id]

    @staticmethod
    async def _answer(answers: asyncio.Queue[Any]) -> Any:
        answer = await answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _listen(self) -> None:
        try:
            while True:
                update: ModelMessage = await self._channel.receive()
                if update.fatal:
                    self._fail(type(update.fatal)(f"{update.fatal}\nThe model's log: {self._child.log}"))
                    return
                self._silent_s = 0
                self.counters = update.counters
                for command_id, answer in (*update.tokens, *update.results):
                    if command_id in self._pending:
                        self._pending[command_id][1].put_nowait(answer)
        except EOFError:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(5):
                    await self._child.wait()
            self._fail(ProcessLost(self._child.describe_exit()))

    async def _watch_silence(self) -> None:
        """It counts its own ticks, so that time spent suspended is not silence."""
        while True:
            await asyncio.sleep(1)
            methods = {method for method, _ in self._pending.values()}
            silent_s = self._silent_s = self._silent_s + 1
            if methods and silent_s > max(
                SILENCE_LIMITS_S.get(method, USUAL_SILENCE_LIMIT_S) for method in methods
            ):
                work = " and ".join(sorted(methods))
                stalled = f"{self._child.name} made no progress for {silent_s:.0f} s when asked to {work}."
                log = self._child.describe_log()
                self._fail(
                    JoinFailed(f"{stalled}\n{_JOIN_FIX}{log}")
                    if "join" in methods
                    else ProcessLost(stalled + log)
                )

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
            for _, answers in self._pending.values():
                answers.put_nowait(error)
