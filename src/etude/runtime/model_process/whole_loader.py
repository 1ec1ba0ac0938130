"""Loads a rank that has the whole model, which its sampler and its learner share."""

import functools
import gc
from dataclasses import replace

import torch

from etude.errors import ConfigError
from etude.learner.micro_batch import choose_micro_batch_limits
from etude.learner.network import Network, TrainedNetwork
from etude.model import four_bit
from etude.model.decoder import Decoder
from etude.model.files import load_model
from etude.model.policy import Model, Policy, add_value_head, place, tower_prefixes
from etude.model.rope import fix_rope_scaling
from etude.runtime.model_process.loader import Loader, explaining_teacher_errors
from etude.runtime.model_process.parts import Parts
from etude.runtime.model_process.trial import add_image_encoder, choose_path


class WholeLoader(Loader):
    """With several ranks, the learner is a sharded twin of the whole model."""

    def load(self) -> Parts:
        request, sharded = self._request, self._plan.setup.sharded
        model = self._read(request.first_weights, request.trainable)
        twin = None
        if sharded:
            from etude.learner.sharding import shallow_copy

            twin = shallow_copy(model)
        policy = self._place(model, request.trainable and not sharded)
        context = self._plan.setup.context
        self._warnings += fix_rope_scaling(model, context)
        path = choose_path(model, try_kernels=self._dtype == torch.bfloat16, speculate=request.speculate)
        if request.speculate is True and path.why_no_speculation:
            raise ConfigError(
                f'sampling.speculate is true, but {path.why_no_speculation}. Set it to "auto" or false.'
            )
        decoder = path.decoder
        self._warnings += path.warnings
        add_image_encoder(decoder, request.image_processor())
        whole = Network(policy, decoder, self._context)

        learner = None
        if request.trainable:
            actor = self._trained(twin, decoder) if twin else TrainedNetwork(policy, decoder, self._context)
            learner = self._learner(actor, whole, decoder)
        if request.on_servers:
            gc.collect()  # the trial's sampler, with its CUDA graphs
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # loading leaves gaps between the weights
        if learner:
            self._context.limits = choose_micro_batch_limits(
                model, decoder, request.train.micro_batch_tokens, sharded
            )
        info = self._info(policy, path, learner)
        assert path.make_sampler
        make_sampler, sampler = functools.partial(path.make_sampler, info.end_ids, context), None
        if not request.on_servers:
            sampler = make_sampler()
            sampler.version = request.version
            if sampler.max_context < context:
                info.warnings.append(
                    f"Free memory limits a call to {sampler.max_context} tokens, not {context}."
                )
            info = replace(info, max_context=sampler.max_context)
        parts = Parts(whole, learner, info, self._plan, sampler, make_sampler)
        parts.refresh_sampler()
        return parts

    def _place(self, model: Model, trainable: bool) -> Policy:
        nearest = self._request.on_servers and self._request.lora  # as a server rounds an adapter's base
        on_host = trainable and self._plan.state_on_host
        undithered = ("",) if nearest else tower_prefixes(model)  # a tower holds no update to keep
        return place(model, self._device, self._dtype, trainable, on_host, undithered)

    def _read(self, path: str, trainable: bool) -> Model:
        dtype = torch.float32 if self._dtype == torch.float32 else "auto"
        model = load_model(path, dtype, merge=self._request.trainable, **self._source)
        self._choose_trained(model, trainable)
        if self._plan.setup.four_bit:
            four_bit.quantize(model, self._device)
        return model

    def _trained(self, model: Model, like: Decoder | None) -> TrainedNetwork:
        if sharded := self._plan.setup.sharded:
            from etude.learner.sharding import check_fsdp, shard

            check_fsdp(self._device, self._dtype)
            policy = replace(shard(model, self._device, self._dtype), state_on_host=self._plan.state_on_host)
        else:
            policy = self._place(model, trainable=True)
        return TrainedNetwork(policy, self._prepare(model, like, sharded), self._context)

    def _reference(self, like: Decoder | None) -> Network:
        frozen = self._place(self._read(self._request.path, False), trainable=False)
        return Network(frozen, self._prepare(frozen.model, like), self._context)

    def _critic(self, like: Decoder | None) -> TrainedNetwork:
        add_value_head(model := self._read(self._request.path, True))
        return self._trained(model, like)

    def _teacher(self, path: str) -> Network:
        with explaining_teacher_errors(path):
            dtype = torch.float32 if self._dtype == torch.float32 else "auto"
            model = load_model(path, dtype, trust_remote_code=self._request.trust_remote_code)
            policy = self._place(model.requires_grad_(False), trainable=False)
            notes = fix_rope_scaling(model, self._plan.setup.context)
            model.get_input_embeddings().requires_grad_(True)  # to try its prefix tree, and to measure it
            chosen = choose_path(model, try_kernels=self._dtype == torch.bfloat16)
        self._warnings += [f"The teacher: {warning}" for warning in notes + chosen.warnings]
        # Sized as if it had a backward pass, which leaves a wide margin.
        limits = choose_micro_batch_limits(model, chosen.decoder, self._request.train.micro_batch_tokens)
        model.requires_grad_(False)
        own = replace(self._request, path=path, checkpoint=None, revision="main")
        add_image_encoder(chosen.decoder, own.image_processor())
        return Network(policy, chosen.decoder, replace(self._context, limits=limits))
