"""The same step on TRL's GRPOTrainer."""

import functools
import itertools
import statistics
import sys
import time
import zlib

# `--peer KEY=JSON` changes any of these.
SETTINGS = {
    "cuda": {
        "per_device_train_batch_size": 16,
        "bf16": True,
        "model_init_kwargs": {"dtype": "bfloat16"},
        "use_liger_kernel": True,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": 0.2,
    },
    "cpu": {"per_device_train_batch_size": 4, "bf16": False, "use_cpu": True},
}
# TRL has no setting for these. Qwen3.5 would otherwise need an image processor, and FlashInfer.
_TEXT_ONLY_VLLM = {"language_model_only": True, "additional_config": {"gdn_prefill_backend": "triton"}}
_COMMON = {"gradient_checkpointing": False, "optim": "adamw_torch_fused", "beta": 0.0, "learning_rate": 1e-6}


def _user(text):
    return {"role": "user", "content": text}


def reward(completions, **_):
    return [zlib.crc32(completion[0]["content"].encode()) / 2**32 for completion in completions]


def _converse(observations, prompts, trainer):
    """TRL at its best: ids in and ids out, no agent or HTTP, and one training row for each episode."""
    tokenizer = trainer.processing_class
    histories, logprobs, is_sampled = ([[] for _ in prompts] for _ in range(3))
    for turn in zip(*(observations[prompt[0]["content"]] for prompt in prompts), strict=True):
        chats = [[_user(text)] for text in turn]
        observed = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        contexts = [history + ids for history, ids in zip(histories, observed, strict=True)]
        _, replies, scores, *_ = trainer.vllm_generation.generate(contexts, None, 1)
        for row, (ids, reply, own) in enumerate(zip(observed, replies, scores, strict=True)):
            histories[row] += [*ids, *reply]
            logprobs[row] += [0.0] * len(ids) + [ranked[0] for ranked in own]
            is_sampled[row] += [0] * len(ids) + [1] * len(reply)
    starts = [marks.index(1) for marks in is_sampled]
    after = {"completion_ids": histories, "logprobs": logprobs, "env_mask": is_sampled}
    return {
        "prompt_ids": [history[:start] for history, start in zip(histories, starts, strict=True)],
        **{
            name: [row[start:] for row, start in zip(rows, starts, strict=True)]
            for name, rows in after.items()
        },
    }


def time_trl(model, prompts, shape, device, steps, warm_up, changes, scratch, images=()):
    """`images` are files, one for each prompt."""
    import datasets
    import torch
    import transformers
    import trl

    settings = _COMMON | SETTINGS[device] | changes
    ends = []
    if settings.get("use_vllm"):
        from trl.generation import vllm_generation

        settings["vllm_max_model_length"] = shape.turns * (shape.prompt_tokens + shape.reply_tokens) + 32
        if not images and "vision_config" in transformers.AutoConfig.from_pretrained(model):
            vllm_generation.LLM = functools.partial(vllm_generation.LLM, **_TEXT_ONLY_VLLM)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.monotonic())
            print(f"TRL's step {len(ends)}: {ends[-1] - ends[-2:][0]:.2f} s", file=sys.stderr, flush=True)

    config = trl.GRPOConfig(
        output_dir=str(scratch / "trl"),
        max_steps=warm_up + steps,
        num_generations=shape.group_size,
        gradient_accumulation_steps=shape.tasks * shape.group_size // settings["per_device_train_batch_size"],
        max_completion_length=shape.reply_tokens,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    rows = datasets.Dataset.from_list([{"prompt": [_user(turns[0])]} for turns in prompts])
    if images:
        rows = rows.add_column("image", list(map(str, images))).cast_column("image", datasets.Image())
    loader = transformers.AutoProcessor if images else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(model, padding_side="left")
    rollout = (
        functools.partial(_converse, {turns[0]: turns for turns in prompts}) if shape.turns > 1 else None
    )
    trainer = trl.GRPOTrainer(
        str(model),
        reward,
        config,
        rows,
        processing_class=tokenizer,
        callbacks=[Clock()],
        rollout_func=rollout,
    )
    if images:  # Etude trains only the text model, so the peer must not pay for more
        for part in (trainer.model.model.vision_model, trainer.model.model.connector):
            part.requires_grad_(False)
    trainer.train()
    times = [later - earlier for earlier, later in itertools.pairwise(ends[warm_up - 1 :])]
    return {
        "peer": f"TRL {trl.__version__} GRPOTrainer",
        "peer_s": statistics.median(times),
        "peer_steps_s": times,
        "peer_settings": settings,
        "peer_peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None,
    }
