"""Recorded episodes as the data of a warm start, for a student of any family."""

import asyncio
import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.commands import succeed
from support.projects import write_rows
from support.samplers import ScriptedSampler
from support.templates import with_own_tokens

from etude import DataError
from etude.config.train import TrainSettings, WarmStartSettings
from etude.data import read_demonstrations
from etude.data.conversations import Turn
from etude.gateway import SamplerBackend, Session
from etude.gateway.request import ModelRequest, Toolset
from etude.records import Call, Episode, EpisodeSpec
from etude.store.episodes import as_json
from etude.training.warm_start import SftBatches

QUESTION = {"role": "user", "content": "Is it warm?"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": PARAMETERS}}]
LOOK = {"id": "", "type": "function", "function": {"name": "look", "arguments": '{"city": "Oslo"}'}}
CALLING = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm.", "tool_calls": [LOOK]}
FAMILIES = ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v5", "llama3_1", "inkling", "smollm2"]


def ask(name, reply, max_tokens=999, messages=(QUESTION,), **fields):
    """The gateway's choice, when a model of this family samples the reply."""
    tokenizer, base = with_own_tokens(name)
    ids = base.encode(reply) if isinstance(reply, str) else reply
    sampler = ScriptedSampler(ids, max_context=10**5, vocab_size=tokenizer.size)
    session = Session(EpisodeSpec("e", "g", "val", {}, 0, 1.0, max_tokens), 9, print)
    request = ModelRequest("agent", "m", list(messages), **fields)
    return asyncio.run(SamplerBackend(sampler, tokenizer).complete(request, session))[0]


def row(*calls, task=None, outcome="scored", reward=1.0):
    calls = calls or [Call("c", "agent", [QUESTION], "Yes.", "stop", 1.0, 9)]
    episode = Episode("e", "g", "val", task or {"n": 0}, outcome=outcome, reward=reward, calls=list(calls))
    return json.loads(as_json(episode))


def read(tmp_path, *rows, **options):
    write_rows(tmp_path / "episodes.jsonl", rows)
    return read_demonstrations(tmp_path / "episodes.jsonl", **options)


def batches_of(student, demonstrations, max_context=10**5):
    runtime = SimpleNamespace(
        tokenizer=with_own_tokens(student)[0],
        workers=SimpleNamespace(max_context=max_context),
        config=SimpleNamespace(seed=0, train=TrainSettings()),
    )
    return SftBatches(runtime, WarmStartSettings(data="unread", batch_size=1), demonstrations)


def learned(tmp_path, student, call):
    [example] = batches_of(student, read(tmp_path, row(call))).batch(1).mini_batches[0].examples
    return list(example.prompt_ids), list(example.completion_ids)


def written_by(name, message):
    return with_own_tokens(name)[0].encode_turn(Turn([QUESTION], message, TOOLS), adapt=True)[1][:-1]


@pytest.mark.parametrize(("teacher", "student"), list(itertools.pairwise([*FAMILIES, FAMILIES[0]])))
def test_a_student_learns_what_the_teacher_said_in_its_own_format(tmp_path, teacher, student):
    taught = ask(teacher, written_by(teacher, CALLING), toolset=Toolset(TOOLS))
    prompt_ids, reply_ids = learned(tmp_path, student, taught.call)
    said = ask(student, reply_ids[:-1], toolset=Toolset(TOOLS))
    assert prompt_ids == list(said.call.prompt_ids)
    assert [call["function"] for call in said.call.tool_calls] == [LOOK["function"]]
    assert said.content.strip() == ("" if "llama3_1" in (teacher, student) else "Let me see.")
    thinks = all(with_own_tokens(name)[0].template.thinking != "off" for name in (teacher, student))
    assert said.call.reasoning == "Hm." * thinks


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 3},
        {"schema": {"type": "integer"}},
        {"messages": [QUESTION, {"role": "assistant", "content": "It is 9"}], "continues_last_message": True},
        {"messages": [{"role": "prompt", "content": "Count: 0"}], "prompt": "Count: 0"},
    ],
    ids=["chat", "cut", "schema", "prefill", "plain"],
)
def test_a_model_learns_from_its_own_call_the_ids_that_it_sampled(tmp_path, fields):
    call = ask("smollm2", "12345", **fields).call
    assert (call.finish_reason == "length") == ("max_tokens" in fields)
    assert learned(tmp_path, "smollm2", call) == (list(call.prompt_ids), list(call.completion_ids))


@pytest.mark.parametrize("student", ["qwen3", "qwen3_5_think", "gptoss", "inkling"])
@pytest.mark.parametrize(
    ("sampled", "end"),
    [
        ("<think>\nLet me thi", "Let me thi"),
        ("<think>\nHm.\n</think>\n\nIt is wa", "It is wa"),
        ('<think>\nHm.\n</think>\n\nI will look.\n<tool_call>\n{"name": "lo', "I will look."),
    ],
)
def test_a_cut_reply_is_learned_as_far_as_it_goes(tmp_path, student, sampled, end):
    base = with_own_tokens("qwen3")[1]
    call = ask("qwen3", sampled + "more", len(base.encode(sampled)), toolset=Toolset(TOOLS)).call
    _, reply_ids = learned(tmp_path, student, call)
    assert with_own_tokens(student)[1].decode(reply_ids).endswith(end)
    said = ask(student, reply_ids, len(reply_ids), toolset=Toolset(TOOLS))
    assert (said.call.reasoning, said.content) == ((end, "") if "Hm." not in sampled else ("Hm.", end))


