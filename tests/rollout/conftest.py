import asyncio
import contextlib
import inspect
import itertools
import shutil
from pathlib import Path

import psutil
import pytest
from support.samplers import ScriptedSampler

from etude.config import Config
from etude.gateway import ChatTokenizer, Gateway, SamplerBackend
from etude.records import EpisodeSpec
from etude.rollout.episodes import EpisodeRunner


class Rig:
    """A runner with real workers, a real gateway and a scripted sampler, in a folder of its own."""

    def __init__(self, folder, tokenizer):
        self.folder = folder
        self.sampler = ScriptedSampler([2, 3])
        self._tokenizer = tokenizer
        self._numbers = itertools.count()
        shutil.copytree(Path(__file__).with_name("programs"), folder, dirs_exist_ok=True)

    def configure(
        self, function=None, scorer="scorers.py:plain", hidden=(), services=(), workspace=None, **agent
    ):
        settings = {
            "run_dir": "run",
            "model": {"path": "unused"},
            "data": {"train": "unused.jsonl", "hidden": list(hidden)},
            "agent": {"function": function, "scorer": scorer, "workers": 1, **agent},
            "train": {"group_size": 2},
            "services": list(services),
            "workspace": workspace,
        }
        return Config.model_validate(settings, context={"base_dir": self.folder})

    @contextlib.asynccontextmanager
    async def started(self, *args, **kwargs):
        config = self.configure(*args, **kwargs)
        self.runner = EpisodeRunner(config, self.folder / "logs")
        self.gateway = Gateway(SamplerBackend(self.sampler, self._tokenizer), config.agent.max_calls)
        await self.gateway.start()
        try:
            await self.runner.start()
            yield self
        finally:
            await self.runner.stop()
            await self.gateway.stop()
            assert not self.workers()

    def launch(self, **task):
        number = next(self._numbers)
        spec = EpisodeSpec(f"episode-{number}", "group", "train", task, number, 1.0, 16)
        return asyncio.create_task(self.runner.run(spec, self.gateway))

    def workers(self):
        """The process ids of this rig's live workers."""
        found = set()
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[2:4] == ["-m", "etude.rollout.worker"]:
                    found.add(process.pid)
        return found

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(inspect.cleandoc(text) + "\n")

    def lines(self, name):
        path = self.folder / name
        return path.read_text().split() if path.exists() else []

    def logs(self):
        return "".join(path.read_text() for path in (self.folder / "logs").glob("*.log"))


@pytest.fixture(scope="session")
def chat_tokenizer(model_dir):
    return ChatTokenizer.load(str(model_dir), {})


@pytest.fixture
def rig(tmp_path, chat_tokenizer):
    return Rig(tmp_path, chat_tokenizer)


@pytest.fixture(params=["plain", "concurrent"])
def either_agent(request):
    return f"agents.py:{request.param}"


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """Pools start at the same size on every machine."""
    monkeypatch.setattr("etude.rollout.episodes.usable_cores", lambda: 2)
