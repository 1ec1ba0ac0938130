"""The messages between the run and a model process."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from etude.config import Config
from etude.config.train import TrainSettings
from etude.errors import RunError
from etude.model.image_processor import ImageProcessor
from etude.records import derive_seed
from etude.sampler.protocol import SampledTokens, SampleRequest
from etude.store.layout import WEIGHTS_FILE
from etude.trie import Delta, Trie, token_array

_PROMPT_TOKENS_KEPT = 2**24  # 64 MiB in each process
_TOKENS_FOR_A_PROMPT = 128  # the memory of its objects


class ProcessLost(RunError):
    """It died or hung, as against reporting an error, so starting it again may help."""


class ContactLost(ProcessLost):
    """A collective broke off, which is mostly the echo of another rank's failure."""


class JoinFailed(ContactLost):
    """The ranks never completed a first collective, so starting them again would not help."""


@dataclass(frozen=True)
class LoadRequest:
    path: str
    device: str
    max_context: int | None
    trainable: bool
    version: int = 0
    checkpoint: Path | None = None  # to resume from
    train: TrainSettings = field(default_factory=TrainSettings)
    lora: tuple[int, float] | None = None
    seed: int = 0
    gpu: int = 0
    ranks_on_machine: int = 1
    revision: str = "main"  # of `path`
    trust_remote_code: bool = False
    lora_targets: list[str] | None = None
    speculate: bool | str = "auto"
    teacher_path: str | None = None
    image_kwargs: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None
    on_servers: bool = False  # vLLM or SGLang does the sampling
    keep_whole: bool = False  # even so, for calls that they cannot take, if it fits

    @property
    def first_weights(self) -> str:
        """A plain checkpoint is a whole model, so resuming from it does not need `path`."""
        is_whole = self.checkpoint and (self.checkpoint / WEIGHTS_FILE).is_file()
        return str(self.checkpoint) if is_whole else self.path

    def image_processor(self) -> ImageProcessor:
        """The gateway and each model process have one, and they must agree."""
        return ImageProcessor(
            self.path, self.checkpoint, self.revision, self.trust_remote_code, self.image_kwargs
        )

    @classmethod
    def for_training(cls, config: Config, version: int = 0, checkpoint: Path | None = None) -> Self:
        model = config.model
        seed = derive_seed(config.seed, "adapter")
        return cls(
            model.path,
            model.device,
            model.max_context,
            True,
            version,
            checkpoint,
            config.train,
            model.lora,
            seed,
            revision=model.revision,
            trust_remote_code=model.trust_remote_code,
            lora_targets=model.lora_targets,
            speculate=config.sampling.speculate,
            teacher_path=config.teacher.path if config.teacher else None,
            image_kwargs=model.image_kwargs,
            quantization=model.quantization,
            on_servers=config.sampler.engine != "embedded",
        )


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds those that it learns with."""

    host: str
    port: int
    rank: int
    size: int


@dataclass
class Counters:
    """Totals since the model was loaded."""

    tokens_sampled: int = 0
    sample_s: float = 0.0
    learn_s: float = 0.0
    save_s: float = 0.0
    peak_memory_bytes: int = 0
    tokens_decoded: int = 0  # those after the first of each reply
    drafts_accepted: int = 0
    sync_s: float = 0.0  # sending weights to sampling servers


class PackedRequest(NamedTuple):
    request: SampleRequest  # with no prompt, and no URL for an image that was sent before
    prompt: Delta
    is_first: bool  # the earlier prompts are forgotten


class RequestPacker:
    """Leaves out of a prompt what earlier ones began with. A `RequestUnpacker` must get each in turn."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._prompts, self._size = Trie(token_array()), 0
        self._digests: set[str] = set()

    def pack(self, request: SampleRequest) -> PackedRequest:
        if self._size > _PROMPT_TOKENS_KEPT:
            self.forget()
        prompt = self._prompts.add(request.prompt_ids)
        self._size += len(prompt.delta.rest) + _TOKENS_FOR_A_PROMPT
        images = tuple(i._replace(url="") if i.digest in self._digests else i for i in request.images)
        self._digests.update(image.digest for image in images)
        self._size += sum(len(image.url) for image in images) // 4
        return PackedRequest(replace(request, prompt_ids=[], images=images), prompt.delta, prompt.number == 0)


class RequestUnpacker:
    _prompts: Trie[int]
    _urls: dict[str, str]

    def unpack(self, packed: PackedRequest) -> SampleRequest:
        if packed.is_first:
            self._prompts, self._urls = Trie(token_array()), {}
        images = tuple(i._replace(url=self._urls.setdefault(i.digest, i.url)) for i in packed.request.images)
        return replace(packed.request, prompt_ids=self._prompts.extend(*packed.prompt)[:], images=images)


class Command(NamedTuple):
    id: int
    method: str
    arguments: tuple[Any, ...]


class ModelMessage(NamedTuple):
    """Every message from the model process. An empty one shows that work is moving."""

    counters: Counters
    tokens: list[tuple[int, SampledTokens]]
    results: list[tuple[int, Any]]  # an exception, for a command that failed
    fatal: Exception | None = None
