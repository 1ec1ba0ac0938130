"""The processes and servers of a run: started together, watched, and all stopped whatever goes wrong."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, Self, TypeVar

from etude.config import Config
from etude.config.model import ModelSettings
from etude.config.teacher import TeacherSettings
from etude.errors import ConfigError, RunError
from etude.gateway import ChatTokenizer, EndpointBackend, Gateway, SamplerBackend
from etude.processes.concurrency import in_daemon_thread, run_together
from etude.records import Episode, EpisodeSpec
from etude.rollout.episodes import EpisodeRunner
from etude.rollout.outcomes import UnscoredWatchdog
from etude.runtime.model_process.protocol import Counters, LoadRequest
from etude.runtime.placement import Placement, choose_placement
from etude.runtime.status import Status, watch
from etude.runtime.teacher import check_local_vocabulary, check_served_vocabulary
from etude.runtime.worker_group import WorkerGroup
from etude.sampler.protocol import Sampler
from etude.sampler.remote import RemoteSampler
from etude.sampler.remote.teacher import RemoteTeacher

logger = logging.getLogger(__name__)

T = TypeVar("T")
Stop = Callable[[], Awaitable[None]]

_TOKENIZER_TIMEOUT_S = 900
_TOKEN_CACHE_STEPS = 32  # old prompts rarely return, and memory would rise for thousands of steps


class Runtime:
    workers: WorkerGroup
    sampler: Sampler
    tokenizer: ChatTokenizer
    gateway: Gateway

    def __init__(self, config: Config, log_dir: Path) -> None:
        self.config = config
        self.status = Status()
        self.remote_sampler: RemoteSampler | None = None
        self.remote_teacher: RemoteTeacher | None = None
        self._log_dir = log_dir
        self._watchdog = UnscoredWatchdog(config.agent.timeout_s)
        self._backend: SamplerBackend | None = None
        self._runner: EpisodeRunner | None = None
        self._stops: list[Stop] = []
        self._last_stops: list[Stop] = []  # what the others run on

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: Config, log_dir: Path, show: Callable[[Status], None]) -> AsyncIterator[Self]:
        runtime = cls(config, log_dir)
        watcher = asyncio.create_task(watch(runtime.status, runtime._refresh, show))
        try:
            yield runtime
        finally:
            watcher.cancel()
            gc.unfreeze()
            await asyncio.shield(runtime._stop())

    @property
    def counters(self) -> Counters:
        counters = self.workers.counters
        if remote := self.remote_sampler:
            counters.tokens_sampled, counters.sample_s = remote.tokens_sampled, remote.sample_s
            counters.sync_s = remote.sync_s
        return counters

    async def start_with_model(self, request: LoadRequest) -> None:
        """The agent is imported before the model is loaded, so a mistake in it shows at once."""
        placement = await self._place(with_model=True)
        self.workers = WorkerGroup(
            [placement.place_rank(rank) for rank in range(self.config.cluster.devices)]
        )
        self.sampler = self.workers
        self._stops.append(self.workers.stop)
        await self.workers.start(self._log_dir)
        if self.config.agent.kinds:
            await self.supervise(self._start_runner(placement))
        await self.supervise(self._load(request))
        self._backend = SamplerBackend(self.sampler, self.tokenizer)
        await self._start_gateway(self._backend, placement)

    async def start_with_endpoint(self, backend: EndpointBackend) -> None:
        self._stops.append(backend.close)
        placement = await self._place(with_model=False)
        await self._start_runner(placement)
        await self._start_gateway(backend, placement)

    def pause_sampling(self) -> None:
        """In synchronous training, calls that come during an update wait for its weights."""
        if self.remote_sampler and not self.config.train.max_staleness:
            self.remote_sampler.pause()

    async def sync_weights(self, version: int) -> None:
        """After an update. The embedded sampler has the new weights already."""
        if version % _TOKEN_CACHE_STEPS == 0:
            self.tokenizer.clear_caches()
        if self.remote_sampler:
            self.status.activity = "sending the weights to the sampler"
            await self.remote_sampler.sync_weights(version)

    async def run_episode(self, spec: EpisodeSpec) -> Episode:
        assert self._runner
        episode = await self._runner.run(spec, self.gateway)
        self.status.episodes_ended += 1
        self._watchdog.inspect(episode)
        return episode

    async def supervise(self, work: Coroutine[Any, Any, T]) -> T:
        """Ends `work` at once if a rank, the sampler or the backend fails, and reports the first cause."""

        async def end_on(failure: Awaitable[Exception]) -> Exception:
            cause = await failure
            task.cancel()
            return cause

        task = asyncio.create_task(work)
        parts = (part for part in (self.workers, self._backend, self.remote_sampler) if part)
        watchers = [asyncio.create_task(end_on(part.failure())) for part in parts]
        try:
            return await task
        except BaseException as error:
            stopping = (caller := asyncio.current_task()) and caller.cancelling()
            if stopping and isinstance(error, asyncio.CancelledError):
                raise  # it has saved, and the same signal may well have ended the sampler
            await asyncio.sleep(0)  # lets a watcher see a failure that the work met first
            if self.workers.has_failed:
                raise await watchers[0] from None
            for watcher in reversed(watchers):
                if watcher.done():
                    raise watcher.result() from None
            raise
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def _place(self, with_model: bool) -> Placement:
        placement = choose_placement(self.config, with_model)
        self._last_stops.append(placement.stop)
        self.status.activity = "finding machines"
        await placement.start()
        return placement

    async def _load(self, request: LoadRequest) -> None:
        if request.trainable and self.config.teacher:
            await self._check_teacher(self.config.teacher, request)
        # An evaluation needs no learner, and so has the devices to sample on.
        if request.trainable and self.config.sampler.engine != "embedded":
            self.sampler = self.remote_sampler = RemoteSampler(self.config, self._log_dir)
            self._stops.append(self.remote_sampler.stop)
            await self.remote_sampler.launch()
        path = str(request.checkpoint or request.path)
        self.status.activity = f"loading {path}"
        loading: list[Coroutine[Any, Any, Any]] = [
            load_tokenizer(self.config.model, request),
            self.workers.load(request),
        ]
        self.tokenizer, _ = await run_together(loading)
        info, devices = self.workers.info, self.config.cluster.devices
        where = info.device if devices == 1 else f"{info.device}, as {devices} ranks"
        logger.info("Running %s on %s (%s): %s.", path, where, info.path, info.reason)
        if info.trained:
            logger.info("Training %s.", info.trained)
            logger.info("Memory plan: %s.", info.memory_plan)
        for warning in info.warnings:
            logger.warning(warning)
        if teacher := self.remote_teacher:
            if teacher.max_context < info.max_context:
                raise ConfigError(
                    f"The teacher {teacher.name} reads {teacher.max_context} tokens, and a call may have "
                    f"{info.max_context}. Lower model.max_context, or raise its --max-model-len."
                )
            await teacher.probe(self.tokenizer.size, info.vocab_size)
        if self.remote_sampler:
            self.status.activity = f"starting {self.config.sampler.engine}"
            await self.remote_sampler.start(info, self.workers, request.version)

    async def _check_teacher(self, settings: TeacherSettings, request: LoadRequest) -> None:
        self.status.activity = "checking the teacher"
        if settings.url:
            self.remote_teacher = RemoteTeacher(settings, self.config.sampler.timeout_s)
            self._stops.append(self.remote_teacher.stop)
            await self.remote_teacher.connect()
        student = await load_tokenizer(self.config.model, request)
        if self.remote_teacher:
            await check_served_vocabulary(student, self.remote_teacher)
        elif path := settings.path:
            await in_daemon_thread(lambda: check_local_vocabulary(student, path, request.trust_remote_code))
        name = self.remote_teacher.name if self.remote_teacher else settings.path
        logger.info("The teacher is %s, with a weight of %g.", name, settings.coef)

    async def _start_runner(self, placement: Placement) -> None:
        self.status.activity = "starting the agent"
        self._runner = EpisodeRunner(
            self.config, self._log_dir, placement.launch_worker, placement.worker_capacity
        )
        self._stops.append(self._runner.stop)
        await self._runner.start()

    async def _start_gateway(self, backend: SamplerBackend | EndpointBackend, placement: Placement) -> None:
        self.gateway = Gateway(backend, self.config.agent.max_calls)
        self._stops.append(self.gateway.stop)
        await self.gateway.start(placement.host)
        gc.freeze()  # a full collection of the tasks and the imported modules would stall every call

    async def _stop(self) -> None:
        for stops in (self._stops, self._last_stops):
            for result in await asyncio.gather(*(stop() for stop in stops), return_exceptions=True):
                if isinstance(result, Exception):  # only logged: it must not bury the first cause
                    logger.debug("A clean-up step failed", exc_info=result)

    def _refresh(self) -> None:
        waits = (part.waiting_for() for part in (self.remote_sampler, self._runner) if part)
        self.status.waiting_for = next(filter(None, waits), "")
        if hasattr(self, "workers"):
            self.status.tokens_sampled = self.counters.tokens_sampled


async def load_tokenizer(model: ModelSettings, request: LoadRequest) -> ChatTokenizer:
    path = str(request.checkpoint or request.path)
    # A checkpoint that is evaluated has the template it was trained with, and another model has its own.
    template = model.read_chat_template() if request.path == model.path else None
    options = (model.chat_template_kwargs, request.revision, request.trust_remote_code, template)
    images = request.image_processor()
    try:
        async with asyncio.timeout(_TOKENIZER_TIMEOUT_S):
            return await in_daemon_thread(lambda: ChatTokenizer.load(path, *options, images))
    except TimeoutError:
        raise RunError(
            f"The tokenizer of {path} did not load in {_TOKENIZER_TIMEOUT_S} s. Check the network, or "
            "download the model and set model.path to its folder."
        ) from None
