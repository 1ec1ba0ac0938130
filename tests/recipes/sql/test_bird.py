"""BIRD's layout and verdict. Its own databases are too large to test with."""

import json
import shutil

import pytest
from support.commands import invoke, succeed

from etude import EpisodeView, read_tasks
from etude.config.loading import load_config
from etude.recipes.sql.scorer import score_bird

KINDS = "SELECT kind FROM pet"


def row(query, db_id="pets"):
    return {"db_id": db_id, "question": "Which?", "evidence": "a dog is a kind", "SQL": query}


@pytest.fixture
def lay_out(make_database, tmp_path):
    def make(train="train", dev="dev_20240627/dev.json"):
        bird = tmp_path / "bird"
        make_database(name=bird / train / "train_databases/pets/pets.sqlite")
        make_database(name=(bird / dev).parent / "dev_databases/zoo/zoo.sqlite")
        rows = [row(KINDS), row("SELECT NULL FROM pet"), row("SELECT 1 > = 1"), row(KINDS, "zoo")]
        (bird / train / "train.json").write_text(json.dumps(rows))
        (bird / dev).write_text(json.dumps([row(KINDS, "zoo") | {"question_id": 0, "difficulty": "simple"}]))
        return bird

    return make


@pytest.mark.parametrize(
    ("train", "dev"),
    [
        ("train", "dev_20240627/dev.json"),
        (".", "dev.json"),
        ("train", "minidev/MINIDEV/mini_dev_sqlite.json"),
    ],
)
def test_the_layout_becomes_a_project_with_birds_verdict(lay_out, tmp_path, train, dev):
    bird, project = lay_out(train, dev), tmp_path / "project"
    succeed("init", "sql", project, "--preset", "qwen", "--bird", bird)
    assert load_config(project / "config.toml").agent.scorer == "etude.recipes.sql.scorer:score_bird"
    assert [task["query"] for task in read_tasks(project / "train.jsonl")] == [KINDS]
    (task,) = read_tasks(project / "val.jsonl")
    assert set(task) == {"db_id", "database", "question", "query", "evidence", "question_id", "difficulty"}
    assert task["database"].endswith("dev_databases/zoo/zoo.sqlite")
    assert [entry["reason"] for entry in read_tasks(project / "left_out.jsonl")] == [
        *("gold result 0 or NULL", "gold query fails", "database missing")
    ]
    assert "Evidence: a dog is a kind" in (project / "demonstrations.jsonl").read_text()


def test_a_folder_that_is_not_as_expected_is_explained(lay_out, tmp_path):
    def error(*arguments):
        return str(invoke("init", "sql", tmp_path / "project", "--bird", *arguments).exception)

    bird = lay_out()
    assert "has no train.json" in error(bird / "dev_20240627")
    assert "Two kinds of data" in error(bird, "--spider", bird)
    shutil.rmtree(bird / "train/train_databases")
    assert "Unpack train_databases.zip" in error(bird)
    shutil.copytree(bird / "dev_20240627", bird / "dev")
    assert "two of dev.json" in error(bird)
    assert not (tmp_path / "project").exists()


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    ("gold", "answer", "reward"),
    [
        ("SELECT DISTINCT kind FROM pet", KINDS, 1),
        (f"{KINDS} ORDER BY kind", f"{KINDS} ORDER BY kind DESC", 1),
        ("SELECT 3", "SELECT 3.0", 1),
        ("SELECT name, kind FROM pet", "SELECT kind, name FROM pet", 0),
        ("SELECT count(DISTINCT kind) FROM pet", "SELECT count(kind) FROM pet", 0),
        ("SELECT 'dog'", KINDS, 0),
        ("SELECT 0.3", "SELECT 0.1 + 0.2", 0),
        ("SELECT 1", "SELECT 1; SELECT 1", 0),
    ],
)
def test_results_are_sets_of_rows_in_the_golds_order_of_columns(database, gold, answer, reward, split):
    task = {"database": str(database), "query": gold}
    assert score_bird(task, answer, EpisodeView("id", split, []))["reward"] == reward
