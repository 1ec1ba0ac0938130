"""The project behind `etude init math`: GSM8K or made-up problems, and demonstrations of the calculator."""

import random
import re
import tomllib
from pathlib import Path
from typing import Any

from etude import DataError, read_tasks
from etude.recipes.chat import Message
from etude.recipes.folder import as_json_lines, read_template, write_project
from etude.recipes.math import calculate, final_number
from etude.recipes.math.generated import generate_problems
from etude.recipes.tools.tool import ToolFailed, as_tool, tool_call, tool_schema

_GENERATED, _VALIDATION_TASKS, _DEMONSTRATIONS = 640, 500, 1024
_SUBFOLDERS = ("", "main", "data", "grade_school_math/data")  # as the Hub and the repository have it
_CALCULATION = re.compile(r"<<([^<>=]*)=[^<>]*>>")

Problem = dict[str, Any]


def create_project(folder: Path, gsm8k: Path | None = None) -> str:
    rng = random.Random(0)
    files = read_template("etude.recipes.math", "config.toml", "agent.py", "scorer.py")
    if gsm8k:
        files["config.toml"] = read_template("etude.recipes.math", "gsm8k.toml")["gsm8k.toml"]
        problems = _read_split(gsm8k, "train")
        if len(problems) < 2:
            raise DataError(f"{gsm8k} has no training file with two problems or more. Name GSM8K's folder.")
    else:
        problems = generate_problems(_GENERATED, rng)
    # Validation chooses the best checkpoint, so it comes from the training file and not from the test set.
    rng.shuffle(problems)
    held_out = min(_VALIDATION_TASKS, max(1, len(problems) // 10))
    val, train = problems[:held_out], problems[held_out:]
    files |= {"train.jsonl": as_json_lines(train), "val.jsonl": as_json_lines(val)}
    if gsm8k and (test := _read_split(gsm8k, "test")):
        files["test.jsonl"] = as_json_lines(test)

    instructions = tomllib.loads(files["config.toml"])["agent"]["options"]["instructions"]
    tool = as_tool(calculate)
    tools = [tool_schema(tool.name, tool.description, tool.parameters)]
    files["demonstrations.jsonl"] = as_json_lines(
        {"messages": demonstrate(problem, instructions), "tools": tools}
        for problem in train[:_DEMONSTRATIONS]
    )
    sizes = f"{len(train):,} training tasks and {len(val):,} for validation"
    return f"{write_project(folder, files)} It has {sizes}."


def _read_split(folder: Path, split: str) -> list[Problem]:
    if not folder.is_dir():
        raise DataError(f"{folder} is no folder. Give --gsm8k the folder that holds train.jsonl.")
    name = re.compile(rf"(gsm8k[_-])?{split}(-\d+-of-\d+)?\.(jsonl?|csv|parquet)(\.[gx]z)?", re.IGNORECASE)
    found = (sorted(f for f in (folder / sub).glob("*") if name.fullmatch(f.name)) for sub in _SUBFOLDERS)
    paths = next(filter(None, found), [])
    if len({re.sub(r"\d", "", path.name) for path in paths}) > 1:
        raise DataError(f"{paths[0]} and {paths[-1].name} may hold the same problems. Move one away.")
    return [
        _checked(row, f"{path}, problem {n}") for path in paths for n, row in enumerate(read_tasks(path), 1)
    ]


def _checked(row: Problem, where: str) -> Problem:
    question, answer = row.get("question"), row.get("answer")
    if not isinstance(question, str) or not question.strip():
        raise DataError(f"{where} has no text for 'question'. Add it.")
    if not isinstance(answer, str | int | float) or final_number(str(answer)) is None:
        raise DataError(f"{where} has no number in 'answer'. End it as in \"#### 18\".")
    return {"question": question, "answer": str(answer)}


def demonstrate(problem: Problem, instructions: str) -> list[Message]:
    """The worked solution, with a call and the calculator's real result at each `<<16-3=13>>`."""
    messages: list[Message] = [
        {"role": "system", "content": instructions},
        {"role": "user", "content": problem["question"]},
    ]
    text, *rest = _CALCULATION.split(problem["answer"])
    for expression, after in zip(rest[::2], rest[1::2], strict=True):
        try:
            result = calculate(expression)
        except ToolFailed:
            text += after
            continue
        call = tool_call(str(len(messages)), calculate.__name__, {"expression": expression})
        messages += [
            {"role": "assistant", "content": text.strip(), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
        text = after
    return [*messages, {"role": "assistant", "content": text.strip()}]
