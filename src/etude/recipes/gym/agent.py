"""The ReAct loop (observe, reply with an action, step) and its `[agent.options]`."""

import re
from typing import Any

import aiohttp
from pydantic import Field, field_validator

from etude import LLM, ConfigError, DataError
from etude.recipes.chat import Chat, ContextFull, Message, as_plain_text, open_chat
from etude.recipes.gym.client import Client, Handle
from etude.recipes.gym.environments import ENVIRONMENTS, describe_format, read_action
from etude.recipes.gym.instances import open_instance
from etude.recipes.options import RecipeOptions, parse_options


class GymOptions(RecipeOptions):
    environment: str = "custom"
    service: str | None = None
    instructions: str | None = None
    thoughts: bool = True
    max_turns: int = Field(20, ge=1)
    format_penalty: float = Field(0.0, ge=0)
    step_reward_weight: float = Field(0.0, ge=0)

    @field_validator("environment")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in ENVIRONMENTS:
            raise ValueError(f"choose one of {', '.join(ENVIRONMENTS)}")
        return name

    @property
    def reply_format(self) -> str:
        return describe_format(ENVIRONMENTS[self.environment].action_form, self.thoughts)

    @property
    def system_prompt(self) -> str:
        rules = ENVIRONMENTS[self.environment].rules if self.instructions is None else self.instructions
        return f"{rules} {self.reply_format}".strip()


async def play(task: dict[str, Any], llm: LLM) -> dict[str, Any]:
    """Plays the task numbered `task["index"]`, and returns the environment's reward: no scorer is needed."""
    options = _read_options(llm.options)
    if llm.split != "train":
        options = options.model_copy(update={"format_penalty": 0.0, "step_reward_weight": 0.0})
    index, url = _task_index(task), _service_url(llm, options.service)
    # Servers drop a connection that idles for a few seconds, and a model call takes about that long.
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        client = Client(http, url, ENVIRONMENTS[options.environment])
        async with open_instance(client, index) as (handle, observation), open_chat(llm) as chat:
            return await _take_turns(chat, client, handle, observation, options)


def _read_options(table: dict[str, Any]) -> GymOptions:
    return parse_options(GymOptions, table, "gym agent")


play.check_options = _read_options  # type: ignore[attr-defined]


async def _take_turns(
    chat: Chat, client: Client, handle: Handle, observation: str, options: GymOptions
) -> dict[str, Any]:
    messages: list[Message] = [{"role": "system", "content": options.system_prompt}]
    call_rewards: dict[str, float] = {}
    score, done, malformed = 0.0, False, 0
    while not done and len(call_rewards) < options.max_turns:
        messages.append({"role": "user", "content": as_plain_text(observation)})
        try:
            reply = await chat.reply("player", messages)
        except ContextFull:
            if not call_rewards:
                raise
            break  # like the turn limit: what was earned so far stands
        messages.append(reply.as_message())
        said = "" if reply.reasoning and "</think>" not in reply.text else reply.text  # cut off in thought
        if action := read_action(said, ENVIRONMENTS[options.environment].action_form):
            step = await client.step(handle, action)
            observation, score, done = step.observation, step.score, step.done
            call_rewards[reply.id] = options.step_reward_weight * step.reward
        else:
            observation = f"That was not one action. {options.reply_format}"
            malformed += 1
            call_rewards[reply.id] = -options.format_penalty
    result = {"reward": score, "done": done, "turns": len(call_rewards), "malformed": malformed}
    earned = {call: reward for call, reward in call_rewards.items() if reward}
    return {**result, "call_rewards": earned} if earned else result


def _task_index(task: dict[str, Any]) -> int:
    """AgentGym's own task files say `{"item_id": "textcraft_31"}`, and a CSV file gives digits as text."""
    value = task.get("index", task.get("item_id"))
    if isinstance(value, int | str) and (number := re.fullmatch(r"(?:.*_)?([0-9]+)", str(value).strip())):
        return int(number[1])
    raise DataError('A task needs the number that the environment knows it by. Write it as {"index": 31}.')


def _service_url(llm: LLM, name: str | None) -> str:
    if name is None and len(llm.services) == 1:
        (name,) = llm.services
    if name in llm.services:
        return llm.services[name]
    if not llm.services:
        raise ConfigError("The gym agent needs an environment. Add its server under [[services]].")
    raise ConfigError(f"Set agent.options.service to the environment, one of: {', '.join(llm.services)}.")
