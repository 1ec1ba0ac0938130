"""A run on a Ray cluster. The loop, the gateway and the services stay on the machine that started it."""

import asyncio
import ipaddress
import logging
import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from etude.config import Config
from etude.errors import ConfigError
from etude.processes.child import Launch, start_module
from etude.processes.machine import Capacity
from etude.runtime.placement import LOOPBACK, RankPlacement
from etude.runtime.ray.agent_nodes import AgentNodes
from etude.runtime.ray.connection import RayConnection
from etude.runtime.ray.inspection import NodeRequirements, source_digest
from etude.runtime.ray.rank_nodes import RankNodes
from etude.runtime.ray.reservation import ReservationSpec
from etude.store.layout import LOGS_DIR

logger = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 20.0


class RayPlacement:
    def __init__(self, config: Config, with_model: bool) -> None:
        assert config.cluster.address
        _require_persistent(config.run_dir)
        self._connection = RayConnection(config.cluster.address)
        env = _forwarded(config.cluster.forward_env)

        def spec_for(paths: dict[str, Path]) -> ReservationSpec:
            required = NodeRequirements(config.run_dir, config.run_dir / LOGS_DIR, paths, source_digest())
            return ReservationSpec(self._connection, required, env)

        models = {"model.path": config.model.path, "teacher.path": config.teacher and config.teacher.path}
        paths = {setting: Path(name) for setting, name in models.items() if name}
        rank_spec = spec_for(
            {key: path for key, path in paths.items() if path.is_absolute() and path.exists()}
        )
        self._rank_nodes = RankNodes(config, rank_spec) if with_model else None
        self._agent_nodes: AgentNodes | None = None
        if service := _local_service(config):
            logger.warning(
                "Agents and scorers stay on this machine, as only it reaches service %r. To spread them over "
                "the cluster, run that server yourself and give a url that every node reaches.",
                service,
            )
        else:
            self._agent_nodes = AgentNodes(config, spec_for(_agent_paths(config)))

    async def start(self) -> None:
        cwd = Path.cwd()
        await self._connection.open()
        busy = {self._connection.node_id}
        if self._rank_nodes:
            await self._rank_nodes.start()
            busy |= {client.node.id for client in self._rank_nodes.clients}
        if self._agent_nodes:
            await self._agent_nodes.start(busy)
        os.chdir(cwd)  # a node on the same disk as this one unpacks a job's --working-dir anew

    async def stop(self) -> None:
        """Releases the reservations. Any that remain after the time-out are freed on disconnecting."""
        parts = [part for part in (self._rank_nodes, self._agent_nodes) if part]
        try:
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                await asyncio.gather(*(part.stop() for part in parts))
        finally:
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                await self._connection.close()

    @property
    def host(self) -> str:
        return self._connection.host if self._agent_nodes else LOOPBACK

    @property
    def launch_worker(self) -> Launch:
        return self._agent_nodes.launch if self._agent_nodes else start_module

    @property
    def worker_capacity(self) -> Callable[[], Capacity] | None:
        return self._agent_nodes.capacity if self._agent_nodes else None

    def place_rank(self, rank: int) -> RankPlacement:
        assert self._rank_nodes
        return self._rank_nodes.place_rank(rank)


def _require_persistent(run_dir: Path) -> None:
    if "/runtime_resources/working_dir_files/" in str(run_dir):
        raise ConfigError(
            f"run_dir ({run_dir}) is inside this Ray job's copy of --working-dir, which Ray may delete. "
            "Set run_dir to an absolute path on a shared file system."
        )


def _forwarded(names: list[str]) -> dict[str, str]:
    if missing := [name for name in names if name not in os.environ]:
        raise ConfigError(f"cluster.forward_env names {missing[0]}, which is not set. Set it, or remove it.")
    return {name: os.environ[name] for name in names}


def _agent_paths(config: Config) -> dict[str, Path]:
    """The paths that agents' nodes must see. A file that is missing here too is reported by the worker."""
    paths = {"the config's folder": config.base_dir}
    for setting in ("function", "agent_class", "scorer"):
        reference: str | None = getattr(config.agent, setting)
        path = config.base_dir / Path((reference or "").rpartition(":")[0]).expanduser()
        if path.is_file():
            paths[f"the file of agent.{setting}"] = path
    return paths


def _local_service(config: Config) -> str | None:
    """Returns the name of a service that agents use and that only this machine can reach, if any."""
    for service in config.agent_services:
        if service.url is None or _is_loopback(urlsplit(service.url).hostname or ""):
            return service.name
    return None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
