"""What a run is doing right now, for the display and for reporting a stall."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from etude.processes.clock import running_time

logger = logging.getLogger(__name__)

FIRST_STALL_NOTICE_S = 30.0
_TICK_S = 0.5


@dataclass
class Status:
    activity: str = "starting"
    step: int = 0
    steps: int = 0
    reward_mean: float | None = None
    seconds_left: float | None = None
    episodes_ended: int = 0
    tokens_sampled: int = 0
    tokens_per_s: float = 0.0
    waiting_for: str = ""
    idle_s: float = 0.0  # since anything last moved
    has_started: bool = False  # the model is loaded, and the agent is ready


async def watch(status: Status, refresh: Callable[[], None], show: Callable[[Status], None]) -> None:
    """Keeps `status` fresh. When nothing moves, says what is awaited, less and less often."""
    recent: deque[tuple[float, int]] = deque(maxlen=20)
    moved_at, notice_after, seen = running_time(), FIRST_STALL_NOTICE_S, None
    while True:
        refresh()
        now = running_time()
        recent.append((now, status.tokens_sampled))
        status.tokens_per_s = (status.tokens_sampled - recent[0][1]) / max(now - recent[0][0], _TICK_S)
        if seen != (state := (status.activity, status.step, status.episodes_ended, status.tokens_sampled)):
            moved_at, notice_after, seen = now, FIRST_STALL_NOTICE_S, state
        elif now - moved_at > notice_after:
            detail = f": {status.waiting_for}" if status.waiting_for else ""
            logger.info("Still %s after %.0f s%s", status.activity, now - moved_at, detail)
            notice_after *= 2
        status.idle_s = now - moved_at
        show(status)
        await asyncio.sleep(_TICK_S)
