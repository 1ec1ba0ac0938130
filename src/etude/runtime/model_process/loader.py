"""What loading has in common for both roles: the adapter, the learner's networks, and resuming."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from etude.config.algorithm import is_plugged_in
from etude.errors import ConfigError, RunError
from etude.learner.learner import Learner
from etude.learner.network import Network, PassContext, TrainedNetwork
from etude.learner.teacher import LocalTeacher
from etude.model import lora
from etude.model.decoder import Decoder
from etude.model.files import is_text_only
from etude.model.policy import Model, Policy, towers
from etude.model.rope import fix_rope_scaling
from etude.model.trained import describe_trained
from etude.records import ModelInfo
from etude.rollout.worker.loading import load_function
from etude.runtime.model_process.memory_plan import MemoryPlan
from etude.runtime.model_process.parts import Parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.snapshot import Snapshot
from etude.runtime.model_process.trial import ModelPath


def source_options(request: LoadRequest) -> dict[str, Any]:
    return {
        "revision": request.revision,
        "trust_remote_code": request.trust_remote_code,
        "text_only": bool(request.checkpoint and is_text_only(request.checkpoint)),
    }


class Loader(ABC):
    def __init__(self, request: LoadRequest, plan: MemoryPlan, context: PassContext) -> None:
        self._request = request
        self._plan = plan
        self._context = context
        self._device, self._dtype = plan.setup.device, plan.setup.dtype
        self._source = source_options(request)
        self._warnings: list[str] = []

    @abstractmethod
    def load(self) -> Parts: ...

    @abstractmethod
    def _reference(self, like: Decoder | None) -> Network: ...

    @abstractmethod
    def _critic(self, like: Decoder | None) -> TrainedNetwork: ...

    @abstractmethod
    def _teacher(self, path: str) -> Network: ...

    def _choose_trained(self, model: Model, trainable: bool) -> None:
        request = self._request
        model.requires_grad_(trainable)
        for name in towers(model):
            model.get_submodule(name).requires_grad_(False)
        if trainable and request.lora:
            torch.manual_seed(request.seed)  # every rank must start from the same adapter
            if request.checkpoint:  # it keeps its targets, whatever the default is now
                lora.inject(model, lora.read_config(request.checkpoint), request.path)
            else:
                lora.add_adapter(model, request.path, *request.lora, request.lora_targets)
            lora.adapter_config(model).revision = None if request.revision == "main" else request.revision

    def _learner(self, actor: TrainedNetwork, policy: Network, decoder: Decoder | None) -> Learner:
        """Under LoRA the reference is `policy`, with its adapter off."""
        request, train = self._request, self._request.train
        reference = (policy if request.lora else self._reference(decoder)) if train.kl_coef else None
        critic = self._critic(decoder) if train.has_critic else None
        custom_loss = load_function(train.loss, "train.loss") if is_plugged_in(train.loss) else None
        learner = Learner(actor, self._context.process_group, reference, critic, custom_loss)
        if request.checkpoint:
            Snapshot.of(learner).restore(
                request.checkpoint, with_weights=request.first_weights != str(request.checkpoint)
            )
            for network in filter(None, (actor, critic)):
                network.optimizer.refresh_working_weights()
        if not (path := request.teacher_path):
            return learner
        teacher = self._teacher(path)  # last, so that its passes are sized by the memory that is left
        limit, context = teacher.policy.context_limit, self._plan.setup.context
        if limit and limit < context:
            raise ConfigError(
                f"The teacher {path} reads {limit} tokens, and a call may have {context}. "
                f"Set model.max_context to {limit} or less."
            )
        return replace(learner, teacher=LocalTeacher(teacher, actor.policy.vocab_size))

    def _prepare(self, model: Model, like: Decoder | None, sharded: bool = False) -> Decoder | None:
        """Makes a further copy of the model run as the one that took the trial."""
        fix_rope_scaling(model, self._plan.setup.context)
        return like and like.like(model, sharded)

    def _info(self, policy: Policy, path: ModelPath, learner: Learner | None) -> ModelInfo:
        return ModelInfo(
            torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "the CPU",
            path.name,
            self._plan.setup.context,
            policy.vocab_size,
            Snapshot.of(learner).size if learner else 0,
            self._warnings,
            tuple(_end_ids(policy.model)),
            path.reason,
            describe_trained(policy.model) if learner else "",
            why_no_speculation=path.why_no_speculation,
            memory_plan=f"{self._plan.describe()}{self._describe_outcome(path.decoder)}",
            has_only_shards=self._plan.setup.only_shard,
        )

    def _describe_outcome(self, decoder: Decoder | None) -> str:
        """What loading measured, to follow the plan's estimates."""
        if not self._request.trainable:
            return ""
        limits, held = self._context.limits, ""
        if self._device.type == "cuda":
            held = f"{torch.cuda.memory_allocated(self._device) / 2**30:.1f} GiB is held and "
        if decoder:
            tokens, longer = min(limits.tokens_kept, limits.tokens_uncut), "is learned in pieces"
        else:
            tokens, longer = limits.tokens_kept, "recomputes its layers"
        return f". As loaded, {held}a call of over {tokens:,} tokens {longer}"


@contextlib.contextmanager
def explaining_teacher_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, RunError) as error:
        cause = str(error).replace("model.path", "teacher.path")
        raise type(error)(f"The teacher {path} cannot be used. {cause}") from error


def _end_ids(model: Model) -> list[int]:
    """All that is taken from the generation config: its top-k and top-p would change the distribution."""
    named = model.generation_config.eos_token_id
    return [] if named is None else [named] if isinstance(named, int) else list(named)
