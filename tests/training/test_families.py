"""Whole runs on a tiny model of each family, saved as the hub ships it."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import hub
from support.families import MIXTURES, NAMED
from support.projects import Project, forked_etude

import etude as api
from etude.runtime.export import export_checkpoint

# The last checkpoint is validated, which records what the trained weights sample.
SETTINGS = ["data.val=val.jsonl", "validation.limit=1", "validation.temperature=1.0", "train.lr=2e-3"]
LORA = ["model.lora_rank=2", "train.lr=2e-2"]
PPO = ["train.algorithm=ppo", "train.kl_coef=0.01"]


def train_and_resume(project, settings, ranks, tolerance=1e-4):
    for step, devices in enumerate(ranks, 1):
        api.train(project.config, [*SETTINGS, *settings, f"cluster.devices={devices}", f"train.steps={step}"])
    rows = project.run.metrics.read()
    assert [row["step"] for row in rows] == [1, 2]
    assert all(row["logprob_gap"] < tolerance and row["grad_norm"] > 0 for row in rows)
    assert "failed its trial" not in "".join(log.read_text() for log in project.run.logs.glob("*.log"))
    return project.run.find_checkpoint("last")


@torch.no_grad()
def gap_from_the_last_samples(model, project):
    call = next(project.run.episodes.read(2, "val")).calls[1]
    logits = model(input_ids=torch.tensor([call.prompt_ids + call.completion_ids])).logits[0]
    logprobs = logits[len(call.prompt_ids) - 1 :].log_softmax(1)[
        range(len(call.logprobs)), call.completion_ids
    ]
    return (logprobs - torch.tensor(call.logprobs)).abs().mean()


@pytest.mark.parametrize("family", NAMED)
def test_all_weights_train_resume_on_other_ranks_and_come_out_as_they_went_in(family, tmp_path):
    base = hub.save_as_on_the_hub(tmp_path / "base", family)
    project = Project(tmp_path, base)
    ranks = (1, 2) if list(NAMED).index(family) % 2 == 0 else (2, 1)
    checkpoint = train_and_resume(project, PPO if family in ("qwen3_5_moe", "gemma4") else [], ranks)
    if ranks[-1] == 1:
        hub.assert_same_layout(checkpoint.folder, base)
        state = load_file(checkpoint.folder / "optimizer.safetensors")
        assert not [name for name in state if any(tower in name for tower in hub.TOWERS)]

    base = shutil.move(base, tmp_path / "moved")  # a checkpoint is enough to export from
    export_checkpoint(checkpoint, tmp_path / "out")
    assert hub.assert_same_layout(tmp_path / "out", base)
    assert gap_from_the_last_samples(hub.load_in_its_class(tmp_path / "out"), project) < 1e-4
    assert gap_from_the_last_samples(hub.load_in_its_class(base), project) > 1e-3


@pytest.mark.parametrize("family", NAMED)
def test_an_adapter_trains_resumes_on_other_ranks_and_loads_on_the_hubs_class(family, tmp_path):
    base = hub.save_as_on_the_hub(tmp_path / "base", family)
    project = Project(tmp_path, base)
    ranks = (2, 1) if list(NAMED).index(family) % 2 == 0 else (1, 2)
    checkpoint = train_and_resume(project, LORA + (PPO if family in ("qwen3_5", "gpt_oss") else []), ranks)

    export_checkpoint(checkpoint, tmp_path / "merged")
    changed = hub.assert_same_layout(tmp_path / "merged", base)
    assert any(".experts." in name for name in changed) == (family in MIXTURES)
    assert not [name for name in changed if name.split(".")[-2] in ("gate", "router", "lm_head")]
    assert gap_from_the_last_samples(hub.load_in_its_class(tmp_path / "merged"), project) < 1e-4

    export_checkpoint(checkpoint, tmp_path / "adapter", as_adapter=True)
    model = hub.load_in_its_class(base)
    assert gap_from_the_last_samples(model, project) > 1e-3
    assert (
        gap_from_the_last_samples(peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), project) < 1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [[], LORA], ids=["whole", "lora"])
def test_a_hybrid_mixture_trains_resumes_and_exports_on_a_gpu(settings, tmp_path, capfd):
    base = hub.save_as_on_the_hub(tmp_path / "base", "qwen3_5_moe")
    project = Project(tmp_path, base)
    checkpoint = train_and_resume(project, [*settings, "model.device=cuda"], (1, 1), tolerance=0.05)
    assert "fast path, Triton kernels" in capfd.readouterr().err
    export_checkpoint(checkpoint, tmp_path / "out")
    assert any(".experts." in name for name in hub.assert_same_layout(tmp_path / "out", base))
    assert gap_from_the_last_samples(hub.load_in_its_class(tmp_path / "out"), project) < 0.2


def test_the_check_of_a_mixture_gives_its_path_what_is_trained_and_both_gaps(tmp_path):
    project = Project(tmp_path, hub.save_as_on_the_hub(tmp_path / "base", "qwen3_5_moe"))
    done = forked_etude("check", project.config, "model.lora_rank=2")
    assert done.returncode == 0, done.stdout + done.stderr
    text = " ".join(done.stdout.split())
    assert "model: fast path: its 1 full attention, 2 Gated DeltaNet, 3 expert layers" in text
    assert "Training a LoRA adapter of rank 2 (" in text
    assert " and the experts" in text
    assert "without replaying the sampler's routing" in text
