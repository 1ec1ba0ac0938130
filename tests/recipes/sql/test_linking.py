import contextlib
import json
import os
import random
import re
import sqlite3

import pytest

from etude.recipes.sql import execution_match
from etude.recipes.sql.agent import solve
from etude.recipes.sql.data.demonstrations import DemonstrationPlan, make_demonstrations
from etude.recipes.sql.data.restyle import restyle
from etude.recipes.sql.data.sources import Record
from etude.recipes.sql.execution import run_query
from etude.recipes.sql.linking.catalog import read_catalog
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.prompts import describe, find_advice

LINKED = {"prompts": "linked", "check": "execution"}
OPTIONS = SqlOptions(**LINKED)
SCHOOL = """
CREATE TABLE Student (StuID INTEGER PRIMARY KEY, Fname TEXT, LastName TEXT, Sex TEXT, "Home Town" TEXT);
CREATE TABLE Course (id INTEGER PRIMARY KEY, course_title TEXT, dept TEXT);
CREATE TABLE Takes (StuID INTEGER, course INTEGER REFERENCES course, grade INTEGER);
INSERT INTO Student VALUES (1, 'Annabel', 'O''Neill', 'F', 'New York'), (2, 'Bo', 'Lindqvist', 'M', 'York');
INSERT INTO Course VALUES (7, 'Linear Algebra', 'Mathematics'), (8, 'Optics', 'Physics');
INSERT INTO Takes VALUES (1, 7, 90), (2, 7, 70), (2, 8, 80);
"""
BRIDGE = "FROM student JOIN takes ON takes.stuid = student.stuid JOIN course ON takes.course = course.id"
GOLD = (
    "SELECT T3.Fname FROM Course AS T1 JOIN Takes AS T2 JOIN Student AS T3 "
    'ON T1.id = T2.course AND T3.StuID = T2.StuID WHERE dept = "Physics"'
)
RESTYLED = f"SELECT student.fname {BRIDGE} WHERE course.dept = 'Physics'"


@pytest.fixture
def school(make_database):
    return make_database(SCHOOL)


def test_the_schema_has_every_name_and_key_with_the_likeliest_table_last(school):
    assert describe(school, "Which course titles are there?", OPTIONS)[0].splitlines() == [
        " student: student.stuid, student.fname, student.lastname, student.sex ('F', 'M'), "
        'student."home town"',
        " takes: takes.stuid, takes.course, takes.grade",
        " ON takes.course = course.id",
        " ON takes.stuid = student.stuid",
        " course: course.id, course.course_title, course.dept",
    ]


@pytest.mark.parametrize(
    "marked",
    [
        "First names [ student.fname ]?",
        "Sorted by last name [ student.lastname ]",
        "Titles [ course.course_title ] in each department [ course.dept ]",
        "Who is from new york [ student.\"home town\" = 'New York' ]?",
        "Grades [ takes.grade ] of o'neill [ student.lastname = 'O''Neill' ]",
        "What is the average of these?",
    ],
)
def test_a_question_is_marked_with_what_its_words_may_mean(school, marked):
    assert describe(school, re.sub(r" \[ .*? \]", "", marked), OPTIONS)[1] == marked


def test_marks_only_add_to_a_question(school):
    rng = random.Random(0)
    pieces = ["student", "ß", "İ", "_", " ", "'", "York", "\n", "\\1", "7", "\ud800", "{}", "grades"]
    for _ in range(200):
        question = "".join(rng.choices(pieces, k=rng.randrange(9)))
        assert re.sub(r" \[ .*? \]", "", describe(school, question, OPTIONS)[1]) == question


def test_odd_tables_are_described_and_views_are_never_run(make_database):
    database = make_database("""
        CREATE TABLE "order" ("%", "É", note REFERENCES gone (id));
        INSERT INTO "order" VALUES (x'00ff', CAST(x'41ff' AS TEXT), 'two' || char(10) || 'lines');
        CREATE VIEW endless AS
            WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x FROM n) SELECT max(x) AS x FROM n;
        CREATE VIEW broken AS SELECT * FROM gone;
    """)
    assert describe(database, "two lines", OPTIONS) == (
        ' "order": "order"."%", "order".É (\'A\'), "order".note\n endless: endless.x\n broken: ',
        "two lines",
    )


