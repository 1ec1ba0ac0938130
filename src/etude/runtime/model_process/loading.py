"""Builds the sampler and the learner, which share the weights on one device, or refuses what cannot fit."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from etude.config.algorithm import is_plugged_in
from etude.errors import ConfigError, RunError
from etude.learner.learner import Learner
from etude.learner.micro_batch import choose_micro_batch_limits
from etude.learner.network import Network, PassContext, TrainedNetwork
from etude.learner.process_group import ProcessGroup
from etude.learner.teacher import LocalTeacher
from etude.model import four_bit, lora
from etude.model.decoder import Decoder
from etude.model.device import choose_device, compute_dtype, free_memory
from etude.model.files import empty_model, is_text_only, load_model, runs_in_four_bits
from etude.model.policy import Model, Policy, add_value_head, place, towers
from etude.model.rope import fix_rope_scaling
from etude.model.sizes import ModelSizes
from etude.model.trained import describe_trained
from etude.processes.machine import available_memory
from etude.records import ModelInfo
from etude.rollout.worker.loading import load_function
from etude.runtime.model_process.memory_plan import MemoryPlan, RankSetup, plan_memory
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.snapshot import Snapshot
from etude.runtime.model_process.trial import ModelPath, add_image_encoder, choose_path
from etude.sampler.embedded.base import EmbeddedSampler
from etude.store.layout import WEIGHTS_FILE

_CONTEXT_WHEN_UNSTATED = 32768


@dataclass(frozen=True)
class Parts:
    whole: Network  # the weights that sample. Running it is never a collective
    sampler: EmbeddedSampler
    learner: Learner | None
    info: ModelInfo
    plan: MemoryPlan

    def refresh_sampler(self) -> None:
        if self.learner and self.learner.actor.policy.root:
            from etude.learner.sharding import refresh

            refresh(self.whole.policy.model, self.learner.actor.policy)


def load_parts(
    request: LoadRequest, on_progress: Callable[[], None], process_group: ProcessGroup | None = None
) -> Parts:
    """With `process_group`, however many, the learner is sharded."""
    return _Loader(
        request,
        PassContext(process_group=process_group or ProcessGroup(), on_progress=on_progress),
        bool(process_group),
    ).load()


class _Loader:
    def __init__(self, request: LoadRequest, context: PassContext, sharded: bool) -> None:
        self._request = request
        self._context = context
        self._sharded = sharded
        self._device = choose_device(request.device, request.gpu)
        self._dtype = compute_dtype(self._device)
        # A plain checkpoint is a whole model, so resuming from it does not need the first one.
        self._resumes_whole = bool(request.checkpoint and (request.checkpoint / WEIGHTS_FILE).is_file())
        self._path = str(request.checkpoint) if self._resumes_whole else request.path
        self._source: dict[str, Any] = {
            "revision": request.revision,
            "trust_remote_code": request.trust_remote_code,
            "text_only": bool(request.checkpoint and is_text_only(request.checkpoint)),
        }
        self._plan = plan_memory(self._setup())

    def load(self) -> Parts:
        request = self._request
        model = self._read(self._path, request.trainable)
        twin = None
        if self._sharded:
            from etude.learner.sharding import shallow_copy

            twin = shallow_copy(model)
        policy = self._place(model, request.trainable and not self._sharded)
        context = self._plan.setup.context
        warnings = fix_rope_scaling(model, context)
        path = choose_path(model, try_kernels=self._dtype == torch.bfloat16, speculate=request.speculate)
        if request.speculate is True and path.why_no_speculation:
            raise ConfigError(
                f'sampling.speculate is true, but {path.why_no_speculation}. Set it to "auto" or false.'
            )
        decoder, warnings = path.decoder, warnings + path.warnings
        add_image_encoder(decoder, request.image_processor())
        whole = Network(policy, decoder, self._context)

        learner, checkpoint_bytes = None, 0
        if request.trainable:
            learner = self._learner(self._trained(twin, decoder) if twin else None, whole, decoder)
            checkpoint_bytes = self._restore(learner, request.checkpoint, not self._resumes_whole)
            if request.teacher_path:  # last, so that its passes are sized by the memory that is left
                teacher = self._teacher(request.teacher_path, policy, context, warnings)
                learner = replace(learner, teacher=teacher)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # loading leaves gaps between the weights
        if learner:
            self._context.limits = choose_micro_batch_limits(
                model, decoder, request.train.micro_batch_tokens, self._sharded
            )
        memory_plan = f"{self._plan.describe()}{self._describe_outcome(decoder)}"

        sampler = self._sampler(policy, path, context, warnings)
        info = ModelInfo(
            torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "the CPU",
            path.name,
            sampler.max_context,
            policy.vocab_size,
            checkpoint_bytes,
            warnings,
            tuple(_end_ids(model)),
            path.reason,
            describe_trained(model) if request.trainable else "",
            why_no_speculation=path.why_no_speculation,
            memory_plan=memory_plan,
        )
        parts = Parts(whole, sampler, learner, info, self._plan)
        parts.refresh_sampler()
        return parts

    def _setup(self) -> RankSetup:
        request, group = self._request, self._context.process_group
        sizes = ModelSizes.of(empty_model(self._path, **self._source), request.lora_targets)
        is_quantized = bool(request.quantization) or (not request.trainable and runs_in_four_bits(self._path))
        if is_quantized:
            four_bit.require_library()
            if not sizes.quantizable:
                raise ConfigError(
                    "This model has no linear layer that can be held in 4 bits, since its inputs must be a "
                    "multiple of 64. Remove model.quantization."
                )
        teacher = None
        if request.trainable and request.teacher_path:
            with _as_the_teachers(request.teacher_path):
                empty = empty_model(request.teacher_path, trust_remote_code=request.trust_remote_code)
                teacher = ModelSizes.of(empty)
        sharing = request.ranks_on_machine if self._device.type == "cpu" else 1
        # Ranks must have one plan, so each takes the least that any of them has.
        free, host_free = (
            -int(group.max(-own)) for own in (free_memory(self._device) // sharing, available_memory())
        )
        return RankSetup(
            sizes,
            self._device,
            self._dtype,
            free,
            host_free,
            self._context_length(sizes.context_limit),
            trains=request.trainable,
            lora_rank=request.lora[0] if request.lora else 0,
            four_bit=is_quantized,
            has_kl=request.trainable and bool(request.train.kl_coef),
            has_critic=request.trainable and request.train.has_critic,
            teacher=teacher,
            optimizer_state=request.train.optimizer_state,
            micro_batch_tokens=request.train.micro_batch_tokens,
            sharded=self._sharded,
            ranks=group.size,
            ranks_on_machine=request.ranks_on_machine,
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

    def _place(self, model: Model, trainable: bool) -> Policy:
        return place(model, self._device, self._dtype, trainable, trainable and self._plan.state_on_host)

    def _read(self, path: str, trainable: bool) -> Model:
        request = self._request
        dtype = torch.float32 if self._dtype == torch.float32 else "auto"
        model = load_model(path, dtype, merge=request.trainable, **self._source).requires_grad_(trainable)
        for name in towers(model):
            model.get_submodule(name).requires_grad_(False)
        if trainable and request.lora:
            torch.manual_seed(request.seed)  # every rank must start from the same adapter
            if request.checkpoint:  # it keeps its targets, whatever the default is now
                lora.inject(model, lora.read_config(request.checkpoint), request.path)
            else:
                lora.add_adapter(model, request.path, *request.lora, request.lora_targets)
            lora.adapter_config(model).revision = None if request.revision == "main" else request.revision
        if self._plan.setup.four_bit:
            four_bit.quantize(model, self._device)
        return model

    def _trained(self, model: Model, like: Decoder | None) -> TrainedNetwork:
        if self._sharded:
            from etude.learner.sharding import require_gradients_in_place, shard

            require_gradients_in_place(self._device, self._dtype)
            policy = replace(shard(model, self._device, self._dtype), state_on_host=self._plan.state_on_host)
        else:
            policy = self._place(model, trainable=True)
        return TrainedNetwork(policy, self._prepare(model, like, self._sharded), self._context)

    def _learner(self, actor: TrainedNetwork | None, whole: Network, decoder: Decoder | None) -> Learner:
        request, context = self._request, self._context
        actor = actor or TrainedNetwork(whole.policy, decoder, context)
        reference = critic = custom_loss = None
        if request.train.kl_coef and request.lora:
            reference = whole
        elif request.train.kl_coef:
            frozen = self._place(self._read(request.path, False), trainable=False)
            reference = Network(frozen, self._prepare(frozen.model, decoder), context)
        if request.train.has_critic:
            add_value_head(model := self._read(request.path, True))
            critic = self._trained(model, decoder)
        if is_plugged_in(request.train.loss):
            custom_loss = load_function(request.train.loss, "train.loss")
        return Learner(actor, context.process_group, reference, critic, custom_loss)

    def _teacher(self, path: str, student: Policy, context: int, warnings: list[str]) -> LocalTeacher:
        with _as_the_teachers(path):
            dtype = torch.float32 if self._dtype == torch.float32 else "auto"
            model = load_model(path, dtype, trust_remote_code=self._request.trust_remote_code)
            policy = self._place(model.requires_grad_(False), trainable=False)
            notes = fix_rope_scaling(model, context)
            model.get_input_embeddings().requires_grad_(True)  # to try its prefix tree, and to measure it
            chosen = choose_path(model, try_kernels=self._dtype == torch.bfloat16)
        if policy.context_limit and policy.context_limit < context:
            raise ConfigError(
                f"The teacher {path} reads {policy.context_limit} tokens, and a call may have {context}. "
                f"Set model.max_context to {policy.context_limit} or less."
            )
        warnings += [f"The teacher: {warning}" for warning in notes + chosen.warnings]
        # Sized as if it had a backward pass, which leaves a wide margin.
        limits = choose_micro_batch_limits(model, chosen.decoder, self._request.train.micro_batch_tokens)
        model.requires_grad_(False)
        own = replace(self._request, path=path, checkpoint=None, revision="main")
        add_image_encoder(chosen.decoder, own.image_processor())
        network = Network(policy, chosen.decoder, replace(self._context, limits=limits))
        return LocalTeacher(network, student.vocab_size)

    @staticmethod
    def _restore(learner: Learner, checkpoint: Path | None, with_weights: bool) -> int:
        """Returns the size of a checkpoint."""
        snapshot = Snapshot.of(learner)
        if checkpoint:
            snapshot.restore(checkpoint, with_weights)
            for network in filter(None, (learner.actor, learner.critic)):
                network.optimizer.refresh_working_weights()
        return snapshot.size

    def _prepare(self, model: Model, like: Decoder | None, sharded: bool = False) -> Decoder | None:
        """Makes a further copy of the model run as the one that took the trial."""
        fix_rope_scaling(model, self._plan.setup.context)
        return like and like.like(model, sharded)

    def _context_length(self, limit: int | None) -> int:
        wanted = self._request.max_context
        if limit and wanted and wanted > limit:
            raise ConfigError(f"model.max_context is {wanted}; lower it to the model's {limit} or less.")
        return wanted or limit or _CONTEXT_WHEN_UNSTATED

    def _sampler(self, policy: Policy, path: ModelPath, context: int, warnings: list[str]) -> EmbeddedSampler:
        sampler = path.make_sampler(_end_ids(policy.model), context)
        sampler.version = self._request.version
        if sampler.max_context < context:
            warnings.append(f"Free memory limits a call to {sampler.max_context} tokens, not {context}.")
        return sampler


@contextlib.contextmanager
def _as_the_teachers(path: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, RunError) as error:
        cause = str(error).replace("model.path", "teacher.path")
        raise type(error)(f"The teacher {path} cannot be used. {cause}") from error


def _end_ids(model: Model) -> list[int]:
    """All that is taken from the generation config: its top-k and top-p would change the distribution."""
    named = model.generation_config.eos_token_id
    return [] if named is None else [named] if isinstance(named, int) else list(named)
