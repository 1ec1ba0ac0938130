"""An agent that learns to answer sums rightly and briefly. Any OpenAI-style client would do here."""

from typing import Any

import aiohttp

import etude


async def solve(task: dict[str, Any], llm: etude.LLM) -> str:
    prompt = f"{task['question']} Reply with the number only."
    request = {"model": "solver", "messages": [{"role": "user", "content": prompt}]}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {llm.api_key}"}) as client:
        response = await client.post(f"{llm.base_url}/chat/completions", json=request, raise_for_status=True)
        reply = await response.json()
    return str(reply["choices"][0]["message"]["content"])


def score(task: dict[str, Any], answer: str) -> dict[str, float]:
    right = answer.strip().rstrip(".").split()[-1:] == [task["answer"]]
    # A graded reward tells apart replies that a pass or fail would tie, which is what GRPO learns from.
    brevity = len(task["answer"]) / max(len(answer), len(task["answer"]))
    return {"reward": right * (1 + brevity) / 2, "right": right}
