"""docs/sql.md against the recipe's code."""

import re
import tomllib
from pathlib import Path

import pytest

from etude.recipes.sql.agent import solve
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.presets import PRESETS

PAGE = (Path(__file__).parents[3] / "docs" / "sql.md").read_text(encoding="utf-8")


def section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_each_option_is_listed_with_its_default():
    listed = re.findall(r'^\| `(\w+)` \| (?:`")?(\w+)', section("The agent").partition("Your `")[0], re.M)
    assert dict(listed) == {name: str(value) for name, value in SqlOptions()}


@pytest.mark.parametrize("name", ["fast", "smol", "smol-1.7b", "qwen"])
def test_a_presets_row_has_its_turns_and_length(name):
    row = re.search(rf"^\| `{name}`.*", section("Presets"), re.M)[0]
    train = tomllib.loads(PRESETS[name].settings)["train"]
    length = f"{train['steps']} steps" if "steps" in train else f"{train['epochs']} epochs"
    assert f"{PRESETS[name].options.max_turns} turns" in row
    assert f"{length} of {train['tasks_per_step']} x {train['group_size']}" in row


def test_the_linked_prompt_is_the_one_that_the_agent_sends(model, database):
    task = {"database": str(database), "question": "What age is the owner of Rex?"}
    model.run(solve, task, ["SELECT pet.age FROM pet", "SELECT 1"], prompts="linked", check="execution")
    sent = "\n\n".join(message["content"] for message in model.requests["key"][1]["messages"])
    assert f"```\n{sent}\n```" in section("Linked prompts")
