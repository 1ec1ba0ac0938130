"""Loads a rank that only learns, and holds only its shard of each network. Every step is a collective."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from etude.learner.micro_batch import (
    MicroBatchLimits,
    gathering_bytes,
    measure_pass,
)
from etude.learner.network import Network, TrainedNetwork
from etude.learner.sharding import check_fsdp, load_shard
from etude.model.decoder import Decoder
from etude.model.device import free_memory
from etude.model.lazy_model import LazyModel, open_model
from etude.model.policy import Policy, add_value_head
from etude.model.rope import fix_rope_scaling
from etude.runtime.model_process.loader import Loader, explaining_teacher_errors
from etude.runtime.model_process.parts import Parts
from etude.runtime.model_process.shard_trial import choose_sharded_path, one_layer_model
from etude.runtime.model_process.trial import ModelPath


class ShardLoader(Loader):
    def load(self) -> Parts:
        request, setup = self._request, self._plan.setup
        check_fsdp(self._device, self._dtype)
        policy, path, limits = self._load_and_try(
            lambda: self._open(request.first_weights, trainable=True),
            gathering_bytes(setup.model, self._dtype, trains_all=not request.lora),
        )
        self._warnings += path.warnings
        actor = self._trained(policy, path.decoder)
        learner = self._learner(actor, Network(policy, path.decoder, self._context), path.decoder)
        self._context.limits = limits(self._free_memory())
        return Parts(None, learner, self._info(policy, path, learner), self._plan)

    def _open(self, path: str, trainable: bool) -> LazyModel:
        lazy = open_model(path, **self._source)
        self._choose_trained(lazy.model, trainable)
        return lazy

    def _shard(self, lazy: LazyModel) -> Policy:
        self._warnings += [warning for warning in lazy.warnings if warning not in self._warnings]
        policy = load_shard(lazy, self._device, self._dtype)
        self._context.on_progress()
        return policy

    def _load_and_try(
        self, open_lazy: Callable[[], LazyModel], gathering: int
    ) -> tuple[Policy, ModelPath, Callable[[int], MicroBatchLimits]]:
        policy = self._shard(open_lazy())
        small = one_layer_model(open_lazy(), self._device, self._dtype)
        fix_rope_scaling(small, self._plan.setup.context)
        notes = fix_rope_scaling(policy.model, self._plan.setup.context)
        path = choose_sharded_path(policy, small, self._context.process_group, self._dtype == torch.bfloat16)
        decoder = path.decoder and path.decoder.like(small)
        limits = measure_pass(small, decoder, self._request.train.micro_batch_tokens, gathering=gathering)
        return policy, replace(path, warnings=notes + path.warnings), limits

    def _trained(self, policy: Policy, decoder: Decoder | None) -> TrainedNetwork:
        self._free_memory()
        return TrainedNetwork(replace(policy, state_on_host=self._plan.state_on_host), decoder, self._context)

    def _reference(self, like: Decoder | None) -> Network:
        policy = self._shard(self._open(self._request.path, trainable=False))
        return Network(policy, self._prepare(policy.model, like, sharded=True), self._context)

    def _critic(self, like: Decoder | None) -> TrainedNetwork:
        lazy = self._open(self._request.path, trainable=True)
        add_value_head(lazy.model)
        policy = self._shard(lazy)
        return self._trained(policy, self._prepare(policy.model, like, sharded=True))

    def _teacher(self, path: str) -> Network:
        def open_frozen() -> LazyModel:
            lazy = open_model(path, trust_remote_code=self._request.trust_remote_code)
            lazy.model.requires_grad_(False)
            return lazy

        assert self._plan.setup.teacher
        gathering = gathering_bytes(self._plan.setup.teacher, self._dtype, trains_all=False)
        with explaining_teacher_errors(path):
            policy, chosen, limits = self._load_and_try(open_frozen, gathering)
        self._warnings += [f"The teacher: {warning}" for warning in chosen.warnings]
        return Network(policy, chosen.decoder, replace(self._context, limits=limits(self._free_memory())))

    def _free_memory(self) -> int:
        """Once what the trial and the readers held has gone."""
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return free_memory(self._device)
