"""Runs agents written for the real Agent Lightning 0.3 as a worker would, and checks their results."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import agentlightning as agl
import pytest
from agentlightning.emitter.reward import reward

from etude import LLM, ConfigError
from etude.rollout.protocol import StartJob, WorkerSpec
from etude.rollout.worker.function import UserFunction
from etude.rollout.workspace.folder import AttemptFolder

both_started = threading.Barrier(2, timeout=30)


@agl.rollout
async def emits(task, llm, rollout):
    assert llm.endpoint == "http://127.0.0.1:1/key/KEY/mode/train/v1" and rollout.mode == "train"
    agl.emit_reward(-1)
    await asyncio.sleep(task["wait"])
    agl.emit_reward({"right": task["wait"], "turns": 2}, primary_key="right")
    agl.emit_message("not a reward")


@reward
def four():
    return 4


@agl.rollout
def evaluates(task, llm):
    return eval(task["code"])


class Stateful(agl.LitAgent):
    def __init__(self, bonus=0):
        super().__init__()
        self.bonus = bonus

    def training_rollout(self, task, resources, rollout):
        self.number = task["number"]
        both_started.wait()
        return self.number + self.bonus

    def validation_rollout(self, task, resources, rollout):
        return resources["main_llm"].sampling_parameters["temperature"]


instance = Stateful(100)


def load(name, returns_reward=True, **options):
    temperatures = {"train": 1.0, "val": 0.25}
    return UserFunction(
        WorkerSpec("agent", f"__main__:{name}", returns_reward, options=options, temperatures=temperatures)
    )


def job(split="train", **task):
    return StartJob(0, "id", (task, LLM("http://127.0.0.1:1/v1", "KEY", split=split, episode_id="id")), {})


async def together(agent, *jobs):
    return await asyncio.gather(*(agent.call_async(each, lambda: None) for each in jobs))


slow, quick = asyncio.run(together(load("emits"), job(wait=0.05), job(wait=0.01)))
assert (slow.score.reward, quick.score.reward, quick.score.others) == (0.05, 0.01, {"turns": 2}), slow

agent = load("evaluates")
assert agent.call(job(code="agl.emit_reward(1) and 2")).score.reward == 2
assert agent.call(job(code="[agl.emit_reward(3, propagate=False)]")).score.reward == 3
assert agent.call(job(code="four() and None")).score.reward == 4
silent, broken = agent.call(job(code="None")), agent.call(job(code="1 / 0"))
assert "gave no reward" in silent.error and silent.score is None
assert f"in the agent at {__file__}" in broken.error, broken
assert (
    "belongs to no episode"
    in agent.call(job(code="ThreadPoolExecutor().submit(agl.emit_reward, 1).result()")).error
)

scored_elsewhere = load("evaluates", returns_reward=False).call(job(code="agl.emit_reward(1) and None"))
assert (scored_elsewhere.score, scored_elsewhere.error) == (None, None)

for agent, bonus in ((load("Stateful", bonus=10), 10), (load("instance"), 100)):
    with ThreadPoolExecutor() as threads:
        rewards = [done.score.reward for done in threads.map(agent.call, [job(number=1), job(number=2)])]
    assert rewards == [1 + bonus, 2 + bonus]
    assert agent.call(job("val")).score.reward == 0.25
with pytest.raises(ConfigError, match=r"bonsu: .* takes \(bonus\)"):
    load("Stateful", bonsu=1)


class InWorkspace(agl.LitAgent):
    def training_rollout(self, task, resources, rollout):
        return float(resources["workspace"].run("exit 5").exit_code)


llm = LLM("http://127.0.0.1:1/v1", "KEY", episode_id="id", workspace=AttemptFolder(Path.cwd(), 30))
assert load("InWorkspace").call(StartJob(0, "id", ({}, llm), {})).score.reward == 5
print("checked")
