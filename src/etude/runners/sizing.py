"""How many workers a pool keeps, how far it may grow, and how many deaths it puts up with."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from etude.config import Config
from etude.runners.messages import Kind

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class PoolLimits:
    size: int
    max_size: int
    max_deaths: int  # in a row, with no job finished between them
    timeout_s: float


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no container, or its quota is "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit - int(usage.get("anon", 0)))
    return available


def pool_limits(config: Config, kind: Kind, cores: int) -> PoolLimits:
    agent = config.agent
    if agent.workers is not None:
        size = max_size = agent.workers
    elif kind == "agent":
        size = min(max(1, cores * 3 // 4), 32, agent.concurrency)
        max_size = size + max(size, 4)
    else:
        size = min(max(1, cores // 4), 8, agent.concurrency)
        max_size = min(32 * cores, 128)
    # Room to lose every worker at once, and to single out each try of two groups that always crash.
    max_deaths = size + 8 + 2 * config.train.group_size * (agent.retries + 2)
    return PoolLimits(size, max_size, max_deaths, agent.timeout_s)
