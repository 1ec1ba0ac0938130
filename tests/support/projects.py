"""A small training project on disk, and real `etude` processes to run it."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from etude.store.run_folder import RunFolder
from support.fork_server import start_etude

CONFIG = """
run_dir = "run"

[model]
path = {model}
device = "cpu"

[data]
train = "train.jsonl"
hidden = ["secret"]

[agent]
function = "agent.py:solve"
scorer = "agent.py:score"
workers = 1

[sampling]
max_tokens = 4

[train]
steps = 6
tasks_per_step = 2
group_size = 4
lr = 3e-3
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def etude(*arguments, **options):
    command = [sys.executable, "-m", "etude", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def forked_etude(*arguments, cwd=None):
    """As `etude`, with the slow imports already done. Each command also has a test that starts it cold."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = start_etude(arguments, stdout, stderr, cwd)
        try:
            code = process.wait(300)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())


def descendants(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def find_processes(pid, marker):
    """Those below `pid` whose command holds `marker`, but not their guards."""
    found = []
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if marker in command and "guard.py" not in command:
                found.append(process)
    return found


class Project:
    def __init__(self, folder, model, tasks=6):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.config = folder / "config.toml"
        self.run = RunFolder(folder / "run")
        self.config.write_text(CONFIG.format(model=json.dumps(str(model))))
        shutil.copy(Path(__file__).with_name("letters_agent.py"), folder / "agent.py")
        write_rows(folder / "train.jsonl", [{"number": number, "secret": 1} for number in range(tasks)])
        write_rows(folder / "val.jsonl", [{"number": 100 + number, "secret": 1} for number in range(4)])

    @contextlib.contextmanager
    def training(self, *overrides, prefix=()):
        """A running `etude train`, whose output goes to `output`."""
        with (self.folder / "output.txt").open("w") as output:
            arguments = ["train", str(self.config), *overrides]
            if prefix:
                command = [*prefix, sys.executable, "-m", "etude", *arguments]
                process = subprocess.Popen(command, stdout=output, stderr=output)
            else:
                process = start_etude(arguments, output, output)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def steps(self):
        return [row["step"] for row in self.run.metrics.read()]

    def saved(self):
        return [checkpoint.state.name for checkpoint in self.run.checkpoints.all()]

    def samples(self):
        return [
            (episode.step, episode.episode_id, episode.task, [call.completion_ids for call in episode.calls])
            for episode in self.run.episodes.read()
        ]

    def weights(self):
        from safetensors.numpy import load_file

        return load_file(self.run.checkpoints.last().folder / "model.safetensors")
