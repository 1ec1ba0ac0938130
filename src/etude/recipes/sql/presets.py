"""The settings that a new project starts from."""

import tomllib
from dataclasses import dataclass

from etude.recipes.sql.data.demonstrations import DemonstrationPlan
from etude.recipes.sql.options import SqlOptions, parse_options


@dataclass(frozen=True)
class Preset:
    name: str
    settings: str
    """The part of `config.toml` that does not depend on the data."""
    demonstrations: DemonstrationPlan

    @property
    def options(self) -> SqlOptions:
        return parse_options(tomllib.loads(self.settings)["agent"]["options"])


_FAST = """
[agent.options]
max_turns = 2
check = "execution"
query_max_tokens = 48

[model]
path = "HuggingFaceTB/SmolLM2-135M-Instruct"

[warm_start]
data = "demonstrations.jsonl"
steps = 2
batch_size = 4
lr = 1e-4

[train]
steps = 2
tasks_per_step = 4
group_size = 4
lr = 2e-5

[validation]
limit = 8
"""

_SMOL = """
[agent.options]
max_turns = 3
check = "execution"
prompts = "linked"
query_max_tokens = 128

[model]
path = "HuggingFaceTB/SmolLM2-135M-Instruct"

[warm_start]
data = "demonstrations.jsonl"
epochs = 1
batch_size = 32
lr = 3e-4
lr_schedule = "linear"
warmup_steps = 15

[sampling]
temperature = 1.3  # after the warm start, most groups would give one answer eight times

[train]
steps = 200
tasks_per_step = 32
group_size = 8
lr = 3e-5
lr_schedule = "linear"
warmup_steps = 5
max_staleness = 1

[validation]
every = 50
"""

_SMOL_LARGE = """
[agent.options]
max_turns = 3
check = "execution"
prompts = "linked"
query_max_tokens = 160

[model]
path = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

[warm_start]
data = "demonstrations.jsonl"
epochs = 1
batch_size = 32
lr = 6e-5
lr_schedule = "linear"
warmup_steps = 15

[sampling]
temperature = 1.1

[train]
steps = 160
tasks_per_step = 32
group_size = 8
prioritize_tasks = true
lr = 1e-5
lr_schedule = "linear"
warmup_steps = 5
max_staleness = 1

[validation]
every = 40
"""

_LARGER_MODEL = """
[agent.options]
max_turns = 3
check = "model"
query_max_tokens = 256
check_max_tokens = 64

[model]
{model}

# To learn from demonstrations before RL:
# [warm_start]
# data = "demonstrations.jsonl"
# lr = 1e-5

[train]
epochs = 2
tasks_per_step = 32
group_size = 4
lr = 1e-6
clip_low = 0.2
clip_high = 0.3
roles = ["write", "rewrite"]

[validation]
every = 32
"""

_QWEN = """\
path = "Qwen/Qwen3-1.7B"
chat_template_kwargs = { enable_thinking = false }"""

_LLAMA = """\
path = "meta-llama/Llama-3.2-1B-Instruct"
chat_template_kwargs = { date_string = "26 Jul 2024" }  # else the prompt changes every day"""

PRESETS = {
    preset.name: preset
    for preset in [
        Preset("fast", _FAST, DemonstrationPlan(max_tasks=64)),
        Preset("smol", _SMOL, DemonstrationPlan(unseen_share=0.3, repair_every=4)),
        Preset("smol-1.7b", _SMOL_LARGE, DemonstrationPlan(unseen_share=0.25, repair_every=4)),
        Preset("qwen", _LARGER_MODEL.format(model=_QWEN), DemonstrationPlan(max_tasks=1000)),
        Preset("llama", _LARGER_MODEL.format(model=_LLAMA), DemonstrationPlan(max_tasks=1000)),
    ]
}
