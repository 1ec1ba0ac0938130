"""Compiles kernels for a GPU that need not be here, and prints each one's shared memory as JSON.

Usage: python compile_for.py CAPABILITY
"""

import json
import sys

import numpy as np
import torch
import triton
from support.families import tiny_family
from support.models import tiny_model
from triton.backends.compiler import GPUTarget

from etude.learner.batch import Example
from etude.learner.heads import LogprobHead
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.packing import pack_trees
from etude.learner.passes import tree_pass
from etude.learner.paths import sorted_paths
from etude.model.architecture import AttentionLayer
from etude.model.fused import kernel_decoder
from etude.model.kernels import launch, paged_attention, skinny_gemm, tree_tiles
from etude.model.kernels.adam import adam_step, round_into
from etude.model.kernels.tree_attention import TreeAttention
from etude.model.policy import place
from etude.model.tracing import trace
from etude.sampler.embedded.base import Sequence
from etude.sampler.embedded.cache import KVCache
from etude.sampler.embedded.drafter import Drafter
from etude.sampler.embedded.drafts import Drafts
from etude.sampler.embedded.kernel_runner import KernelRunner
from etude.sampler.embedded.scheduler import Scheduler, SchedulerLimits
from etude.sampler.protocol import SampleRequest


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


compiled = {}
run_kernel = triton.JITFunction.run


def compile_only(self, *args, **kwargs):
    kernel = run_kernel(self, *args, **kwargs | {"warmup": True})
    compiled[kernel.hash] = (f"{self.__module__.rpartition('.')[2]}.{self.__name__}", kernel.metadata.shared)
    for tensor in args:  # nothing runs, and later steps would index with what was never written
        if (
            isinstance(tensor, torch.Tensor)
            and self.__name__ in ("_sample", "_propose")
            and tensor.dtype == torch.int64
        ):
            tensor.zero_()


def run(decoder, length):
    limits = SchedulerLimits(256, 16, 8, 4096, 2, state_slots=4)
    scheduler, passes = Scheduler(limits), KernelRunner(decoder, KVCache(decoder, 4096, 4), limits, 4000)
    sequence = Sequence(0, SampleRequest([1] * length, 2, 1.0, 0))
    scheduler.add(sequence)
    with torch.no_grad():
        while spans := scheduler.schedule_prefill():
            passes.prefill(spans)
        sequence.extend([1], [0.0], 0, ())
        passes.decode(scheduler.schedule_decode(1), 1)
        if not decoder.architecture.recurrent:
            drafts = Drafts(Drafter(torch.device("cpu")), 4000, use_kernel=True)
            passes.speculate(scheduler.schedule_decode(1, 2 if length == 18 else 8), 1, drafts)
    (tree,) = pack_trees(sorted_paths([Example([1] * length, [2, 3])]), length + 1)
    for head in (LogprobHead(), LogprobHead(with_entropy=True)):
        tree_pass(
            decoder, MicroBatchLimits(4096, 4096, 16), tree, head, lambda _, read: read.sum()
        ).backward()


triton.runtime.driver.set_active(AbsentGpu())
triton.JITFunction.run = compile_only
# Hopper has tiles and launch options of its own, which are chosen by a tensor's device.
for module in (launch, paged_attention, skinny_gemm, tree_tiles):
    module.gpu_generation = lambda _: int(sys.argv[1]) // 10


def compile_models():
    """Returns the number of kernels that were compiled again for another length."""
    models = [
        tiny_model("qwen3", head_dim=128, num_attention_heads=16, num_key_value_heads=8),
        tiny_family(
            "gemma4", head_dim=256, global_head_dim=512, num_attention_heads=8, num_key_value_heads=1
        ),
        tiny_family("qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128),
    ]
    wide = torch.zeros(64)
    chunks = [(0, (wide, wide, wide, wide, wide.bfloat16()))]
    adam_step(chunks, torch.optim.AdamW([wide]).param_groups[0], 1, 1.0)
    round_into(wide.bfloat16(), wide, 64)
    recompiled = 0
    for model in models:
        place(model, torch.device("cpu"), torch.bfloat16, trainable=True)
        decoder = kernel_decoder(model, trace(model))
        run(decoder, 18)
        first = len(compiled)
        for length in (1, 15, 32, 131):
            run(decoder, length)
        recompiled += len(compiled) - first
    return recompiled


def compile_attention(width, keys, is_decode):
    """The largest variants: with a window, and for images whose tokens see later ones."""
    layer = AttentionLayer(0, 2, 2, width, 1.0, 512, None, 0)
    heads, nodes, indices = torch.zeros(keys, 2, width).bfloat16(), np.arange(keys), torch.zeros(4).long()
    queries = heads[:4].clone().requires_grad_()
    TreeAttention(nodes + 1, nodes, layer, queries, nodes % 4)(
        layer, queries, heads, heads, None
    ).sum().backward()
    plan = (indices, indices.int(), indices.int(), indices)
    paged_attention.attend(
        layer, queries, None, *plan, page_size=16, tile=64, is_decode=is_decode, lookahead=indices
    )


if sys.argv[1] == "90":  # only what differs there
    recompiled = 0
    compile_attention(128, 9000, is_decode=True)
    for rows, activation in ((32, "silu"), (32, None), (128, None)):
        factors = (torch.zeros(count, 2048).bfloat16() for count in (rows, 4096))
        skinny_gemm.skinny_linear(*factors, activation)
else:
    recompiled = compile_models()
    compile_attention(256, 4, is_decode=False)
print(json.dumps({"kernels": sorted(compiled.values()), "recompiled": recompiled}))
