"""The nouns that Etude's parts hand to each other."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from etude.trie import SharedSequence

Task = dict[str, Any]
Message = dict[str, Any]
PromptIds = list[int] | SharedSequence[int]
Command = str | Sequence[str | Path]
Split = Literal["train", "val"]
Outcome = Literal["scored", "failed", "unscored"]
FinishReason = Literal["stop", "length"]
Stage = Literal["untrained", "warm_start", "rl"]
# Named values that go from the sampler to the learner with a call, packed token after token.
# Each is bytes, but a call's routing is a `SharedSequence` of them.
TokenValues = dict[str, Any]
ROUTING = "routing"  # the experts that each token took, from the prompt's first token on
MASKS = "masks"  # the tokens that a grammar allowed in place of each sampled one
TEACHER_LOGPROBS = "teacher_logprobs"  # as float32, from a teacher's server


@dataclass(frozen=True)
class CommandResult:
    """How a command in a workspace ended. `exit_code` is as a shell gives it, and 124 after a time-out."""

    stdout: str
    stderr: str
    exit_code: int


class Workspace(Protocol):
    """One attempt's folder. A command is a line for `sh -c`, or a list of arguments, and starts in `path`."""

    @property
    def path(self) -> Path: ...

    def run(self, command: Command, timeout_s: float | None = None) -> CommandResult: ...

    async def run_async(self, command: Command, timeout_s: float | None = None) -> CommandResult: ...


@dataclass(frozen=True)
class LLM:
    """What an agent is given for one attempt at one task."""

    base_url: str
    api_key: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict)
    services: dict[str, str] = field(default_factory=dict)
    split: Split = "train"
    episode_id: str = ""
    workspace: Workspace | None = None  # if the config has [workspace]


@dataclass(frozen=True)
class EpisodeSpec:
    """An episode to run. Its seed decides every token that its calls sample."""

    episode_id: str
    group_id: str
    split: Split
    task: Task
    seed: int
    temperature: float
    max_tokens: int


class PromptImage(NamedTuple):
    """An image, and where it stands in a prompt: from its first image token to its last."""

    digest: str
    url: str
    start: int
    stop: int


@dataclass
class Call:
    """One model request and its reply. The token fields are empty for an outside endpoint.

    An episode's calls hold what they repeat only once, so `messages` and `prompt_ids` are `SharedSequence`s.
    """

    id: str
    role: str
    messages: Sequence[Message]
    reply: str
    finish_reason: FinishReason
    temperature: float
    max_tokens: int
    prompt_ids: PromptIds = field(default_factory=list)
    completion_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # the weights that sampled each token
    # The tools that were offered, and the calls parsed from the reply, in OpenAI's chat form.
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning: str = ""
    content: str | None = None  # the text that the agent was given, if that is not the whole reply
    instruction: str = ""  # what the gateway adds to the system message, for a schema
    prefilled: bool = False  # the reply continues the last message
    aborted: bool = False  # its stream was cut, so the agent never had the whole reply
    trainable: bool = True  # false if it was aborted, or the agent's settings leave it out
    # The calls that answer one request share a turn.
    turn: int | None = None  # None in formats 1 and 2, where each call was a turn
    choice: int = 0
    reward: float = 0.0  # its own, on top of the episode's
    advantage: float | None = None  # None if it was not trained
    teacher_log_ratios: list[float] = field(
        default_factory=list
    )  # each token's log p_student - log p_teacher
    images: tuple[PromptImage, ...] = field(default=(), repr=False)
    token_values: TokenValues = field(default_factory=dict, repr=False, compare=False)  # not in the run's log


@dataclass
class Episode:
    """One run of the agent on one task."""

    episode_id: str
    group_id: str
    split: Split
    task: Task
    step: int = 0
    stage: Stage = "rl"
    answer: Any = None
    outcome: Outcome = "unscored"
    reward: float | None = None
    advantage: float | None = None
    scores: dict[str, float] = field(default_factory=dict)  # the scorer's other numbers
    role_rewards: dict[str, float] = field(default_factory=dict)
    dropped: str | None = None  # why it was not trained although it has a reward
    error: str | None = None  # why it failed or is unscored
    attempts: int = 1
    calls: list[Call] = field(default_factory=list)
    # Online, `reward` is the sum of all that were sent, the calls' own included.
    final_reward: float | None = None  # the part that is no call's; None if that is all of it
    rewarded_by_call: bool = False  # an earlier turn, or one choice of several, was sent a reward


Group = list[Episode]


@dataclass(frozen=True)
class Evaluation:
    """Results on validation tasks. A failed episode counts as wrong; an unscored one is left out."""

    stage: Stage
    step: int
    reward_mean: float
    episodes_scored: int
    episodes_failed: int
    episodes_unscored: int
    scores: dict[str, float]


@dataclass(frozen=True)
class TrainResult:
    """A finished run: its folder, its last step and its validations, oldest first."""

    run_dir: Path
    step: int
    validations: list[Evaluation]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on nothing but its parts, so a resumed run samples the same ones."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


@dataclass(frozen=True)
class CallView:
    """One model request and its reply. `id` is the completion id that the agent saw."""

    id: str
    role: str
    messages: list[Message]
    reply: str
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's chat form
    reasoning: str = ""


@dataclass(frozen=True)
class EpisodeView:
    """Given to a scorer that declares the parameter `episode`. Its calls are in the order recorded."""

    id: str
    split: Split
    calls: list[CallView]


@dataclass(frozen=True)
class PackedView:
    """Is pickled with each message once, and unpickled as the episode's `EpisodeView`."""

    episode: Episode

    def __reduce__(self) -> tuple[Any, ...]:
        calls = [
            (call.id, call.role, call.messages, call.reply, call.tool_calls, call.reasoning)
            for call in self.episode.calls
        ]
        return _unpack_view, (self.episode.episode_id, self.episode.split, calls)


def _unpack_view(episode_id: str, split: Split, calls: list[tuple[Any, ...]]) -> EpisodeView:
    """A scorer may change one call's messages, and no other call's must change with them."""
    views = [CallView(id, role, _copy(list(messages)), *reply) for id, role, messages, *reply in calls]
    return EpisodeView(episode_id, split, views)


def _copy(value: Any) -> Any:
    """Several times as fast as `deepcopy`. Like that, it copies no text."""
    if isinstance(value, dict):
        return {key: item if isinstance(item, str) else _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class ModelInfo:
    device: str
    path: str  # how it runs, in words
    max_context: int
    vocab_size: int
    checkpoint_bytes: int
    warnings: list[str]
    end_ids: tuple[int, ...] = ()  # from the generation config
    reason: str = ""  # why it takes that path
    trained: str = ""  # which of its weights are trained
    why_no_speculation: str = ""
    memory_plan: str = ""  # in words
    has_only_shards: bool = False  # so nothing can be sampled beside the learner
