"""The examples and the tables of options in docs/recipes.md."""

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


def read(recipe):
    page = (DOCS / "recipes.md").read_text(encoding="utf-8")
    return page.partition(f"\n## {recipe.title()}\n")[2].partition("\n## ")[0]


def block(recipe, language):
    return re.search(rf"```{language}\n(.*?)```", read(recipe), re.DOTALL)[1]


@pytest.mark.parametrize(("recipe", "options"), [("tools", tools.ToolsOptions), ("gym", gym.GymOptions)])
def test_each_option_is_listed(recipe, options):
    section = read(recipe).partition("| Option |")[2].partition("\n\n")[0]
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
