"""The `agent` work in limited memory, beside the memory plan's estimates. Each case is printed as it ends."""

import argparse
import concurrent.futures
import contextlib
import json
import re
import sys
from typing import NamedTuple

from workloads.agent import qwen_preset
from workloads.step import Shape, project, time_etude
from workloads.training import chosen_cases, time_steps


class Case(NamedTuple):
    family: str
    gib: int  # of the card that the run may use
    changes: dict


_LORA = {"model.lora_rank": 16, "train.lr": 1e-5}
_CASES = {
    "4b": Case("qwen3-4b", 79, {}),
    "1.7b": Case("qwen3", 24, {}),
    "8b-4bit": Case("qwen3-8b", 24, _LORA | {"model.quantization": "4bit"}),
    "4b-device": Case("qwen3-4b", 79, {"train.optimizer_state": "device"}),
    "1.7b-40": Case("qwen3", 40, {}),
    "1.7b-lora": Case("qwen3", 24, _LORA | {"train.kl_coef": 0.001}),
}
_LONG_EPISODES = "long-episodes"  # two of 20,000 tokens, on the whole card
# The cache and the passes are sized by what is left, so the planned peak is a budget. What is held and the
# size of a pass are predictions, and loading measures both.
_FIGURES = {
    "planned_held_gib": r"plan: ([\d.]+) GiB of",
    "held_gib": r"As loaded, ([\d.]+) GiB is held",
    "planned_pass_tokens": r"a pass of ([\d,]+) tokens",
    "pass_tokens": r"a call of over ([\d,]+) tokens",
    "planned_peak_gib": r"a peak of up to ([\d.]+) GiB",
    "host_state_gib": r"with ([\d.]+) GiB of the optimiser's state",
}


@contextlib.contextmanager
def _only_free(gib):
    """Fills the rest of the card from this process, so the run's CUDA context counts against the cap too."""
    import torch

    ballast = torch.empty(
        max(0, torch.cuda.mem_get_info()[0] - gib * 2**30), dtype=torch.uint8, device="cuda"
    )
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


def _plan_figures(project_folder):
    """From the log of the project's latest run."""
    log = max(project_folder.glob("run-*/logs/run.log"), key=lambda file: file.stat().st_mtime)
    plan = re.search(r"Memory plan: .*", log.read_text())[0]
    found = {name: re.search(pattern, plan) for name, pattern in _FIGURES.items()}
    return {name: match and float(match[1].replace(",", "")) for name, match in found.items()}


def _time_case(arguments, case):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # while another process writes the model
        pool.submit(__import__, "torch")
        config, overrides = qwen_preset(argparse.Namespace(**vars(arguments) | {"family": case.family}))
    with _only_free(case.gib):
        result = time_steps(
            config, overrides | case.changes, arguments.device, arguments.steps or 2, warm_up=1
        )
    return {"cap_gib": case.gib} | result | _plan_figures(config.parent)


def _time_long_episodes(arguments):
    shape = Shape(1, 2, 19_000, 1_000)
    return time_etude(arguments, shape, project(arguments, shape)[0], steps=1, warm_up=1)


def run(arguments):
    if arguments.device != "cuda":
        raise SystemExit("This benchmark needs a GPU.")
    results = {}
    for name in chosen_cases(arguments, [*_CASES, _LONG_EPISODES]):
        is_long = name == _LONG_EPISODES
        results[name] = _time_long_episodes(arguments) if is_long else _time_case(arguments, _CASES[name])
        print(json.dumps({"case": name, **results[name]}), file=sys.stderr, flush=True)
    return results
