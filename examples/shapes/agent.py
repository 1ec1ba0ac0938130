"""Asks one question about one picture."""

import re

from openai import AsyncOpenAI

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
NUMBERS = {"no": 0, "none": 0} | {word: number for number, word in enumerate(WORDS)}


async def answer(task, llm):
    content = [
        {"type": "image_url", "image_url": {"url": task["image"]}},
        {"type": "text", "text": task["question"]},
    ]
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        reply = await client.chat.completions.create(
            model="counter", messages=[{"role": "user", "content": content}]
        )
    return reply.choices[0].message.content


def score(task, answer):
    """The first number counts, in digits or in words, so that the gain is in counting and not in format."""
    for word in re.findall(r"[0-9]+|[a-z]+", answer.lower()):
        if word.isdigit() or word in NUMBERS:
            return {"reward": int(NUMBERS.get(word, word)) == task["count"], "answered": True}
    return {"reward": False, "answered": False}
