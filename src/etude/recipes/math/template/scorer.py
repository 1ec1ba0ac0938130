"""The reward: 1 if the final number is right, however it is written. Using the calculator earns nothing."""

from typing import Any

import etude
from etude.recipes.math import final_number


def score(task: dict[str, Any], answer: str, episode: etude.EpisodeView) -> dict[str, float]:
    expected = final_number(str(task["answer"]))
    if expected is None:
        raise etude.DataError(f"The task's answer has no number: {task['answer']!r}")
    calculations = sum(len(call.tool_calls) for call in episode.calls)
    return {"reward": final_number(answer) == expected, "calculations": calculations}
