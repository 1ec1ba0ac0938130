"""What is particular to a server: its functions, its connections and its password."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import invoke
from support.postgresql import PASSWORD
from support.projects import write_rows

from etude import DataError, EpisodeView
from etude.config.loading import load_config
from etude.data.tasks import find_password
from etude.recipes.sql.addresses import locate
from etude.recipes.sql.execution import run_query
from etude.recipes.sql.schema import describe_schema
from etude.recipes.sql.scorer import score
from etude.training.inputs import read_checked_tasks

EXTENDED = """
CREATE EXTENSION dblink; CREATE EXTENSION file_fdw; CREATE EXTENSION tablefunc;
CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
CREATE SCHEMA outside;
CREATE FOREIGN TABLE outside.notes (line text) SERVER files OPTIONS (filename 'PG_VERSION');
CREATE VIEW inner_view AS SELECT * FROM outside.notes;
CREATE VIEW outer_view AS SELECT * FROM inner_view;
CREATE TABLE parted (line text) PARTITION BY LIST (line);
CREATE FOREIGN TABLE part PARTITION OF parted DEFAULT SERVER files OPTIONS (filename 'PG_VERSION');
CREATE VIEW linked AS SELECT * FROM dblink('{url}', 'SELECT 1') AS t(a int);
CREATE VIEW version_file AS SELECT pg_read_file('PG_VERSION');
CREATE SEQUENCE counter;
CREATE SCHEMA admin;
CREATE TABLE admin.notes AS SELECT 'refresh' AS refresh, 1 AS system;
CREATE FUNCTION refresh() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION twice(int) RETURNS int STABLE LANGUAGE sql AS 'SELECT 2 * $1';
"""


@pytest.fixture(scope="module")
def extended(server):
    server.create("extended", EXTENDED.format(url=server.url()))
    return server.url(database="extended")


def test_not_even_a_superuser_reads_files_opens_connections_or_lifts_limits(server, extended):
    refused = [
        "SELECT pg_read_file('PG_VERSION')",
        "SELECT pg_catalog.\"pg_read_file\" /* a note */ ('PG_VERSION')",
        "SELECT name.PG_READ_FILE FROM unnest(ARRAY['PG_VERSION']) AS name",
        "SELECT U&\"pg\\005fread_file\"('PG_VERSION')",
        "SELECT * FROM pg_ls_dir('.')",
        "SELECT lo_import('PG_VERSION')",
        "SELECT * FROM pg_hba_file_rules",
        "SELECT rolpassword FROM pg_authid",
        "SELECT * FROM information_schema._pg_user_mappings",
        "SELECT query_to_xml('SELECT 1', true, true, '')",
        "SELECT table_to_xml('notes', true, true, '')",
        "SELECT * FROM crosstab('SELECT 1, 2, 3') AS t(a int, b int)",
        f"SELECT * FROM dblink('{server.url()}', 'SELECT 1') AS t(a int)",
        "SELECT set_config('statement_timeout', '0', false)",
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_terminate_backend(pg_backend_pid())",
        "SELECT nextval('counter')",
        "SELECT refresh()",
        *(f"SELECT * FROM {name}" for name in ("outside.notes", "outer_view", "parted", "linked")),
    ]
    assert [query for query in refused if "not allowed" not in (run_query(extended, query).error or "")] == []
    assert "permission denied" in run_query(extended, "SELECT * FROM version_file").error
    for query in ("SELECT * FROM notes FOR UPDATE", "SELECT 1; COMMIT; DROP TABLE notes"):
        assert run_query(extended, query).error
    harmless = "SELECT refresh, twice(n.system), random() < 2 FROM notes n WHERE refresh = 'refresh' -- fine"
    assert run_query(extended, harmless).rows == [("refresh", 2, True)]


def test_values_that_python_has_no_type_for(server):
    query = """SELECT 'infinity'::date, '0044-03-15 BC'::date, '{"b": 1, "a": [2]}'::jsonb, int4range(1, 3)"""
    assert run_query(server.url(), query).rows == [
        ("infinity", "0044-03-15 BC", '{"a": [2], "b": 1}', "[1, 3)")
    ]


def test_a_query_that_hit_a_limit_is_no_longer_running_on_the_server(server):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
    assert run_query(server.url(), f"{endless} SELECT max(i) FROM n", cpu_seconds=0.1).hit_limit
    assert run_query(server.url(), f"{endless} SELECT i FROM n", keep_rows=0, cpu_seconds=3000).hit_limit
    with server.connect() as watcher:
        while watcher.execute("SELECT FROM pg_stat_activity WHERE application_name = 'etude'").rowcount:
            time.sleep(0.01)


def test_a_role_sees_only_what_it_may_read_and_waits_for_its_few_connections(server):
    url = server.url("reader", "shop")
    assert describe_schema(url) == "sales.orders(id int, customer int)"
    assert "permission denied" in run_query(url, "SELECT total FROM sales.orders").error
    with server.connect() as admin:
        admin.execute("ALTER ROLE reader CONNECTION LIMIT 0")
        refusals = (server.folder / "log").read_text().count("too many connections")
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(run_query, url, "SELECT 1")
            while (server.folder / "log").read_text().count("too many connections") == refusals:
                time.sleep(0.01)
            admin.execute("ALTER ROLE reader CONNECTION LIMIT 2")
            assert waiting.result().rows == [(1,)]


def test_a_failure_of_the_server_is_never_a_score(server):
    url = server.url(database="shop")
    for database in (server.url(database="gone"), url.replace("5432", "5433")):
        with pytest.raises(DataError, match="Cannot read the database postgresql://"):
            score({"database": database, "query": "SELECT 1"}, "SELECT 1", EpisodeView("id", "val", []))
    with server.connect("shop") as admin, admin.transaction():
        admin.execute("LOCK sales.orders")
        with pytest.raises(DataError, match="lock timeout"):
            run_query(url, "SELECT * FROM big", cpu_seconds=1)


@pytest.mark.parametrize("action", ["pg_terminate_backend", "pg_cancel_backend"])
def test_a_query_that_an_operator_ends_is_never_a_score(server, action):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    with server.connect() as admin, ThreadPoolExecutor() as threads:
        running = threads.submit(run_query, server.url(), endless, cpu_seconds=60)
        while not running.done():
            admin.execute(f"SELECT {action}(pid) FROM pg_stat_activity WHERE query LIKE 'FETCH%'")
            time.sleep(0.02)
    assert isinstance(running.exception(), DataError)


def test_the_password_comes_from_pgpass_too(server, monkeypatch, tmp_path):
    monkeypatch.delenv("PGPASSWORD")
    monkeypatch.setenv("PGPASSFILE", str(passwords := tmp_path / "pgpass"))
    passwords.touch(0o600)
    passwords.write_text("*:*:*:admin:mistyped\n")
    with pytest.raises(DataError, match=r"authentication failed.*PGPASSWORD") as raised:
        run_query(server.url(), "SELECT 1")
    assert "mistyped" not in str(raised.value)
    passwords.write_text(f"*:*:*:admin:{PASSWORD}\n")
    assert run_query(server.url(), "SELECT 1").rows == [(1,)]


WITH_A_PASSWORD = [
    "postgresql://me:hunter2@/shop?host={folder}",
    "postgres://me:hunter2/@#@/shop?host={folder}",
    "postgresql:///shop?host={folder}&pass%77ord=hunter2",
    "postgresql:///shop?host={folder}&sslpassword=hunter2",
    "postgresql:///shop?host={folder}&scram_client_key=hunter2",
    "postgresql+psycopg://me:hunter2@/shop?host={folder}",
    " postgresql://me:hunter2@/shop?host={folder}",
    "DATABASE_URL='postgresql://me:hunter2@/shop?host={folder}'",
    "host={folder} password=hunter2",
    "Host={folder};Password=hunter2",
]


@pytest.mark.parametrize("url", WITH_A_PASSWORD)
def test_a_password_in_the_address_is_refused_and_not_shown(tmp_path, url):
    url = url.format(folder=tmp_path)
    init = ["init", "sql", tmp_path / "project", "--database", url, "--questions", tmp_path / "q.csv"]
    for done in (invoke(*init), invoke("sql", "ask", "some/model", url, "Who?")):
        assert isinstance(done.exception, DataError)
        assert "hunter2" not in f"{done.exception} {done.output}"
    assert not list(tmp_path.iterdir())


def write_project(folder, url, scorer="etude.recipes.sql.scorer:score"):
    write_rows(folder / "tasks.jsonl", [{"database": each, "question": "Who?"} for each in ("a.db", url)])
    (config := folder / "config.toml").write_text(f"""
        run_dir = "run"
        model.path = "some/model"
        data = {{ train = "tasks.jsonl", val = "tasks.jsonl" }}
        agent = {{ function = "etude.recipes.sql.agent:solve", scorer = "{scorer}" }}
    """)
    return config


@pytest.mark.parametrize("url", WITH_A_PASSWORD)
def test_a_password_in_a_task_is_refused_before_anything_is_stored(tmp_path, url):
    config = write_project(tmp_path, url.format(folder=tmp_path))
    for command in ("train", "eval", "check"):
        done = invoke(command, config)
        assert "in task 2 the database's URL holds a password" in str(done.exception)
        assert "hunter2" not in f"{done.exception} {done.output}"
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == ["tasks.jsonl"]


def test_with_a_scorer_of_ones_own_a_password_in_a_task_only_warns(tmp_path, caplog):
    config = load_config(write_project(tmp_path, WITH_A_PASSWORD[0], "mine.py:score"))
    assert len(read_checked_tasks(config, config.data.train)) == 2
    assert "holds a password" in caplog.text and "hunter2" not in caplog.text


def test_addresses_without_a_password_are_kept(tmp_path):
    for url in ("postgresql://me@db.example:5432/shop?sslmode=require", "postgres://[::1]:5432/shop"):
        assert locate(url, tmp_path) == url
        assert find_password([{"database": url}], tmp_path) is None
    assert locate("a:b@c.db", tmp_path) == str(tmp_path / "a:b@c.db")
