"""The released surface may grow, and may not shrink or change."""

import re

import pytest
from public_api import DOCS, breaks, describe, describe_python, read_pinned


def test_everything_that_was_released_is_still_there():
    pinned = read_pinned()
    assert {"etude.train: function", "etude eval: command", "GET /v1/models: route"} <= set(pinned)
    assert breaks(pinned, describe()) == []


def test_every_import_path_that_users_are_shown_or_given_is_pinned():
    root = DOCS.parent
    recipes = root / "src" / "etude" / "recipes"
    files = [
        root / "README.md",
        *DOCS.glob("*.md"),
        *root.glob("examples/*/*"),
        *recipes.glob("*/template/*"),
    ]
    files += [recipes / "sql" / "agent.py"]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files if file.is_file())
    text += (recipes / "sql" / "project.py").read_text(encoding="utf-8").partition("CONFIG =")[2]
    used = {f"{module}.{name}" for module, name in re.findall(r'"(etude[\w.]*):(\w+)"', text)}
    for module, names in re.findall(r"^from (etude[\w.]*) import (\([^)]*\)|.*)", text, re.MULTILINE):
        used |= {f"{module}.{name}" for name in re.findall(r"\w+", names)}
    assert {"etude.judge.score", "etude.recipes.sql.prompts.write_prompt"} <= used
    assert used <= {fact.partition(": ")[0] for fact in read_pinned()}


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        (lambda config, steps=1, more=None, *, seed=0, other=None: None, True),
        (lambda config=None, steps=1, seed=0: None, True),
        (lambda config, steps=2, *, seed=0: None, False),
        (lambda config, steps, *, seed=0: None, False),
        (lambda config, *, steps=1, seed=0: None, False),
        (lambda settings, steps=1, *, seed=0: None, False),
        (lambda config, steps=1, *, seed=0, device: None, False),
        (lambda config, steps=1: None, False),
    ],
)
def test_only_a_change_that_could_break_a_caller_is_refused(later, allowed):
    released = list(describe_python("train", lambda config, steps=1, *, seed=0: None))
    assert (not breaks(released, list(describe_python("train", later)))) == allowed


def test_a_path_may_become_text_but_text_may_not_become_a_path():
    path, text = ["etude run > --file: accepts Path"], ["etude run > --file: accepts str"]
    assert not breaks(path, text) and breaks(text, path)
