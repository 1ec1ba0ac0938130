"""Trains through a real sampling server on the learner's GPU, and times each way of sending it weights."""

import json
import re
import shlex
import statistics
import sys
import threading

from workloads.models import model_for
from workloads.training import training, wait_for_lines, write_project

ROUTES = ("ipc", "nccl", "disk", "sglang")
_CONTEXT = 1024
_TASKS = 4
_LIMIT_S = 300
_VLLM = (
    f"--logprobs-mode processed_logprobs --enforce-eager --max-model-len {_CONTEXT} --max-num-seqs 32 "
    "--kv-cache-memory-bytes 1G --gpu-memory-utilization 0.05"  # it asks that this share is free
)
_SGLANG = f"--context-length {2 * _CONTEXT} --max-total-tokens 8192"
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_ENVIRONMENTS = {
    "ipc": {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
    # NCCL refuses two ranks on one GPU, unless it takes them for two machines. It then uses sockets.
    "nccl": {"NCCL_HOSTID": "server", "NCCL_IB_DISABLE": "1"},
}


def sampler_tables(route, model, server):
    if route == "sglang":
        program, flags = "sglang.launch_server", ["--model-path", str(model), *_SGLANG.split()]
    else:
        program, flags = "vllm.entrypoints.cli.main", ["serve", str(model), *_VLLM.split()]
    if route in _ENVIRONMENTS:
        flags += ["--weight-transfer-config", json.dumps({"backend": route})]
    start = shlex.split(server) if server else [sys.executable, "-m", program]
    command = [*start, *flags, "--host", "127.0.0.1", "--port", "{port}"]
    environment = _LOOPBACK | _ENVIRONMENTS.get(route, {})
    return (
        f'[sampler]\nengine = "{"sglang" if route == "sglang" else "vllm"}"\nservice = "server"\n'
        f'timeout_s = 90\n[[services]]\nname = "server"\ncommand = {json.dumps(command)}\n'
        f"start_timeout_s = {_LIMIT_S}\n[services.env]\n"
    ) + "".join(f'{name} = "{value}"\n' for name, value in environment.items())


def measure(arguments, route, model, tasks):
    config = write_project(arguments.scratch / route, model, arguments.device, tasks, "single_turn.py")
    config.write_text(config.read_text() + sampler_tables(route, model, arguments.server))
    settings = {
        "model.max_context": _CONTEXT,
        "sampling.max_tokens": 16,
        "train.tasks_per_step": _TASKS,
        "train.group_size": 4,
        "train.micro_batch_tokens": 1024,
        "agent.workers": 1,
    }
    run_dir = config.parent / "run"
    with training(config, settings) as process:
        limit = threading.Timer(_LIMIT_S, process.kill)
        limit.start()
        try:
            lines = wait_for_lines(process, run_dir / "metrics.jsonl", 1 + (arguments.steps or 4))
        except SystemExit as failure:
            for log in sorted(run_dir.glob("logs/*.log")):
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-6000:]}", file=sys.stderr)
            return {"failed": str(failure)}
        finally:
            limit.cancel()
    rows = [json.loads(line) for line in lines]
    syncs_s = [row["sync_s"] for row in rows[1:]]  # a step holds the sync of the update before it
    return {
        # More than one means that it fell back.
        "went": re.findall(r"Weights go to service 'server' (.*)", (run_dir / "logs/run.log").read_text()),
        "sync_s": statistics.median(syncs_s),
        "syncs_s": syncs_s,
        "logprob_gaps": [row["logprob_gap"] for row in rows],
        "updates": sum(row["updates"] for row in rows),
    }


def run(arguments):
    model = model_for(arguments) if arguments.random else arguments.model
    tasks = [{"prompt": f"Write a poem about the number {number}."} for number in range(4 * _TASKS)]
    results = {"model": arguments.family if arguments.random else model}
    for route in arguments.route or ROUTES[:3]:
        results[route] = measure(arguments, route, model, tasks)
        print(f"{results['model']}, {route}: {json.dumps(results[route])}", file=sys.stderr, flush=True)
    return results
