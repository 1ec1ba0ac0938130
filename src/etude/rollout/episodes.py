"""Runs episodes: the agent, then the scorer, with retries, and decides each one's outcome."""

import asyncio
import contextlib
import logging
import shlex
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from etude.config import Config
from etude.errors import ConfigError, DataError
from etude.gateway import Gateway, Session
from etude.processes.child import Launch, start_module
from etude.processes.concurrency import run_together
from etude.processes.machine import Capacity, usable_cores
from etude.processes.services import Services
from etude.records import LLM, Episode, EpisodeSpec, PackedView, Workspace
from etude.rollout.jobs import Job, JobResult, RetryBudget
from etude.rollout.pool import WorkerPool, pool_limits
from etude.rollout.protocol import Score, WorkerSpec
from etude.rollout.rewards import apply_score, mark_unmatched_untrainable, with_posted_reward
from etude.rollout.workspace.manager import WorkspaceManager

logger = logging.getLogger(__name__)

_MAX_BLOCKERS_SHOWN = 3
_CLIENT_GAVE_UP = (
    "The agent's client gave up on a call that was waiting for the model. "
    "Raise the client's timeout, or set it to None."
)


@dataclass(eq=False)
class EpisodeStatus:
    """What a running episode is waiting for, as shown in the status line."""

    episode_id: str
    stage: str = "a service"
    session: Session | None = None
    began: float = field(default_factory=time.monotonic)

    @property
    def waiting_for(self) -> str:
        return "the model" if self.session and self.session.waiting else self.stage


def _describe_waits(running: Collection[EpisodeStatus], blockers: Sequence[str], services: str | None) -> str:
    if not running:
        return services or "no episodes running"
    counts = Counter(status.waiting_for for status in running)
    oldest = min(running, key=lambda status: status.began)
    age_s = time.monotonic() - oldest.began
    parts = [
        "episodes waiting: " + ", ".join(f"{count} for {what}" for what, count in counts.most_common()),
        *(f"{episode_id} is blocking its worker" for episode_id in blockers[:_MAX_BLOCKERS_SHOWN]),
        f"oldest is {oldest.episode_id} ({age_s:.0f} s, {oldest.waiting_for})",
    ]
    return "; ".join([*parts, services] if services else parts)


