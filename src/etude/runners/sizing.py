"""How many workers a pool keeps, how far it may grow, and how many deaths it puts up with."""

from dataclasses import dataclass

from etude.config import Config
from etude.runners.messages import Kind


@dataclass(frozen=True)
class PoolLimits:
    size: int
    max_size: int
    max_deaths: int  # in a row, with no job finished between them
    timeout_s: float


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
