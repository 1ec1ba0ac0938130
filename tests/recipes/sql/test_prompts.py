import pytest

from etude import DataError
from etude.recipes.sql.execution import QueryResult, run_query
from etude.recipes.sql.prompts import check_prompt, rewrite_prompt, write_prompt
from etude.recipes.sql.schema import describe_schema


def test_schema_has_a_line_for_each_table_with_its_foreign_keys(database):
    assert describe_schema(database) == "person(id, name, age)\npet(name, kind, owner -> person.id)"


def test_schema_never_drops_a_table(make_database):
    script = "".join(f"CREATE TABLE table_{n} (a_long_column_name_{n});" for n in range(300))
    lines = describe_schema(make_database(f"BEGIN; {script} COMMIT;")).splitlines()
    assert lines == [f"table_{n}(a_long_column_name_{n})" for n in range(300)]


def test_schema_spells_names_as_a_query_must(make_database):
    database = make_database("""
        CREATE TABLE "order" (
            id INTEGER PRIMARY KEY AUTOINCREMENT, "a b", "x""y", "null", key, twice AS (id * 2)
        );
        CREATE TABLE sqlitex (a REFERENCES "order");
        CREATE VIEW recent AS SELECT id FROM "order";
        CREATE VIEW broken AS SELECT * FROM gone;
    """)
    assert describe_schema(database).splitlines() == [
        '"order"(id, "a b", "x""y", "null", key, twice)',
        'sqlitex(a -> "order")',
        "recent(id)",
        "broken",
    ]


def test_schema_of_a_missing_database(tmp_path):
    with pytest.raises(DataError, match=r"gone\.sqlite"):
        describe_schema(tmp_path / "gone.sqlite")


def test_roles_and_questions_share_their_leading_text():
    failed = QueryResult(error="oops")
    system, question = write_prompt("t(a)", "Why {not}?")
    assert "t(a)" in system["content"] and write_prompt("t(a)", "Who?")[0] == system
    for build in (check_prompt, rewrite_prompt):
        prompt = build("t(a)", "Why {not}?", "SELECT b", failed)
        assert prompt[0] == system
        assert prompt[1]["content"].startswith(f"{question['content']}\nQuery: SELECT b\nError: oops\n")


def test_feedback_stays_short(database):
    result = run_query(database, "SELECT hex(zeroblob(9999)), * FROM person, pet, pet AS again")
    feedback = check_prompt("", "", "", result)[1]["content"]
    assert "36 rows: '000" in feedback and len(feedback) < 400
