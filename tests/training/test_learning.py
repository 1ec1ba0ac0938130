"""Whole runs on a tiny model."""

import json
import statistics

import pytest
import torch
from support.models import PLAIN_SHAPES, qwen3_template, save_tiny_model, tiny_tokenizer
from support.projects import Project, etude, forked_etude, write_rows
from transformers import AutoModelForCausalLM

import etude as api
from etude.runtime.export import export_checkpoint

LEARNING = ["train.steps=24", "train.tasks_per_step=4", "train.group_size=8"]
VALIDATION = [
    "data.val=val.jsonl",
    "validation.every=10",
    "validation.temperature=0.5",
    "validation.samples=4",
]


def assert_reward_rises(project):
    rewards = [row["reward_mean"] for row in project.run.metrics.read()]
    assert statistics.mean(rewards[:3]) < 0.45
    assert statistics.mean(rewards[-3:]) > 0.8


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_dir):
    project = Project(tmp_path_factory.mktemp("trained"), model_dir)
    done = etude("train", project.config, *LEARNING, *VALIDATION)
    assert done.returncode == 0, done.stderr
    project.progress_lines = done.stderr
    return project


def test_reward_rises(trained):
    assert_reward_rises(trained)
    validations = trained.run.validations()
    assert [(v.stage, v.step) for v in validations] == [("untrained", 0), ("rl", 10), ("rl", 20), ("rl", 24)]
    assert validations[-1].reward_mean > validations[0].reward_mean + 0.4


def test_progress_is_plain_lines_off_a_terminal(trained):
    (line,) = [line for line in trained.progress_lines.splitlines() if line.startswith("Step 7/24: reward ")]
    assert "tokens/s" in line
    assert line.endswith(" left")
    assert "\x1b" not in trained.progress_lines


def test_metrics_agree_with_the_printed_episodes(trained):
    episodes = [json.loads(line) for line in etude("episodes", trained.run.path).stdout.splitlines()]
    assert {(e["split"], call["temperature"]) for e in episodes for call in e["calls"]} == {
        ("train", 1),
        ("val", 0.5),
    }
    assert trained.steps() == list(range(1, 25))
    for row in trained.run.metrics.read():
        own = [e for e in episodes if (e["step"], e["split"]) == (row["step"], "train")]
        calls = [call for episode in own for call in episode["calls"]]
        assert row["episodes_scored"] == len(own) == 32
        assert row["reward_mean"] == pytest.approx(statistics.mean(e["reward"] for e in own))
        assert row["tokens_total"] == sum(len(call["prompt_ids"] + call["completion_ids"]) for call in calls)
        assert 0 < row["tokens_computed"] < row["tokens_total"]
        assert row["logprob_gap"] < 1e-4
        assert (row["grad_norm"] > 0) == any(e["advantage"] for e in own)


def test_the_export_gives_the_logprobs_that_were_sampled(trained, tmp_path):
    assert forked_etude("export", trained.run.path, tmp_path / "out").returncode == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for episode in trained.run.episodes.read(24, "val"):
        for call in episode.calls:
            logits = model(torch.tensor([call.prompt_ids + call.completion_ids])).logits[0]
            logprobs = (logits[len(call.prompt_ids) - 1 :] / 0.5).log_softmax(1)
            assert logprobs[range(len(call.logprobs)), call.completion_ids].tolist() == pytest.approx(
                call.logprobs, abs=1e-4
            )
    assert not (tmp_path / "out" / "optimizer.safetensors").exists()
    with pytest.raises(api.ConfigError, match="not an empty folder"):
        export_checkpoint(trained.run.find_checkpoint("last"), tmp_path / "out")


def test_eval_repeats_the_validation_of_a_checkpoint_or_a_model(trained, model_dir, tmp_path):
    validations = trained.run.validations()
    done = etude(
        "eval", trained.config, *VALIDATION, "--checkpoint", "best", "--json", "--episodes", tmp_path / "e"
    )
    assert json.loads(done.stdout)["reward_mean"] == max(v.reward_mean for v in validations)
    assert len((tmp_path / "e").read_text().splitlines()) == 16
    assert api.evaluate(trained.config, VALIDATION, model=str(model_dir)) == validations[0]


