"""A learner for a remote sampler: transformers' own model, which remembers every version of itself."""

import asyncio
import copy
from concurrent.futures import Future

import torch

from etude.runtime.model_process.hub_tensors import sample_weights
from etude.runtime.model_process.weight_senders import SENDERS
from support.policies import plain_logprobs


class Learner:
    def __init__(self, model, lora_rank=None, is_on_gpu=False):
        if lora_rank:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=lora_rank, target_modules="all-linear")).eval()
        self.versions = [model]
        self.is_on_gpu = is_on_gpu
        self.has_only_shards = self.was_asked_for_whole = False
        self.updates_begun = 0
        self._senders = {}

    @torch.no_grad()
    def update(self, scale=0.05):
        """Moves the weights far enough that no test can mistake one version for another."""
        self.updates_begun += 1
        self.versions.append(model := copy.deepcopy(self.versions[-1]))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(scale * torch.randn_like(parameter))
        return len(self.versions) - 1

    async def write_weights(self, folder):
        self.versions[-1].save_pretrained(folder)

    async def sample_weights(self):
        return sample_weights(self.versions[-1], self.versions[-1].dtype)

    async def open_sender(self, sender, request):
        def source():
            for name, _ in self.versions[-1].named_parameters():
                yield name, self.versions[-1].get_parameter(name).detach()

        self._senders[sender] = SENDERS[request.backend](request, source, torch.device("cpu"))
        return self._senders[sender].init_info()

    async def step_sender(self, sender, step):
        result = getattr(self._senders[sender], step)()
        return await asyncio.shield(asyncio.wrap_future(result)) if isinstance(result, Future) else result

    def close_sender(self, sender):
        self._senders.pop(sender).close()

    @torch.no_grad()
    async def score(self, prompt_ids, completion_ids, temperature):
        return plain_logprobs(self.versions[-1], prompt_ids, completion_ids, temperature).tolist()

    @torch.no_grad()
    def gap(self, request, reply):
        """The worst error of a token's log-probability, judged by the version that the token names."""
        truth = {
            version: plain_logprobs(
                self.versions[version], request.prompt_ids, reply.ids, request.temperature
            )
            for version in set(reply.versions)
        }
        claims = enumerate(zip(reply.versions, reply.logprobs, strict=True))
        return max(abs(truth[version][index].item() - logprob) for index, (version, logprob) in claims)
