from dataclasses import replace

import pytest
from support.groups import call, configure
from support.http_service import COMMAND
from support.projects import etude, forked_etude
from support.templates import with_own_tokens
from support.tool_calls import TOOLS, hermes

from etude.training.check import _prompts, _tool_calls


def verdicts(done):
    lines = [line for line in done.stdout.splitlines() if line.startswith(("ok", "warning", "problem"))]
    return {line[8:].partition(":")[0]: line[:8].strip() for line in lines}


def test_a_sound_project_passes_and_nothing_is_stored(project):
    done = etude("check", project.config, f'services=[{{name = "env", command = {COMMAND}}}]')
    assert done.returncode == 0, done.stderr
    sound = ("data", "model", "services", "episodes", "rewards", "log-probability gap", "memory", "disk")
    sound += ("memory plan",)
    assert verdicts(done) == dict.fromkeys(sound, "ok") | {"prompts": "warning"}
    assert "Raise sampling.max_tokens" in done.stdout
    assert "is held (weights 0.4 MiB, gradients 0.4 MiB, optimiser 0.8 MiB)" in done.stdout
    assert "tool calls as Hermes JSON, the fallback" in done.stdout
    assert [path.name for path in project.run.path.iterdir()] == ["logs"]


def test_each_problem_comes_with_its_fix(project):
    (project.folder / "mine.py").write_text("def loss(new, old, advantages): return new.sqrt()")
    faults = ["agent.scorer=agent.py:broken_score", "train.max_logprob_gap=1e-30", "train.loss=mine.py:loss"]
    done = forked_etude("check", project.config, *faults)
    assert done.returncode == 1
    problems = {topic for topic, verdict in verdicts(done).items() if verdict == "problem"}
    assert problems == {"episodes", "rewards", "log-probability gap", "gradient"}
    assert verdicts(done)["memory"] == "ok"
    assert "the scorer broke" in done.stdout


@pytest.mark.parametrize(
    ("limit", "prompt", "max_context", "fix"),
    [
        (10, 1, None, "Raise sampling.max_tokens, or ask for shorter replies."),
        (4, 95, None, "Raise the agent's own limit of 4 tokens, or ask for shorter replies."),
        (4, 96, None, "Shorten the prompts."),
        (4, 96, 100, "Shorten the prompts, or raise model.max_context."),
    ],
)
def test_the_advice_on_cut_replies_names_the_limit_that_cut_them(limit, prompt, max_context, fix):
    config = configure()
    config = config.model_copy(update={"model": config.model.model_copy(update={"max_context": max_context})})
    cut = replace(call(max_tokens=limit, finish_reason="length"), prompt_ids=[1] * prompt)
    assert _prompts([cut], config, 100).fix == fix


@pytest.mark.parametrize(
    ("reply", "finish_reason", "fix"),
    [
        ("Not <b>today</b>; the weather (here) is cold.", "stop", ""),
        (hermes("Oslo"), "stop", "set model.chat_template"),
        ('[weather(city="Oslo")]', "stop", "set model.chat_template"),
        ("<tool_call>\n<function=weather>\n<parameter=city>\nOs", "length", "Raise sampling.max_tokens"),
    ],
)
def test_replies_that_look_like_calls_and_were_not_read_are_reported(reply, finish_reason, fix):
    made = replace(call(finish_reason=finish_reason), reply=reply, tools=TOOLS)
    finding = _tool_calls([made], with_own_tokens("qwen3_coder")[0])
    assert finding.text.startswith("0 of 1 replies called a tool as Qwen XML")
    assert finding.verdict == ("warning" if fix else "ok") and fix in finding.fix
