"""SmolLM2-135M on a real vLLM server. Set ETUDE_TEST_VLLM to the `vllm` command of its environment."""

import importlib.util
import json
import os
import socket
import statistics
import sys

import pytest
import torch
from support.policies import plain_logprobs
from support.projects import Project, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude

VLLM = os.environ.get("ETUDE_TEST_VLLM")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.8

SAMPLER = """
[sampler]
engine = "vllm"
service = "vllm"

[[services]]
name = "vllm"
command = {command}

[services.env]
{environment}
VLLM_HOST_IP = "127.0.0.1"
GLOO_SOCKET_IFNAME = "lo"
NCCL_SOCKET_IFNAME = "lo"
VLLM_CPU_OMP_THREADS_BIND = "nobind"
"""
FLAGS = (
    "--host 127.0.0.1 --port {port} --logprobs-mode processed_logprobs --enforce-eager "
    "--max-model-len 512 --kv-cache-memory-bytes 200M --enable-prefix-caching"
)
OWN_PACKAGES = 'PYTHONPATH = ""'
GPU_ENVIRONMENTS = {
    "ipc": 'VLLM_ALLOW_INSECURE_SERIALIZATION = "1"',
    "nccl": 'NCCL_HOSTID = "server"\nNCCL_IB_DISABLE = "1"',  # or NCCL refuses two ranks on one GPU
    "disk": "",
}
AGENT = """
import zlib

from letters import chat


def solve(task, llm):
    return chat(llm, "writer", [{"role": "user", "content": task["prompt"]}])


def score(task, answer):
    return zlib.crc32(answer.encode()) / 2**32
"""


def train_through(tmp_path, sampler, settings):
    """Returns the largest gap, the last step's distance from the untrained model, and the run's log."""
    project = Project(tmp_path, MODEL)
    project.config.write_text(project.config.read_text() + sampler)
    (tmp_path / "agent.py").rename(tmp_path / "letters.py")
    (tmp_path / "agent.py").write_text(AGENT)
    # Every step has this prompt, which is longer than a block of the cache, so a stale entry would show.
    prompt = " ".join(f"Box {n} is on shelf {n + 1}." for n in range(12)) + " Write a poem about them."
    write_rows(tmp_path / "train.jsonl", [{"prompt": prompt, "secret": 1}])
    usual = ["model.max_context=512", "sampling.max_tokens=6", f"sampling.temperature={TEMPERATURE}"]
    try:
        etude.train(project.config, [*usual, "train.steps=4", "train.tasks_per_step=1", *settings])
    except BaseException:
        for log in project.run.logs.glob("*.log"):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-6000:]}")
        raise

    rows, log = project.run.metrics.read(), (project.run.logs / "run.log").read_text()
    untrained, distances = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for call in [episode.calls[0] for episode in project.run.episodes.read() if episode.step == 4]:
        assert len(call.prompt_ids) > 128
        with torch.no_grad():
            before = plain_logprobs(untrained, call.prompt_ids, call.completion_ids, TEMPERATURE)
        distances += (before - torch.tensor(call.logprobs)).abs().tolist()
    gaps, moved = [row["logprob_gap"] for row in rows], statistics.fmean(distances)
    print(f"\nGaps {gaps}; to the untrained model {moved}; syncs {[row['sync_s'] for row in rows[1:]]} s")
    assert [(row["episodes_scored"], row["stale_share"]) for row in rows] == [(4, 0)] * 4
    assert all(row["grad_norm"] > 0 for row in rows[:-1])  # by the last step, all replies may be the same
    return max(gaps), moved, log


@pytest.mark.skipif(not VLLM, reason="set ETUDE_TEST_VLLM to a vllm command")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_sampler_agrees_with_the_learner_after_each_update(tmp_path, lora):
    command = [VLLM, "serve", MODEL, *FLAGS.split(), "--dtype", "float32", *["--enable-lora"] * lora]
    settings = ["model.lora_rank=8", "train.lr=2e-4"] if lora else ["train.lr=1e-5"]
    sampler = SAMPLER.format(command=command, environment=OWN_PACKAGES)
    gap, moved, _ = train_through(tmp_path, sampler, settings)
    assert gap < 1e-3 and moved > 1e-2


@pytest.mark.gpu
@pytest.mark.skipif(
    not VLLM and not importlib.util.find_spec("vllm"), reason="install vLLM, or set ETUDE_TEST_VLLM"
)
@pytest.mark.timeout(420)
@pytest.mark.parametrize("route", GPU_ENVIRONMENTS)
def test_training_through_a_server_on_the_learners_gpu(tmp_path, route):
    start = [VLLM] if VLLM else [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    command = [*start, "serve", MODEL, *FLAGS.split(), "--gpu-memory-utilization", "0.03"]
    command += ["--max-num-seqs", "16"]
    if route != "disk":
        command += ["--weight-transfer-config", json.dumps({"backend": route})]
    sampler = SAMPLER.format(
        command=f"{command}\nstart_timeout_s = 240",
        environment=f"{GPU_ENVIRONMENTS[route]}\n{OWN_PACKAGES if VLLM else ''}",
    )
    settings = ["model.device=cuda", "sampler.timeout_s=90", "train.micro_batch_tokens=1024"]
    settings += ["sampling.max_tokens=16", "train.lr=1e-4", "train.max_logprob_gap=0.2"]
    gap, moved, log = train_through(tmp_path, sampler, settings)
    went = [line for line in log.splitlines() if "Weights go to" in line]
    assert len(went) == 1 and ("through the disk" if route == "disk" else f"by {route.upper()}") in went[0], (
        log
    )
    assert moved > 3 * gap and "does not repeat itself" not in log


@pytest.mark.skipif(not VLLM, reason="set ETUDE_TEST_VLLM to a vllm command")
@pytest.mark.timeout(1800)
def test_a_served_teacher_gives_the_same_step_as_a_local_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"{[VLLM, 'serve', MODEL, *FLAGS.split(), '--dtype', 'float32']}\nport = {port}"
    service = SAMPLER.format(command=f"{command}\nstart_timeout_s = 900", environment=OWN_PACKAGES)
    student = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    student.model.norm.weight.data *= 0.7  # less sure than its teacher
    student.save_pretrained(tmp_path / "student")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path / "student")

    def first_step(name, teacher, more=""):
        project = Project(tmp_path / name, tmp_path / "student")
        agent = project.folder / "agent.py"  # it would call every service
        agent.write_text(agent.read_text().replace("llm.services.values()", "()"))
        project.config.write_text(project.config.read_text() + more)
        settings = ["train.algorithm=distill", "train.steps=1", "train.group_size=2", "model.max_context=512"]
        etude.train(project.config, [*settings, "model.lora_rank=4", teacher])
        return project.run.metrics.read()[0]

    served = first_step(
        "served", f"teacher.url=http://127.0.0.1:{port}", service[service.index("[[services]]") :]
    )
    local = first_step("local", f"teacher.path={MODEL}")
    for name in ("teacher_kl", "grad_norm"):
        print(f"\n{name}: {served[name]} served, {local[name]} local")
        assert served[name] == pytest.approx(local[name], rel=1e-3) and abs(local[name]) > 1e-2
