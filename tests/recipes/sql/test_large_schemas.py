"""200 tables of 20 columns."""

import itertools
import json

import duckdb
import pytest

from etude import read_tasks
from etude.recipes.sql.agent import solve
from etude.recipes.sql.execution import run_query
from etude.recipes.sql.linking.selection import select_tables
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.project import create_project
from etude.recipes.sql.prompts import describe, find_advice
from etude.recipes.sql.schema import describe_schema

AREAS = ["audit", "billing", "fleet", "legal", "market", "payroll", "plant", "retail", "safety", "travel"]
THINGS = [
    "asset",
    "batch",
    "claim",
    "draft",
    "event",
    "form",
    "grant",
    "hold",
    "item",
    "job",
    "kit",
    "log",
    "memo",
    "note",
    "plan",
    "quote",
    "rule",
    "slot",
]
NEEDED = """
    CREATE TABLE author (id int PRIMARY KEY, surname text, {filler});
    CREATE TABLE novel (id int PRIMARY KEY, isbn text, {filler});
    CREATE TABLE x_17 (a int REFERENCES author (id), n int REFERENCES novel (id), {filler});
    CREATE TABLE dim_4 (id int, label text, {filler});
    INSERT INTO dim_4 (label) VALUES ('Zanzibar');
    INSERT INTO author (id, surname) VALUES (1, 'Eliot');
"""


def script():
    filler = ", ".join(f"{thing}_count int" for thing in THINGS)
    names = [f"{a}_{t}{suffix}" for suffix, a, t in itertools.product(["", "_history"], AREAS, THINGS)][:196]
    others = "".join(f"CREATE TABLE {name} (id int, name text, {filler});" for name in names)
    return f"BEGIN; {others} {NEEDED.format(filler=filler)} COMMIT;"


@pytest.fixture
def large(make_database):
    return make_database(script())


def test_tables_are_found_by_name_column_value_and_join(large):
    expected = {
        "How many travel quotes are there?": {"travel_quote"},
        "List every ISBN.": {"novel"},
        "Is Zanzibar there?": {"dim_4"},
        "Which novels did each author write?": {"author", "novel", "x_17"},
    }
    for question, tables in expected.items():
        assert select_tables(large, question, 20 * len(tables)) == tables
    assert select_tables(large, "List every ISBN.", 1) == {"novel"}
    assert len(select_tables(large, "???", 400)) == 20


@pytest.mark.parametrize("prompts", ["plain", "linked"])
def test_the_agent_is_shown_twenty_tables_among_which_are_those_that_it_needs(model, large, prompts):
    task = {"database": str(large), "question": "What did Eliot write?", "evidence": "See the ISBN"}
    model.run(solve, task, ["SELECT 1"], prompts=prompts, max_turns=1)
    schema = model.requests["key"][0]["messages"][0]["content"]
    assert schema.count("slot_count") == 20
    assert all(name in schema for name in ("surname", "isbn", "x_17"))


def test_a_schema_within_the_limit_is_whole(large):
    assert describe(large, "Who?", SqlOptions(max_columns=4000))[0] == describe_schema(large)


def test_advice_reaches_tables_that_were_not_shown(large):
    query = "SELECT author.isbn FROM author"
    advice = find_advice(large, query, run_query(large, query), SqlOptions(prompts="linked"))
    assert advice.startswith("Did you mean novel.isbn") and "JOIN x_17" in advice


def test_init_counts_and_does_not_demonstrate_tasks_whose_tables_are_not_found(large, tmp_path):
    rows = [{"question": text, "query": "SELECT surname FROM author"} for text in ("Which authors?", "Who?")]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    summary = create_project(tmp_path / "project", "smol", database=large, questions=tmp_path / "q.json")
    assert "for 1 of the training tasks it lacks a table" in summary
    for row in read_tasks(tmp_path / "project/demonstrations.jsonl"):
        system, question, _ = (message["content"] for message in row["messages"])
        assert question.startswith("Which authors") and len(system) < len(describe_schema(large)) / 3


def test_other_dialects_find_tables_too(tmp_path):
    with duckdb.connect(tmp_path / "few.duckdb") as connection:
        connection.execute(NEEDED.format(filler="other int"))
    schema, _ = describe(tmp_path / "few.duckdb", "Is Zanzibar there?", SqlOptions(max_columns=3))
    assert schema == "dim_4(id int, label text, other int)"
