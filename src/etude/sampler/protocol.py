"""What the gateway asks of a sampler: token ids in, token ids out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Protocol

from llguidance import LLParserLimits

from etude.records import FinishReason, PromptIds, PromptImage, TokenValues

# llguidance's own limits bound the work for a grammar and for each token. Its errors may quote neither.
# A row has an item for each of the gateway's 4,096 choices, or four for each of its 1,000 properties.
GRAMMAR_LIMITS = LLParserLimits(max_items_in_row=8192, verbose_errors=False)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str = field(repr=False)
    size: int


@dataclass(frozen=True)
class Grammar:
    lark: str  # in llguidance's variant
    vocabulary: Vocabulary | None  # None once the sampler has been sent it


@dataclass(frozen=True)
class Filters:
    """Changes to the distribution that the learner does not follow, so they are never used in training."""

    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class SampleRequest:
    prompt_ids: PromptIds
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stream: bool = False  # deliver tokens as they come, not only at the end
    end_ids: tuple[int, ...] = ()  # these end the reply, as do those in the model's generation config
    affinity: str = ""  # requests with the same one go where their prefix is cached
    grammar: Grammar | None = None  # every token is drawn from those that it allows
    filters: Filters | None = None
    top_logprobs: int = 0  # how many of the likeliest tokens to report beside each sampled one
    routing_from: int = 0  # the first token whose experts are to be reported
    images: tuple[PromptImage, ...] = field(default=(), repr=False)

    @property
    def needs_logits(self) -> bool:
        """Whether each token's logits must be changed or read, beyond drawing from them."""
        return bool(self.grammar or self.filters or self.top_logprobs)


@dataclass(frozen=True)
class SampledTokens:
    """The next piece of a reply. The last has a finish reason, and holds the end token if one was sampled."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]
    finish_reason: FinishReason | None = None
    token_values: TokenValues = field(default_factory=dict)  # each goes on from the earlier pieces'
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # for each token, likeliest first
    grammar_error: str = ""  # why the reply ends here, unfinished
    image_error: str = ""  # why there is no reply


class Sampler(Protocol):
    @property
    def max_context(self) -> int:
        """Most tokens in a prompt and its reply together."""

    @property
    def vocab_size(self) -> int:
        """Rows of the model's embedding, which may outnumber the tokenizer's ids."""

    def sample(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        """Closing the generator cancels the request. Raises `RunError` if the sampler is gone."""
