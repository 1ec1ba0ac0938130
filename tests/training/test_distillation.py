"""Whole runs with a teacher. tests/training/test_ranks.py has a local one on several ranks."""

import asyncio
import re
import statistics
import string

import pytest
import torch
from support.commands import succeed
from support.engines import serve
from support.models import VOCAB_SIZE, save_tiny_model, tiny_model, tiny_tokenizer
from support.policies import plain_logprobs
from support.processes import async_test

import etude
from etude.config.loading import load_as, load_config
from etude.config.online import OnlineConfig
from etude.gateway import ChatTokenizer, Session
from etude.gateway.request import Choice
from etude.records import Call, EpisodeSpec
from etude.rollout.online.sessions import OpenEpisode
from etude.runtime.teacher import check_local_vocabulary


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A wider model whose habit is to write digits. Returns it and its folder."""
    model, folder = tiny_model("llama", seed=1, hidden_size=96), tmp_path_factory.mktemp("teacher")
    digits = tiny_tokenizer().encode(string.digits)
    adam = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(25):
        logprobs = model(torch.randint(VOCAB_SIZE, (4, 48))).logits.log_softmax(2)
        (-logprobs[..., digits].mean()).backward()
        adam.step()
        adam.zero_grad()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model, folder


def share_of_digits(episodes):
    digits = tiny_tokenizer().encode(string.digits)
    return statistics.mean(
        token in digits for e in episodes for call in e.calls for token in call.completion_ids
    )


def test_a_student_takes_on_its_teachers_habit_with_no_scorer_and_so_a_constant_reward(project, teacher):
    settings = ["train.algorithm=distill", "train.group_size=1", "train.tasks_per_step=24", "train.lr=1e-2"]
    etude.train(
        project.config, [*settings, f"teacher.path={teacher[1]}", "agent.scorer=none", "train.steps=14"]
    )
    first, *_, last = rows = project.run.metrics.read()
    assert {(row["reward_mean"], row["episodes_scored"], row["signal_share"]) for row in rows} == {(0, 24, 1)}
    assert last["teacher_kl"] < first["teacher_kl"] / 3
    before, after = (share_of_digits(project.run.episodes.read(step)) for step in (1, 14))
    assert before < 0.15 and after > 0.7
    for call in (call for episode in project.run.episodes.read(1) for call in episode.calls):
        taught = plain_logprobs(teacher[0], list(call.prompt_ids), call.completion_ids, 1.0)
        assert call.teacher_log_ratios == pytest.approx(
            (torch.tensor(call.logprobs) - taught).tolist(), abs=2e-3
        )
    assert "KL to the teacher" in (project.run.logs / "run.log").read_text()


@async_test
async def test_a_served_teacher_adds_to_grpo_and_its_failure_costs_no_episode_and_no_step(
    project, teacher, monkeypatch
):
    """With LoRA, one role, two ranks and groups that start ahead."""
    model, folder = teacher
    server = await serve("vllm", folder, environment={})
    answer = server.score_prompt

    def refuse_after_a_step(prompt):
        server.context = 0 if project.steps() else server.context
        return answer(prompt)

    server.score_prompt = refuse_after_a_step
    settings = [f"teacher.url={server.url}", "teacher.coef=0.5", "model.lora_rank=2", "train.roles=[final]"]
    settings += ["cluster.devices=2", "train.max_staleness=1"]
    try:
        with pytest.raises(etude.RunError, match=r"The teacher .* status 400.*This step was not trained"):
            await asyncio.to_thread(etude.train, project.config, settings)
    finally:
        await server.crash()
    assert project.steps() == [1] and project.saved() == ["step-000001"]
    episodes = list(project.run.episodes.read())
    assert {episode.outcome for episode in episodes} == {"scored"}
    finals = [call for episode in episodes for call in episode.calls if call.role == "final"]
    ratios = [
        torch.tensor(c.logprobs) - plain_logprobs(model, list(c.prompt_ids), c.completion_ids) for c in finals
    ]
    assert project.run.metrics.read()[0]["teacher_kl"] == pytest.approx(
        torch.cat(ratios).mean().item(), abs=1e-3
    )
    assert server.url not in (project.run.path / "run.json").read_text()


def test_validation_still_needs_a_reward_and_check_tries_the_teacher(project, teacher):
    settings = ["train.algorithm=distill", f"teacher.path={teacher[1]}", "agent.scorer=none"]
    assert re.search(
        r"ok +teacher: the student's KL to it is \d", succeed("check", project.config, *settings).stdout
    )
    with pytest.raises(etude.RunError, match=r"no reward.*set agent\.scorer"):
        etude.train(project.config, [*settings, "data.val=val.jsonl"])


@async_test
async def test_an_online_episode_needs_no_reward():
    def closed(**options):
        session = Session(EpisodeSpec("e", "g", "train", {}, 0, 1.0, 9), 9, lambda _: None)
        session.record([Choice(Call("c", "agent", [], "Yes.", "stop", 1.0, 9))])
        return OpenEpisode(session, False).close(**options)

    assert closed().outcome == "unscored"
    assert (closed(needs_reward=False).outcome, closed(needs_reward=False).reward) == ("scored", 0)


def test_another_vocabulary_is_refused_by_name_before_any_work(project, tmp_path):
    file = save_tiny_model(tmp_path / "other") / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_start|>", "<|begin|>"))
    (file.parent / "model.safetensors").unlink()
    with pytest.raises(
        etude.ConfigError, match=r"teacher .*other has another vocabulary.*token 1 is '<\|im_start"
    ):
        etude.train(project.config, ["teacher.path=other"])
    assert project.steps() == []


def test_a_teacher_may_have_more_tokens_and_is_warned_of_if_it_ends_turns_otherwise(tmp_path, caplog):
    student, other = ChatTokenizer(tiny_tokenizer(), {}), tiny_tokenizer()
    other.add_special_tokens({"eos_token": "<|endoftext|>"})
    for template, warnings in ((other.chat_template, 0), ("{{ messages }}", 1)):
        other.chat_template = template
        other.save_pretrained(tmp_path)
        check_local_vocabulary(student, str(tmp_path), False)
        assert caplog.text.count("does not end its turns with <|im_end|>") == warnings
    with pytest.raises(etude.ConfigError, match=r"260 is '<.endoftext.>' for the student and missing"):
        check_local_vocabulary(ChatTokenizer(other, {}), str(save_tiny_model(tmp_path / "fewer")), False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.algorithm=distill", "set teacher.path or teacher.url"),
        ("train.algorithm=distill teacher.path=a teacher.coef=0", "set teacher.coef above 0"),
        ("train.algorithm=distill teacher.path=a train.discount=0.5", "discount would be ignored"),
        ("train.algorithm=distill teacher.path=a train.max_refills=1", "set max_refills = 0"),
        ("teacher.coef=1", "give either path"),
        ("teacher.path=a teacher.url=http://127.0.0.1:1", "give either path"),
        ("teacher.path=a teacher.model=b", "remove it, or give url"),
        ("teacher.path=./absent", "no config.json. Correct teacher.path"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, overrides, message):
    with pytest.raises(etude.ConfigError, match=message):
        etude.train(project.config, overrides.split())


def test_online_distillation_uses_no_baseline_and_an_override_replaces_the_teacher(project):
    project.config.write_text(project.config.read_text() + 'algorithm = "distill"\n[teacher]\npath = "big"\n')
    assert load_as(OnlineConfig, project.config).train.advantage == "zero"
    assert load_config(project.config, ["teacher.url=http://127.0.0.1:1"]).teacher.path is None