def test_a_finished_run_is_left_as_it_is(trained):
    before = trained.run.metrics.read()
    assert api.train(trained.config, LEARNING + VALIDATION).step == 24
    assert trained.run.metrics.read() == before


def test_reward_rises_asynchronously_and_each_group_is_trained_once(project):
    api.train(project.config, [*LEARNING, "train.steps=32", "train.max_staleness=2"])
    assert_reward_rises(project)
    rows = project.run.metrics.read()
    assert max(row["stale_share"] for row in rows) > 0.5
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert sorted(e.group_id for e in project.run.episodes.read()) == sorted(
        f"train-{n}" for n in [*range(128)] * 8
    )


@pytest.mark.gpu
def test_reward_rises_on_a_gpu_and_the_run_resumes(project, tmp_path):
    on_gpu = [*LEARNING, "model.device=cuda", "train.max_staleness=1", "train.updates_per_step=2"]
    api.train(project.config, [*on_gpu, "train.steps=8"])
    api.train(project.config, on_gpu)
    assert_reward_rises(project)
    assert (project.run.logs / "run.log").read_text().count("Triton kernels)") == 2
    export_checkpoint(project.run.find_checkpoint("last"), tmp_path / "out")


def test_a_warm_start_teaches_the_reply_and_only_chosen_roles_are_trained(project):
    rows = [
        [{"role": "user", "content": f"Task {n}"}, {"role": "assistant", "content": "ok"}]
        for n in range(90, 110)
    ]
    write_rows(project.folder / "shown.jsonl", [{"messages": messages} for messages in rows])
    warm_start = [
        "warm_start.data=shown.jsonl",
        "warm_start.steps=20",
        "warm_start.batch_size=4",
        "warm_start.lr=1e-2",
    ]
    result = api.train(
        project.config, [*warm_start, "data.val=val.jsonl", "train.steps=1", "train.roles=[final]"]
    )

    assert [(v.stage, v.step) for v in result.validations] == [("untrained", 0), ("warm_start", 0), ("rl", 1)]
    drafts = {e.calls[0].reply for e in project.run.episodes.read(0) if e.stage == "warm_start"}
    assert drafts == {"ok"}
    finals = [episode.calls[1] for episode in project.run.episodes.read(1, "train")]
    (row,) = project.run.metrics.read()
    assert row["tokens_total"] == sum(len(call.prompt_ids + call.completion_ids) for call in finals)


def test_thinking_stays_off_in_training_and_evaluation_and_the_model_is_untouched(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3")
    (model / "chat_template.jinja").write_text(qwen3_template())
    before = {path: path.read_bytes() for path in model.iterdir()}
    project = Project(tmp_path, model)
    overrides = ["model.chat_template_kwargs.enable_thinking=false", "data.val=val.jsonl", "train.steps=1"]
    api.train(project.config, overrides)
    api.evaluate(project.config, overrides, episodes_file=tmp_path / "evaluated.jsonl")
    prompts = [call.prompt_ids[:] for episode in project.run.episodes.read() for call in episode.calls]
    prompts += [
        call["prompt_ids"] for row in api.read_tasks(tmp_path / "evaluated.jsonl") for call in row["calls"]
    ]
    assert len(prompts) == 2 * (4 + 8 + 4 + 4)
    assert all(text.endswith("<think>\n\n</think>\n\n") for text in tiny_tokenizer().batch_decode(prompts))
    assert {path: path.read_bytes() for path in model.iterdir()} == before


def test_another_architecture_trains_on_the_plain_path_and_says_so(tmp_path, capsys):
    model = save_tiny_model(tmp_path / "model", "lfm2", **PLAIN_SHAPES["lfm2"])
    project = Project(tmp_path, model)
    api.train(project.config, ["train.steps=2"])
    assert "Taking the plain path" in capsys.readouterr().err
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4 for row in project.run.metrics.read())
    export_checkpoint(project.run.find_checkpoint("last"), tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert all((exported[name].numpy() == value).all() for name, value in project.weights().items())
