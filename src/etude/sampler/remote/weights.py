"""The versions of the learner's weights, and the folders for servers that load them from the disk."""

import asyncio
import contextlib
import fcntl
import itertools
import secrets
import shutil
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, Self

from etude.errors import RunError
from etude.sampler.protocol import SampledTokens, SampleRequest

ADAPTER_PREFIX = "etude-"
_PREFIX = ".sampler-"
_LOCK = "lock"


class TransferFailed(RunError):
    """A direct transfer did not work. The message is a clause that says why."""


class WeightsOutdated(RunError):
    """The learner has begun another update, so these weights can no longer be read from it."""


class WholeModelNeeded(RunError):
    """The ranks hold only their shards. The message is shown only if they have no room for more."""

    @classmethod
    def by(cls, feature: str) -> Self:
        return cls(
            f"{feature} needs the whole model beside the learner, because sampling servers cannot take it. "
            "The ranks have room only for their shards, so do without it, or use a smaller model."
        )


@dataclass(frozen=True)
class SenderRequest:
    backend: str  # as vLLM names it
    workers: int  # the server's
    server_host: str
    host: str | None = None  # at which the server reaches the learner, if that is known


class RemoteLearner(Protocol):
    """What a remote sampler needs from the learner."""

    @property
    def updates_begun(self) -> int: ...

    @property
    def is_on_gpu(self) -> bool: ...

    @property
    def has_only_shards(self) -> bool:
        """Then it cannot `sample`."""

    @property
    def was_asked_for_whole(self) -> bool:
        """If it still has only shards, the whole model does not fit."""

    async def open_sender(self, sender: int, request: SenderRequest) -> dict[str, Any]:
        """Makes the learner's end of a transfer, and returns the server's `init_info`."""

    async def step_sender(self, sender: int, step: str) -> Any:
        """`step` is "connect", "stage" or "send". This and `open_sender` may raise `TransferFailed`."""

    def close_sender(self, sender: int) -> None:
        """Also ends a step that is waiting for the server."""

    async def sample_weights(self) -> list[float]:
        """The values of a fixed sample of the trained weights, in bfloat16."""

    async def write_weights(self, folder: Path) -> None:
        """Fills an empty folder with a transformers model, or with a peft adapter."""

    async def score(
        self, prompt_ids: list[int], completion_ids: list[int], temperature: float
    ) -> list[float]:
        """The learner's own log-probability of each token of the completion."""

    def sample(self, request: SampleRequest) -> AsyncGenerator[SampledTokens, None]:
        """Samples beside the learner, with its weights."""


class Weights:
    """What the learner holds now. The folder is written only when a server needs it."""

    def __init__(
        self,
        learner: RemoteLearner,
        folder: Path,
        version: int,
        is_adapter: bool,
        send_lock: asyncio.Lock,
    ) -> None:
        self.learner = learner
        self.folder = folder
        self.version = version
        self.is_adapter = is_adapter
        self.send_lock = send_lock  # the learner sends to one server at a time
        self.sample: list[float] = []
        self._updates = learner.updates_begun
        self._writing = asyncio.Lock()
        self._is_written = False

    @property
    def is_current(self) -> bool:
        return self._updates == self.learner.updates_begun

    def require_current(self) -> None:
        if not self.is_current:
            raise WeightsOutdated("The learner's weights changed before they were sent.")

    async def write(self) -> None:
        async with self._writing:
            if self._is_written:
                return
            self.require_current()
            with _explaining_disk_errors(self.folder):
                self.folder.mkdir()
                await self.learner.write_weights(self.folder)
                for file in self.folder.glob("*.safetensors"):  # for their owner alone, whatever the umask
                    file.chmod(self.folder.stat().st_mode & 0o666)
            self._is_written = True

    @property
    def label(self) -> str:
        """The server's weight version. It cannot be `version`, which a warm start does not increase."""
        return str(self.folder)

    @property
    def adapter_name(self) -> str:
        """A name that is never reused, since the engines key cached prefixes by it."""
        return f"{ADAPTER_PREFIX}{self.folder.parent.name.removeprefix(_PREFIX)}-{self.folder.name}"

    def is_another_runs_label(self, label: str) -> bool:
        """Whether `label` names the weights of another run that is still going."""
        root = Path(label).parent
        return root != self.folder.parent and _is_in_use(root)


class WeightsFolders:
    """Each run has a locked folder of its own, because `etude check` may run beside `etude train`."""

    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / f"{_PREFIX}{secrets.token_hex(4)}"
        self._numbers = itertools.count()
        self._send_lock = asyncio.Lock()
        self._lock: IO[str] | None = None
        self._made: list[Path] = []  # run_dir and its parents, if they were missing

    async def new(self, learner: RemoteLearner, version: int, is_adapter: bool) -> Weights:
        folder = self._root / str(next(self._numbers))
        if not self._lock:
            with _explaining_disk_errors(folder):
                await asyncio.to_thread(self._remove_abandoned)
                self._create_and_lock()
        weights = Weights(learner, folder, version, is_adapter, self._send_lock)
        if not is_adapter:
            weights.sample = await learner.sample_weights()
        return weights

    async def remove(self, weights: Weights) -> None:
        await asyncio.to_thread(shutil.rmtree, weights.folder, ignore_errors=True)

    async def close(self) -> None:
        if self._lock:
            self._lock.close()
            await asyncio.to_thread(shutil.rmtree, self._root, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _remove_abandoned(self) -> None:
        for root in self._root.parent.glob(f"{_PREFIX}*"):
            if not _is_in_use(root):
                shutil.rmtree(root, ignore_errors=True)

    def _create_and_lock(self) -> None:
        self._made = [parent for parent in self._root.parents if not parent.exists()]
        self._root.mkdir(parents=True)
        self._lock = (self._root / _LOCK).open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)


@contextlib.contextmanager
def _explaining_disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write the sampler's weights to {folder}: {error.strerror or error}. "
            "Make room there, or set another run_dir."
        ) from error


def _is_in_use(root: Path) -> bool:
    if not root.name.startswith(_PREFIX):
        return False
    try:
        with (root / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
