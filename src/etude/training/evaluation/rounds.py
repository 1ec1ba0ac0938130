"""A round is one model's episodes on the validation tasks, at one temperature."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from etude.data.images import name_image, replace_data_urls
from etude.records import Episode
from etude.training.evaluation.estimates import pass_at_k

NO_VALUE = "(none)"

ByTask = dict[int, float]  # by the task's place in its file


@dataclass(frozen=True)
class Round:
    temperature: float
    samples: int
    episodes: list[Episode]

    def counted(self) -> dict[int, list[Episode]]:
        """By task. An unscored episode is left out, and so is a task that has no other."""
        found = defaultdict(list)
        for episode in self.episodes:
            if episode.reward is not None:
                found[task_index(episode)].append(episode)
        return dict(found)

    def is_right_or_wrong(self) -> bool:
        return all(episode.reward in (0, 1, None) for episode in self.episodes)

    def means(self) -> ByTask:
        return {
            index: statistics.mean(episode.reward or 0.0 for episode in episodes)
            for index, episodes in self.counted().items()
        }

    def pass_rates(self, k: int, pass_reward: float) -> ByTask:
        """A failed episode never passes. A task with fewer than `k` counted samples is left out."""

        def passes(episode: Episode) -> bool:
            return episode.outcome == "scored" and (episode.reward or 0.0) >= pass_reward

        return {
            index: pass_at_k(len(episodes), sum(map(passes, episodes)), k)
            for index, episodes in self.counted().items()
            if len(episodes) >= k
        }

    def names(self) -> list[str]:
        """What it can be split by: the tasks' fields and the scorer's other numbers."""
        return sorted({name for episode in self.episodes for name in (*episode.task, *episode.scores)})

    def split(self, name: str) -> dict[str, Self]:
        is_field = any(name in episode.task for episode in self.episodes)
        groups = _group(self.episodes, lambda e: (e.task if is_field else e.scores).get(name))
        return {label: type(self)(self.temperature, self.samples, found) for label, found in groups.items()}


def task_index(episode: Episode) -> int:
    """A validation episode's group id ends in its task's place in the file."""
    return int(episode.group_id.rpartition("-")[2])


def _group(episodes: Iterable[Episode], value_of: Callable[[Episode], object]) -> dict[str, list[Episode]]:
    """Numbers come first, in order; then text; then the episodes with no value."""
    groups, order = defaultdict(list), {}
    for episode in episodes:
        value = value_of(episode)
        label = _label(value)
        groups[label].append(episode)
        order[label] = (0, value, "") if isinstance(value, int | float) else (1 + (value is None), 0, label)
    return {label: groups[label] for label in sorted(groups, key=order.__getitem__)}


def _label(value: object) -> str:
    if value is None:
        return NO_VALUE
    value = replace_data_urls(value, name_image)
    if isinstance(value, str):
        return value
    whole = isinstance(value, float) and value.is_integer()
    return json.dumps(value, ensure_ascii=False, sort_keys=True).removesuffix(".0" if whole else "")
