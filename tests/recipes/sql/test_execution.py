import asyncio
import functools
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.processes import async_test

from etude import DataError
from etude.recipes.sql import sandbox
from etude.recipes.sql.execution import run_query, run_query_async

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
ONE_LONG_CALL = "SELECT instr(hex(zeroblob(4000000)), hex(zeroblob(2000000)) || '1')"


def test_returns_columns_and_counts_rows_beyond_those_kept(database):
    result = run_query(database, "SELECT name, age FROM person ORDER BY age", keep_rows=2)
    assert (result.columns, result.rows, result.row_count) == (["name", "age"], [("Cy", 25), ("Ann", 30)], 4)


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM pet",
        "UPDATE pet SET name = 'x' RETURNING name",
        "UPDATE sqlite_master SET sql = ''",
        "WITH x AS (SELECT 1) INSERT INTO pet (name) SELECT * FROM x",
        "DROP TABLE pet",
        "CREATE TEMP TABLE t (x)",
        "ATTACH '{other}' AS other",
        "ATTACH ':memory:' AS other",
        "VACUUM",
        "VACUUM INTO '{other}'",
        "PRAGMA hard_heap_limit = 1",
        "PRAGMA journal_mode = WAL",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('{other}')",
        "SELECT fts3_tokenizer('simple')",
        "BEGIN EXCLUSIVE",
        "SELECT 1; DELETE FROM pet",
        "SELECT '\0'",
        "SELECT '\ud800'",
        "SELECT ?",
    ],
    ids=ascii,
)
def test_anything_but_reading_is_an_error_and_changes_nothing(database, query):
    before = database.read_bytes()
    assert run_query(database, query.format(other=database.with_name("other"))).error
    assert database.read_bytes() == before
    assert list(database.parent.iterdir()) == [database]


def test_json_and_full_text_tables_can_be_read(make_database):
    database = make_database("CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('a b');")
    assert run_query(database, "SELECT body FROM notes WHERE notes MATCH 'b'").rows == [("a b",)]
    assert run_query(database, "SELECT value FROM json_each('[4, 5]')").rows == [(4,), (5,)]


@pytest.mark.parametrize(
    "query",
    [
        f"{ENDLESS} SELECT count(*) FROM n",
        "SELECT count(*) FROM " + ", ".join(["person"] * 30),
        ONE_LONG_CALL,
    ],
    ids=["recursion", "cross join", "one long call"],
)
def test_time_limit_interrupts(database, query):
    assert run_query(database, query, cpu_seconds=0.1).error == "the query took more than 0.1 s"
    assert run_query(database, "SELECT 1").rows == [(1,)]


@pytest.mark.parametrize(
    ("query", "limit"),
    [
        (f"{ENDLESS} SELECT i FROM n", "100000 rows"),
        (f"{ENDLESS} SELECT zeroblob(1000000) FROM n", "32 MiB"),
        ("SELECT zeroblob(900000000)", "memory"),
        ("SELECT length(randomblob(900000000))", "memory"),
        ("SELECT length(replace(hex(zeroblob(5000)), '0', hex(zeroblob(40000))))", "memory"),
        (f"{ENDLESS} SELECT i, hex(zeroblob(5000)) FROM n ORDER BY -i", "memory"),
        (
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 9000) "
            "SELECT length(group_concat(hex(zeroblob(20000)))) FROM n",
            "memory",
        ),
    ],
    ids=["rows", "result", "zeroblob", "randomblob", "replace", "sort", "group_concat"],
)
def test_size_limits_interrupt(database, query, limit):
    result = run_query(database, query, keep_rows=0, cpu_seconds=60)
    assert result.hit_limit and limit in result.error
    assert run_query(database, "SELECT 1").rows == [(1,)]


def test_printf_cannot_build_a_huge_string(database):
    result = run_query(database, "SELECT length(printf('%900000000d', 1))")
    assert result.error or result.rows == [(None,)]  # SQLite versions differ


def test_expensive_queries_do_not_fail_or_mix_up_other_queries(database):
    with ThreadPoolExecutor(20) as threads:
        slow = threads.submit(run_query, database, ONE_LONG_CALL, cpu_seconds=0.2)
        large = threads.submit(run_query, database, "SELECT zeroblob(900000000)")
        results = threads.map(functools.partial(run_query, database), [f"SELECT {n}" for n in range(200)])
        assert [result.rows for result in results] == [[(n,)] for n in range(200)]
        assert slow.result().error and large.result().error


@async_test
async def test_the_event_loop_runs_while_a_query_waits(database):
    writer = sqlite3.connect(database, isolation_level=None)
    writer.execute("BEGIN EXCLUSIVE")
    asyncio.get_running_loop().call_soon(writer.close)  # only a running loop lifts the lock
    assert (await run_query_async(database, "SELECT count(*) FROM pet")).rows == [(3,)]


def test_a_sandbox_killed_from_outside_is_replaced(database):
    run_query(database, "SELECT 1")
    ours = [child for child in psutil.Process().children() if sandbox.__file__ in _command(child)]
    assert ours
    for child in ours:
        child.kill()
    assert run_query(database, "SELECT 2").rows == [(2,)]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_odd_and_relative_paths(make_database, monkeypatch, tmp_path):
    name = "a b?mode=rw#%41/'é\".sqlite"
    run_query(make_database(name=name), "SELECT 1")
    monkeypatch.chdir(tmp_path)
    assert run_query(name, "SELECT count(*) FROM pet").rows == [(3,)]


def test_an_unreadable_database_is_not_the_fault_of_the_query(tmp_path):
    (tmp_path / "text").write_text("not a database " * 20)
    for name in ("missing", "text"):
        with pytest.raises(DataError, match=f"Cannot read the database .*{name}"):
            run_query(tmp_path / name, "SELECT * FROM pet")
    assert not (tmp_path / "missing").exists()


@pytest.mark.parametrize(
    "protect",
    [
        ["unshare", "-rm", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"'],
        ["unshare", "-U", "sh", "-c", 'chmod 555 "$0" && "$@"; status=$?; chmod 755 "$0"; exit $status'],
    ],
    ids=["disk", "permissions"],
)
def test_a_closed_wal_database_is_read_in_a_read_only_folder(make_database, protect):
    database = make_database("PRAGMA journal_mode = WAL; CREATE TABLE t (a); INSERT INTO t VALUES (7);")
    command = [*protect, database.parent]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to keep even root from writing")
    code = (
        "import sys; from etude.recipes.sql import execution, schema; "
        "print(schema.describe_schema(sys.argv[1]), execution.run_query(sys.argv[1], 'SELECT a FROM t').rows)"
    )
    assert subprocess.check_output([*command, sys.executable, "-c", code, database]) == b"t(a) [(7,)]\n"
    assert list(database.parent.iterdir()) == [database]


def test_rows_that_are_still_in_the_log_of_an_open_database_are_read(database):
    writer = sqlite3.connect(database, isolation_level=None)
    writer.executescript("PRAGMA journal_mode = WAL; DELETE FROM pet WHERE kind = 'dog';")
    assert run_query(database, "SELECT name FROM pet").rows == [("Tom",)]
    writer.close()
