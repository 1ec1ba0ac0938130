import csv
import json
import runpy
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etude
from etude import ConfigError, DataError, read_tasks
from etude.config.loading import load_config
from etude.recipes.folder import write_new_files
from etude.recipes.sql import execution_match
from etude.recipes.sql.agent import solve
from etude.recipes.sql.presets import PRESETS
from etude.recipes.sql.project import create_project

COUNT = "SELECT count(*) FROM pet"
EMPTY = "SELECT name FROM pet WHERE kind = 'eel'"


def row(query=COUNT, db_id="pets", question="How many?"):
    return {"db_id": db_id, "question": question, "query": query}


def write_json(path, rows):
    path.write_text(json.dumps(rows))
    return path


@pytest.fixture
def project(tmp_path):
    return tmp_path / "new" / "project"


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_is_a_working_project(model, project, preset, monkeypatch):
    create_project(project, preset)
    config = load_config(project / "config.toml")
    task = read_tasks(config.data.val)[0]
    seen = {name: value for name, value in task.items() if name not in config.data.hidden}
    assert task["query"] not in str(seen)
    assert read_tasks(project / "demonstrations.jsonl")
    monkeypatch.chdir(project)
    solve = runpy.run_path("agent.py")["solve"]
    assert model.run(solve, seen, ["oops", *[task["query"]] * 4], **config.agent.options) == task["query"]
    assert set(config.train.roles or ["rewrite"]) <= set(model.roles())


def test_spider_layout_lists_what_it_leaves_out(make_database, project, tmp_path):
    make_database(name="spider/database/pets/pets.sqlite")
    spider = tmp_path / "spider"
    (spider / "database/junk").mkdir()
    (spider / "database/junk/junk.sqlite").write_text("not a database " * 20)
    bad = [row(db_id="gone"), row("SELECT x FROM pet"), row(EMPTY), row(question=" "), row(db_id="junk")]
    write_json(spider / "train_spider.json", [row() | {"query_toks": ["SELECT"]}, *bad])
    write_json(spider / "train_others.json", [row("SELECT name FROM pet")])
    write_json(spider / "dev.json", [row(EMPTY), row("SELECT y FROM pet")])
    summary = create_project(project, spider=spider)
    train = read_tasks(project / "train.jsonl")
    assert [task["query"] for task in train] == [COUNT, "SELECT name FROM pet"]
    assert set(train[0]) == {"db_id", "database", "question", "query"}
    assert [task["query"] for task in read_tasks(project / "val.jsonl")] == [EMPTY]
    assert [(r["file"], r["record"], r["reason"]) for r in read_tasks(project / "left_out.jsonl")] == [
        ("train_spider.json", 2, "database missing"),
        ("train_spider.json", 3, "gold query fails"),
        ("train_spider.json", 4, "gold result empty"),
        ("train_spider.json", 5, "no question"),
        ("train_spider.json", 6, "database unreadable"),
        ("dev.json", 2, "gold query fails"),
    ]
    assert "1 database missing" in summary and "left_out.jsonl" in summary


def test_nothing_of_validation_reaches_training(make_database, tmp_path):
    make_database(name="spider/database/pets/pets.sqlite")
    spider = tmp_path / "spider"
    write_json(spider / "train_spider.json", [row(), row("SELECT name FROM pet")])
    create_project(tmp_path / "without", "smol", spider=spider)
    write_json(spider / "dev.json", [row("SELECT max(age) FROM person")])
    create_project(tmp_path / "with", "smol", spider=spider)
    assert len(read_tasks(tmp_path / "with" / "val.jsonl")) == 1
    for name in ("train.jsonl", "demonstrations.jsonl"):
        assert (tmp_path / "with" / name).read_bytes() == (tmp_path / "without" / name).read_bytes()


def test_parquet_layout_validates_on_the_test_databases(make_database, project, tmp_path):
    for_training = make_database(name="data/database/pets/pets.sqlite")
    for_testing = make_database(name="data/test_database/pets/pets.sqlite")
    for name in ("train_spider", "test_dev_500"):
        pq.write_table(pa.Table.from_pylist([row()]), tmp_path / "data" / f"{name}.parquet")
    create_project(project, spider=tmp_path / "data")
    assert Path(read_tasks(project / "train.jsonl")[0]["database"]).samefile(for_training)
    assert Path(read_tasks(project / "val.jsonl")[0]["database"]).samefile(for_testing)


def test_real_spider(spider, project):
    create_project(project, spider=spider)
    assert len(read_tasks(project / "train.jsonl")) == 6901 - 254 - 75
    assert len(read_tasks(project / "val.jsonl")) == 972
    reasons = Counter(entry["reason"] for entry in read_tasks(project / "left_out.jsonl"))
    assert reasons == {
        "database missing": 158,
        "gold query fails": 3,
        "gold result empty": 254,
        "gold result 0 or NULL": 75,
    }


