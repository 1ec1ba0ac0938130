"""The tool loop and its `[agent.options]`: ask the model, run the tools it calls, stop when it answers."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from etude import LLM, DataError, RunError
from etude.recipes.chat import ImageRefused, Message, as_plain_text, open_chat
from etude.recipes.options import RecipeOptions, parse_options
from etude.recipes.tools.tool import Block, Tool, ToolFailed, ToolImage, as_text, tool_schema
from etude.recipes.tools.toolbox import Toolbox

_ANSWER_BLOCK = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_IMAGE_URL = re.compile(r"data:image/(?:png|jpeg|webp|gif);base64,")
_BROKEN_CALL = "Error: that tool call is not complete, valid JSON with a name and arguments."


class ToolsOptions(RecipeOptions):
    instructions: str | None = None
    max_turns: int = Field(8, ge=1)
    max_calls_per_turn: int = Field(16, ge=1)
    tool_timeout_s: float = Field(30, gt=0)
    max_result_chars: int = Field(4000, ge=1)
    images: bool = False


class ToolAgent:
    """An agent for `agent.function`. Its answer is the model's final text, or "" if its turns run out.

    `servers` is a file of MCP servers, from the config's folder. It is read at once, so a mistake in it
    stops the run before the model loads.
    """

    def __init__(
        self, servers: str | Path | None = None, functions: Iterable[Callable[..., Any]] = ()
    ) -> None:
        self._toolbox = Toolbox(servers, functions)

    def check_options(self, table: dict[str, Any]) -> ToolsOptions:
        return parse_options(ToolsOptions, table, "tools agent")

    async def __call__(self, task: dict[str, Any], llm: LLM) -> str:
        options = self.check_options(llm.options)
        messages = _opening(task, options.instructions)
        tools = await self._toolbox.tools(llm.services)
        schemas = [tool_schema(tool.name, tool.description, tool.parameters) for tool in tools.values()]
        async with open_chat(llm) as chat:
            for turn in range(1, options.max_turns + 1):
                try:
                    reply = await chat.reply("agent", messages, tools=schemas)
                except ImageRefused as error:  # the model did not make it, so the episode is unscored
                    raise RunError(f"The image of a task or a tool cannot be used: {error}") from None
                text = reply.text.rpartition("</think>")[2]
                if answers := _ANSWER_BLOCK.findall(text):
                    return str(answers[-1]).strip()
                if not reply.tool_calls and "<tool_call>" not in text:
                    return text.strip()
                if turn < options.max_turns:  # else no reply would read the results
                    results = await run_calls(reply.tool_calls, tools, options)
                    messages += [
                        reply.as_message(),
                        *(results or [{"role": "user", "content": _BROKEN_CALL}]),
                    ]
        return ""


def _opening(task: dict[str, Any], instructions: str | None) -> list[Message]:
    prompt = next((task[name] for name in ("messages", "prompt", "question") if task.get(name)), None)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise DataError("A task needs text or a list of messages in 'question', 'prompt' or 'messages'.")
    if instructions and messages[0].get("role") != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return list(messages)


async def run_calls(
    calls: list[dict[str, Any]], tools: Mapping[str, Tool], options: ToolsOptions
) -> list[Message]:
    """One message for each call, in order. Only a `RunError`, which is not the policy's fault, gets out."""
    allowed = calls[: options.max_calls_per_turn]
    try:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(_run(call["function"], tools, options)) for call in allowed]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    contents = [_content(task.result(), options) for task in running]
    contents += [f"Error: a turn may make only {len(allowed)} calls."] * (len(calls) - len(allowed))
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call, content in zip(calls, contents, strict=True)
    ]


def _content(result: str | list[Block], options: ToolsOptions) -> str | list[dict[str, Any]]:
    if isinstance(result, str):
        result = [ToolImage(result) if options.images and _IMAGE_URL.match(result) else result]
    room = options.max_result_chars
    if not (options.images and any(isinstance(block, ToolImage) for block in result)):
        return as_plain_text(_shorten(as_text(result), room))
    parts: list[dict[str, Any]] = []
    for block in result:
        if isinstance(block, ToolImage):
            parts.append({"type": "image_url", "image_url": {"url": block.url}})
        else:
            parts.append({"type": "text", "text": as_plain_text(_shorten(block, room)) + "\n"})
            room = max(0, room - len(block))
    return parts


async def _run(call: dict[str, str], tools: Mapping[str, Tool], options: ToolsOptions) -> str | list[Block]:
    name = call["name"]
    if name not in tools:
        return f"Error: there is no tool {name!r}. Use one of: {', '.join(tools)}."
    if (arguments := _read_arguments(call["arguments"])) is None:
        return "Error: the arguments are not a JSON object."
    limit = asyncio.timeout(options.tool_timeout_s)
    try:
        async with limit:
            return await tools[name].run(arguments)
    except RunError:
        raise
    except ToolFailed as error:
        return f"Error: {error}"
    except Exception as error:
        if limit.expired():
            return f"Error: {name} took longer than {options.tool_timeout_s:g} s."
        return f"Error: {type(error).__name__}: {error}"
    except SystemExit as error:  # a tool built on argparse, or one that runs the model's code
        return f"Error: {name} exited with code {error.code}."


def _read_arguments(text: str) -> dict[str, Any] | None:
    try:
        arguments = json.loads(text or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # a lone surrogate would break a shared connection
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[{len(text) - limit} more characters left out]"
