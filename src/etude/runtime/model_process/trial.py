"""Chooses the fastest way to run a model that agrees, in a trial, with the model's own forward pass."""

import functools
import itertools
import logging
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from etude.errors import ConfigError
from etude.learner.batch import Example
from etude.learner.heads import LogprobHead
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.packing import pack_trees
from etude.learner.passes import tree_pass
from etude.learner.paths import sorted_paths
from etude.model.architecture import Architecture
from etude.model.decoder import Decoder
from etude.model.image_encoder import ImageEncoder
from etude.model.image_processor import ImageProcessor
from etude.model.policy import Model, last_logits_only
from etude.model.tracing import NoFastPath, trace
from etude.records import PromptImage
from etude.sampler.embedded.base import EmbeddedSampler
from etude.sampler.embedded.paged import PagedSampler, choose_limits
from etude.sampler.embedded.plain import PlainSampler
from etude.sampler.embedded.scheduler import SchedulerLimits
from etude.sampler.embedded.widths import NO_DRAFTS, WIDTHS
from etude.sampler.protocol import SampleRequest

logger = logging.getLogger(__name__)

NO_KERNELS = "Triton kernels cannot be used ({}). Taking PyTorch's operations, more slowly."
PLAIN_PATH = "Taking the plain path, which is correct but slower: {}."

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}
_CONTEXT = 32
_LIMITS = SchedulerLimits(pages=8, page_size=16, sequences=3, prefill_tokens=64, decode_steps=2)


@dataclass(frozen=True)
class ModelPath:
    name: str
    reason: str
    decoder: Decoder | None  # None on the plain path
    # From the end tokens and the context. A rank with only its shard has none.
    make_sampler: Callable[[Collection[int], int], EmbeddedSampler] | None
    warnings: list[str] = field(default_factory=list)

    @property
    def why_no_speculation(self) -> str:
        if self.decoder is None:
            return "the model takes the plain path"
        return (
            "a recurrent layer cannot take back a wrong guess" if self.decoder.architecture.recurrent else ""
        )


def choose_path(model: Model, try_kernels: bool, speculate: bool | str = False) -> ModelPath:
    warnings: list[str] = []
    if isinstance(architecture := try_tracing(model), str):
        return _plain_path(model, try_kernels, architecture)
    for use_kernels in [True, False] if try_kernels else [False]:
        try:
            return replace(_fast_path(model, architecture, use_kernels, speculate), warnings=warnings)
        except Exception as error:
            cause = describe_failure(error)
            warnings.append(NO_KERNELS.format(cause))
        finally:
            model.zero_grad()
    return _plain_path(model, try_kernels, f"the fast path failed its trial ({cause})")


def try_tracing(model: Model) -> Architecture | str:
    """Or why the model must take the plain path."""
    try:
        return trace(model)
    except NoFastPath as obstacle:
        return str(obstacle)
    except Exception as error:
        return f"its layers cannot run on a flat batch ({describe_failure(error)})"


def make_decoder(model: Model, architecture: Architecture, use_kernels: bool) -> Decoder:
    if not use_kernels:
        return Decoder(model, architecture)
    from etude.model.fused import kernel_decoder

    return kernel_decoder(model, architecture)


def describe_fast_path(architecture: Architecture, use_kernels: bool) -> tuple[str, str]:
    """Its name, and the reason for taking it."""
    name = "fast path" + (", Triton kernels" if use_kernels else "")
    return name, f"its {architecture.summary()} agreed with its own forward pass"


def trial_prompts(model: Model) -> list[list[int]]:
    """One prompt twice, and a shorter one."""
    prompt = random.Random(0).choices(range(len(model.get_input_embeddings().weight)), k=18)
    return [prompt, prompt, prompt[5:]]


def add_image_encoder(decoder: Decoder | None, processor: ImageProcessor) -> None:
    """Its trial waits for the first image, since most runs of a model with a vision tower have none."""
    if decoder:
        decoder.image_encoder = ImageEncoder(decoder.model, processor, functools.partial(_try_image, decoder))


def _try_image(decoder: Decoder, image: PromptImage, inputs: Any) -> None:
    """Scores the text that follows an image."""
    model, ids = decoder.model, inputs["input_ids"][0].tolist()
    example = Example(ids[: image.stop + 1], ids[image.stop + 1 :], images=(image,))
    count = len(example.completion_ids)
    logits = model(**inputs, use_cache=False, **last_logits_only(model, count + 1)).logits[0, -count - 1 : -1]
    expected = logits.float().log_softmax(1)[range(count), example.completion_ids]
    (tree,) = pack_trees(sorted_paths([example]), len(ids))
    tree_pass(
        decoder,
        MicroBatchLimits(),
        tree,
        LogprobHead(),
        lambda _, read: require_close(read[:, 0], expected, model.dtype),
    )


