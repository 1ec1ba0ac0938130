"""What the dashboard asks of a run's episodes: a list of its groups, a search, and one whole episode.

The page filters and sorts the list itself, so that a report needs no second copy of those rules.
"""

import itertools
import json
import time
from contextlib import AbstractContextManager
from typing import NamedTuple

from etude.dashboard.run import Run
from etude.dashboard.tokens import TokenTexts
from etude.data.images import replace_data_urls
from etude.store.episode_reader import EpisodeReader, open_reader
from etude.store.files import Row
from etude.store.images import holds_image

_ANSWER_S = 0.25  # after this long, an answer gives what it has
_SEARCHED_AT_ONCE = 100
_GROUP_FIELDS = ("step", "split", "stage", "group_id")
_TITLE_FIELDS = ("question", "prompt", "problem", "instruction", "goal", "input")
_TITLE_LENGTH = 160


class EpisodeRange(NamedTuple):
    """Episodes by their step and number. An answer's `next` is the `before` that asks for the rest."""

    step: int | None = None
    after: int | None = None
    before: int | None = None

    def numbers(self, reader: EpisodeReader) -> range:
        stored = reader.numbers(self.step)
        return range(max(stored.start, (self.after or 0) + 1), min(stored.stop, self.before or stored.stop))


class Episodes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.images = run.folder.episodes.images
        self._tokens = TokenTexts(run)

    def groups(self, wanted: EpisodeRange) -> Row:
        """Newest first, each with the number, outcome and reward of its episodes."""
        found: list[Row] = []
        deadline = time.monotonic() + _ANSWER_S
        with self._reader() as reader:
            rows = reader.newest_first(wanted.numbers(reader), wanted.step)
            for key, members in itertools.groupby(rows, lambda row: [row[name] for name in _GROUP_FIELDS]):
                group = list(members)[::-1]
                episodes = [[each["number"], each["outcome"], each["reward"]] for each in group]
                fields = dict(zip(_GROUP_FIELDS, key, strict=True))
                found.append(fields | {"title": _title(reader, group[0]), "episodes": episodes})
                if time.monotonic() > deadline:
                    return {"found": found, "next": group[0]["number"]}
        return {"found": found, "next": None}

    def search(self, text: str, wanted: EpisodeRange) -> Row:
        """The step of each episode that has the text, by its number. A repeat can go on after `last`."""
        found: dict[int, int] = {}
        deadline = time.monotonic() + _ANSWER_S
        with self._reader() as reader:
            left = wanted.numbers(reader)
            last = left.stop - 1
            while left:
                left, part = left[:-_SEARCHED_AT_ONCE], left[-_SEARCHED_AT_ONCE:]
                found |= reader.steps_of(reader.search(text, part))
                if time.monotonic() > deadline:
                    break
        return {"found": found, "next": left.stop if left else None, "last": last}

    def episode(self, number: int) -> Row | None:
        """With its calls, in which token ids are replaced by their texts."""
        self._tokens.look_for_tokenizer()
        with self._reader() as reader:
            episode = reader.episode(number)
            return episode and episode | {"calls": self._calls(reader, episode)}

    def _calls(self, reader: EpisodeReader, episode: Row) -> list[Row]:
        calls = list(reader.calls(episode["number"]))
        for call in calls:
            if "advantage" not in call:  # in format 1, a call's role decided whether it was trained
                roles = self._run.folder.settings().get("train", {}).get("roles")
                call["advantage"] = episode["advantage"] if roles is None or call["role"] in roles else None
            call["tokens"] = self._tokens.of(call.pop("completion_ids"))
            call["logprobs"] = [round(value, 3) for value in call["logprobs"]]
        return calls

    def _reader(self) -> AbstractContextManager[EpisodeReader]:
        return open_reader(self._run.folder.episodes.path, self._run.is_training)


def _title(reader: EpisodeReader, episode: Row) -> str:
    # An online episode's task is only a label, which may never vary, so its first prompt names it instead.
    messages = reader.first_messages(episode["number"]) if episode["task"].keys() <= {"task_id"} else []
    said = [message.get("content") for message in messages if message.get("role") == "user"]
    task = replace_data_urls(episode["task"], lambda text: "[image]" if holds_image(text) else text)
    text = (_text_of(said[-1]) if said else "") or _describe(task)
    return " ".join(text[: 2 * _TITLE_LENGTH].split())[:_TITLE_LENGTH] or str(episode["group_id"])


def _text_of(content: str | list[Row] | None) -> str:
    return " ".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


def _describe(task: Row) -> str:
    """A task has no fixed fields, so this is a guess at the one that a person would know it by."""
    named = next((task[name] for name in _TITLE_FIELDS if isinstance(task.get(name), str)), None)
    return named or " · ".join(
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in task.items()
    )
