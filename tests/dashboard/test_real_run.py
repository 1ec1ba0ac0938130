"""A real run, with the tracker settings that docs/dashboard.md shows."""

import re
import tomllib
from pathlib import Path

import pytest
from support.dashboards import read_group
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import etude
from etude.dashboard.episodes import EpisodeRange, Episodes
from etude.dashboard.run import Run

PAGE = Path(__file__).parents[2] / "docs" / "dashboard.md"


def test_the_dashboard_and_a_tracker_show_what_it_recorded(project):
    example = re.search(r"```toml\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    assert tomllib.loads(example)["trackers"]["use"] == ["tensorboard"]
    project.config.write_text(project.config.read_text() + example)
    etude.train(project.config, ["train.steps=2", "train.roles=[final]", "data.val=val.jsonl"])
    rewards = pytest.approx([row["reward_mean"] for row in project.run.metrics.read()], rel=1e-5)

    events = EventAccumulator(str(project.run.path / "trackers" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward_mean")] == rewards
    assert [event.step for event in events.Scalars("val/reward_mean")] == [0, 2]

    (run,) = Run.open_all([project.run.path])
    assert run.overview()["metrics"]["reward_mean"] == rewards
    assert {"entropy", "logprob_gap", "no_signal_share", "sample_s"} <= run.overview()["metrics"].keys()
    assert not run.is_training()  # although the process that trained it lives on
    newest = next(
        group for group in Episodes(run).groups(EpisodeRange())["found"] if group["split"] == "train"
    )
    group = read_group(run.path, 2, newest["group_id"])
    assert len(group) == 4
    for episode in group:
        assert [call["advantage"] for call in episode["calls"]] == [None, episode["advantage"]]
        assert all(len(call["tokens"]) == len(call["logprobs"]) for call in episode["calls"])
