"""Two calls around a tool of 1 s, then 2 s of scoring. One episode in 50 waits 30 s for its tool."""

import asyncio
import zlib

from openai import AsyncOpenAI

_FIRST_STEP_EPISODES = 128  # that step is never timed, so it is spared the wait


async def solve(task, llm):
    _, group, member = llm.episode_id.split("-")
    number = int(group) * llm.options["group_size"] + int(member)
    messages = [{"role": "user", "content": task["prompt"]}]
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        first = await client.chat.completions.create(model="solver", messages=messages)
        await asyncio.sleep(30 if number % 50 == 49 and number >= _FIRST_STEP_EPISODES else 1)
        messages += [first.choices[0].message.model_dump(include={"role", "content"})]
        messages += [{"role": "user", "content": "The tool is done."}]
        second = await client.chat.completions.create(model="solver", messages=messages)
    return second.choices[0].message.content


async def score(task, answer, episode):
    await asyncio.sleep(2)
    return zlib.crc32(episode.id.encode()) / 2**32
