"""Gets each version of the weights onto one server: by a direct transfer where that works, or by the disk."""

import logging

from etude.sampler.remote.api import EngineApi
from etude.sampler.remote.http_client import Misconfigured, RemoteError
from etude.sampler.remote.probe import WeightUpdateCheck
from etude.sampler.remote.transfer import VllmTransfer
from etude.sampler.remote.weights import TransferFailed, Weights

logger = logging.getLogger(__name__)

_MAX_BROKEN_TRANSFERS = 2  # in a row. They may be what ends the server
_UNCHANGED = "gives the very same log-probabilities as before the update"
_TRANSFER_FIXES = {
    "Duplicate GPU": 'It shares the learner\'s GPU, so give it the backend "ipc"',
    "IPC handle not found": 'It is not on the learner\'s GPU, so give it the backend "nccl"',
    "NCCL": "Both need the same version of NCCL, and NCCL_DEBUG=INFO tells more",
}


class WeightLoader:
    def __init__(self, name: str, timeout_s: float) -> None:
        self.route = ""  # how the weights go, in words
        self._name = name
        self._transfer: VllmTransfer | None = None
        self._why_not_direct: str | None = None  # once a transfer has failed, for the rest of the run
        self._broken_transfers = 0
        self._label: str | None = None  # of the last load, if that succeeded
        self._update_check = WeightUpdateCheck(timeout_s)

    async def prepare(self, weights: Weights) -> None:
        """What can be done while the server goes on sampling."""
        if not self._transfer:
            await weights.write()

    async def load(self, api: EngineApi, weights: Weights) -> None:
        label = await api.label()
        raise_if_used_by_another_run(weights, label)
        last, self._label = self._label, None
        if label != last:  # it may have restarted, and with other flags
            await self._choose_route(api, weights)
        if not (self._transfer and await self._try_transfer(api, weights)):
            await api.load(weights, None)
            if not await self._update_check.check(api, weights):
                raise RemoteError(f"{_UNCHANGED}, so it has not taken the new weights.")
        self._label = weights.label

    async def _choose_route(self, api: EngineApi, weights: Weights) -> None:
        self._use(None)
        if weights.is_adapter:
            found: VllmTransfer | str = "servers load an adapter only from a folder"
        elif not weights.learner.is_on_gpu:
            found = "the learner is on a CPU"
        else:
            found = self._why_not_direct or await api.find_transfer()
        if isinstance(found, str):
            self._announce(f"through the disk, because {found}")
        else:
            self._use(found)
            self._announce(f"by {found.name}")

    async def _try_transfer(self, api: EngineApi, weights: Weights) -> bool:
        assert self._transfer
        name = self._transfer.name
        try:
            await api.load(weights, self._transfer)
            if not await self._update_check.check(api, weights):
                raise TransferFailed(f"it {_UNCHANGED}")
        except RemoteError:
            self._broken_transfers += 1
            if self._broken_transfers == _MAX_BROKEN_TRANSFERS:
                self._why_not_direct = f"it failed in {_MAX_BROKEN_TRANSFERS} transfers by {name} in a row"
            raise
        except TransferFailed as error:
            fixes = [fix for cause, fix in _TRANSFER_FIXES.items() if cause in f"{name} {error}"]
            self._why_not_direct = ". ".join([f"{name} failed: {str(error).rstrip('.')}", *fixes[:1]])
            self._use(None)
            self._announce(f"through the disk, because {self._why_not_direct}", logging.WARNING)
            return False
        self._broken_transfers = 0
        return True

    def _use(self, transfer: VllmTransfer | None) -> None:
        if self._transfer:
            self._transfer.close()
        self._transfer = transfer

    def _announce(self, route: str, level: int = logging.INFO) -> None:
        if route != self.route:
            logger.log(level, "Weights go to %s %s.", self._name, route.rstrip("."))
        self.route = route


def raise_if_used_by_another_run(weights: Weights, label: str) -> None:
    if weights.is_another_runs_label(label):
        raise Misconfigured(f"holds {label}, the weights of another run. Give each run its own servers.")
