import http.server
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import invoke, succeed
from support.projects import write_rows

from etude import read_tasks
from etude.recipes.sql.data.query_log import QueryLog, read_log, split_log
from etude.recipes.sql.project import create_project

STATEMENTS = [
    "SELECT 1",
    "select 'a;\nSELECT b' AS x",
    "SELECT\n  id,\n  commit\nFROM t -- it's; here\n\nWHERE a IN (\nSELECT 1\n)",
    "WITH a AS (SELECT 1),\nb AS (SELECT 2)\nSELECT * FROM a",
    "SELECT 1\nUNION ALL\nSELECT 2\nEXCEPT\nSELECT 3",
    "SELECT $$a;b$$",
    "INSERT INTO t\nSELECT 1",
    "INSERT INTO t VALUES (1)",
    "CREATE TABLE t AS\nSELECT 1",
    "UPDATE t\nSET a = 1",
    "BEGIN",
]


@given(
    st.lists(st.tuples(st.sampled_from(STATEMENTS), st.sampled_from(["\n", ";", ";;\n\n", ";\n-- a; b\n"])))
)
def test_statements_are_found_with_or_without_semicolons(entries):
    assert split_log("".join(query + end for query, end in entries)) == [query for query, _ in entries]


def test_postgresqls_own_log_is_read(server):
    queries = ["SELECT 'of the\nlog'\nFROM big", "SELECT 'bound'"]
    with server.connect("shop") as connection:
        connection.execute("SET log_statement = 'all'")
        connection.execute(queries[0])
        connection.execute(queries[1], binary=True)
    assert split_log((server.folder / "log").read_text())[-2:] == queries


@pytest.mark.parametrize(
    ("reply", "question"),
    [
        ('<think>Count.</think>Here is the question:\n\n**Question:** "How many pets?"', "How many pets?"),
        ('It counts.\nHow many are "Rex" or "Tom"?', 'How many are "Rex" or "Tom"?'),
        ("Select the pets from Oslo.", "Select the pets from Oslo."),
        ("What does SELECT count(*) FROM pet give?", None),
        ("```sql\nselect count(*) from pet\n```", None),
        ("<think>How many?", None),
        (" ", None),
    ],
)
def test_only_a_question_is_taken_from_a_reply(database, tmp_path, reply, question):
    source = read_log(
        database, QueryLog(tmp_path / "log", "SELECT count(*) FROM pet", "m", lambda _: [reply])
    )
    assert [record.question for record in source.train] == [question] * bool(question)
    assert [problem.reason for _, problem in source.left_out] == ["no question written"] * (not question)


def test_a_question_that_lacks_a_text_of_its_query_is_marked(database, tmp_path):
    query = "SELECT name FROM pet WHERE kind = 'dog' AND name IN ('Rex', 'Tom', 'Fido')"
    log = QueryLog(tmp_path / "log", query, "m", lambda _: ["Which dogs are called Tom?"])
    assert "1 of them lack a text" in create_project(tmp_path / "project", database=database, log=log)
    assert read_tasks(tmp_path / "project/train.jsonl")[0]["not_in_question"] == ["Rex", "Fido"]


def test_a_password_in_the_log_is_not_copied_into_the_project(database, tmp_path):
    text = "ALTER ROLE me PASSWORD 'it''s hunter2';\nSELECT count(*) FROM pet"
    create_project(
        tmp_path / "p", database=database, log=QueryLog(tmp_path / "log", text, "m", lambda _: ["?"])
    )
    assert [row["query"] for row in read_tasks(tmp_path / "p/left_out.jsonl")] == [
        "ALTER ROLE me PASSWORD '***'"
    ]


class Writer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send({"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers["Authorization"], request))
        word = request["messages"][-1]["content"].partition("Query: SELECT ")[2].split()[0]
        finish = "length" if word == "age" else "stop"
        self.send({"choices": [{"message": {"content": f"Which {word}?"}, "finish_reason": finish}]})

    def send(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def writer():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Writer) as server:
        server.models, server.requests, server.url = (
            ["scribe"],
            [],
            f"http://127.0.0.1:{server.server_port}/v1",
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_an_endpoint_writes_the_questions_of_the_queries_that_work(database, writer, tmp_path, monkeypatch):
    monkeypatch.setenv("ETUDE_ENDPOINT_KEY", "the-key")
    left_out = {
        "SELECT  name FROM pet": "repeated",
        "SELECT name FROM cars": "gold query fails",
        "DELETE FROM pet": "gold query fails",
        "SELECT id FROM person WHERE 0": "gold result empty",
        "SELECT age FROM person": "no question written",
    }
    log, project = tmp_path / "log.sql", tmp_path / "project"
    log.write_text("\n".join(["SELECT name FROM pet", "SELECT kind FROM pet;", *left_out]), encoding="utf-16")
    done = succeed("init", "sql", project, "--database", database, "--queries", log, "--writer", writer.url)
    assert "Questions that are model-labelled: 2" in done.stdout
    tasks = read_tasks([project / "train.jsonl", project / "val.jsonl"])
    assert sorted((t["question"], t["query"], t["question_source"], t["writer"]) for t in tasks) == [
        (f"Which {word}?", f"SELECT {word} FROM pet", "model-labelled", "scribe") for word in ("kind", "name")
    ]
    assert {row["query"]: row["reason"] for row in read_tasks(project / "left_out.jsonl")} == left_out
    assert [(key, request["model"]) for key, request in writer.requests] == [("Bearer the-key", "scribe")] * 3
    prompt = writer.requests[0][1]["messages"][-1]["content"]
    assert prompt == "Tables:\npet(name, kind, owner -> person.id)\nQuery: SELECT name FROM pet"
    assert not any(b"the-key" in file.read_bytes() for file in project.iterdir())


def test_a_table_keeps_its_fields_and_its_own_questions(database, tmp_path):
    rows = [{"query": "SELECT 1", "question": "Mine?"}, {"query": "SELECT 2", "calls": 9}, {"query": None}]
    write_rows(tmp_path / "log.jsonl", rows)
    source = read_log(
        database, QueryLog(tmp_path / "log.jsonl", None, "m", lambda asked: ["Its?"] * len(asked))
    )
    assert {record.question: record.other_fields for record in source.train + source.val} == {
        "Mine?": {},
        "Its?": {"calls": 9, "question_source": "model-labelled", "writer": "m"},
    }
    assert [(record.number, problem.reason) for record, problem in source.left_out] == [(3, "no query")]


def test_a_mistake_is_named_before_the_writer_is_asked(database, writer, tmp_path):
    def error(text, *arguments):
        (tmp_path / "log.sql").write_text(text)
        done = invoke("init", "sql", tmp_path / "project", "--queries", tmp_path / "log.sql", *arguments)
        return str(done.exception)

    writer.models = ["one", "two"]
    both = ["--database", database, "--writer", f"{writer.url}#two"]
    assert "--queries and --writer go together" in error("SELECT 1", *both[:2])
    assert "--database and --queries go together" in error("SELECT 1", *both[2:])
    assert "2 models (one, two)" in error("SELECT 1", *both[:3], writer.url)
    assert "Two kinds of data" in error("SELECT 1", *both, "--questions", tmp_path / "q.csv")
    assert "holds no queries" in error("-- nothing", *both)
    assert "no such table: cars" in error("SELECT * FROM cars", *both)
    assert not writer.requests and not (tmp_path / "project").exists()
