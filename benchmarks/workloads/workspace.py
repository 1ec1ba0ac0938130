"""What a workspace adds to an attempt: a copy of 100 files, and a command each for agent and scorer."""

import asyncio
import os
import statistics
import time

from etude.config import Config
from etude.gateway import Gateway
from etude.records import EpisodeSpec
from etude.rollout.episodes import EpisodeRunner

_FILES, _FILE_BYTES = 100, 4096
_ALONE, _AT_ONCE, _ROUNDS = 50, 128, 3
_PROGRAM = """
async def solve(task, llm):
    return (await llm.workspace.run_async("true")).exit_code if llm.workspace else 0


async def score(task, answer, workspace=None):
    return answer == 0 and (not workspace or (await workspace.run_async("true")).exit_code == 0)
"""
_CASES = {
    "no_workspace": None,
    "empty": {},
    "empty_sandboxed": {"sandbox": True},
    "copy": {"copy": "repo"},
    "copy_sandboxed": {"copy": "repo", "sandbox": True},
}


async def _measure(folder, workspace):
    agent = {"function": "agent.py:solve", "scorer": "agent.py:score"}
    settings = {
        "run_dir": "run",
        "model": {"path": "none"},
        "data": {},
        "agent": agent,
        "workspace": workspace,
    }
    runner = EpisodeRunner(Config.model_validate(settings, context={"base_dir": folder}), folder / "logs")
    gateway = Gateway(None, max_calls=1)  # the agent calls no model

    async def seconds_each(count):
        began = time.monotonic()
        specs = [EpisodeSpec(str(number), "group", "train", {}, 0, 1.0, 1) for number in range(count)]
        episodes = await asyncio.gather(*(runner.run(spec, gateway) for spec in specs))
        if failed := [episode for episode in episodes if episode.reward != 1 or episode.attempts > 1]:
            raise SystemExit(f"An attempt failed: {failed[0].error}")
        return (time.monotonic() - began) / count

    await gateway.start()
    try:
        await runner.start()
        alone = [await seconds_each(1) for _ in range(_ALONE)]
        together = [await seconds_each(_AT_ONCE) for _ in range(_ROUNDS)]
    finally:
        await runner.stop()
        await gateway.stop()
    return {"alone_s": statistics.median(alone), "at_once_s": statistics.median(together)}


def run(arguments):
    folder, load = arguments.scratch, os.getloadavg()[0]
    (folder / "agent.py").write_text(_PROGRAM)
    for number in range(_FILES):
        path = folder / "repo" / f"package{number % 10}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("#" * _FILE_BYTES)
    result = {name: asyncio.run(_measure(folder, workspace)) for name, workspace in _CASES.items()}
    return result | {"etude_s": result["copy_sandboxed"]["at_once_s"], "load_before": load}
