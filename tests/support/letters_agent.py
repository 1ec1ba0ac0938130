"""A deterministic two-call agent for a tiny model, which earns reward for writing letters.

Files in its folder steer it: `hold-N` makes group N wait, and `crash` makes it raise after a reply.
"""

import json
import time
import urllib.request
import zlib
from pathlib import Path


def chat(llm, role, messages):
    body = json.dumps({"model": role, "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{llm.base_url}/chat/completions", body, headers)
    ) as r:
        return json.load(r)["choices"][0]["message"]["content"]


def solve(task, llm):
    assert "secret" not in task
    messages = [{"role": "user", "content": f"Task {task['number']}"}]
    draft = chat(llm, "draft", messages)
    split, group = llm.episode_id.split("-")[:2]
    while split == "train" and Path(f"hold-{group}").exists():
        Path("held").touch()
        time.sleep(0.02)
    if Path("crash").exists():
        raise ValueError("the agent crashed")
    time.sleep(task.get("delay_s", 0))
    for url in llm.services.values():
        urllib.request.urlopen(f"{url}/pid").close()
    messages += [{"role": "assistant", "content": draft}, {"role": "user", "content": "Again"}]
    return chat(llm, "final", messages)


def look(task, llm):
    image = {"type": "image_url", "image_url": {"url": task["image"]}}
    return chat(llm, "look", [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}])


def score(task, answer):
    letters = sum(character in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" for character in answer)
    return {"reward": min(1, letters / 4), "length": len(answer)}


def wandering_score(task, answer, episode):
    """Every group has a signal and every validation another result, so the best checkpoint keeps moving."""
    return zlib.crc32(f"{episode.id} {answer}".encode()) / 2**32


def mixed_score(task, answer, episode):
    """A task's secret is the reward of all its episodes. One with none always has signal."""
    return wandering_score(task, answer, episode) if task["secret"] is None else task["secret"]


def silent(task, llm):
    return "no call"


def broken_score(task, answer):
    raise KeyError("the scorer broke")
