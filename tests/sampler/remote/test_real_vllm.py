"""SmolLM2-135M on a real vLLM server. Set ETUDE_TEST_VLLM to the `vllm` command of its environment."""

import os
import socket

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
PYTHONPATH = ""
VLLM_HOST_IP = "127.0.0.1"
GLOO_SOCKET_IFNAME = "lo"
VLLM_CPU_OMP_THREADS_BIND = "nobind"
"""
FLAGS = (
    "--host 127.0.0.1 --port {port} --logprobs-mode processed_logprobs --dtype float32 --enforce-eager "
    "--max-model-len 512 --kv-cache-memory-bytes 200M --enable-prefix-caching"
)
AGENT = """
from letters import chat


def solve(task, llm):
    return chat(llm, "writer", [{"role": "user", "content": task["prompt"]}])


def score(task, answer):
    return len(answer) / 40
"""


@pytest.mark.skipif(not VLLM, reason="set ETUDE_TEST_VLLM to a vllm command")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_sampler_agrees_with_the_learner_after_each_update(tmp_path, lora):
    project = Project(tmp_path, MODEL)
    command = [VLLM, "serve", MODEL, *FLAGS.split(), *["--enable-lora"] * lora]
    project.config.write_text(project.config.read_text() + SAMPLER.format(command=command))
    (tmp_path / "agent.py").rename(tmp_path / "letters.py")
    (tmp_path / "agent.py").write_text(AGENT)
    # Every step has this prompt, which is longer than a block of the cache, so a stale entry would show.
    prompt = " ".join(f"Box {n} is on shelf {n + 1}." for n in range(12)) + " Write a poem about them."
    write_rows(tmp_path / "train.jsonl", [{"prompt": prompt, "secret": 1}])
    settings = ["model.max_context=512", "sampling.max_tokens=6", f"sampling.temperature={TEMPERATURE}"]
    settings += ["train.steps=4", "train.tasks_per_step=1"]
    settings += ["model.lora_rank=8", "train.lr=2e-4"] if lora else ["train.lr=1e-5"]

    etude.train(project.config, overrides=settings)

    rows = project.run.metrics.read()
    last = list(project.run.episodes.read())[-1].calls[0]
    with torch.no_grad():
        untrained = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        before = plain_logprobs(untrained, last.prompt_ids, last.completion_ids, TEMPERATURE)
    moved = (before - torch.tensor(last.logprobs)).abs().mean().item()
    print(f"\nGaps {[row['logprob_gap'] for row in rows]}; to the untrained model {moved}")
    assert len(last.prompt_ids) > 128
    assert [(row["episodes_scored"], row["stale_share"]) for row in rows] == [(4, 0)] * 4
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in rows)
    assert moved > 1e-2


@pytest.mark.skipif(not VLLM, reason="set ETUDE_TEST_VLLM to a vllm command")
@pytest.mark.timeout(1800)
def test_a_served_teacher_gives_the_same_step_as_a_local_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [VLLM, "serve", MODEL, *FLAGS.split()]
    service = SAMPLER.format(command=f"{command}\nport = {port}\nstart_timeout_s = 900")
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
