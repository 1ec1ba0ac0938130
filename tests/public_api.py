"""Describes the public surface, one fact a line. Run it to pin what has been added in public_api.txt."""

import asyncio
import dataclasses
import enum
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin, get_type_hints
from unittest.mock import Mock

import aiohttp
import typer
from pydantic import BaseModel

import etude
from etude.cli.main import app
from etude.config import Config
from etude.gateway import Gateway
from etude.gateway.errors import ClientError
from etude.records import CallView, EpisodeSpec
from etude.rollout.online.routes import OnlineRoutes

PINNED = Path(__file__).with_suffix(".txt")
DOCS = Path(__file__).parents[1] / "docs"
HEADER = "# What users may rely on. `python tests/public_api.py` adds to it; nothing may leave or change.\n"
REQUIRED = ": required"
TYPERS_OWN = ("install_completion", "show_completion")
SQL_NAMES = [  # those that docs/sql.md calls public
    "agent.solve",
    *("execution_match", "chat.chat", "execution.QueryResult", "execution.run_query_async"),
    *("execution.SqlDialect", "execution.dialect_of"),
    *("options.Options", "options.SqlOptions", "options.parse_options", "schema.describe_schema"),
    *("scorer.score", "scorer.score_bird"),
    *("prompts.describe", "prompts.find_advice"),
    *("prompts.PREVIEW_ROWS", "prompts.write_prompt", "prompts.check_prompt", "prompts.rewrite_prompt"),
    *("replies.approves", "replies.extract_query", "replies.without_thinking"),
]
OTHER_NAMES = [  # those that other pages tell users to name or import
    *("etude.recipes.tools.ToolAgent", "etude.recipes.gym.play", "etude.judge.score"),
    *("etude.peers.verl.solve", "etude.peers.verl.score"),
    *("etude.recipes.math.calculate", "etude.recipes.math.final_number"),
    *("etude.recipes.code.repair", "etude.recipes.code.score"),
]


def describe_python(name, value):
    if not callable(value) or get_origin(value) is Literal:
        yield f"{name}: constant"
    elif isinstance(value, type) and issubclass(value, Exception):
        yield f"{name}: exit code {value.exit_code}"
        yield from (f"{name}: kind of {base.__name__}" for base in value.__mro__[1:-2])
    elif isinstance(value, type) and issubclass(value, BaseModel):
        yield from describe_section(name, value)
    else:
        is_record = dataclasses.is_dataclass(value)
        kind = "async function" if inspect.iscoroutinefunction(value) else "function"
        yield f"{name}: {'dataclass' if is_record else kind}"
        fields = dataclasses.fields(value) if is_record else []
        made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            key, default = f"{name} > {parameter.name}", made.get(parameter.name, parameter.default)
            yield key + (REQUIRED if default is parameter.empty else f": default {default!r}")
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{key}: position {position}"
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"{key}: by name"


def describe_section(name, section):
    yield f"{name}: table"
    for field_name, field in section.model_fields.items():
        key, default = f"{name} > {field_name}", field.get_default(call_default_factory=True)
        if field.is_required():
            yield key + REQUIRED
        else:
            yield f"{key}: default {'table' if isinstance(default, BaseModel) else repr(default)}"
        yield from describe_kind(key, field.annotation)


def describe_kind(key, kind):
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType, Annotated):
        for member in members[:1] if origin is Annotated else members:
            yield from describe_kind(key, member)
    elif origin is Literal:
        yield from (f"{key}: accepts {member!r}" for member in members)
    elif isinstance(kind, enum.EnumType):
        yield from (f"{key}: accepts {member.value!r}" for member in kind)
    elif origin is list:
        yield from describe_kind(f"{key}[]", members[0])
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        yield from describe_section(key, kind)
    elif kind is not NoneType:
        yield f"{key}: accepts {(origin or kind).__name__}"


def describe_command(name, command):
    yield f"{name}: command"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in (each for each in command.params if each.name not in TYPERS_OWN):
        names = [f"argument {arguments.index(parameter) + 1}"] if parameter in arguments else parameter.opts
        for key in (f"{name} > {each}" for each in names):
            yield key + (REQUIRED if parameter.required else f": default {parameter.default}")
            takes = "values" if parameter.nargs == -1 or parameter.multiple else "a value"
            yield f"{key}: takes {'no value' if getattr(parameter, 'is_flag', False) else takes}"
            yield from describe_kind(key, get_type_hints(command.callback)[parameter.name])
    for child, each in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {child}", each)


async def served_routes():
    """Those that the docs name or that are pinned, if a real gateway knows them."""
    pages = [(DOCS / name).read_text(encoding="utf-8") for name in ("gateway.md", "online.md")]
    named = re.findall(r"\b(GET|POST) (/(?:v1/[\w/]+|rl/\w+|health))", "\n".join(pages + read_pinned()))
    gateway, found = Gateway(SimpleNamespace(model_name="model"), max_calls=1), []
    none_open = Mock(side_effect=ClientError("None is open."))
    no_sessions = SimpleNamespace(find=none_open, end_by_key=none_open, refuse=gateway.refuse_keys)
    OnlineRoutes(no_sessions, "admin", workers=1).add_to(gateway)
    await gateway.start()
    try:
        key = gateway.open(EpisodeSpec("episode", "group", "val", {}, 0, 1.0, 1)).key
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as http:
            for method, path in sorted(set(named)):
                url = gateway.base_url.removesuffix("/v1") + path
                async with http.request(method, url, json={}) as response:
                    if response.status not in (404, 405):
                        found.append(f"{method} {path}: route")
    finally:
        await gateway.stop()
    return found


def describe():
    values = {f"etude.{name}": getattr(etude, name) for name in etude.__all__}
    values["etude.EpisodeView.calls[]"] = CallView
    del values["etude.Workspace"]  # users never make one
    values |= {
        f"etude.Workspace.{name}": getattr(etude.Workspace, name) for name in ("path", "run", "run_async")
    }
    for name in [*(f"etude.recipes.sql.{name}" for name in SQL_NAMES), *OTHER_NAMES]:
        module, _, attribute = name.rpartition(".")
        values[name] = getattr(importlib.import_module(module), attribute)
    return [
        *(fact for name, value in values.items() for fact in describe_python(name, value)),
        *describe_command("etude", typer.main.get_command(app)),
        *describe_section("config", Config),
        *asyncio.run(served_routes()),
    ]


def read_pinned():
    return PINNED.read_text(encoding="utf-8").splitlines()[1:]


def breaks(pinned, current):
    """What was required may become optional. What is added to something old must be optional.

    What accepts text accepts a path.
    """
    owners = {fact.partition(": ")[0] for fact in pinned}
    as_paths = [fact.removesuffix("str") + "Path" for fact in current if fact.endswith(": accepts str")]
    lost = [fact for fact in pinned if fact not in current + as_paths and not fact.endswith(REQUIRED)]
    demanded = [fact for fact in current if fact.endswith(REQUIRED) and fact not in pinned]
    return [f"gone or changed: {fact}" for fact in lost] + [
        f"new: {fact}" for fact in demanded if fact.rpartition(" > ")[0] in owners
    ]


if __name__ == "__main__":
    facts = describe()
    if broken := breaks(read_pinned(), facts):
        sys.exit("\n".join(["This would break users, so nothing was pinned:", *broken]))
    kept = dict.fromkeys(read_pinned() + facts)
    PINNED.write_text(HEADER + "".join(f"{fact}\n" for fact in kept), encoding="utf-8")
