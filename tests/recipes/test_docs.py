"""The examples and the tables of options in docs/tools.md and docs/gym.md."""

import re
import tomllib
from pathlib import Path

import pytest

from etude.config.services import ServiceSettings
from etude.recipes.gym import agent as gym
from etude.recipes.gym import play
from etude.recipes.gym.environments import ENVIRONMENTS
from etude.recipes.tools import ToolAgent
from etude.recipes.tools import agent as tools

DOCS = Path(__file__).parents[2] / "docs"


def read(page):
    return (DOCS / f"{page}.md").read_text(encoding="utf-8")


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", read(page), re.DOTALL)[1]


@pytest.mark.parametrize(("page", "options"), [("tools", tools.ToolsOptions), ("gym", gym.GymOptions)])
def test_each_option_is_listed(page, options):
    section = read(page).partition("## Options")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == list(options.model_fields)


def test_the_tools_examples_make_an_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WIKI_TOKEN", "t")
    Path("mcp.json").write_text(block("tools", "json"))
    exec(block("tools", "python"), names := {})
    assert isinstance(names["solve"], ToolAgent)


def test_the_gym_example_is_valid_and_each_environment_is_listed():
    settings = tomllib.loads(block("gym", "toml"))
    assert ServiceSettings.model_validate(settings["services"][0]).replicas == 4
    assert play.check_options(settings["agent"]["options"]).environment == "textcraft"
    assert all(f"`{name}`" in read("gym") for name in ENVIRONMENTS)
