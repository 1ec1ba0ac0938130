"""The public surface, the direction of imports, and the generated page of settings."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from settings_page import PAGE, render

import etude

SOURCE = Path(etude.__file__).parent
# Each may import only those before it. `__init__` is `etude` itself.
ORDER = [
    *("errors", "trie", "records", "data", "config", "processes", "store", "model", "sampler", "learner"),
    *("gateway", "rollout", "runtime", "training", "dashboard", "api", "__init__", "judge", "recipes"),
    *("peers", "cli", "__main__"),
]
PACKAGES = {path.parent.name for path in SOURCE.glob("*/__init__.py")}


def imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def imports_by_part():
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for root, imported, *_ in (f"{module}.".split(".") for module in imported_modules(node)):
                if root == "etude":
                    yield part, imported if imported in ORDER else "__init__", path


def test_the_public_names():
    assert set(etude.__all__) == {
        *("train", "evaluate", "read_tasks"),
        *("LLM", "EpisodeView", "Evaluation", "TrainResult", "Workspace", "CommandResult"),
        *("EtudeError", "ConfigError", "DataError", "RunError"),
    }


def test_imports_point_one_way_and_recipes_use_the_public_api():
    assert {path.stem for path in SOURCE.glob("*.py")} | PACKAGES == set(ORDER)
    for part, imported, path in imports_by_part():
        assert ORDER.index(imported) <= ORDER.index(part), f"{path} imports {imported}"
        assert part != "recipes" or imported in ("recipes", "__init__"), f"{path} imports {imported}"


def test_there_are_few_packages_and_the_tests_mirror_them():
    assert len(PACKAGES) <= 15
    tests = Path(__file__).parent
    assert {path.relative_to(tests).parts[0] for path in tests.glob("*/**/test_*.py")} == PACKAGES


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and node.name[0] != "_":
                homes[node.name].append(str(path.relative_to(SOURCE)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", PAGE.with_name("architecture.md").read_text(encoding="utf-8"))
    assert len(named) > 30
    assert [name for name in named if not ((SOURCE / name).exists() or name.startswith("tests/"))] == []


def test_the_page_of_settings_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "Run python tests/settings_page.py"
