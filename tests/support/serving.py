"""A real `etude serve`, and an external agent's side of its routes."""

import contextlib
import json
import os
import re

import httpx

from etude.store.run_folder import RunFolder
from support.fork_server import start_etude
from support.processes import wait_until

ADMIN_KEY = "the-admin-key"
CONFIG = """
run_dir = "run"

[model]
path = {model}
device = "cpu"

[sampling]
max_tokens = 4

[train]
tasks_per_step = 2
group_size = 2
lr = 3e-3
"""


class Server:
    def __init__(self, folder, model):
        self.folder = folder
        self.config = folder / "config.toml"
        self.config.write_text(CONFIG.format(model=json.dumps(str(model))))
        self.run = RunFolder(folder / "run")

    @contextlib.contextmanager
    def running(self, *arguments, admin_key=ADMIN_KEY):
        environment = os.environ | {"ETUDE_ADMIN_KEY": admin_key}
        with (self.folder / "output.txt").open("w") as output:
            self.process = start_etude(["serve", self.config, *arguments], output, output, env=environment)
        try:
            self.wait_for("Ready for agents")
            self.url = re.search(r"^URL: (\S+)", self.output, re.MULTILINE)[1]
            with httpx.Client(base_url=self.url, timeout=120, trust_env=False) as self.http:
                yield self
        finally:
            self.process.kill()
            self.process.wait()

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def wait_for(self, text):
        try:
            wait_until(lambda: text in self.output or self.process.poll() is not None, 180)
        finally:  # shows the output after a time-out too
            assert text in self.output, self.output

    def post(self, route, key, **body):
        return self.http.post(route, json=body, headers={"Authorization": f"Bearer {key}"})

    def start(self, task_id="task", **body):
        def admitted():
            reply = self.post("/rl/start_session", ADMIN_KEY, task_id=task_id, **body)
            return reply.status_code != 429 and reply.raise_for_status().json()

        return wait_until(admitted, 180)

    def chat(self, key, text="Hello"):
        return self.post("/chat/completions", key, model="any", messages=[{"role": "user", "content": text}])

    def play(self, task_id="task", score=lambda answer: len(set(answer))):
        """One whole episode, whose id is returned once its end is acknowledged."""
        opened = self.start(task_id)
        answer = self.chat(opened["api_key"]).raise_for_status().json()["choices"][0]["message"]["content"]
        self.post("/rl/set_reward", opened["api_key"], reward=score(answer)).raise_for_status()
        self.post("/rl/end_session", opened["api_key"]).raise_for_status()
        return opened["session_id"]

    def trained(self):
        return [episode.episode_id for episode in self.run.episodes.read(split="train")]
