"""The episodes that external agents have open: admission, rewards, ending and expiry when idle."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence

from etude.config.online import OnlineConfig
from etude.errors import RunError
from etude.gateway import Gateway, Session
from etude.gateway.errors import ApiError, ClientError
from etude.gateway.session import new_key
from etude.processes.clock import running_time
from etude.processes.concurrency import uninterrupted
from etude.records import Episode, EpisodeSpec, derive_seed
from etude.rollout.online.backlog import Backlog
from etude.rollout.online.rewards import SentRewards
from etude.rollout.rewards import mark_unmatched_untrainable
from etude.store.inbox import KEYS_REMEMBERED, Inbox

_NO_REWARD = "It was ended with no reward. Send one to /rl/set_reward before /rl/end_session."
_REFRESH_WAIT_S = 120
_SWEEPS_PER_TIMEOUT = 20


class OpenEpisode:
    def __init__(self, session: Session, ends_with_reward: bool) -> None:
        self.session = session
        self.ends_with_reward = ends_with_reward
        self._rewards = SentRewards()
        self._waited_s = 0.0
        self._active_at = running_time()

    def idle_s(self) -> float:
        """Seconds since its last model call or reward. Calls are only noticed here, so poll it often."""
        waited_s = self.session.waited_s()
        if waited_s != self._waited_s:
            self._waited_s, self._active_at = waited_s, running_time()
        return running_time() - self._active_at

    def set_reward(self, reward: float, call_id: str | None) -> None:
        self._rewards.set(reward, call_id, self.session.replies)
        self._active_at = running_time()

    def close(self, error: str | None = None, needs_reward: bool = True) -> Episode:
        """Returns the finished episode. With an `error`, it is unscored whatever its rewards."""
        session, spec = self.session, self.session.spec
        session.close()
        episode = Episode(spec.episode_id, spec.group_id, spec.split, spec.task, calls=list(session.calls))
        episode.answer = session.replies[-1].reply if session.replies else None
        has_reward = bool(self._rewards) or session.posted_reward is not None
        episode.error = (
            session.server_error or error or (_NO_REWARD if needs_reward and not has_reward else None)
        )
        if not episode.error and episode.calls:
            self._rewards.apply(episode, session.replies, session.posted_reward or 0.0)
        return episode


class SessionManager:
    def __init__(self, config: OnlineConfig, gateway: Gateway, inbox: Inbox, backlog: Backlog) -> None:
        self._config = config
        self._gateway = gateway
        self._inbox = inbox
        self._backlog = backlog
        self._backlog_limit = (1 + config.train.max_staleness) * config.train.episodes_per_step
        self._open: dict[str, OpenEpisode] = {}
        self._opening: set[str] = set()  # keys that hold a slot until their episode is open
        self._expired: deque[str] = deque(maxlen=KEYS_REMEMBERED)
        self._ended_by_reward: dict[str, int] = {}  # the number of replies, by key

    @property
    def open_episodes(self) -> int:
        return len(self._open)

    def find(self, keys: Sequence[str]) -> OpenEpisode:
        for key in keys:
            if episode := self._open.get(key):
                return episode
        raise self.refuse(keys)

    def refuse(self, keys: Sequence[str]) -> ApiError:
        again = "Open an episode with POST /rl/start_session, and use its api_key."
        if any(key in self._expired for key in keys):
            idle = f"This episode expired after {self._config.agent.timeout_s:g} idle seconds."
            return ClientError(f"{idle} {again}", code="episode_expired", status=410)
        problem = "The API key is missing, wrong, or belongs to an episode that has ended."
        if any(key in self._ended_by_reward for key in keys):
            problem = "This episode was opened under /v2 or with group_size, so its first reward ended it."
        return ClientError(f"{problem} {again}", code="invalid_api_key", status=401)

    async def start(
        self, task_id: str, wanted_key: str | None, count: int = 1, ends_with_reward: bool = False
    ) -> list[OpenEpisode]:
        """Opens all `count` episodes, or none.

        The first reuses a key that was issued before, after ending that key's open episode.
        """
        if count > (limit := self._config.agent.concurrency):
            raise ClientError(
                f"group_size: only {limit} episodes may be open. Lower it, or raise agent.concurrency.",
                status=422,
            )
        first = wanted_key if wanted_key and await self._was_issued(wanted_key) else new_key()
        if first in self._opening:
            raise _busy("Another request is opening an episode with this key")
        keys = [first, *(new_key() for _ in range(count - 1))]
        if new := [key for key in keys if key not in self._open]:
            self._require_free_slots(len(new))
            self._require_short_backlog()
        self._opening.update(keys)
        try:
            if first in self._open:
                await self._end_and_wait_for_room(self._open[first])
            with self._backlog.catching_disk_errors():
                ids = [await asyncio.to_thread(self._inbox.register, task_id, key) for key in keys]
            for episode_id, key in zip(ids, keys, strict=True):
                session = self._gateway.open(self._spec(episode_id, ids[0], task_id), key)
                self._open[key] = OpenEpisode(session, ends_with_reward)
        finally:
            self._opening.difference_update(keys)
            self._backlog.notify()
        if first in self._expired:
            self._expired.remove(first)
        self._ended_by_reward.pop(first, None)
        return [self._open[key] for key in keys]

    async def reward(self, episode: OpenEpisode, reward: float, call_id: str | None) -> None:
        episode.set_reward(reward, call_id)
        if episode.ends_with_reward:
            await self.end(episode)
            self._ended_by_reward[episode.session.key] = len(episode.session.replies)
            if len(self._ended_by_reward) > KEYS_REMEMBERED:
                del self._ended_by_reward[next(iter(self._ended_by_reward))]

    async def end_by_key(self, keys: Sequence[str]) -> int:
        """Returns its number of replies. Ending one that its reward has ended is no error."""
        for key in keys:
            if key in self._ended_by_reward and key not in self._open:
                return self._ended_by_reward.pop(key)
        episode = self.find(keys)
        await self.end(episode)
        return len(episode.session.replies)

    async def end(self, episode: OpenEpisode) -> None:
        """Once this returns, the episode survives a crash. One with no calls is dropped."""
        await uninterrupted(self._store([self._close(episode)]))

    async def expire_idle(self) -> None:
        """Runs until it is cancelled."""
        timeout_s = self._config.agent.timeout_s
        error = f"It expired after {timeout_s:g} idle seconds. End it sooner, or raise agent.timeout_s."
        while True:
            await asyncio.sleep(min(timeout_s / _SWEEPS_PER_TIMEOUT, 10))
            idle = [episode for episode in self._open.values() if episode.idle_s() > timeout_s]
            self._expired.extend(episode.session.key for episode in idle)
            with contextlib.suppress(RunError):  # the backlog reports it
                await uninterrupted(self._store([self._close(episode, error) for episode in idle]))

    def abandon_all(self) -> None:
        for episode in list(self._open.values()):
            self._close(episode)

    async def _was_issued(self, key: str) -> bool:
        with self._backlog.catching_disk_errors():
            return key in self._open or await asyncio.to_thread(self._inbox.knows, key)

    async def _end_and_wait_for_room(self, episode: OpenEpisode) -> None:
        """An agent that reuses its key waits for room in the backlog, where a new one would get 429."""
        await self.end(episode)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_WAIT_S):
                await self._backlog.wait_until(lambda: len(self._backlog) < self._backlog_limit)
        self._require_short_backlog()

    def _require_free_slots(self, count: int) -> None:
        taken = len(self._open) + len(self._opening)
        if taken + count > (limit := self._config.agent.concurrency):
            raise _busy(f"{taken} episodes are open, and agent.concurrency is {limit}")

    def _require_short_backlog(self) -> None:
        """Open episodes do not count, or idle agents could keep a step from filling."""
        if (waiting := len(self._backlog)) >= self._backlog_limit:
            raise _busy(f"{waiting} episodes await training, and train.max_staleness allows no more")

    def _close(self, episode: OpenEpisode, error: str | None = None) -> Episode:
        del self._open[episode.session.key]
        self._backlog.notify()
        return episode.close(error, self._config.train.uses_rewards)

    async def _store(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            if episode.calls:
                mark_unmatched_untrainable(episode.calls, self._config.agent.agent_match)
                await self._backlog.add(episode)

    def _spec(self, episode_id: str, group_id: str, task_id: str) -> EpisodeSpec:
        sampling = self._config.sampling
        return EpisodeSpec(
            episode_id=episode_id,
            group_id=group_id,
            split="train",
            task={"task_id": task_id},
            seed=derive_seed(self._config.seed, "online", episode_id),
            temperature=sampling.temperature,
            max_tokens=sampling.max_tokens,
        )


def _busy(reason: str) -> ClientError:
    return ClientError(f"{reason}. Try again shortly.", code="overloaded", status=429)
