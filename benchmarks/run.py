"""Runs one benchmark, and prints its result last. docs/status.md explains each."""

import argparse
import importlib
import json
import tempfile
from pathlib import Path

from workloads.models import FAMILIES, SMOL
from workloads.sync import ROUTES

NAMES = (
    "step",
    "long",
    "turns",
    "longest",
    "sampler",
    "constrained",
    "images",
    "speculation",
    "agent",
    "stragglers",
    "gateway",
    "workspace",
    "startup",
    "memory",
    "distill",
    "scaling",
    "sync",
    "soak",
    "large_schema",
)


def _settings(given):
    pairs = (setting.partition("=") for setting in given)
    return {key: json.loads(value) for key, _, value in pairs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--family", choices=FAMILIES, default="qwen3", help="the model's shape, on a GPU")
    parser.add_argument("--case", action="append", default=[], help="only this case, for memory and scaling")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--steps", type=int, help="steps to time, after the warm-up")
    parser.add_argument("--no-peer", action="store_true", help="time Etude alone")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="KEY=JSON", help="change a peer's setting"
    )
    parser.add_argument(
        "--async-peer", nargs="*", metavar="KEY=JSON", help="for step and long: time AsyncGRPOTrainer too"
    )
    parser.add_argument("--spider", type=Path, help="Spider's folder, for the benchmarks that use it")
    parser.add_argument("--model", default=SMOL, help="a real model, for speculation and sync")
    parser.add_argument("--route", action="append", choices=ROUTES, help="for sync; default: vLLM's three")
    parser.add_argument("--random", action="store_true", help="for sync: --family in place of --model")
    parser.add_argument("--server", help="for sync: the server's command, if it has its own environment")
    parser.add_argument("--warm-start", type=int, default=0, help="supervised steps first, for speculation")
    parser.add_argument("--models", type=Path, help="keep the generated models here, for the next run")
    arguments = parser.parse_args()
    if arguments.device == "cpu" and arguments.family != "qwen3":
        parser.error("--family is for a GPU. Leave it out with --device cpu.")
    if arguments.async_peer is not None and arguments.name not in ("step", "long"):
        parser.error("--async-peer is for step and long. Leave it out.")
    arguments.peer = _settings(arguments.peer)
    if arguments.async_peer is not None:
        arguments.async_peer = _settings(arguments.async_peer)
    with tempfile.TemporaryDirectory(prefix="etude-benchmark-") as scratch:
        arguments.scratch = Path(scratch)
        arguments.models = (arguments.models or arguments.scratch).resolve()
        result = importlib.import_module(f"workloads.{arguments.name}").run(arguments)
    if result.get("peer_s"):
        result["ratio"] = result["peer_s"] / result["etude_s"]
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps({"benchmark": arguments.name, **rounded}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
