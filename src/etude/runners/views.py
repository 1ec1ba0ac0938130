"""What a scorer is shown of an episode."""

from dataclasses import dataclass

from etude.records import Message, Split


@dataclass(frozen=True)
class CallView:
    """One model request and its reply. `id` is the completion id that the agent saw."""

    id: str
    role: str
    messages: list[Message]
    reply: str


@dataclass(frozen=True)
class EpisodeView:
    """Given to a scorer that declares the parameter `episode`. Its calls are in the order recorded."""

    id: str
    split: Split
    calls: list[CallView]
