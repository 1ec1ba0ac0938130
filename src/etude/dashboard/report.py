"""Writes the dashboard and its data as one HTML file, with every curve and a sample of whole groups."""

import base64
import contextlib
import gzip
import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from etude.dashboard.episodes import Episodes
from etude.dashboard.page import as_json, build_page
from etude.dashboard.run import Run
from etude.errors import ConfigError, RunError
from etude.store.files import Row, replace_text
from etude.store.images import ImageStore, files_named_in

EPISODE_BYTES = 30 * 2**20  # of JSON, which compresses several times over
IMAGE_BYTES = 30 * 2**20  # apart from that, so that large images do not crowd out episodes
_MARK = b'<meta name="generator" content="Etude">'

_Group = tuple[int, str]  # its step and id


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
        overviews, episodes = zip(*(_describe(run, len(runs), images) for run in runs), strict=True)
        # Apart, so that the curves need not wait for the episodes to be unpacked.
        data = " ".join(map(_pack, (as_json(overviews), _json_list(episodes), as_json(images.by_name))))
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


def _describe(run: Run, runs: int, images: _HeldImages) -> tuple[Row, str]:
    room, image_room = EPISODE_BYTES // runs, IMAGE_BYTES // runs
    overview, episodes = run.overview(), Episodes(run)
    total, groups = 0, {}
    for row in episodes.index():
        total += 1
        groups[row["step"], row["group_id"]] = row
    kept: list[str] = []
    for bundle in _by_priority(groups):
        found = [episode for group in bundle for episode in episodes.group(*group)]
        texts = list(map(as_json, found))
        room -= sum(map(len, texts))
        if room < 0:
            break
        kept += texts
        image_room = images.add(episodes.images, files_named_in(found), image_room)
    overview |= {"training": False, "episodes_held": len(kept), "episodes_in_run": total}
    return overview, _json_list(kept)


def _by_priority(groups: dict[_Group, Row]) -> Iterator[list[_Group]]:
    """Training groups in turn with validation tasks before and after training, then other validations.

    Each kind is in random order, so that wherever the room runs out, what is held is a fair sample.
    """
    last_validated = max((row["step"] for row in groups.values() if row["split"] == "val"), default=0)
    training, between = [], []
    by_task = defaultdict(list)
    for (step, group_id), row in groups.items():
        if row["split"] != "val":
            training.append([(step, group_id)])
        elif step in (0, last_validated):
            by_task[group_id.rpartition("-")[2]].append((step, group_id))
        else:
            between.append([(step, group_id)])
    for pair in itertools.zip_longest(_shuffled(by_task.values()), _shuffled(training)):
        yield from filter(None, pair)
    yield from _shuffled(between)


def _shuffled(bundles: Iterable[list[_Group]]) -> list[list[_Group]]:
    shuffled = list(bundles)
    random.Random(0).shuffle(shuffled)
    return shuffled
