"""Codex CLI, Claude Code, the Vercel AI SDK and DSPy themselves. CONTRIBUTING.md says how to run these."""

import json

import pytest
from support.clients import RealClient, save_tool_user
from support.processes import async_test
from support.projects import Project, etude, write_rows
from support.scripted_model import goes_on_from, tool_calls, tool_results

SUM = "expr 40 + 2"
ADD = ("add", {"a": 40, "b": 2})
CODE = f"text((await tools.exec_command({{cmd: '{SUM}'}})).output)"
PATCH = "*** Begin Patch\n*** Add File: answer.txt\n+42\n*** End Patch"
CONFIG = """
run_dir = "run"
model = {{path = "model", device = "cpu"}}
data = {{train = "train.jsonl"}}
agent = {{command = {command}, scorer = "agent.py:score", workers = 1, timeout_s = 200}}
sampling = {{max_tokens = 8}}
train = {{steps = 1, tasks_per_step = 1, group_size = 2}}
"""
SCORER = """
def score(task, answer):
    return float(answer.removeprefix("It is "))
"""
ANSWERS = [f"It is 42.{digits:04}" for digits in range(4000)]  # so many that two episodes' rewards differ


def dspy_turn(name, arguments):
    """DSPy asks a model that it does not know for calls in a text format of its own."""
    calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
    return f"<next_thought>\nHm.\n</next_thought>\n\n<tool_calls>\n{calls}\n</tool_calls>"


def said(*calls):
    return f"Let me see.\n{tool_calls(*calls)}"


@pytest.mark.parametrize("name", ["codex", "claude", "ai_sdk", "dspy"])
def test_an_episode_with_a_tool_call_goes_through_an_update(tmp_path, name):
    client, answers = RealClient(name, tmp_path), ANSWERS
    arguments = []
    match name:
        case "codex":
            first = said(("exec_command", {"cmd": SUM}))
            (tmp_path / "short.md").write_text("Use the shell.")
            arguments = ["--model", "policy", "--disable", "multi_agent", "--disable", "goals"]
            arguments += ["--config", f"model_instructions_file={tmp_path / 'short.md'}"]
            arguments += ["--config", "skills.include_instructions=false"]
        case "claude":
            first = said(("Bash", {"command": SUM}))
            arguments = ["--bare", "--tools", "Bash", "--allowedTools", "Bash(expr:*)"]
            arguments += ["--system-prompt", "Use the shell."]
        case "ai_sdk":
            first = said(ADD)
        case "dspy":
            first, answers = dspy_turn(*ADD), [dspy_turn("submit", {"answer": text}) for text in answers]
    project = Project(tmp_path, save_tool_user(tmp_path / "model", first, answers))
    project.config.write_text(CONFIG.format(command=json.dumps(client.command + arguments)))
    (tmp_path / "agent.py").write_text(SCORER)
    write_rows(tmp_path / "train.jsonl", [{"question": "What is 40 + 2?"}])
    trained = etude("train", project.config, env=client.env)
    assert trained.returncode == 0, trained.stderr
    [step], episodes = project.run.metrics.read(), list(project.run.episodes.read())
    assert [int(episode.reward) for episode in episodes] == [42, 42]
    assert step["grad_norm"] > 0
    assert step["logprob_gap"] < 1e-4
    for episode in episodes:
        call, after = episode.calls
        assert all(each.trainable for each in episode.calls)
        assert "42" in tool_results(after)[0].split()
        assert goes_on_from(call, after) == (name != "dspy")  # which rewrites the history


