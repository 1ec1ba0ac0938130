"""The run's side of one worker process: starts it, sends it jobs, and handles time-outs and crashes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from etude.errors import EtudeError, RunError
from etude.processes.channel import Channel
from etude.processes.child import Launch, Process, bypass_proxies
from etude.rollout.jobs import ANY_COLOCATED, Job, JobResult, JobStatus
from etude.rollout.protocol import (
    HEARTBEAT_S,
    CancelJob,
    Heartbeat,
    JobDone,
    StartJob,
    WorkerReady,
    WorkerSpec,
)
from etude.rollout.workload import Workload

logger = logging.getLogger(__name__)

MIN_START_TIMEOUT_S = 120.0
_CANCEL_GRACE_S = 1.0
_LONGEST_FREEZE_S = 10.0
_EXIT_TIMEOUT_S = 5.0
_UNREACHABLE_AFTER_S = 1.0


class Supervisor:
    """`on_change` is called whenever the worker may have gained room or retired."""

    def __init__(self, spec: WorkerSpec, log: Path, timeout_s: float, on_change: Callable[[], None]) -> None:
        self.log = log
        self.workload = Workload()
        self.ready: WorkerReady | None = None
        self.start_s = 0.0
        self.retired = False  # it gets no more work
        self.death: str | None = None  # why it died, if no single job is to blame
        self._spec = spec
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._process: tuple[Process, Channel] | None = None
        self._orphan_search: asyncio.Task[None] | None = None
        self._ticker: asyncio.TimerHandle | None = None
        self._disconnected = False
        self._may_have_orphans = False

    @property
    def capacity(self) -> int:
        return 1 if self.ready and self.ready.one_at_a_time else ANY_COLOCATED

    @property
    def is_lost(self) -> bool:
        return self._process is not None and self._process[0].is_lost

    async def start(self, launch: Launch, cwd: Path) -> WorkerReady:
        """Returns once the worker has imported the function."""
        began = time.monotonic()
        name = f"The {self._spec.kind}'s worker"
        self._process = await launch(name, "etude.rollout.worker", self.log, cwd, bypass_proxies())
        child, channel = self._process
        channel.send(self._spec)
        limit_s = max(MIN_START_TIMEOUT_S, self._timeout_s)
        try:
            async with asyncio.timeout(limit_s):
                reply: WorkerReady | EtudeError = await channel.receive()
        except TimeoutError:
            raise RunError(
                f"Importing {self._spec.reference} took more than {limit_s:g} s. Move slow work out of "
                f"the import, or raise agent.timeout_s.{child.describe_log()}"
            ) from None
        except EOFError:
            result, _, log = (await self._describe_exit(child)).partition("\n")
            raise RunError(f"{result} It was importing {self._spec.reference}.\n{log}") from None
        if isinstance(reply, EtudeError):
            raise RunError(f"{reply}\nIts log: {self.log}") if isinstance(reply, RunError) else reply
        self.ready, self.start_s = reply, time.monotonic() - began
        return reply

    async def serve(self) -> None:
        """Returns once the worker has died or been disconnected, and all its jobs have a result."""
        assert self._process
        child, channel = self._process
        with contextlib.suppress(EOFError):
            while (message := await channel.receive()) and not self._disconnected:
                self._on_message(message)
        if not self._disconnected:
            self._stop_ticking()
            self._retire()
            self._record_death(await self._describe_exit(child), child.exit_code)

    async def stop(self) -> None:
        self._disconnect()
        if self._process:
            await self._process[0].stop()

    def has_room_for(self, job: Job) -> bool:
        if not self.ready or self.retired or self.workload.is_stalled:
            return False
        return len(self.workload.jobs) < min(self.capacity, self.workload.max_colocated, job.max_colocated)

    def assign(self, job: Job) -> None:
        self.workload.add(job)
        self._send(StartJob(job.id, job.episode_id, job.args, job.kwargs))
        self._keep_ticking()

    def cancel(self, job: Job, timed_out: bool = False) -> None:
        if job.id in self.workload.jobs:
            self._send(CancelJob(job.id, timed_out))

    def _send(self, message: StartJob | CancelJob) -> None:
        assert self._process
        self._process[1].send(message)

    def _on_message(self, message: JobDone | Heartbeat) -> None:
        if isinstance(message, Heartbeat):
            self.workload.record_heartbeat(message)
        else:
            status: JobStatus = "raised" if message.error else "returned"
            if message.error and self.workload.was_unreachable(message.job_id):
                status = "killed"  # that may be why it raised, so the policy does not pay
            job = self.workload.remove(message.job_id, message.run_s)
            self._may_have_orphans |= not job.is_awaited
            self.retired |= message.left_tasks
            job.finish(JobResult(status, message.error, message.answer, message.score))
        self._on_change()

    def _keep_ticking(self) -> None:
        if self._ticker is None and not self._disconnected:
            self._ticker = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._tick)

    def _stop_ticking(self) -> None:
        if self._ticker:
            self._ticker.cancel()

    def _tick(self) -> None:
        self._ticker = None
        assert self._process
        child = self._process[0]
        if self._may_have_orphans and not self.retired:
            self._may_have_orphans = False
            self._orphan_search = asyncio.create_task(self._retire_if_orphans(child))
        if self.workload.jobs:
            if child.unresponsive_s > _UNREACHABLE_AFTER_S:
                self.workload.tick_unreachable()
            else:
                self.workload.tick()
                self._time_out_overdue_jobs(child.unresponsive_s)
                self._retire_if_stuck()
            self._keep_ticking()
        if self.retired and not any(job.is_awaited for job in self.workload.jobs.values()):
            self._disconnect()

    def _time_out_overdue_jobs(self, unresponsive_s: float) -> None:
        """Leaves out the time since the machine last answered, in which a job may have finished."""
        for job in self.workload.jobs.values():
            if job.is_awaited and job.charged_s - unresponsive_s >= self._timeout_s:
                blocking = job is self.workload.blocker
                error = f"The {self._spec.kind} ran out of time (agent.timeout_s is {self._timeout_s:g})"
                error += " while blocking its worker." if blocking else "."
                job.finish(JobResult("timed_out", error, colocated=1 if blocking else ANY_COLOCATED))
                self.cancel(job, timed_out=True)

    def _retire_if_stuck(self) -> None:
        for job in self.workload.jobs.values():
            if job.abandoned_s > _CANCEL_GRACE_S:
                if not self.retired:
                    logger.info(
                        "Episode %s will not end; replacing its %s worker", job.episode_id, self._spec.kind
                    )
                    self._retire()
                if job is self.workload.blocker:
                    self._finish_all("evicted")
        if self.workload.frozen_s > min(_LONGEST_FREEZE_S, max(self._timeout_s, _CANCEL_GRACE_S)):
            self.death = f"The {self._spec.kind}'s worker stopped answering.\nIts log: {self.log}"
            self._finish_all("suspected")
            self._retire()

    async def _retire_if_orphans(self, child: Process) -> None:
        """A cancelled job's subprocesses cannot be told from others, so the whole worker is replaced."""
        if await child.has_descendants() and not self.retired:
            logger.info("Replacing one %s worker to end a cancelled job's processes", self._spec.kind)
            self._retire()
            self._keep_ticking()

    def _record_death(self, description: str, exit_code: int | None) -> None:
        error = f"{description.splitlines()[0]}\nIts log: {self.log}"
        alone = len(self.workload.jobs) == 1
        if self.is_lost:
            # This costs no retry unless the job was isolated, as it may be what crashes its machines.
            self._finish_all("killed" if self.workload.max_colocated == 1 else "evicted", error)
        elif alone and exit_code is not None and exit_code >= 0:
            self._finish_all("exited", error)
        else:
            self.death = description
            self._finish_all("killed" if alone else "suspected", error)

    def _finish_all(self, status: JobStatus, error: str | None = None) -> None:
        for job in self.workload.jobs.values():
            job.finish(JobResult(status, error, colocated=len(self.workload.jobs)))

    def _retire(self) -> None:
        self.retired = True
        self._on_change()

    def _disconnect(self) -> None:
        self.retired = self._disconnected = True
        self._stop_ticking()
        if self._process:
            self._process[1].close()

    @staticmethod
    async def _describe_exit(child: Process) -> str:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_TIMEOUT_S):
                await child.wait()
        return child.describe_exit()
