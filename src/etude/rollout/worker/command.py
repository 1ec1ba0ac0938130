"""Agents that run as one process per episode, and the environment variables that they are given."""

import importlib.util
import json
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.errors import ConfigError, EtudeError, RunError
from etude.processes.tree import Output, ProcessTree
from etude.records import LLM, Task
from etude.rollout.protocol import WorkerSpec
from etude.rollout.worker.tracebacks import log
from etude.rollout.workspace.folder import AttemptFolder
from etude.rollout.workspace.tunnel import tunnel_url

_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM)
_SIGNALLED = 128  # bubblewrap exits with this plus the signal that ended its command
_MAX_OUTPUT_BYTES = 16 * 2**20
_MAX_LOG_BYTES = 2**16
_QUOTED_CHARACTERS = 300
_LAUNCHER = Path(__file__).with_name("class_launcher.py")
_MAX_VALUE_BYTES = 128_000  # Linux refuses a variable of 128 KiB


class CommandAgent:
    """An agent in any language. It reads its task from standard input and prints its answer."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        program = spec.command[0]
        if not shutil.which(program, path=spec.env_map.get("PATH")):
            if os.path.isfile(program):  # noqa: PTH113
                fix = 'Put its interpreter first, as in ["node", "agent.js"], or chmod +x it and add "./".'
            elif " " in program:
                fix = 'Give each argument its own item, as in ["node", "agent.js"].'
            else:
                fix = "Install it, or give its path from the config's folder."
            raise ConfigError(f"agent.command: there is no program {program!r} to run. {fix}")

    async def __call__(self, task: Task, llm: LLM) -> object:
        seen = _as_seen_by_process(llm)
        variables = _client_variables(seen) | _episode_variables(task, seen, self._spec.env_map)
        answer = await _run_command(self._spec.command, variables, task, llm)
        if not self._spec.returns_reward:
            return answer
        try:
            return json.loads(answer)
        except (ValueError, RecursionError):
            return answer


async def _run_command(command: Sequence[str], variables: Mapping[str, str], task: Task, llm: LLM) -> str:
    """Returns its standard output, less the last line break."""
    tree = ProcessTree(Output(head=_MAX_OUTPUT_BYTES), Output(tail=_MAX_LOG_BYTES), needs_whole_stdout=True)
    stdin, folder = json.dumps(task) + "\n", _sandboxed_folder(llm)
    try:
        if folder:
            code = await folder.run_agent(tree, command, variables, stdin, llm.base_url)
        else:
            code = await tree.run(command, {**os.environ, **variables}, stdin)
    except (OSError, ValueError) as error:
        raise RunError(f"Cannot run {command[0]}: {error}") from None
    finally:
        if stderr := tree.stderr.text().replace(llm.api_key, "<key>").strip():
            log(f"Episode {llm.episode_id} wrote:\n{stderr}")
    if isinstance(llm.workspace, AttemptFolder):
        llm.workspace.require_space()
    if folder and code and code - _SIGNALLED in _EXTERNAL_SIGNALS:
        code = _SIGNALLED - code
    if code == 0:
        return tree.stdout.text().removesuffix("\n").removesuffix("\r")
    if tree.stdout.dropped:
        raise EtudeError(
            f"The agent wrote more than {_MAX_OUTPUT_BYTES >> 20} MiB. Send logs to standard error."
        )
    if code is None:
        raise EtudeError(f"The agent was ended: {tree.stop_reason}.")
    if -code in _EXTERNAL_SIGNALS:
        raise RunError(
            f"The agent was killed by {signal.Signals(-code).name}. "
            "If memory ran out, lower agent.concurrency."
        )
    reason = f"exited with code {code}" if code > 0 else f"crashed ({signal.strsignal(-code)})"
    hint = " (If the sandbox hides a file that it needs, add that to workspace.visible.)" if folder else ""
    raise EtudeError(f"The agent {reason}{f': {_cause(stderr)}' if stderr else '.'}{hint}")


def _sandboxed_folder(llm: LLM) -> AttemptFolder | None:
    return llm.workspace if isinstance(llm.workspace, AttemptFolder) and llm.workspace.sandbox else None


def _as_seen_by_process(llm: LLM) -> LLM:
    folder = _sandboxed_folder(llm)
    is_offline = folder and folder.sandbox and not folder.sandbox.network
    return replace(llm, base_url=tunnel_url(llm.base_url)) if is_offline else llm


def _cause(log_text: str) -> str:
    """Python ends with its error, but Node.js and others put a stack or a version after theirs."""
    lines = [line for line in log_text.splitlines() if line and not line[0].isspace()]
    errors = [line for line in lines if any(word in line.lower() for word in ("error", "exception", "panic"))]
    return (errors or lines)[-1][:_QUOTED_CHARACTERS]


class ClassAgent:
    """An Agent Lightning 1.0 class. It reads its task from the environment, so it needs its own process."""

    def __init__(self, spec: WorkerSpec) -> None:
        source, _, name = spec.reference.rpartition(":")
        self._env_map = spec.env_map
        self._command = [sys.executable, "-P", str(_LAUNCHER), source, name]
        # It is not imported here, where its variables are missing.
        sys.path.insert(0, str(Path.cwd()))
        package = source.partition(".")[0]
        if not (
            Path(source).is_file()
            if source.endswith(".py")
            else package and importlib.util.find_spec(package)
        ):
            raise ConfigError(f"agent.agent_class: there is no {source}. Install it, or correct its path.")

    async def __call__(self, task: Task, llm: LLM) -> None:
        variables = _episode_variables(task, _as_seen_by_process(llm), self._env_map)
        await _run_command(self._command, variables, task, llm)


def url_with_key(llm: LLM) -> str:
    """For clients that send a placeholder as their key. Some Agent Lightning agents read the mode in it."""
    return f"{llm.base_url.removesuffix('/v1')}/key/{llm.api_key}/mode/{llm.split}/v1"


def _client_variables(llm: LLM) -> dict[str, str]:
    """Sets the older names too, or a value in the user's shell would send the calls elsewhere."""
    root_url = llm.base_url.removesuffix("/v1")
    return {
        **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], llm.base_url),
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"], root_url),
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], llm.api_key),
    }


def _episode_variables(task: Task, llm: LLM, env_map: Mapping[str, str]) -> dict[str, str]:
    return {
        "ETUDE_OPTIONS": json.dumps(llm.options, default=str),  # TOML has dates
        "ETUDE_SERVICES": json.dumps(llm.services),
        "ETUDE_SPLIT": llm.split,
        "ETUDE_EPISODE_ID": llm.episode_id,
        **({"ETUDE_WORKSPACE": str(llm.workspace.path)} if llm.workspace else {}),
        "AGL_OPENAI_BASE_URL": url_with_key(llm),
        "AGL_EVENT_URL": f"{url_with_key(llm)}/events",
        "AGL_KEY": llm.api_key,
        **{name: _mapped(name, path, task) for name, path in env_map.items()},
    }


def _mapped(name: str, path: str, task: Task) -> str:
    first, *parts = path.split(".")
    if first != "input":
        return path
    value: Any = task
    for part in parts:
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            known = f", only {', '.join(list(value)[:20])}" if isinstance(value, dict) and value else ""
            raise RunError(f"agent.env_map gives {name} {path}, but the task has no {part!r} there{known}.")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if "\0" in text or len(text.encode()) > _MAX_VALUE_BYTES:
        raise RunError(
            f"agent.env_map: {path} is too long for an environment variable, or holds a zero byte. "
            f"Remove {name}, and read the task from standard input."
        )
    return text
