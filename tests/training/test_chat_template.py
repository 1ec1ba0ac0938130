"""`model.chat_template`, and a tool format that cannot be read, in whole runs."""

import json

import pytest
from support.commands import invoke, succeed
from support.models import CHAT_TEMPLATE, tiny_tokenizer
from support.projects import forked_etude
from support.templates import UNKNOWN_CALLS

from etude.config.model import ModelSettings
from etude.errors import ConfigError

OFFERS_TOOLS = """
from openai import OpenAI

def solve(task, llm):
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    tools = [{"type": "function", "function": {"name": "add"}}]
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "?"}], tools=tools)
"""


def test_the_template_is_trained_with_kept_and_exported(project):
    mine, out = project.folder / "mine.jinja", project.folder / "out"
    template = f"Mine. {CHAT_TEMPLATE}"
    mine.write_text(template)
    settings = ["model.chat_template=mine.jinja", "model.lora_rank=2", "train.steps=1"]
    succeed("train", project.config, *settings)
    prompts = [call.prompt_ids[:] for episode in project.run.episodes.read() for call in episode.calls]
    assert {text[:6] for text in tiny_tokenizer().batch_decode(prompts)} == {"Mine. "}

    mine.write_text(f"Another. {CHAT_TEMPLATE}")
    refusal = str(invoke("train", project.config, *settings, "train.steps=2").exception)
    assert "model.chat_template" in refusal and "has changed" in refusal

    mine.unlink()
    succeed("export", project.run.path, out)
    assert (out / "chat_template.jinja").read_text() == template
    assert json.loads((out / "chat_template.json").read_text()) == {"chat_template": template}


@pytest.mark.parametrize("content", [None, b"", b"\xff"])
def test_a_template_file_that_cannot_be_read_names_the_setting(tmp_path, content):
    if content is not None:
        (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(ConfigError, match=r"model\.chat_template"):
        ModelSettings(path="m", chat_template=tmp_path / "mine.jinja").read_chat_template()


def test_a_format_that_cannot_be_read_stops_the_run_and_costs_the_policy_nothing(project):
    (project.folder / "mine.jinja").write_text(UNKNOWN_CALLS)
    (project.folder / "tools.py").write_text(OFFERS_TOOLS)
    settings = ["model.chat_template=mine.jinja", "agent.function=tools.py:solve"]
    done = forked_etude("train", project.config, *settings, cwd=project.folder)
    assert done.returncode == 1
    assert "cannot read the tool calls" in done.stderr and "RUN probe WITH" in done.stderr
    assert "Traceback" not in done.stderr and project.steps() == []
