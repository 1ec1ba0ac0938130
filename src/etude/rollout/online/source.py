"""A `GroupSource` fed by external agents. Each episode is a group of its own."""

import asyncio
import logging
import socket
from collections.abc import Callable

from etude.config.online import OnlineConfig
from etude.gateway import Gateway
from etude.gateway.listener import Listener
from etude.processes.concurrency import cancel_all
from etude.records import Group
from etude.rollout.online.backlog import Backlog
from etude.rollout.online.rewards import settle_rewards
from etude.rollout.online.routes import OnlineRoutes
from etude.rollout.online.sessions import SessionManager
from etude.store.checkpoints import TrainState
from etude.store.inbox import Inbox

logger = logging.getLogger(__name__)


class OnlineRollouts:
    is_online = True
    unfinished_groups: tuple[int, ...] = ()

    def __init__(
        self,
        config: OnlineConfig,
        inbox: Inbox,
        listening: socket.socket,
        admin_key: str,
        state: TrainState,
        gateway: Gateway,
        show_activity: Callable[[str], None],
    ) -> None:
        self._group_size = config.train.group_size
        self._inbox = inbox
        self._listening = listening
        self._show_activity = show_activity
        self._backlog = Backlog(inbox, state)
        self._sessions = SessionManager(config, gateway, inbox, self._backlog)
        self._listener = Listener(gateway.handle)
        self._expiry_tasks: list[asyncio.Task[None]] = []
        OnlineRoutes(self._sessions, admin_key, config.cluster.devices).add_to(gateway)

    @property
    def next_group(self) -> int:
        return self._backlog.last_taken

    async def start(self) -> None:
        # A copy, so that the port stays ours if the run restarts after losing a rank.
        await self._listener.start(self._listening.dup())
        self._expiry_tasks.append(asyncio.create_task(self._sessions.expire_idle()))
        waiting = f", with {len(self._backlog)} episodes from before" if len(self._backlog) else ""
        logger.info("Ready for agents at %s%s", self._listener.url, waiting)

    def fill(self, groups: int) -> None:
        pass

    async def take(self, groups: int) -> list[Group]:
        wanted = groups * self._group_size

        def show(ended: int) -> None:
            counts = f"{ended} of {wanted} episodes have ended, and {self._sessions.open_episodes} are open"
            self._show_activity(f"waiting for agents ({counts})")

        episodes = await self._backlog.take(wanted, show)
        settle_rewards(episodes)
        return [[episode] for episode in episodes]

    def end_step(self, has_zero_variance: Callable[[Group], bool]) -> None:
        pass

    async def release(self, saved: TrainState) -> None:
        await asyncio.to_thread(self._inbox.drop_through, saved.next_group)

    async def stop(self) -> None:
        await cancel_all(self._expiry_tasks)
        await self._listener.stop()
        dropped, waiting = self._sessions.open_episodes, len(self._backlog)
        if dropped or waiting:
            logger.info("Open episodes dropped: %d. Ended episodes that await a step: %d.", dropped, waiting)
        self._sessions.abandon_all()