def test_a_changed_database_is_read_again(school):
    assert "[" not in describe(school, "Botany", OPTIONS)[1]
    with contextlib.closing(sqlite3.connect(school)) as connection, connection:
        connection.execute("INSERT INTO course VALUES (9, 'Botany', 'Biology')")
    os.utime(school, (1, 1))
    assert "course.course_title = 'Botany'" in describe(school, "Botany", OPTIONS)[1]


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("SELECT * FROM students", "Did you mean student or takes or course?"),
        ("SELECT student.dept FROM student", f"Did you mean course.dept? Use {BRIDGE}"),
        ("SELECT student.fname FROM student WHERE course.dept = 'x'", f"Use {BRIDGE}"),
        ("SELECT student.fname FROM student JOIN course ON student.id = course.id", f"Use {BRIDGE}"),
        ("SELECT takes.dept FROM course", "Did you mean course.dept? Use FROM course"),
        (
            "SELECT takes.grade FROM takes UNION SELECT takes.grade FROM course",
            "Use FROM course JOIN takes ON takes.course = course.id",
        ),
        ("SELECT FROM", ""),
        ("SELECT 1", None),
    ],
)
def test_advice(school, query, advice):
    assert find_advice(school, query, run_query(school, query), OPTIONS) == advice


@pytest.mark.parametrize(
    ("gold", "restyled"),
    [
        (GOLD, RESTYLED),
        (
            "select COUNT(*) , MAX(Grade) from takes where grade <> 70 order by 1 asc",
            "SELECT count(*), max( takes.grade ) FROM takes WHERE takes.grade != 70 ORDER BY 1",
        ),
        (
            "SELECT [Home Town] FROM student WHERE stuid IN (SELECT stuid FROM takes) "
            "EXCEPT SELECT dept FROM course",
            'SELECT student."home town" FROM student WHERE student.stuid IN (SELECT takes.stuid FROM takes) '
            "EXCEPT SELECT course.dept FROM course",
        ),
        ("SELECT a.grade FROM takes a JOIN takes b ON a.grade < b.grade", None),
        ("SELECT grade FROM course LEFT JOIN takes ON id = course", None),
        ("WITH t AS (SELECT 1 AS n) SELECT n FROM t", None),
    ],
)
def test_a_restyled_query_means_the_same(school, gold, restyled):
    assert restyle(gold, read_catalog(school)) == (restyled or gold)
    assert execution_match(school, gold, restyled or gold, keep_distinct=True)


def demonstrate(database, query, seed=0):
    record = Record("questions", 1, database, "school", "First names of the Physics students?", query)
    return [row["messages"] for row in make_demonstrations([record], OPTIONS, DemonstrationPlan(), seed)]


def test_a_query_that_restyling_would_break_is_shown_as_it_is(school):
    assert demonstrate(school, "SELECT Fname || '!' FROM student")[0][2]["content"].startswith("SELECT Fname")


def test_the_agent_sends_the_demonstrated_prompt_and_then_advice_without_the_failed_query(model, school):
    write = demonstrate(school, GOLD)[0]
    task = {"database": str(school), "question": "First names of the Physics students?"}
    assert (
        model.run(solve, task, ["SELECT student.dept FROM student", write[2]["content"]], **LINKED)
        == RESTYLED
    )
    first, second = (request["messages"] for request in model.requests["key"])
    assert first == write[:2] and second[0] == first[0]
    assert second[1]["content"].splitlines() == [
        first[1]["content"],
        "Error: no such column: student.dept",
        f"Did you mean course.dept? Use {BRIDGE}",
        "Write a corrected query.",
    ]


def test_a_renamed_demonstration_is_right_on_a_database_with_those_names(school):
    answers = set()
    for seed in range(12):
        _, _, write, rewrite = demonstrate(school, GOLD, seed)
        assert write[0] == rewrite[0] and write[2] == rewrite[2] and "\nError: " in rewrite[1]["content"]
        renamed = {}  # a table is known by its width, or by having keys
        for table, columns, keys in re.findall(r"^ (\w+): (.*)(\n ON)?", write[0]["content"], re.MULTILINE):
            names = re.findall(r'\w+\.(\w+|".*")', columns)
            renamed["student" if len(names) == 5 else "takes" if keys else "course"] = table, names
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("ATTACH ? AS real", [str(school)])
            for old, (table, names) in renamed.items():
                connection.execute(
                    f"CREATE TEMP VIEW {table} ({', '.join(names)}) AS SELECT * FROM real.{old}"
                )
            assert connection.execute(write[2]["content"]).fetchall() == [("Bo",)]
        answers.add(write[2]["content"])
    assert len(answers) > 6


def test_nearly_all_of_spiders_training_queries_can_be_restyled(spider):
    rows = json.loads((spider / "train_spider.json").read_text(encoding="utf-8"))
    rows = [row for row in rows if row["db_id"] in ("activity_1", "gas_company", "wine_1")]
    same = 0
    for row in rows:
        database = spider / "database" / row["db_id"] / f"{row['db_id']}.sqlite"
        restyled = restyle(row["query"], read_catalog(database))
        same += " AS " not in restyled and execution_match(
            database, row["query"], restyled, keep_distinct=True
        )
    assert same > 0.97 * len(rows) > 150
