"""An agent and a scorer that run their task's commands in the workspace."""

import asyncio
import time
from dataclasses import astuple
from pathlib import Path

from agents import act, ask, note_start


def solve(task, llm):
    with Path("workspaces").open("a") as file:
        file.write(f"{llm.workspace.path}\n")
    results = [astuple(llm.workspace.run(command)) for command in task.get("commands", [])]
    if task.get("ask"):
        ask(llm)
    if task.get("do") == "write_late":
        while llm.workspace.path.exists():
            time.sleep(0.02)
        (llm.workspace.path / "late").mkdir(parents=True)
        Path("wrote_late").touch()
    if note_start(llm) == 1 or not task.get("once"):
        act(task, llm)
    return results


async def meet(task, llm):
    """Every attempt's folder exists at the same time, and so does every attempt's command."""
    (llm.workspace.path / "name").write_text(llm.episode_id)
    note_start(llm)
    script = "cat name >> kept; mkdir locked; touch locked/file; chmod 500 locked; sleep 600 & touch waiting"
    running = asyncio.create_task(llm.workspace.run_async(f"{script}; wait"))
    while not Path("go").exists():
        await asyncio.sleep(0.2)
    running.cancel()
    await asyncio.wait([running])
    return llm.episode_id


def score(task, answer, workspace):
    return workspace.run(task.get("check", "true")).exit_code == 0


def score_kept(task, answer, workspace):
    return (workspace.path / "kept").read_text() == f"start {answer}" and len(
        list(workspace.path.iterdir())
    ) == 4


def own_default(task, answer, workspace=7):
    return workspace
