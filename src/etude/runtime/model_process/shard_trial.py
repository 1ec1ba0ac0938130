"""The start-up trial for a rank that has only its shard.

An error in the middle of a sharded pass would leave the other ranks waiting. So whatever may raise runs first
on each rank alone, on a model that repeats one layer's weights. The real weights then only have to agree.
"""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from etude.learner.batch import Example
from etude.learner.heads import LogprobHead
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.packing import pack_trees
from etude.learner.passes import tree_pass
from etude.learner.paths import sorted_paths
from etude.learner.process_group import ProcessGroup
from etude.model.decoder import Decoder
from etude.model.lazy_model import LazyModel, on_device, placeholder, replace_parameters
from etude.model.policy import Model, Policy, text_layers, tower_prefixes
from etude.model.projections import keep_weights_apart
from etude.runtime.model_process import trial
from etude.runtime.model_process.trial import ModelPath

_REPLY_TOKENS = 3
_ELSEWHERE = "it failed on another rank"


@torch.no_grad()
def one_layer_model(lazy: LazyModel, device: torch.device, dtype: torch.dtype) -> Model:
    """It has every layer, but those of a kind all share the first one's weights."""
    model, unread = lazy.model, lazy.unread()
    in_towers = tower_prefixes(model)
    shared: dict[tuple[str, torch.Size], nn.Parameter] = {}

    def first_of_its_kind(name: str, parameter: nn.Parameter) -> nn.Parameter:
        if name.startswith(in_towers):
            return nn.Parameter(placeholder(parameter.shape, device, dtype), requires_grad=False)
        if (kind := (re.sub(r"\.\d+\.", ".", name, count=1), parameter.shape)) not in shared:
            shared[kind] = nn.Parameter(on_device(parameter, device, dtype), parameter.requires_grad)
        return shared[kind]

    replace_parameters(model, first_of_its_kind)
    own = dict(model.named_parameters())
    for name, tensor in lazy.read([name for name in unread if unread[name] in own]):
        own[unread[name]].copy_(tensor)
    if not any(parameter.requires_grad for parameter in own.values()):
        model.get_input_embeddings().requires_grad_(True)  # to measure a teacher as if it had a backward pass
    keep_weights_apart(model)
    return model.to(device).eval()


def choose_sharded_path(policy: Policy, small: Model, group: ProcessGroup, try_kernels: bool) -> ModelPath:
    """`small` is the policy's `one_layer_model`. Every rank chooses the same path."""

    def failure_of(attempt: Callable[[], object]) -> str:
        cause = ""
        try:
            attempt()
        except Exception as error:
            cause = trial.describe_failure(error)
        return (cause or _ELSEWHERE) if group.max(bool(cause)) else ""

    examples, expected = _sample(policy)
    architecture = trial.try_tracing(small)
    if group.max(isinstance(architecture, str)) or isinstance(architecture, str):
        return _plain_path(architecture if isinstance(architecture, str) else _ELSEWHERE)

    def dry_run(use_kernels: bool) -> None:
        """This compiles every kernel, so none can fail later."""
        decoder = trial.make_decoder(small, architecture, use_kernels)
        for with_gradient in (False, True):
            with torch.set_grad_enabled(with_gradient):
                _score(decoder, examples)
        small.zero_grad()

    warnings: list[str] = []
    for use_kernels in [True, False] if try_kernels else [False]:
        if not (cause := failure_of(functools.partial(dry_run, use_kernels))):
            decoder = trial.make_decoder(small, architecture, use_kernels).like(policy.model, sharded=True)
            scores = _in_a_pass(policy, functools.partial(_score, decoder, examples))
            if not (
                cause := failure_of(functools.partial(trial.require_close, scores, expected, small.dtype))
            ):
                return ModelPath(
                    *trial.describe_fast_path(architecture, use_kernels), decoder, None, warnings
                )
            for layer in text_layers(policy.model):
                vars(layer).pop("forward", None)  # that of a fused decoder
        warnings.append(trial.NO_KERNELS.format(cause))
    return _plain_path(f"the fast path failed its trial ({cause})")


def _plain_path(reason: str) -> ModelPath:
    return ModelPath("plain path", reason, None, None, [trial.PLAIN_PATH.format(reason)])


@torch.no_grad()
def _in_a_pass(policy: Policy, work: Callable[[], Tensor]) -> Tensor:
    assert policy.root
    result: Tensor = policy.root(work)
    return result


def _sample(policy: Policy) -> tuple[list[Example], Tensor]:
    """Replies by the model's own forward pass, and their log-probabilities."""

    def next_logprobs(ids: list[int]) -> Tensor:
        logits: Tensor = policy.model(
            input_ids=torch.tensor([ids], device=policy.device), use_cache=False
        ).logits
        return logits[0, -1].float().log_softmax(0).cpu()

    examples, logprobs, generator = [], [], torch.Generator().manual_seed(0)
    for prompt in trial.trial_prompts(policy.model):
        reply: list[int] = []
        for _ in range(_REPLY_TOKENS):
            row = _in_a_pass(policy, functools.partial(next_logprobs, prompt + reply))
            reply.append(int((row - torch.empty_like(row).exponential_(generator=generator).log()).argmax()))
            logprobs.append(row[reply[-1]])
        examples.append(Example(prompt, reply))
    return examples, torch.stack(logprobs)


def _score(decoder: Decoder, examples: list[Example]) -> Tensor:
    """With a backward pass, if gradients are on."""
    scores = torch.zeros(len(examples) * _REPLY_TOKENS)

    def record(indices: Tensor, read: Tensor) -> Tensor | None:
        scores[indices.cpu()] = read[:, 0].detach().float().cpu()
        return read[:, 0].sum() if read.requires_grad else None

    (tree,) = pack_trees(sorted_paths(examples), sum(len(e.prompt_ids) + _REPLY_TOKENS for e in examples))
    if (loss := tree_pass(decoder, MicroBatchLimits(), tree, LogprobHead(), record)) is not None:
        loss.backward()
    return scores
