"""A tool, its schema in a chat request, and how a Python function becomes one."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

import pydantic
from pydantic_core import to_json

from etude import ConfigError


@dataclass(frozen=True)
class ToolImage:
    url: str  # a `data:` URL


Block = str | ToolImage


def as_text(blocks: list[Block]) -> str:
    return "\n".join(block if isinstance(block, str) else "[image left out]" for block in blocks)


class ToolFailed(Exception):
    """A tool's failure, whose message is shown to the model unchanged."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of its arguments."""
    run: Callable[[dict[str, Any]], Awaitable[str | list[Block]]]


def tool_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    """As an assistant message holds it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """An item of a request's `tools`."""
    function = {"name": name, "description": description, "parameters": _untitled(parameters)}
    return {"type": "function", "function": function}


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Generated titles only repeat the arguments' names, and would lengthen every prompt."""

    def drop_title(part: Any) -> Any:
        return (
            {key: value for key, value in part.items() if key != "title"} if isinstance(part, dict) else part
        )

    properties = {name: drop_title(part) for name, part in schema.get("properties", {}).items()}
    return {"type": "object", **drop_title(schema), "properties": properties}


def as_tool(function: Callable[..., Any]) -> Tool:
    """The model is shown the function's name, docstring and type hints."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)) or function.__name__ == "<lambda>":
        raise ConfigError(f"{function!r} cannot be a tool. Give a function that is written with def.")
    name = function.__name__
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(cast(Any, function))
        schema = adapter.json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise ConfigError(
            f"The parameters of the tool {name} cannot be written as JSON. Change its type hints: "
            f"{error.message.splitlines()[0]}"
        ) from None
    if schema.get("type") != "object":
        raise ConfigError(f"The tool {name} has positional-only parameters. Let it take them all by name.")

    async def run(arguments: dict[str, Any]) -> str:
        try:
            if inspect.iscoroutinefunction(function):
                result = adapter.validate_python(arguments)  # this calls the function
            else:
                result = await asyncio.to_thread(adapter.validate_python, arguments)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise ToolFailed("; ".join(problems)) from None
        if inspect.isawaitable(result):
            result = await result
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    return Tool(name, inspect.getdoc(function) or "", schema, run)
