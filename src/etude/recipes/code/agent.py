"""The repair loop: show the report and the file, run the model's tool calls, and show the tests' result."""

from pathlib import Path
from typing import Any

from pydantic import Field

from etude import LLM, ConfigError, DataError, Workspace
from etude.recipes.chat import Message, as_plain_text, open_chat
from etude.recipes.options import parse_options
from etude.recipes.tools.agent import ToolsOptions, run_calls
from etude.recipes.tools.tool import Tool, ToolFailed, as_tool, tool_schema

_MAX_FILE_BYTES = 2**20


class CodeOptions(ToolsOptions):
    instructions: str | None = "Fix the bug."
    max_turns: int = Field(4, ge=1)
    max_result_chars: int = Field(1000, ge=1)


def _check_options(table: dict[str, Any]) -> CodeOptions:
    return parse_options(CodeOptions, table, "code agent")


async def repair(task: dict[str, Any], llm: LLM) -> str:
    """Ends when the task's `test` passes or the model calls no tool. Its answer is the model's last text."""
    options, workspace = _check_options(llm.options), llm.workspace
    if workspace is None:
        raise ConfigError("The code agent needs a workspace. Add a [workspace] section.")
    if missing := [name for name in ("issue", "file", "test") if not isinstance(task.get(name), str)]:
        raise DataError(f"The code agent needs text in each task's {missing[0]!r}. Add it.")
    tools = workspace_tools(workspace, options.tool_timeout_s)
    messages = opening(
        task, _locate(workspace, task["file"]).read_text(encoding="utf-8"), options.instructions
    )
    async with open_chat(llm) as chat:
        for turns_left in reversed(range(options.max_turns)):
            reply = await chat.reply("agent", messages, tools=schemas(tools))
            results = []
            for call in reply.tool_calls[: options.max_calls_per_turn]:  # in order, since they share files
                results += await run_calls([call], tools, options)
            if not (results and turns_left):
                break
            tests = await workspace.run_async(task["test"], options.tool_timeout_s)
            if tests.exit_code == 0:
                break
            failure = (tests.stdout + tests.stderr).strip().rpartition("\n")[2][: options.max_result_chars]
            results[-1]["content"] += as_plain_text(f"\nThe tests fail: {failure}")
            messages += [reply.as_message() | {"tool_calls": reply.tool_calls[: len(results)]}, *results]
    return reply.text


repair.check_options = _check_options  # type: ignore[attr-defined]


def opening(task: dict[str, Any], source: str, instructions: str | None) -> list[Message]:
    system = [{"role": "system", "content": instructions}] if instructions else []
    return [
        *system,
        {"role": "user", "content": as_plain_text(f"{task['file']}:\n{source}\n{task['issue']}")},
    ]


def schemas(tools: dict[str, Tool]) -> list[dict[str, Any]]:
    """They leave out `additionalProperties`, since every token of theirs is in every prompt."""
    return [
        tool_schema(name, tool.description, {key: tool.parameters[key] for key in ("properties", "required")})
        for name, tool in tools.items()
    ]


def workspace_tools(workspace: Workspace, timeout_s: float) -> dict[str, Tool]:
    def edit(path: str, old: str, new: str) -> str:
        """Replaces text in a file."""
        try:
            file = _locate(workspace, path)
            text = file.read_bytes().decode()
            if (count := text.count(old)) != 1:
                raise ToolFailed(f"old must occur once in {path}, and occurs {count} times")
            file.write_bytes(text.replace(old, new).encode())
        except OSError as error:  # its own text has the workspace's name, which differs within a group
            raise ToolFailed(f"{path}: {error.strerror}") from None
        return "Done."

    async def run(command: str) -> str:
        """Runs a shell command."""
        result = await workspace.run_async(command, timeout_s)
        return f"[exit code {result.exit_code}]\n{result.stdout}{result.stderr}"  # a long one loses its end

    return {tool.name: tool for tool in (as_tool(edit), as_tool(run))}


def _locate(workspace: Workspace, name: str) -> Path:
    """`edit` runs outside the sandbox, so the model's path must be kept in the workspace."""
    path = (workspace.path / name).resolve()
    if not (path.is_relative_to(workspace.path) and path.is_file()):
        raise ToolFailed(f"the repository has no file {name}")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ToolFailed(f"{name} is too large to edit")
    return path
