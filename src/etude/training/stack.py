"""The processes and servers of a run: started together, watched, and all stopped whatever goes wrong."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, Self, TypeVar

from etude.config import Config
from etude.engine.client import Engine
from etude.engine.messages import LoadRequest
from etude.errors import RunError
from etude.gateway import ChatTokenizer, EndpointBackend, Gateway, SamplerBackend
from etude.records import Episode, EpisodeSpec
from etude.runners.episodes import EpisodeRunner
from etude.training.health import FalseStart
from etude.training.status import Status, watch
from etude.training.tasks import gather, in_daemon_thread

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TOKENIZER_TIMEOUT_S = 900


class Stack:
    engine: Engine
    tokenizer: ChatTokenizer

    def __init__(self, config: Config, log_dir: Path) -> None:
        self.config = config
        self.status = Status()
        self._log_dir = log_dir
        self._false_start = FalseStart(config.agent.timeout_s)
        self._runner = EpisodeRunner(config, log_dir)
        self._stops: list[Callable[[], Awaitable[None]]] = [self._runner.stop]

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: Config, log_dir: Path, show: Callable[[Status], None]) -> AsyncIterator[Self]:
        stack = cls(config, log_dir)
        watcher = asyncio.create_task(watch(stack.status, stack._refresh, show))
        try:
            yield stack
        finally:
            watcher.cancel()
            gc.unfreeze()
            stopping = asyncio.gather(*(stop() for stop in stack._stops), return_exceptions=True)
            for result in await asyncio.shield(stopping):
                if isinstance(result, Exception):  # only logged: it must not bury the first cause
                    logger.debug("A clean-up step failed", exc_info=result)

    async def start_with_model(self, request: LoadRequest) -> None:
        """The agent is imported before the model is loaded, so a mistake in it shows at once."""
        self.engine = await Engine.start(self._log_dir)
        self._stops.append(self.engine.stop)
        await self.supervise(self._start_runner())
        self.status.activity = f"loading {request.path}"
        self.tokenizer, _ = await gather(self._load_tokenizer(request.path), self.engine.load(request))
        logger.info("Running %s on %s (%s)", request.path, self.engine.info.device, self.engine.info.path)
        for warning in self.engine.info.warnings:
            logger.warning(warning)
        await self._start_gateway(SamplerBackend(self.engine, self.tokenizer))

    async def start_with_endpoint(self, backend: EndpointBackend) -> None:
        self._stops.append(backend.close)
        await self._start_runner()
        await self._start_gateway(backend)

    async def run_episode(self, spec: EpisodeSpec) -> Episode:
        episode = await self._runner.run(spec, self._gateway)
        self.status.episodes_ended += 1
        self._false_start.inspect(episode)
        return episode

    async def supervise(self, work: Coroutine[Any, Any, T]) -> T:
        """Ends `work` at once if the model process fails, and reports that and not its echoes."""

        async def end_on_failure() -> None:
            failure = await self.engine.failure()
            task.cancel()
            raise failure

        task = asyncio.create_task(work)
        watcher = asyncio.create_task(end_on_failure())
        try:
            return await task
        except BaseException:
            await asyncio.sleep(0)  # lets the watcher see a failure that the work met first
            if watcher.done():
                watcher.result()
            raise
        finally:
            watcher.cancel()

    async def _load_tokenizer(self, path: str) -> ChatTokenizer:
        kwargs = self.config.model.chat_template_kwargs
        try:
            async with asyncio.timeout(_TOKENIZER_TIMEOUT_S):
                return await in_daemon_thread(lambda: ChatTokenizer.load(path, kwargs))
        except TimeoutError:
            raise RunError(
                f"The tokenizer of {path} did not load in {_TOKENIZER_TIMEOUT_S} s. Check the network, or "
                "download the model and set model.path to its folder."
            ) from None

    async def _start_runner(self) -> None:
        self.status.activity = "starting the agent"
        await self._runner.start()

    async def _start_gateway(self, backend: SamplerBackend | EndpointBackend) -> None:
        self._gateway = Gateway(backend, self.config.agent.max_calls)
        self._stops.append(self._gateway.stop)
        await self._gateway.start()
        gc.freeze()  # a full collection of the tasks and the imported modules would stall every call

    def _refresh(self) -> None:
        self.status.waiting_for = self._runner.waiting_for()
        if hasattr(self, "engine"):
            self.status.tokens_drawn = self.engine.counters.tokens_drawn
