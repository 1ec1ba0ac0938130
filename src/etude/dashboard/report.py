"""Writes the dashboard and its data as one HTML file, with every reward, and the episodes that fit."""

import base64
import contextlib
import gzip
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from etude.dashboard.episodes import EpisodeRange, Episodes
from etude.dashboard.page import as_json, build_page
from etude.dashboard.run import Run
from etude.errors import ConfigError, RunError
from etude.store.files import Row, replace_text
from etude.store.images import ImageStore, files_named_in

EPISODE_BYTES = 30 * 2**20  # of JSON, which compresses several times over
IMAGE_BYTES = 30 * 2**20  # apart from that, so that large images do not crowd out episodes
_MARK = b'<meta name="generator" content="Etude">'
_FAILED_OR_WORST_SHARE = 0.25  # of the room, at most, for failed episodes; and as much for the worst
_WORST = 100
_TOO_LARGE = 20  # episodes that do not fit, after which the room counts as full

_Member = tuple[int, str, float]  # an episode's number, outcome and reward


class _HeldImages:
    """Each image once, in Base64, whichever episodes and runs have it."""

    def __init__(self) -> None:
        self.by_name: dict[str, str] = {}

    def add(self, store: ImageStore, names: list[str], room: int) -> int:
        """Adds those that fit, and returns the room that is left."""
        for name in names:
            with contextlib.suppress(OSError, RunError):  # the page says that it lacks a lost one
                if name not in self.by_name and (size := (store.folder / name).stat().st_size) <= room:
                    self.by_name[name] = base64.b64encode(store.read(name)).decode()
                    room -= size
        return room


def write_report(runs: list[Run], out: Path) -> list[Row]:
    """Returns each run's overview, with `episodes_held` of `episodes_in_run`."""
    try:
        _require_free(out)
        images = _HeldImages()
        overviews, groups, episodes = zip(*(_describe(run, len(runs), images) for run in runs), strict=True)
        # Apart, so that the curves need not wait for the episodes to be unpacked.
        parts = as_json(overviews), as_json(groups), _json_list(episodes), as_json(images.by_name)
        data = " ".join(map(_pack, parts))
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_text(out, build_page(data).html)
    except OSError as error:
        raise ConfigError(f"Cannot write the report {out}: {error}. Choose another place.") from error
    return list(overviews)


def _pack(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _json_list(items: Iterable[str]) -> str:
    return f"[{','.join(items)}]"


def _require_free(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{out} does not end in .html. Name the report's file, such as report.html.")
    if out.exists():
        with out.open("rb") as file:
            if _MARK not in file.read(1000):
                raise ConfigError(f"{out} exists and is not a report. Choose another name, or remove it.")


def _describe(run: Run, runs: int, images: _HeldImages) -> tuple[Row, list[Row], str]:
    """Its overview, the list of all its groups, and the episodes that fit, as JSON."""
    overview = run.overview()
    try:
        groups, held = _choose_episodes(Episodes(run), runs, images)
    except RunError as error:  # its curves, and the other runs, are still worth a report
        groups, held = [], []
        overview["notes"].append(f"The episodes are left out. {error}")
    stored = sum(len(group["episodes"]) for group in groups)
    overview |= {"written_at": time.time(), "episodes_held": len(held), "episodes_in_run": stored}
    return overview, groups, _json_list(held)


def _choose_episodes(episodes: Episodes, runs: int, images: _HeldImages) -> tuple[list[Row], list[str]]:
    pages = [episodes.groups(EpisodeRange())]
    while pages[-1]["next"]:
        pages.append(episodes.groups(EpisodeRange(before=pages[-1]["next"])))
    groups = [group for page in pages for group in page["found"]]
    members = [member for group in groups for member in group["episodes"]]
    held: dict[int, str] = {}
    room, image_room = EPISODE_BYTES // runs, IMAGE_BYTES // runs

    def hold(numbers: Iterable[int], share: float) -> None:
        nonlocal room, image_room
        reserved, too_large = room * (1 - share), 0
        for number in numbers:
            if number in held or not (episode := episodes.episode(number)):
                continue
            if len(text := as_json(episode)) <= room - reserved:
                held[number], room = text, room - len(text)
                image_room = images.add(episodes.images, files_named_in(episode), image_room)
            elif (too_large := too_large + 1) >= _TOO_LARGE:
                return

    hold(_failed(members), _FAILED_OR_WORST_SHARE)
    hold(_worst(members), _FAILED_OR_WORST_SHARE)
    hold(_sample(groups), 1)
    return groups, list(held.values())


def _failed(members: list[_Member]) -> list[int]:
    """Newest first, since those say why a run ended."""
    return sorted((number for number, outcome, _ in members if outcome != "scored"), reverse=True)


def _worst(members: list[_Member]) -> list[int]:
    scored = sorted((reward, -number) for number, outcome, reward in members if outcome == "scored")
    return [-negated for _, negated in scored[:_WORST]]


def _sample(groups: list[Row]) -> Iterator[int]:
    """Training groups in turn with validation tasks before and after training, then other validations.

    Each kind is in random order, so that wherever the room runs out, what is held is a fair sample.
    """
    last_validated = max((group["step"] for group in groups if group["split"] == "val"), default=0)
    training, between = [], []
    by_task = defaultdict(list)
    for group in groups:
        if group["split"] != "val":
            training.append([group])
        elif group["step"] in (0, last_validated):
            by_task[group["group_id"].rpartition("-")[2]].append(group)
        else:
            between.append([group])
    in_turn = itertools.zip_longest(_shuffled(training), _shuffled(by_task.values()), fillvalue=list[Row]())
    for bundle in (*itertools.chain(*in_turn), *_shuffled(between)):
        yield from (number for group in bundle for number, *_ in group["episodes"])


def _shuffled(bundles: Iterable[list[Row]]) -> list[list[Row]]:
    shuffled = list(bundles)
    random.Random(0).shuffle(shuffled)
    return shuffled