def test_own_questions_keep_their_text_and_rewordings_stay_together(make_database, project, tmp_path):
    database = make_database(name='my "data" \\ {x} #1?.db')
    rows = [(f'{start} "{{n}}" é\n{n}?', f"SELECT {n} FROM pet") for n in range(10) for start in "AB"]
    with (tmp_path / "questions.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "query"), *rows])
    create_project(project, database=database, questions=tmp_path / "questions.csv")
    config = load_config(project / "config.toml")
    train, val = read_tasks(config.data.train), read_tasks(config.data.val)
    assert sorted((task["question"], task["query"]) for task in train + val) == sorted(rows)
    assert len(val) == 4 and not {task["query"] for task in train} & {task["query"] for task in val}
    assert Path(train[0]["database"]).samefile(database)


@pytest.mark.parametrize("columns", ["count(*)", "max(name)", "total(owner)", "count(*), max(name)"])
def test_a_lone_zero_or_null_is_left_out_of_training_only(make_database, project, tmp_path, columns):
    database = make_database(name="spider/database/pets/pets.sqlite")
    nothing = f"SELECT {columns} FROM pet WHERE kind = 'eel'"
    kept = ["SELECT 0, count(*) FROM pet", "SELECT owner - 1 FROM pet"]
    write_json(tmp_path / "spider/train_spider.json", [row(query) for query in [nothing, *kept]])
    write_json(tmp_path / "spider/dev.json", [row(nothing)])
    assert "1 gold result 0 or NULL" in create_project(project, spider=tmp_path / "spider")
    assert [task["query"] for task in read_tasks(project / "train.jsonl")] == kept
    assert [task["query"] for task in read_tasks(project / "val.jsonl")] == [nothing]
    assert execution_match(database, "SELECT count(*) FROM pet WHERE 0", "SELECT 0")


@pytest.mark.parametrize("preset", ["fast", "smol"])
def test_evidence_is_shown_to_every_role_and_other_fields_are_kept(
    model, database, project, tmp_path, preset
):
    fields = {"question": "How many?", "evidence": "many means all", "difficulty": "simple", "question_id": 7}
    questions = write_json(tmp_path / "q.json", [fields | {"SQL": COUNT}])
    create_project(project, preset, database=database, questions=questions)
    (task,) = read_tasks(project / "train.jsonl")
    assert task == fields | {"db_id": "pets", "database": str(database), "query": COUNT}
    model.run(solve, task, ["oops", "no", COUNT], max_turns=2, prompts=PRESETS[preset].options.prompts)
    for call in [*model.requests["key"], *read_tasks(project / "demonstrations.jsonl")]:
        assert call["messages"][1]["content"].startswith("How many?\nEvidence: many means all")


def test_birds_fields_are_read_from_a_table_too(database, project, tmp_path):
    (tmp_path / "q.csv").write_text(f"Question,SQL,Evidence\nHow many?,{COUNT},all of them\n")
    create_project(project, database=database, questions=tmp_path / "q.csv")
    (task,) = read_tasks(project / "train.jsonl")
    assert (task["query"], task["evidence"], "sql" in task) == (COUNT, "all of them", False)


def test_one_question_makes_a_project_without_validation(database, project, tmp_path):
    create_project(project, "smol", database=database, questions=write_json(tmp_path / "q.json", [row()]))
    assert load_config(project / "config.toml").data.val is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"preset": "quen"}, ConfigError, "qwen"),
        ({"database": "pets.sqlite"}, ConfigError, "go together"),
        ({"spider": ".", "questions": "good.json"}, ConfigError, "either"),
        ({"spider": "gone"}, DataError, "train_spider.json"),
        ({"database": "gone", "questions": "good.json"}, DataError, "Cannot read the database"),
        ({"database": "good.json", "questions": "good.json"}, DataError, "not a database"),
        ({"database": "pets.sqlite", "questions": "gone.json"}, DataError, "gone.json"),
        ({"database": "pets.sqlite", "questions": "misnamed.json"}, DataError, "no 'query' field.*sql"),
        ({"database": "pets.sqlite", "questions": "failing.json"}, DataError, "no such table: cars"),
    ],
)
def test_bad_input_writes_nothing(database, project, tmp_path, arguments, error, message):
    write_json(tmp_path / "good.json", [row()])
    write_json(tmp_path / "misnamed.json", [{"question": "How many?", "sql": COUNT}])
    write_json(tmp_path / "failing.json", [row("SELECT * FROM cars")])
    paths = {name: tmp_path / value for name, value in arguments.items() if name != "preset"}
    with pytest.raises(error, match=message):
        create_project(project, **arguments | paths)
    assert not project.parent.exists()


@pytest.mark.parametrize("name", ["config.toml", "val.jsonl"])
def test_an_existing_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ConfigError, match=f"already has {name}"):
        create_project(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_a_failed_write_is_undone(project):
    with pytest.raises(ConfigError, match="Cannot write"):
        write_new_files(project, {"first": b"1", "inner/second": b"2", "inner/" + "too_long" * 40: b"3"})
    assert not project.parent.exists()


def test_a_misspelt_option_is_refused_before_the_model_loads(database, project, tmp_path):
    create_project(project, database=database, questions=write_json(tmp_path / "q.json", [row()]))
    with pytest.raises(ConfigError, match="max_turn is not an option"):
        etude.train(project / "config.toml", ["agent.options.max_turn=2", "model.path=no-such/model"])
