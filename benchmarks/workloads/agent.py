"""The SQL recipe's `qwen` preset on Spider, with all three turns taken and every group trained."""

from etude.recipes.sql.project import create_project
from workloads.floor import device_rates, floor_s
from workloads.models import model_for
from workloads.training import AGENTS, MAX_GAP, time_steps

_QUERY_TOKENS, _CHECK_TOKENS, _TURNS = 64, 128, 3


def qwen_preset(arguments):
    """A random model's query never runs, so it is always checked and rewritten."""
    if not arguments.spider:
        raise SystemExit("This benchmark needs Spider: give --spider FOLDER.")
    folder = arguments.models / "spider-project"
    if not folder.exists():
        create_project(folder, "qwen", spider=arguments.spider)
    overrides = {
        "model.path": str(model_for(arguments)),
        "model.device": arguments.device,
        "model.chat_template_kwargs": {},
        "agent.scorer": f"{AGENTS / 'arbitrary_sql_reward.py'}:score",
        "agent.options.query_max_tokens": _QUERY_TOKENS,
        "agent.options.check_max_tokens": _CHECK_TOKENS,
        "data.val": "none",
        "sampling.speculate": "false",
        "train.max_logprob_gap": MAX_GAP,
    }
    return folder / "config.toml", overrides


def run(arguments):
    config, overrides = qwen_preset(arguments)
    # Its passes have many sizes, and each size's graph is captured when it first occurs.
    result = time_steps(config, overrides, arguments.device, arguments.steps or 5, warm_up=3)
    rates = device_rates(arguments)
    decode_steps = _TURNS * _QUERY_TOKENS + (_TURNS - 1) * _CHECK_TOKENS
    trained = 32 * 4 * _TURNS * _QUERY_TOKENS
    if result["tokens_sampled"] < 0.99 * 32 * 4 * decode_steps:
        raise SystemExit(f"Not every turn was taken at full length: {result}")
    floor = floor_s(
        model_for(arguments),
        rates,
        prefilled=result["tokens_computed"] - trained,
        sampled=result["tokens_sampled"],
        decode_steps=decode_steps,
        learned=result["tokens_computed"],
        trained=trained,
    )
    return rates | result | {"floor_s": floor}
