"""The example in examples/shapes, with a tiny model."""

import collections
import runpy
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageColor
import pytest
from support.vision import vision_folder

import etude
from etude.store.run_folder import RunFolder

EXAMPLE = Path(__file__).parents[2] / "examples" / "shapes"
GENERATOR = runpy.run_path(str(EXAMPLE / "generate.py"))


@pytest.fixture
def tasks(tmp_path):
    (tmp_path / "images").mkdir()
    GENERATOR["write_split"](tmp_path, "train", 20)
    return tmp_path / "train.jsonl"


def test_each_answer_is_what_its_picture_shows_and_all_are_equally_common(tasks):
    rows, cells, cell = etude.read_tasks(tasks), GENERATOR["CELLS"], GENERATOR["CELL"]
    for task in rows:
        colour = PIL.ImageColor.getrgb(GENERATOR["COLOURS"][task["question"].split()[-1].strip("?")])
        is_colour = (np.array(PIL.Image.open(tasks.parent / task["image"])) == colour).all(axis=2)
        assert is_colour.reshape(cells, cell, cells, cell).any(axis=(1, 3)).sum() == task["count"]
    assert collections.Counter(task["count"] for task in rows) == dict.fromkeys(range(5), 4)


@pytest.mark.parametrize(
    ("answer", "count", "reward"),
    [
        (" 2.", 2, True),
        ("Two, not 3", 2, True),
        ("3, not two", 2, False),
        ("12", 1, False),
        ("None", 0, True),
        ("", 0, False),
    ],
)
def test_only_the_first_number_counts(answer, count, reward):
    assert runpy.run_path(str(EXAMPLE / "agent.py"))["score"]({"count": count}, answer)["reward"] is reward


def test_its_config_runs_a_step(tasks, tmp_path):
    model = vision_folder("smolvlm")
    paths = [f"run_dir={tmp_path / 'run'}", f"model.path={model}", f"data.train={tasks}", "data.val=none"]
    small = ["model.device=cpu", "train.steps=1", "train.tasks_per_step=2", "agent.workers=1"]
    etude.train(EXAMPLE / "config.toml", [*paths, *small])
    episodes = list(RunFolder(tmp_path / "run").episodes.read())
    assert [(episode.outcome, len(episode.calls[0].images)) for episode in episodes] == [("scored", 1)] * 16
