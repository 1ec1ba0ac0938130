import contextlib
import http.server
import json
import re
import sqlite3
import threading

from hypothesis import given
from hypothesis import strategies as st
from support.commands import documented, invoke, succeed
from support.projects import write_rows

from etude import read_tasks
from etude.recipes.sql.report import one_line

# The question, its database and gold query, and the model's replies. None is a refusal.
CASES = [
    ("first try", "zoo", "SELECT 1", ["SELECT -- one\n\t1"]),
    ("repaired", "bank", "SELECT\n2", ["SELECT nothing", "SELECT 2"]),
    ("wrong", "zoo", "SELECT 3", ["SELECT 30"]),
    ("crashes", "bank", "SELECT 4", ["SELECT nothing", None]),
    ("blank", "zoo", "SELECT 5 WHERE 0", ["", ""]),
    ("bad gold", "bank", "SELECT missing", ["SELECT 6"]),
]


class Endpoint(http.server.BaseHTTPRequestHandler):
    def reply(self, prompt):
        return next(replies for question, *_, replies in CASES if question in prompt)["Query:" in prompt]

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        reply = self.reply(prompt)
        answer = {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]}
        refusal = {"error": {"message": "the context length is exceeded"}}
        self.send_response(400 if reply is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(refusal if reply is None else answer).encode())


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield ["--model", "m", "--endpoint", f"http://127.0.0.1:{server.server_port}/v1"]
        finally:
            server.shutdown()


def test_accuracy_by_database_and_turn_and_the_official_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed("init", "sql", "my-sql")
    tasks = [
        {"db_id": name, "database": "company.sqlite", "question": question, "query": gold}
        for question, name, gold, _ in CASES
    ]
    write_rows(tmp_path / "my-sql" / "val.jsonl", tasks)
    write_rows(
        tmp_path / "my-sql" / "left_out.jsonl", [{"file": "dev.json", "reason": "database missing"}] * 2
    )
    command = [*documented("evaluation.md", "etude eval my-sql/config.toml"), "agent.workers=1"]
    with serving(Endpoint) as endpoint:
        done = succeed(*command, *endpoint)

    def table(title):
        rows = done.stdout.partition(title)[2].partition("\n\n")[0].splitlines()[2:]
        return [(row.split()[0], row.split()[1], row.split()[-1]) for row in rows]

    assert table("by db_id") == [("bank", "50.0%", "2"), ("zoo", "33.3%", "3")]
    assert table("by turns") == [("1", "50.0%", "2"), ("2", "50.0%", "2"), ("(none)", "0.0%", "1")]
    assert table("stopped after each turn") == [("1", "20.0%", "5"), ("2", "40.0%", "5")]
    assert "That leaves out 1 task, by number: 6" in done.stdout
    assert "left out of dev.json: 2 database missing" in done.stdout

    assert (tmp_path / "spider-out" / "predictions.sql").read_text().splitlines() == [
        *("SELECT    1", "SELECT 2", "SELECT 30", "NO ANSWER", "NO ANSWER", "SELECT 6")
    ]
    assert (tmp_path / "spider-out" / "gold.sql").read_text().splitlines() == [
        f"{' '.join(gold.split())}\t{name}" for _, name, gold, _ in CASES
    ]
    assert "already has predictions.sql" in str(invoke(*command).exception)


def test_a_vote_by_birds_verdict_and_its_official_files(tmp_path, monkeypatch):
    twice = "SELECT 1 UNION ALL SELECT 1"  # the same set of rows as the gold's
    replies = {  # the greedy one, and then the samples
        "simple": ["SELECT 9", twice, "SELECT 9", twice],
        "moderate": ["SELECT 9", "SELECT 1", "SELECT 8", "SELECT 4 + 4"],
        "challenging": ["SELECT 9", "SELECT x", "SELECT x", "SELECT 1"],
    }

    class Sampler(Endpoint):
        def reply(self, prompt):
            return replies[prompt].pop(0)

    monkeypatch.chdir(tmp_path)
    succeed("init", "sql", ".")
    task = {"db_id": "zoo", "database": "company.sqlite", "query": "SELECT 1"}
    write_rows(tmp_path / "val.jsonl", [task | {"question": each, "difficulty": each} for each in replies])
    settings = [
        "agent.workers=1",
        "agent.options.max_turns=1",
        "agent.scorer=etude.recipes.sql.scorer:score_bird",
    ]
    assert "Give their number" in str(invoke("eval", "config.toml", "--vote").exception)
    command = ["eval", "config.toml", "--samples", "3", "--vote"]
    assert "SQL recipe's scorer" in str(invoke(*command, "agent.scorer=agent.py:solve").exception)
    with serving(Sampler) as endpoint:
        done = succeed(*command, *settings, *endpoint, "--predictions", "out")
    assert re.search(r"majority vote, 3 samples at temperature 1 +66\.7% .* 3\n", done.stdout)
    assert "Greedy accuracy by difficulty" in done.stdout
    predicted = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [predicted["0"], predicted["2"]] == [f"{q}\t----- bird -----\tzoo" for q in (twice, "SELECT 1")]
    assert (tmp_path / "out/gold.sql").read_text() == "SELECT 1\tzoo\n" * 3
    assert read_tasks(tmp_path / "out/difficulty.jsonl") == [{"difficulty": each} for each in replies]


@given(
    st.lists(st.sampled_from(["1", "'--'", "'it''s /*'", '2 AS "a--b"', "3 AS [/*]", "4 - -1"]), min_size=1),
    st.lists(st.sampled_from([" ", "\t", "\r\n", " -- it's\r, 9\n", "/* ' \n -- */"]), min_size=1),
    st.sampled_from(["", ";", " -- end", " /* open"]),
)
def test_a_query_on_one_line_returns_what_it_did(columns, gaps, ending):
    gap = "".join(gaps)
    query = f"SELECT{gap}" + f"{gap},".join(columns) + ending
    assert not set(one_line(query)) & set("\t\r\n")
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        assert database.execute(one_line(query)).fetchall() == database.execute(query).fetchall()
