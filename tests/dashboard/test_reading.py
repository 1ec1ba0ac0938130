"""What the dashboard reads from run folders."""

import contextlib
import json
import shutil
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dashboards import FORMAT_1, TOKENIZER, TOKENIZER_FILE, make_group, new_run, read_group, write_run

from etude import ConfigError, RunError
from etude.dashboard.episodes import EpisodeRange, Episodes
from etude.dashboard.run import Run
from etude.dashboard.tokens import load_decoder, token_texts
from etude.records import Evaluation
from etude.store.checkpoints import TrainState
from etude.store.run_folder import RunFolder
from etude.store.validations import Validation

DECODE = load_decoder(TOKENIZER_FILE)
AWKWARD = "aAnu0%_!\\\"' \néÉ中😀"


def episodes_of(path):
    return Episodes(*Run.open_all([path]))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_in_format_2(folder):
    with contextlib.closing(sqlite3.connect(folder.episodes.path)) as database:
        database.execute("DROP TABLE search")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Each text is an answer in step 1, from before the run was resumed in format 3, and in step 2."""
    folder = new_run(tmp_path_factory.mktemp("awkward"))
    texts = [a + b for a in AWKWARD for b in AWKWARD]
    episodes = [make_group(f"train-{n // 3}", "", [1])[0] for n in range(len(texts))]
    for episode, text in zip(episodes, texts, strict=True):
        episode.episode_id, episode.answer, episode.calls = "", text, []
    folder.episodes.put(1, "train", "rl", episodes)
    as_in_format_2(folder)
    folder.episodes.put(2, "train", "rl", episodes)
    return episodes_of(folder.path), dict(enumerate(texts * 2, 1))


@given(st.text(AWKWARD, min_size=1, max_size=2).filter(str.strip))
def test_search_finds_text_as_typed_and_never_its_stored_escapes(awkward, needle):
    episodes, texts = awkward
    found = {number for part in all_parts(episodes.search, needle) for number in part}
    assert found == {number for number, text in texts.items() if needle.strip().lower() in text.lower()}


def all_parts(ask, *arguments, **wanted):
    parts = [ask(*arguments, EpisodeRange(**wanted))]
    while parts[-1]["next"]:
        parts.append(ask(*arguments, EpisodeRange(**wanted, before=parts[-1]["next"])))
    return [part["found"] for part in parts]


def test_a_slow_list_comes_in_whole_groups_with_every_episode_once(run_dir, monkeypatch):
    def numbers(**wanted):
        parts = filter(None, all_parts(episodes_of(run_dir).groups, **wanted))
        return [[number for number, *_ in group["episodes"]] for (group,) in parts]

    monkeypatch.setattr("etude.dashboard.episodes._ANSWER_S", -1)
    assert numbers() == [[15, 16], [11, 12, 13, 14], *([number] for number in range(10, 0, -1))]
    assert numbers(after=10) == [[15, 16], [11, 12, 13, 14]]
    assert numbers(step=3) == [[15, 16], [9], [8], [7]]
    assert numbers(step=99) == []


@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_a_slow_search_answers_in_parts_and_misses_nothing(run_dir, monkeypatch, at_once):
    monkeypatch.setattr("etude.dashboard.episodes._ANSWER_S", -1)
    monkeypatch.setattr("etude.dashboard.episodes._SEARCHED_AT_ONCE", at_once)
    parts = all_parts(episodes_of(run_dir).search, "50%")
    assert len(parts) == -(-16 // at_once)
    assert {number for part in parts for number in part} == {11, 12, 13, 14}


def test_what_a_group_shares_is_stored_once_and_goes_with_its_step(tmp_path):
    def stored():
        with contextlib.closing(sqlite3.connect(folder.episodes.path)) as database:
            return b"".join(text for (text,) in database.execute("SELECT text FROM search"))

    folder = new_run(tmp_path)
    for _ in range(2):
        folder.episodes.put(1, "train", "rl", make_group("train-1", "Which city?", [0, 1, 1]))
        assert stored().count(b"which city?") == 1
    folder.episodes.drop_after(0, with_warm_start=False)
    assert stored() == b""


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd")))
def test_token_texts_join_to_the_reply(text):
    ids = tuple(TOKENIZER.encode(text, add_special_tokens=False).ids)
    texts = token_texts(DECODE, ids)
    assert (len(texts), "".join(texts)) == (len(ids), text)


def test_format_1_opens_and_its_calls_were_trained_by_role(tmp_path):
    path = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    description = json.loads((path / "run.json").read_text())
    description["config"]["train"]["roles"] = ["final"]
    (path / "run.json").write_text(json.dumps(description))
    before = files_in(path)

    (run,) = Run.open_all([path])
    assert run.overview()["metrics"]["reward_mean"] == [0.125, 0.28125]
    assert run.overview()["metrics"]["no_signal_share"] == [0, 0]
    group = read_group(path, 1, "train-1")
    assert len(group) == 4
    for episode in group:
        assert episode["advantage"]
        assert [call["advantage"] for call in episode["calls"]] == [None, episode["advantage"]]
        assert all(len(call["tokens"]) == len(call["logprobs"]) for call in episode["calls"])
    assert files_in(path) == before


def test_a_broken_tokenizer_costs_only_the_tokens_text(tmp_path):
    next(write_run(tmp_path / "run").rglob("tokenizer.json")).write_text("{")
    call = read_group(tmp_path / "run", 3, "train-3")[0]["calls"][0]
    assert (call["tokens"], call["reply"], len(call["logprobs"])) == (None, "Looking", 7)


def test_runs_of_one_name_are_told_apart_by_their_folders(tmp_path):
    paths = [tmp_path / "a" / "run", tmp_path / "b" / "run"]
    for path in paths:
        (path / "logs").mkdir(parents=True)
    assert [run.name for run in Run.open_all([*paths, paths[0]])] == ["a/run", "b/run"]


def test_other_folders_are_refused_with_the_fix(run_dir):
    for path in (run_dir / "absent", run_dir / "checkpoints", run_dir / "run.json"):
        with pytest.raises(ConfigError, match="is not a run folder"):
            Run.open_all([path])
    with pytest.raises(ConfigError, match="holds run folders"):
        Run.open_all([run_dir.parent])


def validated_run(path, validations, saved):
    """Each validation is a mean, the scored and unscored episodes, ten steps after the one before."""
    folder = RunFolder(path)
    path.mkdir()
    folder.rewind(None, {}, {})
    for number, (mean, scored, unscored) in enumerate(validations, 1):
        result = Evaluation("rl", 10 * number, mean, scored, 0, unscored, {})
        folder.validation_log.append(Validation(result).as_row())
    for step in range(1, 10 * len(validations) + 1):
        folder.metrics.append({"step": step, "reward_mean": step / 100})
    for step in saved:
        folder.checkpoints.commit(folder.checkpoints.begin(), TrainState(0, step))
    return Run(path, "run")


@pytest.mark.parametrize(
    ("validations", "saved", "step", "reward"),
    [
        ([(0.6, 100, 0), (1.0, 51, 49)], [10, 20], 10, 0.6),
        ([(1.0, 51, 49), (0.5, 100, 0)], [10, 20], 10, 0.51),
        ([(0.5, 100, 0), (0.5, 100, 0)], [10], 10, 0.5),
        ([(1.0, 10, 0), (0.5, 100, 0)], [10, 20], 20, 0.5),
    ],
)
def test_the_best_is_that_of_the_command_line(tmp_path, validations, saved, step, reward):
    run = validated_run(tmp_path / "run", validations, saved)
    assert run.folder.find_checkpoint("best").state.step == step
    overview = run.overview()
    assert overview["best"] == {"stage": "rl", "step": step, "reward": pytest.approx(reward), "saved": True}
    assert overview["warnings"] == []


def test_a_copy_with_no_checkpoints_has_a_best_and_a_damaged_validation_is_named(tmp_path):
    run = validated_run(tmp_path / "run", [(0.9, 100, 0), (0.5, 100, 0)], saved=[])
    assert run.overview()["best"]["step"] == 10
    assert [w["title"] for w in run.overview()["warnings"]] == [
        "Training reward rises while validation falls"
    ]
    run.folder.validation_log.append({"step": 30})
    assert run.overview()["best"] == {"stage": "rl", "step": 10, "reward": 0.9, "saved": False}
    assert "validation.jsonl: the line of step 30 is not whole" in run.overview()["notes"][0]
    with pytest.raises(RunError, match=r"validation\.jsonl, line 3, is not a whole validation"):
        run.folder.validations()
