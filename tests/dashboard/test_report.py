import base64
import collections
import gzip
import json
import re

import pytest
from support.dashboards import IMAGE_FILES, make_group, write_run, write_run_with_images
from typer.testing import CliRunner

from etude import ConfigError
from etude.cli.main import app
from etude.dashboard import report
from etude.dashboard.run import Run
from etude.store.run_folder import RunFolder


def contents(file):
    packed = re.search(r'<script id="data" type="text/plain">(.*?)</script>', file.read_text())[1]
    *parts, _ = (json.loads(gzip.decompress(base64.b64decode(part))) for part in packed.split())
    return [{"overview": a, "groups": b, "episodes": c} for a, b, c in zip(*parts, strict=True)]


def write(*arguments):
    result = CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def test_small_runs_are_held_whole_and_a_report_may_be_written_again(run_dir, tmp_path):
    out = tmp_path / "new" / "report.html"
    write(run_dir, out)
    assert "shows them all" not in write(run_dir, out, "--compare", write_run(tmp_path / "other"))
    assert [len(run["episodes"]) for run in contents(out)] == [16, 16]


def test_damaged_episodes_leave_the_curves_and_the_other_runs(run_dir, tmp_path):
    damaged = RunFolder(write_run(tmp_path / "damaged"))
    damaged.episodes.path.write_bytes(b"not a database" * 100)
    output = write(run_dir, tmp_path / "report.html", "--compare", damaged.path)

    whole, other = contents(tmp_path / "report.html")
    assert len(whole["episodes"]) == 16 and other["episodes"] == other["groups"] == []
    assert other["overview"]["metrics"]["step"] == [1, 2, 3]
    (note,) = other["overview"]["notes"]
    assert "damaged" in note and str(damaged.episodes.path) in note and note in output


def test_of_a_huge_run_it_holds_every_reward_the_failed_the_worst_and_a_sample(tmp_path, monkeypatch):
    folder = RunFolder(write_run(tmp_path / "run"))
    for step in range(4, 44):
        rewards = [0.01 * step, 1, 1] if step != 20 else [-1, None, 1]
        folder.episodes.put(step, "train", "rl", make_group(f"train-{step}", "Which?", rewards))
        folder.metrics.append({"step": step, "reward_mean": 0.5})
    monkeypatch.setattr(report, "EPISODE_BYTES", 120_000)
    output = write(folder.path, tmp_path / "report.html")

    (run,) = contents(tmp_path / "report.html")
    assert f"the text of {len(run['episodes'])} of its 136 episodes" in output
    assert len(run["episodes"]) < 100
    assert run["overview"]["metrics"]["step"] == list(range(1, 44))
    assert sum(len(group["episodes"]) for group in run["groups"]) == 136
    assert sum(episode["split"] == "val" for episode in run["episodes"]) == 9
    assert sum(episode["outcome"] != "scored" for episode in run["episodes"]) == 4
    assert {0.04, 0.05, 0.06} <= {episode["reward"] for episode in run["episodes"]}
    sizes = collections.Counter(episode["step"] for episode in run["episodes"] if episode["step"] > 3)
    whole = [step for step, size in sizes.items() if size == 3]
    assert min(whole) < 15 < 35 < max(whole)


@pytest.mark.parametrize(("name", "cause"), [("index.html", "is not a report"), ("a.toml", "end in .html")])
def test_other_files_are_never_overwritten(run_dir, tmp_path, name, cause):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ConfigError, match=cause):
        report.write_report(Run.open_all([run_dir]), tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


def test_it_holds_each_image_once_and_large_ones_do_not_crowd_out_episodes(tmp_path, monkeypatch):
    def held():
        write(*runs, out := tmp_path / "report.html")
        packed = re.search(r'type="text/plain">(.*?)</script>', out.read_text())[1]
        text = b"".join(gzip.decompress(base64.b64decode(part)) for part in packed.split())
        assert [len(run["episodes"]) for run in contents(out)] == [2, 2]
        return [text.count(base64.b64encode(data)) for data in IMAGE_FILES]

    runs = ["--compare", write_run_with_images(tmp_path / "a"), write_run_with_images(tmp_path / "b")]
    assert held() == [1, 1, 1]
    monkeypatch.setattr(report, "IMAGE_BYTES", len(IMAGE_FILES[0]))
    assert held() == [0, 1, 1]
