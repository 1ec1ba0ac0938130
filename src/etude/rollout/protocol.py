"""The messages between the run and a worker. They never carry the user's own types back to the run."""

from dataclasses import dataclass, field
from typing import Any, Literal

from etude.rollout.workspace.sandbox import Sandbox

HEARTBEAT_S = 0.2

WorkerKind = Literal["agent", "scorer", "setup"]


@dataclass(frozen=True)
class WorkerSpec:
    """The first message: what to load. The worker answers with `WorkerReady` or an `EtudeError`."""

    kind: WorkerKind
    reference: str
    returns_reward: bool
    setting: str = "agent.function"  # the one that gave the reference
    options: dict[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    env_map: dict[str, str] = field(default_factory=dict)
    has_workspace: bool = False
    sandbox: Sandbox | None = None
    # For an agent whose framework expects to be told them:
    model: str = ""
    temperatures: dict[str, float] = field(default_factory=dict)  # by split


@dataclass(frozen=True)
class WorkerReady:
    one_at_a_time: bool
    extras: tuple[str, ...]  # the optional parameters that the function declares
    memory_bytes: int


@dataclass(frozen=True)
class StartJob:
    job_id: int
    episode_id: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class CancelJob:
    job_id: int
    timed_out: bool


@dataclass(frozen=True)
class Score:
    """A reward, or why there is none."""

    reward: float | None = None
    problem: str | None = None
    others: dict[str, float] = field(default_factory=dict)
    call_rewards: dict[str, float] = field(default_factory=dict)  # by completion id
    role_rewards: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class JobDone:
    """The worker sends one for every job, even a cancelled one."""

    job_id: int
    answer: Any = None
    score: Score | None = None  # if set with an error, the policy is not to blame
    error: str | None = None
    left_tasks: bool = False  # it left tasks, now cancelled, that later jobs may have needed
    run_s: float = 0.0  # time in the function, if it is not async


@dataclass(frozen=True)
class Heartbeat:
    """Sent every `HEARTBEAT_S` by a worker that has jobs."""

    computing: bool = False  # it is using a core, not waiting
    blocked: bool = False  # its event loop has not run since the last heartbeat
    blocker: int | None = None  # the job whose task holds the loop, if that is known
