"""Times `etude ui` and `etude report` in Chromium, on a generated run. docs/status.md explains it."""

import argparse
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from etude.records import Call, Episode, Evaluation
from etude.store.run_folder import RunFolder
from etude.store.validations import Validation

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.browser import launch
from support.dashboards import long_episode, new_run

TASKS, GROUP_SIZE, VAL_TASKS, VAL_EVERY = 32, 4, 500, 100
METRICS = ("entropy", "kl", "logprob_gap", "no_signal_share", "grad_norm", "loss", "step_s", "sample_s")


def generate(path, episodes):
    """Three calls an episode, each with a prompt of 2,500 characters or 700 tokens and a reply of 64."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(2000)]

    def text(length):
        return " ".join(draw.choices(words, k=length // 8))

    def group(split, group_id, size):
        task, messages = {"question": text(80), "query": text(160)}, [{"role": "user", "content": text(2500)}]
        tokens = [1] * 700, [2] * 64, [-0.5] * 64, [0] * 64
        for member in range(size):
            calls = [
                Call("", role, messages, text(200), "stop", 1.0, 64, *tokens) for role in ("a", "b", "c")
            ]
            scored = {"outcome": "scored", "calls": calls, "answer": calls[-1].reply}
            yield Episode(f"{group_id}-{member}", group_id, split, task, reward=draw.randrange(2), **scored)

    folder = new_run(path)
    for step in range(1, -(-episodes // (TASKS * GROUP_SIZE)) + 1):
        batch = [
            e for task in range(TASKS) for e in group("train", f"train-{step * TASKS + task}", GROUP_SIZE)
        ]
        folder.episodes.put(step, "train", "rl", batch)
        folder.metrics.append({"step": step} | {name: draw.random() for name in ["reward_mean", *METRICS]})
        if step % VAL_EVERY == 1:
            batch = [e for task in range(VAL_TASKS) for e in group("val", f"val-{step}-{task}", 1)]
            folder.episodes.put(step, "val", "rl", batch)
            result = Evaluation("rl", step, draw.random(), VAL_TASKS, 0, 0, {})
            folder.validation_log.append(Validation(result).as_row())


def command(*arguments):
    return [sys.executable, "-m", "etude", *map(str, arguments)]


@contextlib.contextmanager
def dashboard(run_dir):
    with subprocess.Popen(command("ui", run_dir), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


def seconds_until(page, url, selector, started=None):
    """From a blank page to the element, drawn."""
    started = started or time.perf_counter()
    page.goto(url)
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector, timeout=120_000)
    seconds = time.perf_counter() - started
    page.goto("about:blank")
    return seconds


def time_views(page, run_dir):
    started = time.perf_counter()
    with dashboard(run_dir) as url:
        return {
            "command_to_curves_s": seconds_until(page, url, ".series path", started),
            "curves_s": seconds_until(page, url, ".series path"),
            "episodes_s": seconds_until(page, f"{url}#view=episodes", ".call"),
            "before_and_after_s": seconds_until(page, f"{url}#view=changes", ".call"),
            "outcome_found_nowhere_s": seconds_until(page, f"{url}#view=episodes&outcome=failed", ".empty"),
            "text_found_nowhere_s": seconds_until(page, f"{url}#view=episodes&text=no+such+1", ".empty"),
            "text_found_in_oldest_s": seconds_until(page, f"{url}#view=episodes&text=train-32-0", ".call"),
        }


def time_long_episodes(page, run_dir):
    """A group of 16 episodes of 30 turns, each with 5 KB from a tool."""
    new_run(run_dir).episodes.put(1, "train", "rl", [long_episode("train-1", member) for member in range(16)])
    with dashboard(run_dir) as url:
        seconds = seconds_until(page, f"{url}#view=episodes", ".call")
        page.goto(f"{url}#view=episodes")
        height = page.locator(".columns").evaluate("node => node.scrollHeight")
        loaded = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.transferSize)")
    screens = height / page.viewport_size["height"]
    return {"long_group_s": seconds, "long_group_screens": screens, "long_group_mb": sum(loaded) / 1e6}


def time_report(page, run_dir, out):
    started = time.perf_counter()
    subprocess.run(command("report", run_dir, out), check=True, stdout=sys.stderr)
    return {
        "report_write_s": time.perf_counter() - started,
        "report_mb": out.stat().st_size / 1e6,
        "report_open_s": seconds_until(page, out.as_uri(), ".series path"),
        "report_episodes_s": seconds_until(page, f"{out.as_uri()}#view=episodes", ".call"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000, help="training episodes to generate")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--run", type=Path, help="keep the generated run here, for the next time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="etude-benchmark-") as scratch, sync_playwright() as playwright:
        run_dir = arguments.run or Path(scratch) / "run"
        if not run_dir.exists():
            generate(run_dir, arguments.episodes)
        page = launch(playwright).new_page(viewport={"width": 1440, "height": 900}, bypass_csp=True)
        trials = [time_views(page, run_dir) for _ in range(arguments.repeats)]
        result = {name: statistics.median(trial[name] for trial in trials) for name in trials[0]}
        result |= time_long_episodes(page, Path(scratch) / "long")
        result |= time_report(page, run_dir, Path(scratch) / "report.html")
        result["database_gb"] = RunFolder(run_dir).episodes.path.stat().st_size / 1e9
        result["load_average"] = os.getloadavg()[0]
    print(json.dumps({name: round(value, 2) for name, value in result.items()}, indent=2))


if __name__ == "__main__":
    main()
