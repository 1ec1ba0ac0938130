"""Builds the sampler and the learner around one copy of the weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from etude.engine.messages import LoadRequest, ModelInfo
from etude.engine.paths import choose_decoder
from etude.engine.snapshot import restore_optimizer
from etude.errors import ConfigError, RunError
from etude.learner.learner import Learner
from etude.learner.optimizer import Optimizer
from etude.model.device import choose_device, compute_dtype, free_memory
from etude.model.policy import Model, Policy, load_model, place
from etude.processes.machine import available_memory
from etude.sampler.embedded.base import EmbeddedSampler
from etude.sampler.embedded.paged import PagedSampler, choose_limits
from etude.sampler.embedded.plain import PlainSampler

_CONTEXT_WHEN_UNSTATED = 32768
_GIB = 2**30


@dataclass(frozen=True)
class Parts:
    policy: Policy
    sampler: EmbeddedSampler
    learner: Learner | None
    info: ModelInfo


def load_parts(request: LoadRequest, on_progress: Callable[[], None]) -> Parts:
    device = choose_device(request.device)
    dtype = compute_dtype(device)
    model = load_model(request.path, torch.float32 if dtype == torch.float32 else "auto")
    _check_memory(model, device, dtype, request.trainable)
    policy = place(model, device, dtype, request.trainable)
    decoder, warnings = choose_decoder(policy, try_kernels=dtype == torch.bfloat16)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # loading leaves gaps between the weights
        if request.trainable:
            _check_host_memory(model)

    learner = None
    if request.trainable:
        learner = Learner(policy, decoder, Optimizer(policy), request.micro_batch_tokens, on_progress)
        if request.optimizer_from:
            restore_optimizer(learner.optimizer, request.optimizer_from)

    context = _context(policy, request)
    end_ids = _end_ids(model)
    sampler: EmbeddedSampler
    if decoder:
        sampler = PagedSampler(decoder, end_ids, context, choose_limits(decoder, context))
    else:
        sampler = PlainSampler(model, end_ids, context)
    sampler.version = request.version
    if sampler.max_context < context:
        warnings.append(f"Free memory limits a call to {sampler.max_context} tokens, not {context}.")

    path = (
        "plain path" if not decoder else "fast path, Triton kernels" if decoder.uses_kernels else "fast path"
    )
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    checkpoint_bytes = 3 * sum(master.nbytes for master in policy.masters.values())
    info = ModelInfo(name, path, sampler.max_context, policy.vocab_size, checkpoint_bytes, warnings)
    return Parts(policy, sampler, learner, info)


def _check_memory(model: Model, device: torch.device, dtype: torch.dtype, trainable: bool) -> None:
    weights = dtype.itemsize if device.type == "cuda" else 0  # on a CPU they are loaded already
    masters = 0 if dtype == torch.float32 else 4
    needed = model.num_parameters() * (weights + (masters + 12 if trainable else 0))
    if needed > (free := free_memory(device)):
        raise RunError(
            f"{'Training' if trainable else 'Running'} this model needs {needed / _GIB:.1f} GiB, "
            f"but {free / _GIB:.1f} GiB is free on {device}. Free some memory, or use a smaller model."
        )


def _check_host_memory(model: Model) -> None:
    """From a GPU, the optimiser's state passes through host memory on its way to the disk."""
    if (needed := 8 * model.num_parameters()) > (free := available_memory()):
        raise RunError(
            f"Saving this model needs {needed / _GIB:.1f} GiB of host memory, but {free / _GIB:.1f} GiB is "
            "free. Free some memory, or use a smaller model."
        )


def _context(policy: Policy, request: LoadRequest) -> int:
    limit = policy.context_limit
    if limit and request.max_context and request.max_context > limit:
        raise ConfigError(
            f"model.max_context is {request.max_context}; lower it to the model's {limit} or less."
        )
    return request.max_context or limit or _CONTEXT_WHEN_UNSTATED


def _end_ids(model: Model) -> list[int]:
    """All that is taken from the generation config: its top-k and top-p would change the distribution."""
    named = model.generation_config.eos_token_id
    return [] if named is None else [named] if isinstance(named, int) else list(named)
