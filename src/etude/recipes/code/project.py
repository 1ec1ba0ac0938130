"""The project behind `etude init code`: generated repositories, and a few demonstrations of an edit."""

from pathlib import Path
from typing import Any, cast

from etude import Workspace
from etude.recipes.code.agent import CodeOptions, opening, schemas, workspace_tools
from etude.recipes.code.generated import Repository, generate_repositories
from etude.recipes.folder import as_json_lines, read_template, write_project
from etude.recipes.tools.tool import tool_call

_SIZES = {"train": 400, "val": 48, "test": 200}
_DEMONSTRATIONS = 24


def create_project(folder: Path) -> str:
    files = read_template("etude.recipes.code", "config.toml")
    splits = {split: generate_repositories(split, size) for split, size in _SIZES.items()}
    for split, repositories in splits.items():
        files[f"{split}.jsonl"] = as_json_lines(each.task for each in repositories)
        files |= {
            f"repos/{each.name}/{name}": text for each in repositories for name, text in each.files.items()
        }
    files["demonstrations.jsonl"] = as_json_lines(map(demonstrate, splits["train"][:_DEMONSTRATIONS]))
    sizes = "{train} repositories for training, {val} for validation and {test} for a final test"
    return f"{write_project(folder, files)} It has {sizes.format(**_SIZES)}."


def demonstrate(repository: Repository) -> dict[str, Any]:
    task = repository.task
    messages = opening(task, repository.files[task["file"]], CodeOptions().instructions)
    call = tool_call("1", "edit", repository.fix)
    tools = workspace_tools(cast(Workspace, None), 0)  # only for their schemas
    return {
        "messages": [*messages, {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": schemas(tools),
    }
