"""The agents on the gateway's page, one for each SDK, through a real update of a tiny model."""

import re
from pathlib import Path

from support.models import VOCAB_SIZE, save_tiny_model, tiny_tokenizer
from support.projects import Project, write_rows

import etude

PAGE = Path(__file__).parents[2] / "docs" / "clients.md"
CLIENTS = ["with_openai", "with_anthropic", "with_langchain", "with_agents_sdk"]
DISPATCH = """
async def solve(task, llm):
    return await globals()[task["client"]](task, llm)

def score(task, answer):
    return sum(answer.encode()) % 100 / 100
"""


def test_an_agent_on_each_sdk_trains(tmp_path):
    ends = list(range(260, VOCAB_SIZE))  # so that replies end by themselves
    project = Project(tmp_path, save_tiny_model(tmp_path / "model", eos_token_id=ends))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<end {token}>" for token in ends], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "model")
    examples, *_ = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (project.folder / "agent.py").write_text(examples + DISPATCH)
    write_rows(
        project.folder / "train.jsonl", [{"client": c, "question": "2+3?", "secret": 1} for c in CLIENTS]
    )
    etude.train(project.config, ["train.steps=1", "train.tasks_per_step=4", "sampling.max_tokens=200"])
    [step], episodes = project.run.metrics.read(), list(project.run.episodes.read())
    assert (step["episodes_scored"], step["episodes_failed"], step["episodes_unscored"]) == (16, 0, 0)
    assert step["grad_norm"] > 0
    assert step["logprob_gap"] < 1e-4  # the learner saw the contexts that the sampler did, and its masks
    trained = {call.role for episode in episodes if episode.advantage for call in episode.calls}
    assert trained == {"json", "stream", "call", "loop"}
    forced = [episode for episode in episodes if episode.task["client"] in ("with_openai", "with_langchain")]
    assert [len(episode.calls) for episode in forced] == [1] * 8
    for episode in episodes:
        assert all(bool(call.tools) == (call.role in ("call", "loop")) for call in episode.calls)
