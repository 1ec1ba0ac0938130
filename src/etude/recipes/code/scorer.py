"""The reward: 1 if the repaired code returns the right value for every hidden call.

The model's code shares a process with whatever tests it, and could change any verdict that is reached there.
So that process is given only the calls, and prints their results. They are compared here, with expected
values that never enter the sandbox.
"""

import json
import sys
from typing import Any

from etude import DataError, Workspace

_TIMEOUT_S = 10
_CALLER = """\
import json, os, runpy, sys
_, file, calls = sys.argv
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
    try:
        calls = [[check["function"], list(check["arguments"])] for check in task["checks"]]
        expected = [json.dumps(check["returns"], sort_keys=True) for check in task["checks"]]
    except (KeyError, TypeError):
        expected = []
    if not expected:
        raise DataError("A task needs 'checks': a list of objects with function, arguments and returns.")
    command = [sys.executable, "-I", "-B", "-c", _CALLER, task["file"], json.dumps(calls)]
    lines = (await workspace.run_async(command, _TIMEOUT_S)).stdout.splitlines()
    passed = sum(line == right for line, right in zip(lines, expected, strict=False))
    return {"reward": lines == expected, "checks_passed": passed / len(expected)}
