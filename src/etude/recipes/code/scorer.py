"""The reward: 1 if the repaired code returns the right value for every hidden call.

The model's code shares a process with whatever tests it, and could change any verdict that is reached there.
So that process is given only the calls, and prints their results. They are compared here, with expected
values that never enter the sandbox.
"""

import json
import sys
from typing import Any

from etude import DataError, Workspace

_CPU_LIMIT_S = 10  # not by the clock, or a right repair would fail on a busy machine
_MAX_CALLS_BYTES, _MAX_RESULTS_BYTES = 128_000, 1_000_000  # what one argument holds, and a command's output
_CALLER = """\
import json, os, resource, runpy, sys
_, limit_s, file, calls = sys.argv
resource.setrlimit(resource.RLIMIT_CPU, (int(limit_s), int(limit_s)))
results = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # the code may print
sys.path[:0] = [os.getcwd(), os.path.dirname(os.path.abspath(file))]
names = runpy.run_path(file)
for name, arguments in json.loads(calls):
    try:
        line = json.dumps(names[name](*arguments), sort_keys=True)
    except Exception:
        line = "raised"
    print(line, file=results, flush=True)
"""


async def score(task: dict[str, Any], answer: object, workspace: Workspace) -> dict[str, float]:
    calls, expected = _read_checks(task)
    command = [sys.executable, "-I", "-B", "-c", _CALLER, str(_CPU_LIMIT_S), task["file"], calls]
    lines = (await workspace.run_async(command)).stdout.splitlines()
    passed = sum(line == right for line, right in zip(lines, expected, strict=False))
    return {"reward": lines == expected, "checks_passed": passed / len(expected)}


def _read_checks(task: dict[str, Any]) -> tuple[str, list[str]]:
    """Returns the calls and each one's result, as JSON. It refuses a task that no repair could pass."""
    try:
        calls = [[check["function"], check["arguments"]] for check in task["checks"]]
        expected = [json.dumps(check["returns"], sort_keys=True) for check in task["checks"]]
    except (KeyError, TypeError):
        calls = []
    if not (calls and all(isinstance(each, list) for _, each in calls) and isinstance(task.get("file"), str)):
        raise DataError(
            "A task needs text in 'file', and in 'checks' a list of objects, each with a function, "
            "a list of arguments, and what it returns."
        )
    if len(text := json.dumps(calls)) > _MAX_CALLS_BYTES or len("\n".join(expected)) > _MAX_RESULTS_BYTES:
        raise DataError(
            f"The task's 'checks' are too large. Keep their calls under {_MAX_CALLS_BYTES:,} bytes of JSON, "
            f"and their results under {_MAX_RESULTS_BYTES:,}."
        )
    return text, expected