class EpisodeRunner:
    """Owns the agent's workers, the scorer's workers, the services and the workspaces."""

    def __init__(
        self,
        config: Config,
        log_dir: Path,
        launch: Launch = start_module,
        cluster: Callable[[], Capacity] | None = None,
    ) -> None:
        def pool(spec: WorkerSpec) -> WorkerPool:
            limits = pool_limits(config, spec.kind, usable_cores(), cluster)
            if workspaces := self._workspaces:
                spec = replace(spec, has_workspace=True, sandbox=workspaces.sandbox)
            return WorkerPool(spec, limits, config.base_dir, log_dir, launch)

        agent = self._settings = config.agent
        self._trains_without_rewards = not config.train.uses_rewards
        self._hidden = frozenset(config.data.hidden)
        self._workspaces = WorkspaceManager(config, shared=cluster is not None) if config.workspace else None
        needs_setup = config.workspace and (config.workspace.copy or config.workspace.setup)
        self._setups = pool(WorkerSpec("setup", "the workspace's set-up", False)) if needs_setup else None
        self._agents = pool(_agent_spec(config))
        self._scorers = pool(spec) if (spec := _scorer_spec(config)) else None
        self._services = Services(config.agent_services, config.base_dir, log_dir)
        self._pools = [pool for pool in (self._agents, self._scorers, self._setups) if pool]
        self._parts: list[WorkerPool | Services] = [*self._pools, self._services]
        self._slots = asyncio.Semaphore(agent.concurrency)
        self._running: set[EpisodeStatus] = set()
        self._starting = False

    async def start(self) -> None:
        """Returns once everything is ready, or raises the first failure. Call `stop` either way."""
        self._starting = True
        try:
            if self._workspaces:
                self._workspaces.start()
            await run_together(part.start() for part in self._parts)
        finally:
            self._starting = False

    async def stop(self) -> None:
        """A clean-up that fails is logged, not raised, so that it cannot hide why the run ended."""
        for result in await asyncio.gather(*(part.stop() for part in self._parts), return_exceptions=True):
            if result:
                logger.warning("A clean-up step failed: %r", result)
        if self._workspaces:  # last, when nothing can write to them any more
            await self._workspaces.stop()

    async def run(self, spec: EpisodeSpec, gateway: Gateway) -> Episode:
        """Runs one episode. A `failed` one has no reward yet: `reward_failures` sets it from its group."""
        async with self._slots:
            status = EpisodeStatus(spec.episode_id)
            self._running.add(status)
            try:
                return await self._run_with_retries(spec, gateway, status)
            finally:
                self._running.remove(status)

    def waiting_for(self) -> str:
        services = self._services.waiting_for()
        if self._starting:
            return services or "importing the agent"
        return _describe_waits(
            self._running, [name for pool in self._pools for name in pool.blockers()], services
        )

    async def _run_with_retries(self, spec: EpisodeSpec, gateway: Gateway, status: EpisodeStatus) -> Episode:
        retries = RetryBudget(self._settings.retries)
        attempts = 0
        while True:
            attempts += 1
            episode = Episode(spec.episode_id, spec.group_id, spec.split, spec.task, attempts=attempts)
            async with self._workspaces.open() if self._workspaces else contextlib.nullcontext() as workspace:
                result = await self._set_up(episode, workspace, status, retries.max_colocated)
                if result.status == "returned":
                    attempt = await self._run_agent(spec, gateway, workspace, status, retries.max_colocated)
                    result, needs_scorer = self._record(episode, *attempt)
                    if needs_scorer and self._scorers:
                        status.stage = "the scorer"
                        await self._score(episode, workspace, self._scorers)
                        return episode
            if episode.outcome != "unscored" or not retries.should_retry(result):
                return episode

    async def _set_up(
        self, episode: Episode, workspace: Workspace | None, status: EpisodeStatus, max_colocated: int
    ) -> JobResult:
        if not (self._workspaces and self._setups):
            return JobResult("returned")
        status.stage = "its workspace"
        try:
            plan = self._workspaces.plan(episode.task)
        except DataError as error:
            result = JobResult("raised", str(error))
        else:
            result = await self._setups.run(Job(episode.episode_id, (workspace, plan), {}, max_colocated))
        episode.error = result.error
        return result

    def _record(
        self, episode: Episode, result: JobResult, session: Session, server_error: str | None
    ) -> tuple[JobResult, bool]:
        """Fills in the episode. Returns the agent's result, and whether the outcome is up to the scorer."""
        episode.answer, episode.calls = result.answer, list(session.calls)
        mark_unmatched_untrainable(episode.calls, self._settings.agent_match)
        if not self._scorers:
            is_optional = self._trains_without_rewards and episode.split == "train"
            result = with_posted_reward(result, session.posted_reward, self._settings, is_optional)
        if server_error:
            episode.error = server_error
        elif session.abandoned and result.status in ("raised", "exited"):
            cause = (result.error or "").partition("\n")[0]
            episode.error = f"{cause}\n{_CLIENT_GAVE_UP}"
        elif result.status != "returned":
            episode.error = _explain(result, session.client_error)
            replied = any(not call.aborted for call in episode.calls)
            if replied and result.is_agent_failure:
                episode.outcome = "failed"
        elif self._scorers:
            return result, True
        else:
            apply_score(result.score or Score(problem=result.error), episode)
        return result, False

    async def _run_agent(
        self,
        spec: EpisodeSpec,
        gateway: Gateway,
        workspace: Workspace | None,
        status: EpisodeStatus,
        max_colocated: int,
    ) -> tuple[JobResult, Session, str | None]:
        """Returns the agent's result, its closed session, and any gateway or service failure."""
        status.stage = "a service"
        lease = await self._services.lease()
        try:
            session = gateway.open(spec)
            try:
                status.stage, status.session = "the agent", session
                task = {name: value for name, value in spec.task.items() if name not in self._hidden}
                options, urls = self._settings.options, dict(lease.urls)
                llm = LLM(
                    gateway.base_url, session.key, options, urls, spec.split, spec.episode_id, workspace
                )
                job = Job(
                    spec.episode_id, (task, llm), max_colocated=max_colocated, waited_s=session.waited_s
                )
                result = await self._agents.run(job)
            finally:
                status.stage, status.session = "a service", None
                session.close()
            return result, session, session.server_error or await lease.find_crash()
        finally:
            lease.release()

    async def _score(self, episode: Episode, workspace: Workspace | None, scorers: WorkerPool) -> None:
        offered = {"options": self._settings.options, "episode": PackedView(episode), "workspace": workspace}
        extras = {name: offered[name] for name in scorers.extras}
        retries = RetryBudget(self._settings.retries)
        while True:
            job = Job(episode.episode_id, (episode.task, episode.answer), extras, retries.max_colocated)
            result = await scorers.run(job)
            apply_score(result.score or Score(problem=result.error), episode)
            if episode.outcome == "scored" or not retries.should_retry(result):
                return


def _explain(result: JobResult, client_error: str | None) -> str | None:
    if not result.error or not client_error or client_error in result.error:
        return result.error
    return f"{result.error.splitlines()[0]}\nThe gateway last refused it with: {client_error}"


def _agent_spec(config: Config) -> WorkerSpec:
    agent = config.agent
    for name, path in agent.env_map.items():
        if path.startswith("input.") and (field := path.split(".")[1]) in config.data.hidden:
            raise ConfigError(
                f"agent.env_map gives {name} the field {field!r}, which data.hidden keeps from the agent. "
                "Remove it from one of them."
            )
    if agent.function:
        setting, reference = "agent.function", agent.function
    elif agent.agent_class:
        setting, reference = "agent.agent_class", agent.agent_class
    else:
        setting, reference = "agent.command", shlex.join(agent.command or ())
    return WorkerSpec(
        "agent",
        reference,
        returns_reward=agent.scorer is None,
        setting=setting,
        options=agent.options,
        command=tuple(agent.command or ()),
        env_map=agent.env_map,
        model=config.model.path,
        temperatures={"train": config.sampling.temperature, "val": config.validation.temperature},
    )


def _scorer_spec(config: Config) -> WorkerSpec | None:
    if config.agent.scorer is None:
        return None
    return WorkerSpec("scorer", config.agent.scorer, True, "agent.scorer", config.agent.options)
