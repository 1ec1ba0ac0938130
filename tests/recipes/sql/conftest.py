import asyncio
import contextlib
import sqlite3

import duckdb
import pytest
from aiohttp import web
from support import postgresql
from support.spider import unpack_spider

from etude import LLM

PETS = """
CREATE TABLE person (id INTEGER PRIMARY KEY, name TEXT, age INTEGER);
CREATE TABLE pet (name TEXT, kind TEXT, owner INTEGER REFERENCES person (id));
INSERT INTO person VALUES (1, 'Ann', 30), (2, 'Bo', 41), (3, 'Cy', 25), (4, 'Di', 58);
INSERT INTO pet VALUES ('Rex', 'dog', 1), ('Tom', 'cat', 1), ('Fido', 'dog', 2);
"""

SHOP = """
CREATE SCHEMA sales;
CREATE TABLE sales.customer (id int PRIMARY KEY, name varchar(20));
CREATE TABLE sales.orders (
    id int PRIMARY KEY, customer int REFERENCES sales.customer (id), total decimal(20, 2), placed date
);
CREATE TABLE "Staff" ("Full Name" text, "order" int);
CREATE VIEW big AS SELECT id, total FROM sales.orders WHERE total > 1;
INSERT INTO sales.customer VALUES (1, 'Ann'), (2, 'Bo');
INSERT INTO sales.orders VALUES
    (1, 1, 0.10, '2024-01-31'), (2, 1, 0.20, '2024-02-01'), (3, 2, 9.70, '2024-02-29');
INSERT INTO "Staff" VALUES ('Cy Young', 1);
"""


@pytest.fixture(scope="session")
def server():
    with postgresql.running() as server, pytest.MonkeyPatch.context() as patch:
        reader = f"""
            CREATE ROLE reader LOGIN PASSWORD '{postgresql.PASSWORD}' CONNECTION LIMIT 2;
            GRANT USAGE ON SCHEMA sales TO reader;
            GRANT SELECT (id, customer) ON sales.orders TO reader;
        """
        server.create("shop", SHOP + reader)
        patch.setenv("PGPASSWORD", postgresql.PASSWORD)
        yield server


@pytest.fixture(scope="session")
def duckdb_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("duckdb") / "shop.db"
    with duckdb.connect(path) as connection:
        connection.execute(SHOP)
    return path


@pytest.fixture(params=["DuckDB", "PostgreSQL"])
def dialect(request):
    return request.param


@pytest.fixture
def shop(request, dialect):
    if dialect == "DuckDB":
        return str(request.getfixturevalue("duckdb_file"))
    return request.getfixturevalue("server").url(database="shop")


@pytest.fixture
def make_database(tmp_path):
    def make(script=PETS, name="pets.sqlite"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {script}")
        return path

    return make


@pytest.fixture
def database(make_database):
    return make_database()


@pytest.fixture(scope="session")
def spider(tmp_path_factory):
    return unpack_spider(tmp_path_factory.mktemp("data"))


class ScriptedModel:
    """A local chat server. Each key has its own replies; a number among them is an HTTP status."""

    def __init__(self):
        self.requests = {}
        self._replies = {}

    def run(self, solve, task, replies, **options):
        return self.run_together(solve, task, {"key": replies}, **options)[0]

    def run_together(self, solve, task, replies_by_key, **options):
        self._replies = {key: iter(replies) for key, replies in replies_by_key.items()}
        self.requests = {key: [] for key in replies_by_key}
        return asyncio.run(self._serve(solve, task, options))

    def roles(self, key="key"):
        return [request["model"] for request in self.requests[key]]

    async def _serve(self, solve, task, options):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._answer)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            return await asyncio.gather(*(solve(task, LLM(url, key, options)) for key in self._replies))
        finally:
            await runner.cleanup()

    async def _answer(self, request):
        key = request.headers["Authorization"].removeprefix("Bearer ")
        self.requests[key].append(await request.json())
        reply = next(self._replies[key])
        if isinstance(reply, int):
            return web.json_response({"error": {"message": "scripted"}}, status=reply)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": reply}}
        response = web.json_response({"id": "call", "model": "scripted", "choices": [choice]})
        response.force_close()
        return response


@pytest.fixture
def model():
    return ScriptedModel()
