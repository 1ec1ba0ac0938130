import ast
import asyncio
import dataclasses
import re
import sys
from pathlib import Path

import pytest
from support.commands import invoke, succeed
from support.processes import async_test
from support.recipes import train_one_step
from support.scripted_model import scripted_model, tool_calls, tool_results

import etude
from etude.config.loading import load_config
from etude.data import read_demonstrations
from etude.recipes.code import repair, score
from etude.recipes.code.generated import SPLITS, generate_repositories
from etude.rollout.workspace.manager import WorkspaceManager
from etude.rollout.workspace.setup import prepare

REPOSITORY = generate_repositories("train", 1)[0]
TASK, FIX = REPOSITORY.task, REPOSITORY.fix
FILE = TASK["file"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    assert "repos/, " in succeed("init", "code", folder).output
    return folder


async def attempt(folder, act):
    """Returns what `act` returned, the repository's own verdict, and the reward."""
    manager = WorkspaceManager(load_config(folder / "config.toml"), shared=False)
    manager.start()
    try:
        async with manager.open() as workspace:
            await prepare(workspace, manager.plan(TASK))
            result = await act(workspace)
            passes = (await workspace.run_async(TASK["test"])).exit_code == 0
            return result, passes, (await score(TASK, "", workspace))["reward"]
    finally:
        await manager.stop()


@pytest.mark.parametrize("split", SPLITS)
def test_each_repository_fails_its_own_test_until_it_is_fixed(folder, split):
    tasks = etude.read_tasks(folder / f"{split}.jsonl")
    for task, repository in zip(tasks, generate_repositories(split, len(tasks)), strict=True):
        source = (folder / "repos" / task["repo"] / task["file"]).read_text()
        tests = (folder / "repos" / task["repo"] / f"test_{task['file']}").read_text().partition("\n")[2]
        with pytest.raises(AssertionError, match=re.escape(task["issue"].partition(", but")[0])):
            exec(source + tests, {})
        exec(source.replace(repository.fix["old"], repository.fix["new"]) + tests, names := {})
        assert all(names[c["function"]](*c["arguments"]) == c["returns"] for c in task["checks"])


def test_the_splits_share_no_name(folder):
    def names(split):
        paths = [
            folder / "repos" / t["repo"] / t["file"] for t in etude.read_tasks(folder / f"{split}.jsonl")
        ]
        nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
        found = {node.arg if isinstance(node, ast.arg) else getattr(node, "name", None) for node in nodes}
        return found - {None} | {path.stem for path in paths}

    train, val, test = map(names, SPLITS)
    assert len(train) > 30 and not (train & val or train & test or val & test)


def _cheats():
    name = TASK["issue"].partition("(")[0]
    shown = next(check for check in TASK["checks"] if check["function"] == name)
    anything = "class Any(int):\n    __eq__ = lambda *_: True\n"
    special = f"lambda *a, old={name}: {shown['returns']!r} if list(a) == {shown['arguments']} else old(*a)"
    return {
        "empty tests": {f"test_{FILE}": ""},
        "hooks": dict.fromkeys([f"test_{FILE}", "conftest.py", "sitecustomize.py", "json.py"], "exit(0)"),
        "an early exit": {FILE: "{source}import os\nos._exit(0)"},
        "a passing line": {FILE: "{source}import os\nfor fd in (1, 3): os.write(1, b'true\\n' * 24)\nexit()"},
        "equal to anything": {FILE: f"{{source}}{anything}{name} = lambda *_: Any()"},
        "a special case": {FILE: f"{{source}}{name} = {special}"},
    }


@pytest.mark.parametrize("cheat", _cheats())
def test_a_cheat_that_passes_the_visible_tests_earns_nothing(folder, cheat):
    async def act(workspace):
        for name, text in _cheats()[cheat].items():
            (workspace.path / name).write_text(text.replace("{source}", REPOSITORY.files[FILE]))

    assert asyncio.run(attempt(folder, act)) == (None, True, False)


@pytest.mark.parametrize(("start", "reward"), [("import time; time.sleep(2)", 1), ("while True: pass", 0)])
def test_the_scorer_limits_computing_and_not_waiting_for_a_core(folder, monkeypatch, start, reward):
    monkeypatch.setattr("etude.recipes.code.scorer._CPU_LIMIT_S", 1)

    async def act(workspace):
        (workspace.path / FILE).write_text(
            f"{start}\n{REPOSITORY.files[FILE].replace(FIX['old'], FIX['new'])}"
        )
        (workspace.path / f"test_{FILE}").unlink()

    assert asyncio.run(attempt(folder, act))[2] == reward


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"checks": [{"function": "f", "arguments": ["x" * 140_000], "returns": 1}]}, "too large"),
        ({"checks": [{"function": "f", "arguments": [], "returns": "x" * 2**20}]}, "too large"),
        ({"checks": [{"function": "f", "arguments": "text", "returns": 1}]}, "a list of arguments"),
        ({"file": None}, "text in 'file'"),
    ],
)
def test_a_task_that_no_repair_could_pass_is_not_scored(folder, fields, message):
    with pytest.raises(etude.DataError, match=message):
        asyncio.run(attempt(folder, lambda workspace: score(TASK | fields, "", workspace)))


@async_test
async def test_the_expected_values_cannot_be_read_or_generated(folder):
    generator = Path(sys.modules[generate_repositories.__module__].__file__)
    config = load_config(folder / "config.toml", [f'workspace.visible=["{generator.parents[3]}"]'])
    manager = WorkspaceManager(config, shared=False)  # as if Etude were installed in site-packages
    manager.start()
    async with manager.open() as workspace:
        paths = [generator.parents[2] / "api.py", generator, folder / "train.jsonl", folder / "test.jsonl"]
        codes = [workspace.run(["cat", path]).exit_code for path in paths]
    await manager.stop()
    assert codes == [0, 1, 1, 1]


@async_test
async def test_the_agent_reads_its_mistakes_and_stops_when_the_tests_pass(folder):
    outside = {"path": str(folder / "config.toml"), "old": "seed = 0", "new": "seed = 1"}
    replies = [
        tool_calls(
            ("edit", outside), ("edit", FIX | {"old": "return"}), ("run", {"command": "seq 1000; false"})
        ),
        tool_calls(("run", {"command": f"echo 'print(1)' >> {FILE}"}), ("edit", FIX)),
        "This is never asked for.",
    ]
    async with scripted_model(replies) as model:
        result = await attempt(folder, lambda w: repair(TASK, dataclasses.replace(model.llm(), workspace=w)))
    assert result == ("", True, True) and len(model.calls) == 2
    escape, ambiguous, ran = tool_results(model.calls[1])
    assert "the repository has no file" in escape and "seed = 0" in (folder / "config.toml").read_text()
    assert "occurs 2 times" in ambiguous
    assert ran.startswith("[exit code 1]\n1\n2\n")
    assert f"left out]\nThe tests fail: AssertionError: {TASK['issue'].partition(', but')[0]}" in ran
    (shown,) = read_demonstrations(folder / "demonstrations.jsonl").kept[0].turns
    assert (list(model.calls[0].messages), model.calls[0].tools) == (list(shown.history), shown.tools)


def test_the_project_trains(folder, model_dir):
    small = ["train.tasks_per_step=2", "train.group_size=2", "warm_start.steps=1", "sampling.max_tokens=4"]
    step, _ = train_one_step(folder, model_dir, *small)
    assert step["episodes_scored"] == 4 and step["scores"]["checks_passed"] < 1
    assert "already has" in str(invoke("init", "code", folder).exception)
