"""What DuckDB and PostgreSQL have in common, on a real file and a real server."""

import json
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import succeed
from support.projects import write_rows

from etude import DataError, read_tasks
from etude.cli.sql.asking import as_json_text, as_text
from etude.recipes.sql import execution_match
from etude.recipes.sql.agent import solve
from etude.recipes.sql.ask import fetch_rows, make_task
from etude.recipes.sql.cells import comparable
from etude.recipes.sql.execution import run_query
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.prompts import describe, find_advice
from etude.recipes.sql.schema import describe_schema

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
LINKED = SqlOptions(prompts="linked")


def test_the_schema_has_schemas_views_types_and_keys(shop, dialect):
    staff, decimal = ("Staff", "decimal") if dialect == "DuckDB" else ('"Staff"', "numeric")
    assert describe_schema(shop).splitlines() == [
        f'{staff}("Full Name" text, "order" int)',
        f"big(id int, total {decimal})",
        "sales.customer(id int, name text)",
        f"sales.orders(id int, customer int -> sales.customer.id, total {decimal}, placed date)",
    ]


def test_results_are_compared_by_what_they_mean(shop):
    orders = "FROM sales.orders"
    moment = "'2024-02-01 10:00:00.5'"
    same = [
        (f"SELECT TIMESTAMP {moment}", f"SELECT TIMESTAMP {moment}::text"),
        (f"SELECT TIMESTAMP {moment}", f"SELECT TIMESTAMPTZ {moment}"),
        ("SELECT 'ab'::char(5)", "SELECT 'ab'"),
        (f"SELECT sum(total) {orders} WHERE id < 3", f"SELECT sum(total::float8) {orders} WHERE id < 3"),
        (f"SELECT avg(total) {orders}", "SELECT 10 / 3::float8"),
        ("SELECT 100.0 * 1 / 3", "SELECT 1.0 / 3 * 100"),
        (f"SELECT sum(total), 'a' {orders}", "SELECT 'a', 10"),
        (f"SELECT date_trunc('month', max(placed)) {orders}", "SELECT DATE '2024-02-01'"),
        (f"SELECT placed {orders}", f"SELECT placed::text {orders} ORDER BY id DESC"),
        (
            "SELECT 'NaN'::float8, ARRAY[1.10], INTERVAL '1 day'",
            "SELECT 'NaN'::float8, ARRAY[1.1], INTERVAL '24 hours'",
        ),
        (f"SELECT id, rank() OVER (ORDER BY id) {orders}", f"SELECT id, id {orders} ORDER BY 1 DESC"),
        (f"SELECT id {orders} WHERE customer IS DISTINCT FROM 1;", "SELECT id FROM big -- 100%"),
    ]
    different = [
        (f"SELECT TIMESTAMP {moment}", "SELECT TIMESTAMP '2024-02-01 10:00:00.05'"),
        ("SELECT TIMESTAMPTZ '2024-02-01 10:00:00+00'", "SELECT TIMESTAMPTZ '2024-02-01 10:00:00+05'"),
        ("SELECT 'ab '", "SELECT 'ab'"),
        ("SELECT 12345678901234567.01", "SELECT 12345678901234567.02"),
        ("SELECT 9007199254740993", "SELECT 9007199254740992"),
        (f"SELECT avg(total) {orders}", f"SELECT round(avg(total), 4) {orders}"),
        ("SELECT DATE '2024-02-01'", "SELECT TIMESTAMP '2024-02-01 00:00:01'"),
        (f"SELECT id {orders} ORDER\nBY id", f"SELECT id {orders} ORDER BY id DESC"),
        (f"SELECT DISTINCT customer {orders}", f"SELECT customer {orders}"),
        ("SELECT 1", "SELECT '1'"),
        ("SELECT 1", "SELECT 1, 1"),
    ]
    assert [pair for pair in same if not execution_match(shop, *pair)] == []
    assert [pair for pair in different if execution_match(shop, *pair)] == []


@given(st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1), st.integers(0, 10**30))
def test_a_decimal_equals_its_float_and_never_its_neighbour(amounts, large):
    exact, floats = comparable([(each,) for each in amounts], [(float(each),) for each in amounts])
    assert exact == floats
    left, right = comparable([(large, float(large))], [(large + 1, float(large))])
    assert left != right


