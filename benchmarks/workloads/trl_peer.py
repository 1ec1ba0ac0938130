"""The same step on TRL's GRPOTrainer."""

import itertools
import statistics
import time
import zlib

_WARM_UP = 2

# `--peer KEY=JSON` changes any of these.
SETTINGS = {
    "cuda": {"per_device_train_batch_size": 16, "bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}},
    "cpu": {"per_device_train_batch_size": 4, "bf16": False, "use_cpu": True},
}
_COMMON = {"gradient_checkpointing": False, "optim": "adamw_torch_fused", "beta": 0.0, "learning_rate": 1e-6}


def time_trl(model, prompts, shape, device, steps, changes, scratch):
    import datasets
    import torch
    import transformers
    import trl

    settings = _COMMON | SETTINGS[device] | changes
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.monotonic())

    def reward(completions, **_):
        return [zlib.crc32(completion[0]["content"].encode()) / 2**32 for completion in completions]

    config = trl.GRPOConfig(
        output_dir=str(scratch / "trl"),
        max_steps=_WARM_UP + steps,
        num_generations=shape.group_size,
        gradient_accumulation_steps=shape.tasks * shape.group_size // settings["per_device_train_batch_size"],
        max_completion_length=shape.reply_tokens,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    rows = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts]
    )
    trl.GRPOTrainer(str(model), reward, config, rows, callbacks=[Clock()]).train()
    times = [later - earlier for earlier, later in itertools.pairwise(ends[_WARM_UP - 1 :])]
    return {
        "peer": f"TRL {trl.__version__} GRPOTrainer",
        "peer_s": statistics.median(times),
        "peer_steps_s": times,
        "peer_settings": settings,
        "peer_peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None,
    }
