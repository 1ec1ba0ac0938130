"""Starts the sampler's servers, updates their weights together, and routes requests among them."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path

from etude.config import Config
from etude.config.services import ServiceSettings
from etude.errors import ConfigError, RunError
from etude.processes.concurrency import run_together
from etude.processes.services.instance import without_credentials
from etude.processes.services.replica import Replica
from etude.sampler.remote.api import EngineApi
from etude.sampler.remote.http_client import (
    EngineHttpClient,
    Misconfigured,
    RemoteError,
    open_session,
    root_url,
)
from etude.sampler.remote.probe import LogprobProbe
from etude.sampler.remote.server import SamplerServer
from etude.sampler.remote.sglang import Sglang
from etude.sampler.remote.vllm import Vllm
from etude.sampler.remote.weights import Weights

logger = logging.getLogger(__name__)

_ENGINES: dict[str, type[EngineApi]] = {"vllm": Vllm, "sglang": Sglang}
_POLL_S = 0.1
_MAX_GROUPS = 2**16


class ServerPool:
    """Keeps working as long as at least one server does."""

    def __init__(self, config: Config, log_dir: Path) -> None:
        settings = self._settings = config.sampler
        if settings.api_key_env and not os.environ.get(settings.api_key_env):
            raise ConfigError(f"sampler.api_key_env names {settings.api_key_env}, which is not set. Set it.")
        self._engine = _ENGINES[settings.engine]
        self._session = open_session(os.environ[settings.api_key_env] if settings.api_key_env else None)
        services = sampler_services(config, self._engine, log_dir)
        self._servers = [SamplerServer(service, self._connect, settings.timeout_s) for service in services]
        self._router = Router(self._servers)
        self._unpaused = asyncio.Event()
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._launches: dict[SamplerServer, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def max_prompt_tokens(self) -> int:
        return min(server.info.max_prompt_tokens for server in self._servers)

    def launch(self) -> None:
        if not self._launches:
            self._launches = {server: asyncio.create_task(server.service.start()) for server in self._servers}

    async def check_config(self, max_context: int) -> None:
        async def check_config(server: SamplerServer) -> None:
            if not self._settings.urls:  # a mistyped URL is not waited for
                await self._launches[server]
            await server.check_config(max_context)
            await self._launches[server]

        self.launch()
        await self._on_all(check_config)

    async def start(self, weights: Weights, probe: LogprobProbe) -> None:
        await self._on_all(lambda server: server.load_weights(weights))
        await self._on_all(lambda server: server.probe(probe))
        self._watchers = [asyncio.create_task(self._watch(server)) for server in self._servers]
        self._unpaused.set()

    def pause(self) -> None:
        self._raise_if_failed()
        self._unpaused.clear()

    async def update(self, weights: Weights, probe: LogprobProbe) -> None:
        await self._on_all(lambda server: server.update(weights, probe))
        if all(server.failure for server in self._servers):
            raise await self.failure()
        self._raise_if_failed()
        self._router.reset()
        self._unpaused.set()

    async def choose(self, group: str, avoid: Collection[SamplerServer]) -> SamplerServer:
        """Picks a server, waiting while weights are being updated or no server is ready."""
        while True:
            self._raise_if_failed()
            if not self._unpaused.is_set():
                await self._unpaused.wait()
            elif server := self._router.choose(group, avoid):
                return server
            else:
                await asyncio.sleep(_POLL_S)

    async def failure(self) -> Exception:
        return await asyncio.shield(self._failure)

    def waiting_for(self) -> str | None:
        waits = (server.service.waiting_for() for server in self._servers if not server.failure)
        return next(filter(None, waits), None)

    def describe(self) -> str:
        gap = max(server.gap or 0.0 for server in self._servers)
        count = "1 server" if len(self._servers) == 1 else f"{len(self._servers)} servers"
        routes = " or ".join(sorted({server.loader.route.partition(",")[0] for server in self._servers}))
        return f"{self._engine.name}, {count}: took the weights {routes}, and within {gap:.2g} of the learner"

    async def stop(self) -> None:
        self.fail(RunError("The run is ending."))
        tasks = [*self._launches.values(), *self._watchers]
        for task in tasks:
            task.cancel()
        await asyncio.gather(
            *tasks, *(server.interrupt() for server in self._servers), return_exceptions=True
        )
        await asyncio.gather(
            self._session.close(), *(server.service.server.stop() for server in self._servers)
        )

    def _connect(self, url: str) -> EngineApi:
        return self._engine(EngineHttpClient(self._session, url, self._settings.timeout_s))

    async def _on_all(self, work: Callable[[SamplerServer], Awaitable[None]]) -> None:
        """Runs `work` on every server. The first failure cancels the rest, and names its server."""

        async def named(server: SamplerServer) -> None:
            try:
                await work(server)
            except RemoteError as error:
                kind = ConfigError if isinstance(error, Misconfigured) or error.status else RunError
                raise kind(f"{server.name} {error}") from None

        await run_together(map(named, self._servers))

    async def _watch(self, server: SamplerServer) -> None:
        restarting = asyncio.create_task(server.service.supervise())
        try:
            await server.watch()
        except Exception as error:
            self.fail(error)
            return
        finally:
            restarting.cancel()
            await asyncio.wait([restarting])
        if left := sum(not other.failure for other in self._servers):
            logger.warning("%s\nThe run goes on with %d of its sampler's servers.", server.failure, left)
        else:
            self.fail(RunError(f"{server.failure}\nThe sampler has no server left."))
        await server.service.server.stop()

    def _raise_if_failed(self) -> None:
        if self._failure.done():
            raise self._failure.result()

    def fail(self, error: Exception) -> None:
        if not self._failure.done():
            self._failure.set_result(error)
            self._unpaused.set()


class Router:
    """A group starts on the least busy server and stays there, where its prefixes are cached."""

    def __init__(self, servers: Sequence[SamplerServer]) -> None:
        self._servers = servers
        self._assignments: dict[str, SamplerServer] = {}
        self._groups_assigned: Counter[SamplerServer] = Counter()

    def choose(self, group: str, avoid: Collection[SamplerServer]) -> SamplerServer | None:
        """Returns None if no server is ready, and a server in `avoid` only if no other is."""
        chosen = self._assignments.get(group)
        if chosen and chosen.is_ready and chosen not in avoid:
            return chosen
        ready = [server for server in self._servers if server.is_ready]
        if not ready:
            return None
        chosen = min(ready, key=lambda server: (server in avoid, server.load, self._groups_assigned[server]))
        self._groups_assigned[chosen] += 1
        if len(self._assignments) >= _MAX_GROUPS:
            self.reset()
        if group:
            self._assignments[group] = chosen
        return chosen

    def reset(self) -> None:
        """Lets groups move to other servers, which is free once the prefix caches are empty."""
        self._assignments.clear()
        self._groups_assigned.clear()


def sampler_services(config: Config, engine: type[EngineApi], log_dir: Path) -> list[Replica]:
    """Wraps each server as a service, so that it is started, monitored and restarted like an agent's."""
    defaults = {"ready_path": "/health", "start_timeout_s": config.sampler.timeout_s}
    replicas = []
    for url in config.sampler.urls:
        settings = ServiceSettings(name="sampler", url=root_url(url)).model_copy(update=defaults)
        replicas.append(Replica(settings, 0, config.base_dir, log_dir))
        replicas[-1].name = replicas[-1].server.name = (
            f"{engine.name} at {without_credentials(root_url(url))}"
        )
    for settings in config.services:
        if settings.name == config.sampler.service:
            _warn_if_exposed(settings)
            changes = {key: value for key, value in defaults.items() if key not in settings.model_fields_set}
            changes |= {
                "env": engine.environment | settings.env,
                "url": settings.url and root_url(settings.url),
            }
            settings = settings.model_copy(update=changes)
            replicas += [Replica(settings, n, config.base_dir, log_dir) for n in range(settings.replicas)]
    return replicas


def _warn_if_exposed(settings: ServiceSettings) -> None:
    command = " ".join(settings.command or [])
    if "vllm serve" in command and "--host" not in command:
        logger.warning(
            "Service %r will listen on every address, where anyone can replace its weights. "
            "Add --host 127.0.0.1 to its command.",
            settings.name,
        )