@pytest.mark.parametrize(
    ("name", "arguments", "call", "result"),
    [
        ("codex", [], ("exec", {"input": CODE}), "42"),
        ("codex", [], ("exec", {"code": CODE}), "SyntaxError"),
        ("codex", [], ("collaboration__list_agents", {}), "/root"),
        ("codex", ["--model", "policy"], ("exec_command", {"cmd": SUM}), "42"),
        ("codex", ["--model", "policy"], ("goals__get_goal", {}), '"goal"'),
        ("codex", ["--model", "gpt-5.5"], ("tool_search", {"query": "goal"}), "goals__get_goal"),
        (
            "codex",
            ["--model", "gpt-5.5", "-s", "workspace-write"],
            ("apply_patch", {"input": PATCH}),
            "Success",
        ),
        ("claude", [], ("Bash", {"command": "echo 42"}), "42"),
        ("claude", [], ("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}), "NotebookEdit"),
        ("ai_sdk", [], ADD, "42"),
    ],
)
@async_test
async def test_default_requests_are_answered(serve, templated, tmp_path, name, arguments, call, result):
    client = RealClient(name, tmp_path)
    script = (f"<think>\nHm.\n</think>\n\n{said(call)}", "It is 42.")
    async with serve(script, tokenizer=templated("qwen3")[0], max_tokens=400, max_context=2**18) as s:
        assert await client.ask(s, *arguments) == "It is 42."
    first, second = s.session.calls
    assert (s.session.client_error, s.session.server_error) == (None, None)
    assert result in tool_results(second)[0]
    [turn] = [message for message in second.messages if message["role"] == "assistant"]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm.", "Let me see.")
    assert turn["tool_calls"][0]["id"] == first.tool_calls[0]["id"]
    if "search" not in call[0].lower():  # which adds tools at the prompt's start
        assert goes_on_from(first, second)


UNSTORED = "{openai: {store: false, include: ['reasoning.encrypted_content']}}"
OPENAI = '{ openai } from "@ai-sdk/openai"'


@pytest.mark.parametrize(
    "changes",
    [
        {"generateText": "streamText", "result.text": "await result.text"},
        {"prompt:": f"providerOptions: {UNSTORED}, prompt:"},
        {
            OPENAI: '{ anthropic as openai } from "@ai-sdk/anthropic"',
            "prompt:": "maxOutputTokens: 400, prompt:",
        },
    ],
    ids=["streamed", "unstored", "anthropic"],
)
@async_test
async def test_the_ai_sdk_sends_a_whole_turn_back(serve, templated, tmp_path, changes):
    client = RealClient("ai_sdk", tmp_path, changes)
    script = (f"<think>\nHm.\n</think>\n\n{said(ADD)}", "It is 42.")
    async with serve(script, tokenizer=templated("qwen3")[0], max_tokens=400) as s:
        assert (await client.ask(s)).endswith("It is 42.")
    assert goes_on_from(*s.session.calls)


@async_test
async def test_dspy_calls_tools_natively_under_a_name_that_it_knows(serve, tmp_path):
    adapter = "lm=lm, adapter=dspy.ChatAdapter(use_native_function_calling=True)"
    client = RealClient("dspy", tmp_path, {"openai/policy": "openai/gpt-4o", "lm=lm": adapter})
    script = (tool_calls(ADD), tool_calls(("submit", {"answer": "It is 42."})))
    async with serve(script, max_tokens=400, max_context=8192) as s:
        assert await client.ask(s) == "It is 42."
    assert tool_results(s.session.calls[1]) == ["42"]


@async_test
async def test_codex_hands_a_task_to_another_agent(serve, reference, tmp_path):
    client = RealClient("codex", tmp_path)
    spawn = ("collaboration__spawn_agent", {"task_name": "helper", "message": "Count the sheep."})
    turns = [tool_calls(spawn), tool_calls(("collaboration__wait_agent", {"timeout_ms": 60_000})), "Nine."]

    def script(request):
        prompt = reference.decode(request.prompt_ids)
        is_helper = "Count the sheep.<|im_end|>" in prompt
        return reference.encode("9 sheep" if is_helper else turns[prompt.count("</tool_response>")])

    async with serve(script, max_tokens=400, max_context=2**18) as s:
        assert await client.ask(s) == "Nine."
    assert "9 sheep" in reference.decode(s.session.calls[-1].prompt_ids)
    assert s.session.client_error is None
