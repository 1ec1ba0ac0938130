"""A tiny model on each way of running it, and the plain forward pass that all must agree with."""

import contextlib
import copy
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

from etude.model.decoder import Decoder
from etude.model.lora import add_adapter
from etude.model.policy import place
from etude.model.tracing import trace
from etude.records import ROUTING
from support.families import FAMILIES, tiny_family
from support.models import tiny_model
from support.triton_interpreter import speed_up_interpreter


@dataclass(frozen=True)
class Backend:
    device: str
    dtype: torch.dtype
    kernels: bool
    logprob_tolerance: float
    gradient_tolerance: float  # relative to the gradient's norm

    def load(self, model_type="llama", prepare=lambda model: None, **overrides):
        """A policy, its decoder, and a float32 copy on the CPU that Etude has not touched."""
        model = (tiny_family if model_type in FAMILIES else tiny_model)(model_type, **overrides)
        prepare(model)
        return self.take(model)

    def take(self, model):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.dtype).float()
        reference = copy.deepcopy(model)
        policy = place(model, torch.device(self.device), self.dtype, trainable=True)
        if not self.kernels:
            return policy, Decoder(model, trace(model)), reference
        pytest.importorskip("triton")
        if self.device == "cpu" and torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")
        from etude.model.fused import kernel_decoder
        from etude.model.kernels import paged_attention

        if self.device == "cpu":  # the interpreter runs the programs one after another
            paged_attention.MAX_SPLITS = 2
            speed_up_interpreter()
        return policy, kernel_decoder(model, trace(model)), reference


CPU = Backend("cpu", torch.float32, False, 1e-4, 1e-4)
INTERPRETED = Backend("cpu", torch.float32, True, 1e-4, 1e-4)
GPU = Backend("cuda", torch.bfloat16, True, 0.08, 0.05)
GPU_FLOAT32 = Backend("cuda", torch.float32, True, 1e-3, 1e-3)  # the kernels, with no rounding to hide behind
GPU_WITHOUT_KERNELS = Backend("cuda", torch.bfloat16, False, 0.08, 0.05)

# In bfloat16, transformers' own results for some of these families are off by a tenth.
GPU_FAMILIES = replace(GPU, logprob_tolerance=0.15, gradient_tolerance=0.15)
ON_GPU = [
    pytest.param(GPU, id="gpu", marks=pytest.mark.gpu),
    pytest.param(GPU_WITHOUT_KERNELS, id="gpu-without-kernels", marks=pytest.mark.gpu),
]
NATIVE_BACKENDS = [pytest.param(CPU, id="cpu"), *ON_GPU]
ALL_BACKENDS = [*NATIVE_BACKENDS, pytest.param(INTERPRETED, id="interpreted")]

# Between them: biases, per-head norms, tied embeddings, scaled rotary positions, 1 to 3 heads to a key.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ARCHITECTURES = [
    pytest.param("llama", {"rope_parameters": LLAMA3_ROPE, "num_attention_heads": 2}, id="llama"),
    pytest.param("qwen2", {"num_attention_heads": 3, "num_key_value_heads": 1}, id="qwen2"),
    pytest.param("qwen3", {"tie_word_embeddings": True, "head_dim": 32}, id="qwen3"),
]


def with_adapter(model):
    add_adapter(model, "base", 4, 8)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # zero at first, which would hide mistakes
            torch.nn.init.normal_(parameter, std=0.05)


def plain_logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    logits = model(input_ids=torch.tensor([prompt_ids + completion_ids[:-1]]), use_cache=False).logits[0]
    logprobs = (logits[len(prompt_ids) - 1 :] / (temperature or 1.0)).log_softmax(1)
    return logprobs[range(len(completion_ids)), completion_ids]


def run_requests(sampler, requests, between_steps=lambda step: None):
    """Each request's one final report."""
    for index, request in enumerate(requests):
        sampler.add(index, request)
    replies = {}
    step = 0
    while sampler.busy:
        replies.update(sampler.step())
        between_steps(step := step + 1)
    return [replies[index] for index in range(len(requests))]


def each_family(families=FAMILIES, interpreted=("gemma2", "gemma4", "gpt_oss", "qwen3_5")):
    """Parameters for `backend` and `family`. Triton's interpreter is slow, so it takes one of each kind."""
    cases = [pytest.param(CPU, name, id=f"cpu-{name}") for name in families]
    for label, backend in (("gpu", GPU_FAMILIES), ("gpu-float32", GPU_FLOAT32)):
        cases += [
            pytest.param(backend, name, id=f"{label}-{name}", marks=pytest.mark.gpu) for name in families
        ]
    for name in (name for name in interpreted if name in families):
        cases.append(pytest.param(INTERPRETED, name, id=f"interpreted-{name}"))
        cases.append(
            pytest.param(
                replace(GPU_FAMILIES, kernels=False),
                name,
                id=f"gpu-without-kernels-{name}",
                marks=pytest.mark.gpu,
            )
        )
    return pytest.mark.parametrize(("backend", "family"), cases)


@contextlib.contextmanager
def routed_as(model, token_values):
    """Makes a plain forward pass take the sampler's experts. In bfloat16, a near tie can go either way."""
    if ROUTING not in token_values:
        yield
        return
    config = model.config.get_text_config()
    top_k, own_topk = config.num_experts_per_tok, torch.topk
    layers = sum(name.endswith(".experts") for name, _ in model.named_modules())
    routing = torch.tensor(list(token_values[ROUTING])).view(-1, layers, top_k)
    each_layer = iter(routing.unbind(1))

    def topk(scores, k, *args, **kwargs):
        if k != top_k or scores.ndim != 2:
            return own_topk(scores, k, *args, **kwargs)
        chosen = next(each_layer)[: len(scores)]
        return scores.gather(1, chosen), chosen

    with mock.patch("torch.topk", topk):
        yield
    assert next(each_layer, None) is None