def test_a_student_that_does_not_reason_gets_no_reasoning_from_a_plain_chat(tmp_path):
    reply = "<think>\nHm.\n</think>\n\nYes."
    messages = [QUESTION, {"role": "assistant", "content": reply}, QUESTION]
    call = ask("qwen3", reply, messages=messages, keeps_thinking=True).call
    prompt, reply = map(with_own_tokens("smollm2")[1].decode, learned(tmp_path, "smollm2", call))
    assert "Hm." not in prompt and reply == "Yes.<|im_end|>"


def test_think_tags_that_the_agent_asked_for_are_learned_as_text(tmp_path):
    reply = "<think>Hm.</think>\n<answer>Yes.</answer>"
    call = ask("smollm2", reply, messages=[QUESTION, {"role": "assistant", "content": reply}, QUESTION]).call
    assert learned(tmp_path, "smollm2", call) == (list(call.prompt_ids), list(call.completion_ids))


def test_a_call_of_format_2_has_no_content_of_its_own(tmp_path):
    call = ask("qwen3", written_by("qwen3", CALLING), toolset=Toolset(TOOLS)).call
    expected = learned(tmp_path, "gptoss", call)
    call.content = None
    assert learned(tmp_path, "gptoss", call) == expected


def test_calls_that_the_student_cannot_learn_are_counted(tmp_path):
    def call(reply, finish_reason="stop", **fields):
        return Call("c", "agent", [QUESTION], reply, finish_reason, 1.0, 9, **fields)

    broken = LOOK | {"function": {"name": "look", "arguments": "{"}}
    bad = [call("x" * 400), call("", "length", reasoning="Hm"), call("", tool_calls=[broken])]
    text = batches_of("smollm2", read(tmp_path, row(*bad), row(call("Yes."), *bad)), 400).describe()
    assert text.startswith(
        "1 demonstrations with 1 turns to learn. Left out: calls past the context of 400 tokens: 2;"
    )
    assert "cut off before their answer: 2" in text and "no JSON object; correct them.): 2" in text
    with pytest.raises(DataError, match="nothing that this model can learn"):
        batches_of("smollm2", read(tmp_path, row(*bad)), 400)


def test_episodes_are_chosen_and_the_rest_counted(tmp_path):
    def call(role="agent", **fields):
        return Call("c", role, [QUESTION], role, "stop", 1.0, 9, **fields)

    rows = [
        row(call(), call("judge"), call(aborted=True, trainable=False), reward=0.5),
        row(reward=0.25),
        row(outcome="failed", reward=3),
        row(outcome="unscored", reward=None),
        row(task={"n": 7, "hint": None}),
        {"prompt": "A row", "completion": "beside them"},
    ]
    found = read(tmp_path, *rows, min_reward=0.5, val=[{"n": "7", "hint": ""}], roles=["agent"])
    assert [[turn.reply["content"] for turn in each.turns] for each in found.kept] == [
        ["agent"],
        ["beside them"],
    ]
    assert +found.left_out == {
        "calls outside train.roles": 1,
        "calls that were aborted or not trainable": 1,
        "episodes with a reward below 0.5": 1,
        "failed or unscored episodes": 2,
        "episodes of tasks in data.val": 1,
    }
    assert found.contents == read(tmp_path, *rows).contents  # so validation tasks may be added on resuming


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (row(reward=0.75), "highest reward is 0.75; lower warm_start.min_reward"),
        (row(task={"n": 7}), "tasks in data.val: 1.*Record episodes of the training tasks"),
        (row() | {"reward": "1"}, "line 1: the episode's 'reward' is missing or of the wrong type"),
        (row() | {"calls": [{"role": "agent"}]}, "line 1: call 1's 'messages' is missing"),
    ],
)
def test_useless_episodes_are_explained(tmp_path, episode, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, episode, val=[{"n": 7}])


def test_a_weight_scales_its_turn(tmp_path):
    rows = [{"messages": [QUESTION, {"role": "assistant", "content": "Yes.", "weight": 0.25}]}]
    [example] = batches_of("smollm2", read(tmp_path, *rows)).batch(1).mini_batches[0].examples
    assert example.weight == 0.25


@pytest.mark.parametrize("run", ["format-1/run", "format-2/grpo"])
def test_what_etude_episodes_prints_is_read(tmp_path, run):
    done = succeed("episodes", shutil.copytree(Path(__file__).parents[1] / "store" / run, tmp_path / "run"))
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    val = [each["task"] for each in rows if each["split"] == "val"]
    found = read(tmp_path, *rows, min_reward=0, val=val)
    assert found.left_out == {"episodes of tasks in data.val": len(val)}
    replies = [call["reply"] for each in rows if each["split"] == "train" for call in each["calls"]]
    assert [turn.reply["content"] for each in found.kept for turn in each.turns] == replies != []