def test_anything_but_reading_tables_is_an_error_and_changes_nothing(shop, dialect, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("a\n1\n")
    queries = [
        "DELETE FROM sales.orders",
        "WITH gone AS (DELETE FROM sales.orders RETURNING id) SELECT * FROM gone",
        "SELECT * INTO copied FROM big",
        "CREATE TEMP TABLE copied AS SELECT 1",
        "SELECT 1; COMMIT; DELETE FROM sales.orders",
        f"COPY big TO '{tmp_path}/copy.csv'",
        "SELECT '\0'",
        "SELECT '\ud800'",
        "SELECT $1",
        "-- nothing",
    ]
    if dialect == "DuckDB":
        queries += [
            f"SELECT * FROM '{secret}'",
            f"SELECT * FROM read_text('{secret}')",
            f"SELECT * FROM glob('{tmp_path}/*')",
            f"ATTACH '{tmp_path}/other.duckdb'",
            f"EXPORT DATABASE '{tmp_path}/export'",
            f"SELECT * FROM enable_logging(storage = 'file', storage_path = '{tmp_path}/log')",
            "SET enable_external_access = true",
            "LOAD json",
        ]
    assert [query for query in queries if not run_query(shop, query).error] == []
    assert run_query(shop, "SELECT count(*) FROM sales.orders").rows == [(3,)]
    assert list(tmp_path.iterdir()) == [secret]


def test_limits_interrupt(shop):
    slow = run_query(shop, f"{ENDLESS} SELECT count(*) FROM n", cpu_seconds=0.2)
    assert (slow.error, slow.hit_limit) == ("the query took more than 0.2 s", True)
    many = "FROM generate_series(1, 10000) a, generate_series(1, 10000) b"
    for columns, limit in [("1", "100000 rows"), ("ARRAY[repeat('x', 20000)]", "32 MiB")]:
        result = run_query(shop, f"SELECT {columns} {many}", keep_rows=0, cpu_seconds=60)
        assert result.hit_limit and limit in result.error
    result = run_query(shop, "SELECT * FROM generate_series(1, 4000) AS n(i)", keep_rows=1)
    assert (result.columns, result.rows, result.row_count) == (["i"], [(1,)], 4000)
    assert run_query(shop, "SELECT id FROM big WHERE false").columns == ["id"]


def test_the_agent_is_told_the_dialect_and_sees_plain_values(model, shop, dialect):
    good = "SELECT total, placed FROM sales.orders WHERE id = 1"
    assert model.run(solve, make_task(shop, "What?"), ["SELECT x", "no", good, "yes"]) == good
    prompts = [request["messages"] for request in model.requests["key"]]
    assert all(system["content"].startswith(f"Answer with one {dialect} query.") for system, _ in prompts)
    assert "1 row: 0.10, '2024-01-31'" in prompts[-1][1]["content"]


def test_linked_prompts_name_values_and_advise(shop, dialect):
    schema, question = describe(shop, "Total of Ann, and Cy Young?", LINKED)
    assert " ON sales.orders.customer = sales.customer.id" in schema
    name = 'staff."full name"' if dialect == "DuckDB" else '"Staff"."Full Name"'
    assert "Ann [ sales.customer.name = 'Ann' ]" in question and f"[ {name} = 'Cy Young' ]" in question
    join = "Use FROM sales.orders JOIN sales.customer ON sales.orders.customer = sales.customer.id"
    expected = {
        "SELECT 1 FROM sales.ordrs": "Did you mean sales.orders or",
        "SELECT sales.orders.name FROM sales.orders": f"Did you mean sales.customer.name? {join}",
        "SELECT name FROM sales.orders": f"Did you mean sales.customer.name? {join}",
        "SELECT sales.customer.name FROM sales.orders": join,
        'SELECT "Staff".fullname FROM "Staff"': f"Did you mean {name}",
    }
    for query, advice in expected.items():
        assert find_advice(shop, query, run_query(shop, query), LINKED).startswith(advice), query


def test_init_makes_tasks_and_demonstrations_that_run(shop, dialect, tmp_path):
    golds = [
        "SELECT o.total FROM sales.orders o JOIN sales.customer c ON o.customer = c.id WHERE c.name = 'Bo'",
        "SELECT $$a  b$$, placed::text FROM sales.orders",
        "SELECT max(placed) + 1 FROM sales.orders",
        "SELECT missing FROM big",
    ]
    write_rows(tmp_path / "q.jsonl", [{"question": f"Number {n}?", "query": q} for n, q in enumerate(golds)])
    project = tmp_path / "project"
    succeed(
        "init", "sql", project, "--preset", "smol", "--database", shop, "--questions", tmp_path / "q.jsonl"
    )
    tasks = read_tasks([project / "train.jsonl", *project.glob("val.jsonl")])
    assert [(task["db_id"], task["database"]) for task in tasks] == [("shop", shop)] * 3
    assert [row["query"] for row in read_tasks(project / "left_out.jsonl")] == golds[3:]
    for row in read_tasks(project / "demonstrations.jsonl"):
        system, question, answer = (message["content"] for message in row["messages"])
        assert dialect in system and execution_match(shop, golds[int(question[7])], answer)


def test_ask_shows_decimals_dates_and_lists_as_they_are(shop):
    query = "SELECT total, placed, ARRAY[total] AS list, 'NaN'::float8 AS nan FROM sales.orders WHERE id = 1"
    result = fetch_rows(shop, query, 5)
    assert result.rows[0][0] == Decimal("0.10")
    assert json.loads(as_json_text(query, result))["rows"] == [["0.10", "2024-01-31", ["0.10"], "nan"]]
    assert as_text(query, result).splitlines()[-2].split() == ["0.10", "2024-01-31", '["0.10"]', "nan"]


def test_duckdbs_errors_are_one_short_line(duckdb_file):
    error = run_query(duckdb_file, "SELECT sum(placed) FROM sales.orders").error
    assert "sum(DATE)" in error and "\n" not in error and len(error) < 200


def test_duckdb_limits_memory_and_waiting(duckdb_file):
    result = run_query(duckdb_file, "SELECT length(repeat('x', 3000000000))", cpu_seconds=60)
    assert result.hit_limit and "memory" in result.error
    assert run_query(duckdb_file, "SELECT sleep_ms(600000)", cpu_seconds=0.05).hit_limit


def test_a_duckdb_file_that_is_being_written_is_not_the_fault_of_the_query(tmp_path):
    path = Path(tmp_path, "sales.duckdb")
    with duckdb.connect(path) as writer:
        writer.execute("CREATE SCHEMA sales; CREATE TABLE sales.sales.t AS SELECT 1 AS a")
        with pytest.raises(DataError, match=r"Cannot read the database .*lock"):
            run_query(path, "SELECT 1")
    assert describe_schema(path) == "sales.sales.t(a int)"
    assert run_query(path, "SELECT sales.sales.t.a FROM sales.sales.t").rows == [(1,)]
