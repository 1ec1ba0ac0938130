"""A conversation through the OpenAI SDK, with a call for each of the task's observations."""

import zlib

from openai import AsyncOpenAI


async def solve(task, llm):
    messages = []
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        for observation in task["observations"]:
            messages.append({"role": "user", "content": observation})
            reply = await client.chat.completions.create(model="solver", messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return messages[-1]["content"]


def score(task, answer):
    return zlib.crc32(answer.encode()) / 2**32


def no_baseline(groups):
    """As `train.advantage`, it lets a lone episode be trained at the first step."""
    return groups
