"""Pages of episodes and single groups, with the titles and token texts that the dashboard shows."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from etude.dashboard.run import Run
from etude.dashboard.tokens import TokenTexts
from etude.data.images import replace_data_urls
from etude.store.episode_reader import EpisodeFilter, EpisodeReader, open_reader
from etude.store.episodes import COLUMNS
from etude.store.files import Row
from etude.store.images import holds_image

_SUMMARY_FIELDS = ("number", *COLUMNS, "group_id")
_SEARCH_S = 0.5
_TITLE_FIELDS = ("question", "prompt", "problem", "instruction", "goal", "input")
_TITLE_LENGTH = 160


class Episodes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.images = run.folder.episodes.images
        self._tokens = TokenTexts(run)

    def index(self) -> Iterator[Row]:
        """Every episode's step, split and group."""
        with self._reader() as reader:
            for _, episode in reader.scan(EpisodeFilter()):
                if episode:
                    yield {name: episode[name] for name in ("step", "split", "group_id")}

    def page(self, wanted: EpisodeFilter, groups: int) -> Row:
        """Newest first. `next` is the next page's `before`. A slow search returns a partial page."""
        found: list[Row] = []
        seen = set()
        with self._reader() as reader:
            rows = reader.scan(wanted)  # a single step is searched whole here, before the clock starts
            deadline = time.monotonic() + _SEARCH_S if wanted.text else math.inf
            for number, episode in rows:
                if episode:
                    seen.add((episode["step"], episode["group_id"]))
                    if len(seen) > groups:
                        return {"episodes": found, "next": number + 1}
                    summary = {name: episode[name] for name in _SUMMARY_FIELDS}
                    found.append(summary | {"title": _title(reader, episode)})
                if time.monotonic() > deadline:
                    return {"episodes": found, "next": number}
        return {"episodes": found, "next": None}

    def group(self, step: int, group_id: str) -> list[Row]:
        """The group's episodes in order, with their calls. Token ids are replaced by their texts."""
        roles = self._run.folder.settings().get("train", {}).get("roles")
        self._tokens.look_for_tokenizer()
        with self._reader() as reader:
            return [
                episode | {"title": _title(reader, episode), "calls": self._calls(reader, episode, roles)}
                for episode in reader.group(step, group_id)
            ]

    def _calls(self, reader: EpisodeReader, episode: Row, roles: list[str] | None) -> list[Row]:
        calls = list(reader.calls(episode["number"]))
        for call in calls:
            if "advantage" not in call:  # in format 1, a call's role decided whether it was trained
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
