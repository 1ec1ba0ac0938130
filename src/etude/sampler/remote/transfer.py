"""Sends weights from the learner's GPU to one vLLM server, through the transfer backend that it has."""

import asyncio
import contextlib
import itertools
from typing import Any

from etude.processes.concurrency import cancel_all, run_together
from etude.sampler.remote.http_client import EngineHttpClient, EngineTimeout, RemoteError
from etude.sampler.remote.weights import SenderRequest, TransferFailed, Weights, WeightsOutdated

BACKEND_FIX = (
    """start it with --weight-transfer-config '{"backend": "nccl"}', or with "ipc" if it shares the """
    "learner's GPU"
)

_GRACE_S = 5.0

_sender_ids = itertools.count()


class VllmTransfer:
    """The server's half of each step goes over HTTP, while the learner is asked for its own."""

    def __init__(self, http: EngineHttpClient, backend: str, workers: int, is_0_26: bool) -> None:
        self.name = backend.upper()
        self._http = http
        self._request = SenderRequest(backend, workers, http.host)
        self._open: tuple[Weights, int] | None = None
        # With "packed" the server copies a bucket, so that its buffer can take the next.
        packed = {"packed": True} if backend == "ipc" else {}
        self._init_fields, self._update_fields = ({}, packed) if is_0_26 else (packed, {})

    async def send(self, weights: Weights) -> None:
        """The server must be paused. After `TransferFailed` it is alive, and can load from the disk."""
        try:
            sender = self._open[1] if self._open else await self._connect(weights)
            await self._send_buckets(weights, sender)
        except BaseException as error:
            self.close()
            if isinstance(error, RemoteError) and error.status:
                await self._http.call("GET", "/health")
                raise TransferFailed(f"it {error}") from None
            raise

    def close(self) -> None:
        if self._open:
            (weights, sender), self._open = self._open, None
            weights.learner.close_sender(sender)

    async def _connect(self, weights: Weights) -> int:
        self._open = (weights, sender := next(_sender_ids))
        info = await weights.learner.open_sender(sender, self._request) | self._init_fields
        await self._together(weights, sender, "connect", "/init_weight_transfer_engine", {"init_info": info})
        return sender

    async def _send_buckets(self, weights: Weights, sender: int) -> None:
        try:
            await self._start_update()
            while info := await weights.learner.step_sender(sender, "stage"):
                body = {"update_info": info | self._update_fields}
                await self._together(weights, sender, "send", "/update_weights", body)
                weights.require_current()
        except (RemoteError, TransferFailed, WeightsOutdated) as error:
            self.close()
            if not isinstance(error, EngineTimeout):
                await self._abandon_update(server_failed=isinstance(error, RemoteError))
            raise
        await self._http.call("POST", "/finish_weight_update")

    async def _start_update(self) -> None:
        try:
            await self._http.call("POST", "/start_weight_update")
        except RemoteError as error:
            if "already active" not in str(error):
                raise
            await self._http.call("POST", "/finish_weight_update")  # that of a run that was stopped
            await self._http.call("POST", "/start_weight_update")

    async def _abandon_update(self, server_failed: bool) -> None:
        """Half-loaded layers would spoil the next load, and only a finish resets them."""
        if not server_failed:
            with contextlib.suppress(RemoteError):
                await self._http.call("POST", "/finish_weight_update")
                return
        with contextlib.suppress(RemoteError):  # after an error, vLLM has no update to finish
            await self._http.call("POST", "/start_weight_update")
        await self._http.call("POST", "/finish_weight_update")

    async def _together(self, weights: Weights, sender: int, step: str, path: str, body: Any) -> None:
        async def learners_half() -> None:
            await weights.learner.step_sender(sender, step)

        async with weights.send_lock:  # or the wait for another server would count against this one
            both = asyncio.create_task(run_together([self._http.call("POST", path, body), learners_half()]))
            try:
                await asyncio.wait([both], timeout=self._http.timeout_s)
                if not both.done():
                    raise EngineTimeout(self._http.timeout_s)
                both.result()
            except asyncio.CancelledError:  # a server that is left in a broadcast hangs until it is restarted
                await asyncio.wait([both], timeout=_GRACE_S)
                raise
            finally:
                await cancel_all([both])
