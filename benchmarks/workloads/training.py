"""Runs `etude train` as a user would, and reads its metrics."""

import contextlib
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

AGENTS = Path(__file__).parents[1] / "agents"
MAX_GAP = 0.2  # random weights magnify bfloat16's rounding, to about 0.07 in transformers' own pass
# The command, less its check of the disk: no benchmark waits for a checkpoint, and one may take 45 GiB.
_ETUDE = (
    "from etude.store.run_folder import RunFolder; RunFolder.require_space = lambda *_: None; "
    "from etude.cli.main import main; main()"
)
_PHASES = ("sample_s", "agent_wait_s", "learn_s", "save_s")


def chosen_cases(arguments, known):
    """Those that `--case` names, or else all."""
    if unknown := set(arguments.case) - set(known):
        raise SystemExit(f"There is no case {min(unknown)}. Choose from {', '.join(known)}.")
    return arguments.case or list(known)


def write_project(folder, model, device, tasks, agent):
    """The agent is a file in agents/, with `solve` and `score`. Workloads change the rest by overrides."""
    folder.mkdir()
    (folder / "train.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    settings = {
        "run_dir": "run",
        "model.path": str(model),
        "model.device": device,
        "data.train": "train.jsonl",
        "train.max_logprob_gap": MAX_GAP,
        "sampling.speculate": False,  # random weights say nothing about drafts
        "agent.function": f"{AGENTS / agent}:solve",
        "agent.scorer": f"{AGENTS / agent}:score",
    }
    (folder / "config.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    )
    return folder / "config.toml"


@contextlib.contextmanager
def training(config, overrides, env=None):
    """The run is killed at the end: its last checkpoint is not part of any measurement."""
    settings = [f"{key}={value}" for key, value in {"train.steps": 10**6, **overrides}.items()]
    process = subprocess.Popen([sys.executable, "-c", _ETUDE, "train", config, *settings], env=env)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()
            psutil.wait_procs(children, timeout=10)


def wait_for_lines(process, file, count):
    while not file.exists() or len(lines := file.read_text().split("\n")[:-1]) < count:
        if process.poll() is not None:
            raise SystemExit(f"etude train exited with code {process.returncode}")
        time.sleep(0.01)
    return lines[:count]


def time_steps(config, overrides, device, steps, warm_up=2):
    """Means over `steps` steps. `etude_s` is by the wall clock, so it includes the time between steps."""
    run_dir = config.parent / f"run-{time.monotonic_ns()}"
    with training(config, {"run_dir": str(run_dir), **overrides}) as process:
        if warm_up:
            wait_for_lines(process, run_dir / "metrics.jsonl", warm_up)
        started = time.monotonic()
        with _gpu_readings(device) as readings:
            lines = wait_for_lines(process, run_dir / "metrics.jsonl", warm_up + steps)
            elapsed = time.monotonic() - started
        command_bytes = psutil.Process(process.pid).memory_info().rss
    rows = [json.loads(line) for line in lines[warm_up:]]

    def mean(key):
        return statistics.fmean(row[key] for row in rows)

    if any(row["signal_share"] < 1 or row["episodes_failed"] or row["episodes_unscored"] for row in rows):
        raise SystemExit(f"Not every group was trained: {rows}")
    return {
        "etude_s": elapsed / steps,
        "steps_s": [row["step_s"] for row in rows],
        "phases": {phase: mean(phase) for phase in _PHASES},
        "gpu_busy": statistics.fmean(readings) / 100 if readings else None,
        "max_lag": max(row["max_lag"] for row in rows),
        "peak_memory_gib": rows[-1]["peak_memory_gib"],
        "command_memory_gib": command_bytes / 2**30,  # its process holds the gateway and the episodes
        "stored_mb_per_step": _stored_bytes(run_dir) / 1e6 / (warm_up + steps),
        "tokens_sampled": statistics.fmean(row["tokens_per_s"] * row["step_s"] for row in rows),
        **{key: mean(key) for key in ("tokens_total", "tokens_computed", "logprob_gap", "stale_share")},
    }


def _stored_bytes(run_dir):
    with contextlib.closing(sqlite3.connect(run_dir / "episodes.sqlite")) as store:
        return store.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()[0]


@contextlib.contextmanager
def _gpu_readings(device):
    """The driver's own figure: the percentage of time in which a kernel was running."""
    readings = []
    if device != "cuda":
        yield readings
        return
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = [
        "nvidia-smi",
        f"--id={gpu}",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        "50",
    ]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as sampler:
        reader = threading.Thread(target=lambda: readings.extend(map(float, sampler.stdout)))
        reader.start()
        try:
            yield readings
        finally:
            sampler.terminate()
            reader.join()
