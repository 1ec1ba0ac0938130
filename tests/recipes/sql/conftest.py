import asyncio
import contextlib
import sqlite3

import pytest
from aiohttp import web
from support.spider import unpack_spider

from etude import LLM

PETS = """
CREATE TABLE person (id INTEGER PRIMARY KEY, name TEXT, age INTEGER);
CREATE TABLE pet (name TEXT, kind TEXT, owner INTEGER REFERENCES person (id));
INSERT INTO person VALUES (1, 'Ann', 30), (2, 'Bo', 41), (3, 'Cy', 25), (4, 'Di', 58);
INSERT INTO pet VALUES ('Rex', 'dog', 1), ('Tom', 'cat', 1), ('Fido', 'dog', 2);
"""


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
