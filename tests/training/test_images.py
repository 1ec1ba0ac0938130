"""Whole runs of an agent that sends images."""

import pytest
import torch
from support import hub
from support.projects import Project, write_rows
from support.vision import own_inputs, own_logprobs, picture, user, vision_folder

import etude
from etude.runtime.export import export_checkpoint

SETTINGS = ["agent.function=agent.py:look", "data.val=val.jsonl", "validation.temperature=1.0"]


def seeing_project(folder, model):
    project = Project(folder, model)
    write_rows(folder / "train.jsonl", [{"image": picture(seed), "secret": 1} for seed in range(4)])
    write_rows(folder / "val.jsonl", [{"image": picture(9), "secret": 1}])
    write_rows(
        folder / "shown.jsonl",
        [
            {"messages": [user(picture(0), "What?"), {"role": "assistant", "content": "abc"}]},
            {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "abc"}]},
        ],
    )
    return project


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("qwen3_vl", ["warm_start.data=shown.jsonl", "warm_start.steps=1", "teacher.path={model}"], 1e-4),
        (
            "gemma3",
            ["cluster.devices=2", "train.algorithm=ppo", "train.kl_coef=0.01", "model.lora_rank=2"],
            1e-4,
        ),
        pytest.param("qwen3_5", ["model.device=cuda"], 0.1, marks=pytest.mark.gpu),
        pytest.param("gemma3", ["model.device=cuda"], 0.1, marks=pytest.mark.gpu),
    ],
)
def test_a_run_trains_the_text_model_alone_and_its_export_sees_what_it_saw(
    family, settings, tolerance, tmp_path
):
    project = seeing_project(tmp_path, base := vision_folder(family))
    etude.train(project.config, [*SETTINGS, *(one.format(model=base) for one in settings), "train.steps=2"])
    rows = project.run.metrics.read()
    assert len(rows) == 2 and all(row["logprob_gap"] < tolerance and row["grad_norm"] > 0 for row in rows)

    export_checkpoint(project.run.find_checkpoint("last"), tmp_path / "out")
    assert hub.assert_same_layout(tmp_path / "out", base)
    (call,) = next(project.run.episodes.read(2, "val")).calls
    with torch.no_grad():
        model, inputs = hub.load_in_its_class(tmp_path / "out"), own_inputs(family, list(call.messages))
        expected = own_logprobs(model, inputs, call.completion_ids)
    assert (expected - torch.tensor(call.logprobs)).abs().mean() < 2 * tolerance


def test_a_text_model_leaves_out_demonstrations_with_images(tmp_path, model_dir, capfd):
    project = seeing_project(tmp_path, model_dir)
    write_rows(tmp_path / "train.jsonl", [{"number": 1, "secret": 1}, {"number": 2, "secret": 1}])
    etude.train(project.config, ["warm_start.data=shown.jsonl", "warm_start.steps=1", "train.steps=1"])
    said = " ".join(capfd.readouterr().err.split())
    assert "1 demonstrations" in said and "turns with images, which this model cannot see" in said