def _fast_path(
    model: Model, architecture: Architecture, use_kernels: bool, speculate: bool | str
) -> ModelPath:
    """Samples a few tokens and scores them. This also compiles every kernel, so none can fail later."""
    decoder = make_decoder(model, architecture, use_kernels)
    sampler = PagedSampler(
        decoder, (), _CONTEXT, replace(_LIMITS, state_slots=6 * bool(architecture.recurrent))
    )
    examples = _sample(model, sampler)
    expected = _own_logprobs(model, examples)

    def compare(indices: torch.Tensor, read: torch.Tensor) -> torch.Tensor | None:
        require_close(read[:, 0].detach(), expected[indices], model.dtype)
        return read[:, 0].sum() if read.requires_grad else None

    if any(parameter.requires_grad for parameter in model.parameters()):
        (tree,) = pack_trees(sorted_paths(examples), 4 * _CONTEXT)
        with torch.set_grad_enabled(use_kernels):
            if (
                loss := tree_pass(decoder, MicroBatchLimits(), tree, LogprobHead(), compare, True)
            ) is not None:
                loss.backward()
    name, reason = describe_fast_path(architecture, use_kernels)
    if use_kernels and not sampler.uses_graphs:
        reason += ", but wait for the host, so they run without CUDA graphs"
    if architecture.experts:
        reason += f"; the sampler's routing {'is' if architecture.replays_routing else 'cannot be'} replayed"

    def make_sampler(end_ids: Collection[int], context: int) -> EmbeddedSampler:
        widths = NO_DRAFTS if architecture.recurrent else WIDTHS[speculate]
        return PagedSampler(decoder, end_ids, context, choose_limits(decoder, context), widths)

    return ModelPath(name, reason, decoder, make_sampler)


def _plain_path(model: Model, try_kernels: bool, reason: str) -> ModelPath:
    options = itertools.product([True, False], [True, False], [True, False] if try_kernels else [False])
    for use_cache, can_pad, use_kernels in options:
        make_sampler = functools.partial(
            PlainSampler, model, can_pad=can_pad, use_cache=use_cache, use_kernels=use_kernels
        )
        try:
            if can_pad:
                _require_padding_ignored(model)
            _sample(model, make_sampler((), _CONTEXT))
        except Exception as error:
            cause = describe_failure(error)
        else:
            warning = PLAIN_PATH.format(reason)
            if not can_pad:
                warning += " It cannot be padded, so only prompts of one length are sampled together."
            if not use_cache:
                warning += " Its cache fails on a batch, so the whole text is read again for each token."
            return ModelPath("plain path", reason, None, make_sampler, [warning])
    raise ConfigError(
        f"This model cannot be sampled a token at a time ({cause}). "
        "Set model.path to a causal language model."
    )


@torch.no_grad()
def _require_padding_ignored(model: Model) -> None:
    """Whatever the masked tokens are, the logits must not move. Rounding cannot hide a slight effect here."""
    ids = torch.tensor([[1, 2, 3, 7, 8], [4, 5, 6, 7, 8]], device=model.device)
    mask = ids.new_tensor([[0, 0, 0, 1, 1]] * 2)
    first, second = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, -1].float()
    if not (first - second).norm() <= 1e-4 * first.norm():
        raise ArithmeticError("masked tokens change the logits")


def _sample(model: Model, sampler: EmbeddedSampler) -> list[Example]:
    """Two replies to one prompt and one to a shorter prompt, checked against the model's own forward pass."""
    prompts, examples = trial_prompts(model), []
    for index, ids in enumerate(prompts):
        sampler.add(index, SampleRequest(ids, max_tokens=3, temperature=1.0, seed=100 * index))
    while sampler.busy:
        for index, reply in sampler.step():
            examples.append(
                Example(prompts[index], reply.ids, logprobs=reply.logprobs, token_values=reply.token_values)
            )
    expected = _own_logprobs(model, examples)
    require_close(
        expected.new_tensor([value for example in examples for value in example.logprobs]),
        expected,
        model.dtype,
    )
    return examples


@torch.no_grad()
def _own_logprobs(model: Model, examples: list[Example]) -> torch.Tensor:
    def of_reply(prompt: list[int], reply: list[int]) -> torch.Tensor:
        logits = model(
            input_ids=torch.tensor([prompt + reply[:-1]], device=model.device), use_cache=False
        ).logits
        logprobs: torch.Tensor = logits[0, -len(reply) :].float().log_softmax(1)
        return logprobs[range(len(reply)), reply]

    return torch.cat([of_reply(example.prompt_ids[:], example.completion_ids) for example in examples])


def require_close(logprobs: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    if not (gap := float((logprobs - expected).abs().mean())) <= _TOLERANCE[dtype]:
        raise ArithmeticError(f"log-probabilities are off by {gap:.3g}")


def describe_failure(error: Exception) -> str:
    logger.error("A way of running the model failed its trial", exc_info=error)
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
