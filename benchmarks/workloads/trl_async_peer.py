"""The same single-turn work on TRL's AsyncGRPOTrainer, with its vLLM server on the same card.

Its steps are sized in tokens, so its time is scaled to as many episodes as Etude's step has.
"""

import importlib.util
import json
import os
import subprocess
import sys
import time
import types

from etude.processes.services.ports import free_port
from workloads.trl_peer import reward

# `--async-peer KEY=JSON` changes any of these. Score centering is work that Etude's step does not do.
SETTINGS = {
    "dtype": "bfloat16",
    "token_budget": 8500,
    "gradient_checkpointing": False,
    "score_centering": False,
    "optim": "adamw_torch_fused",
    "cache": "20G",  # the server's
}


def _serve(model, port, context, cache):
    options = {
        "host": "127.0.0.1",
        "port": port,
        "max-model-len": context,
        "kv-cache-memory-bytes": cache,
        "gpu-memory-utilization": 0.2,
        "logprobs-mode": "processed_logprobs",
        "weight-transfer-config": json.dumps({"backend": "nccl"}),
    }
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        "--disable-uvicorn-access-log",
    ]
    # NCCL refuses two ranks on one card, unless it takes them for two machines.
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "NCCL_HOSTID": "server"}
    os.environ["NCCL_HOSTID"] = "trainer"
    flags = [f"--{name}={value}" for name, value in options.items()]
    return subprocess.Popen([*command, *flags], env=environment, stdout=sys.stderr)


def _use_attention_of_torch(trainer_module):
    """TRL downloads FlashAttention-3 through `kernels`. Without that, this is PyTorch's FlashAttention-2."""
    import torch

    def attend(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, **_):
        layout = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return torch.ops.aten._flash_attention_forward(
            q, k, v, *layout, 0.0, causal, False, scale=softmax_scale
        )

    trainer_module._flash_attn = lambda: types.SimpleNamespace(flash_attn_varlen_func=attend)


def time_async_trl(model, prompts, shape, _device, steps, warm_up, changes, scratch):
    port, settings = free_port(), SETTINGS | changes
    server = _serve(model, port, shape.prompt_tokens + shape.reply_tokens + 32, settings.pop("cache"))
    try:
        return _train(model, prompts, shape, steps, warm_up, settings, scratch, port)
    finally:
        server.terminate()
        server.wait()


def _train(model, prompts, shape, steps, warm_up, settings, scratch, port):
    import datasets
    import torch
    import transformers
    import trl
    from trl.trainer import async_grpo_trainer

    has_kernels = bool(importlib.util.find_spec("kernels"))
    if not has_kernels:
        _use_attention_of_torch(async_grpo_trainer)
    trained, ends = [0], []

    class Trainer(trl.AsyncGRPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            trained[0] += (inputs["token_index"] >= 0).sum()
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            torch.cuda.synchronize()
            ends.append((time.monotonic(), int(trained[0]) / shape.reply_tokens))
            taken, episodes = (now - before for now, before in zip(ends[-1], ends[-2:][0], strict=True))
            print(f"TRL's step {len(ends)}: {taken:.2f} s for {episodes:.0f}", file=sys.stderr, flush=True)

    distinct_tokens = shape.tasks * (shape.prompt_tokens + shape.group_size * shape.reply_tokens)
    config = trl.AsyncGRPOConfig(
        output_dir=str(scratch / "trl"),
        max_steps=warm_up + steps,
        num_generations=shape.group_size,
        max_completion_length=shape.reply_tokens,
        gradient_accumulation_steps=round(distinct_tokens / settings["token_budget"]),
        vllm_server_base_url=f"http://127.0.0.1:{port}",
        vllm_server_timeout=300,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": t[0]}]} for t in prompts])
    Trainer(str(model), reward, config, rows, callbacks=[Clock()]).train()
    taken, episodes = (last - first for last, first in zip(ends[-1], ends[warm_up - 1], strict=True))
    return {
        "peer": f"TRL {trl.__version__} AsyncGRPOTrainer, FlashAttention-{3 if has_kernels else 2}",
        "peer_s": taken / episodes * shape.tasks * shape.group_size,
        "peer_settings": settings,
    }
