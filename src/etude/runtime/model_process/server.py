"""The model process: takes commands between the sampler's passes. It does no HTTP and no tokenizing."""

import contextlib
import functools
import gc
import logging
import os
import resource
import select
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
import transformers

from etude.errors import EtudeError, RunError, first_line
from etude.learner.batch import Example, TrainBatch, TrainStats, UpdateAborted
from etude.learner.heads import LogprobHead
from etude.learner.learner import Learner
from etude.learner.process_group import (
    ProcessGroup,
    explain_broken_contact,
    find_store,
    join,
    new_cpu_group,
    open_store,
)
from etude.model.device import choose_device, is_out_of_memory
from etude.processes.channel import ParentChannel
from etude.processes.interrupts import ignore_stop_signals
from etude.processes.machine import available_memory
from etude.records import ModelInfo
from etude.runtime.model_process.gathering import WeightGatherer
from etude.runtime.model_process.hub_tensors import NamedTensor, hub_tensors, sample_weights
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.parts import Parts
from etude.runtime.model_process.protocol import (
    Command,
    ContactLost,
    Counters,
    JoinFailed,
    LoadRequest,
    ModelMessage,
    Rendezvous,
    RequestUnpacker,
)
from etude.runtime.model_process.snapshot import Snapshot
from etude.runtime.model_process.weight_senders import SENDERS, WeightSender
from etude.sampler.protocol import SampledTokens, SampleRequest
from etude.sampler.remote.weights import SenderRequest, TransferFailed

logger = logging.getLogger(__name__)

_UPDATE_EVERY_S = 0.5
_SENDER_POLL_S = 0.05


class ModelServer:
    _parts: Parts

    def __init__(self, channel: ParentChannel) -> None:
        self._channel = channel
        self._counters = Counters()
        self._last_update = 0.0
        self._requests = RequestUnpacker()
        self._writer = ThreadPoolExecutor(1)
        self._store: Any = None  # where the ranks meet, if this is the first
        self._process_group: ProcessGroup | None = None
        self._save_groups: list[Any] = []
        self._senders: dict[int, WeightSender] = {}
        self._read_ahead: deque[Command] = deque()
        self._version = 0  # of the weights
        self._gatherer: WeightGatherer | None = None  # if this rank has only its shard

    def serve(self) -> None:
        while not hasattr(self, "_parts"):
            self._handle(self._channel.receive())
        while True:
            while (
                not ((sampler := self._parts.sampler) and sampler.busy)
                or self._read_ahead
                or self._has_command()
            ):
                self._handle(self._read_ahead.popleft() if self._read_ahead else self._channel.receive())
            started = time.monotonic()
            tokens = sampler.step()
            self._counters.sample_s += time.monotonic() - started
            self._counters.tokens_sampled = sampler.tokens_sampled
            self._counters.tokens_decoded = sampler.tokens_decoded
            self._counters.drafts_accepted = sampler.drafts_accepted
            self._send_progress(tokens)

    def open_store(self, host: str) -> int:
        self._store = open_store(host)
        return int(self._store.port)

    def join(self, request: LoadRequest, group: Rendezvous) -> None:
        device = choose_device(request.device, request.gpu)
        try:
            store = self._store or find_store(group.host, group.port)
            self._process_group = join(store, group.rank, group.size, device)
            self._save_groups = [new_cpu_group() for _ in range(2)]
        except RuntimeError as error:
            if explained := explain_broken_contact(error):
                raise JoinFailed(f"The ranks could not connect: {explained}") from error
            raise

    def load(self, request: LoadRequest) -> ModelInfo:
        self._parts = load_parts(request, lambda: self._send_progress([]), self._process_group)
        self._version, self._gatherer = request.version, None
        if self._process_group and not self._parts.whole:
            self._gatherer = WeightGatherer(
                self._parts.network.policy,
                self._parts.plan.setup.dtype,
                self._process_group,
                lambda: self._send_progress([]),
            )
        gc.freeze()  # a full collection of torch's and transformers' objects would stall the device
        gc.enable()
        return self._parts.info

    def learn(self, batch: TrainBatch, update: bool) -> TrainStats | UpdateAborted:
        started = time.monotonic()
        if sampler := self._parts.sampler:
            sampler.clear_cache()
        try:
            stats = self._learner.learn(batch, update)
        except UpdateAborted as refusal:
            return refusal
        if stats.updates:
            self._parts.refresh_sampler()
        if batch.objective and update:
            self._version = batch.objective.version + 1
            if sampler:
                sampler.version = self._version
        self._counters.learn_s += time.monotonic() - started
        self._counters.peak_memory_bytes = self._peak_memory()
        return stats

    def reset_optimizer(self) -> None:
        self._learner.actor.optimizer.reset()

    def save(self, folder: Path) -> Future[None]:
        """Work waits only for a copy to host memory, unless there is no room for one."""
        started = time.monotonic()
        snapshot = Snapshot.of(self._learner)
        if self._save_groups:
            written = self._writer.submit(snapshot.begin_sharded_write(folder, self._save_groups))
        elif 1.25 * snapshot.size < available_memory():
            written = self._writer.submit(snapshot.copy_to_host().write, folder)
        else:
            wait([written := self._writer.submit(snapshot.write, folder)])
        self._counters.save_s += time.monotonic() - started
        return written

    def help_gather(self) -> None:
        """What every other rank is asked while the first writes or stages weights of which it has a shard."""
        assert self._gatherer
        self._gatherer.follow()

    def write_weights(self, folder: Path) -> Future[None] | OSError | None:
        if self._gatherer:
            with self._gatherer.leading():
                try:
                    self._gatherer.write(folder)
                except OSError as error:
                    return error
            return None
        snapshot = Snapshot.of_working_weights(self._parts.network.policy.model).copy_to_host()
        return self._writer.submit(snapshot.write, folder)

    def is_on_gpu(self) -> bool:
        return self._parts.network.policy.device.type == "cuda"

    def sample_weights(self) -> list[float]:
        return sample_weights(self._parts.network.policy.model, self._parts.plan.setup.dtype)

    def open_sender(self, sender: int, request: SenderRequest) -> dict[str, Any] | TransferFailed:
        device = self._parts.network.policy.device
        try:
            self._senders[sender] = SENDERS[request.backend](request, self._hub_tensors, device)
        except (RuntimeError, OSError) as error:
            return _transfer_failed(error)
        return self._senders[sender].init_info()

    def step_sender(self, sender: int, step: str) -> Any:
        """No other work runs meanwhile: it would change the weights, or capture a CUDA graph."""
        with self._gatherer.leading() if self._gatherer and step == "stage" else contextlib.nullcontext():
            return self._step_sender(sender, step)

    def _step_sender(self, sender: int, step: str) -> Any:
        try:
            if not isinstance(result := getattr(self._senders[sender], step)(), Future):
                return result
            while not wait([result], _SENDER_POLL_S).done:
                self._send_progress([])  # the run limits this wait itself
                while self._has_command():
                    self._read_ahead.append(self._channel.receive())
                if any(later[1:] == ("close_sender", (sender,)) for later in self._read_ahead):
                    self.close_sender(sender)
                    return None
            return result.result()
        except (RuntimeError, OSError) as error:
            return _transfer_failed(error)

    def close_sender(self, sender: int) -> None:
        if sender in self._senders:
            self._senders.pop(sender).close()

    def score(self, prompt_ids: list[int], completion_ids: list[int], temperature: float) -> list[float]:
        example = Example(prompt_ids, completion_ids)
        return self._parts.network.read([example], LogprobHead(temperature), TrainStats()).tolist()

    @property
    def _learner(self) -> Learner:
        if self._parts.learner is None:
            raise RunError("The model was loaded for sampling only.")
        return self._parts.learner

    def _hub_tensors(self) -> Iterator[NamedTensor]:
        model = self._parts.network.policy.model
        if self._gatherer:
            return hub_tensors(model, self._gatherer.weights())
        return hub_tensors(model, Snapshot.of_working_weights(model).weights.items())

    def _sample(self, command: Command, request: SampleRequest) -> None:
        if not (sampler := self._parts.sampler):
            assert self._parts.make_sampler
            sampler = self._parts.sampler = self._parts.make_sampler()
            sampler.version = self._version
        if (
            self._parts.plan.setup.on_servers
            and len(request.prompt_ids) + request.max_tokens > sampler.max_context
        ):
            refusal = RunError(
                f"Free memory limits a call that is sampled beside the learner to {sampler.max_context} "
                "tokens. Set model.max_context to that or less."
            )
            self._answer(command, refusal)
        else:
            sampler.add(command.id, request)

    def _has_command(self) -> bool:
        return bool(select.select([self._channel], [], [], 0)[0])

    def _handle(self, command: Command) -> None:
        if command.method == "sample":
            self._sample(command, self._requests.unpack(*command.arguments))
        elif command.method == "cancel":
            assert self._parts.sampler
            self._parts.sampler.cancel(command.id)
        elif isinstance(result := getattr(self, command.method)(*command.arguments), Future):
            result.add_done_callback(functools.partial(self._answer_write, command))
        else:
            self._answer(command, result)

    def _answer_write(self, command: Command, written: Future[None]) -> None:
        """The process is of use after a disk's error, and after no other."""
        error = written.exception()
        if error is None or isinstance(error, OSError):
            self._answer(command, error)
        else:
            _report_failure(self._channel, error)

    def _answer(self, command: Command, result: Any) -> None:
        self._channel.send(ModelMessage(self._counters, [], [(command.id, result)]))

    def _send_progress(self, tokens: list[tuple[int, SampledTokens]]) -> None:
        if tokens or time.monotonic() > self._last_update + _UPDATE_EVERY_S:
            self._last_update = time.monotonic()
            self._channel.send(ModelMessage(self._counters, tokens, []))

    def _peak_memory(self) -> int:
        if self.is_on_gpu():
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _transfer_failed(error: Exception) -> TransferFailed:
    logger.error("A weight transfer failed", exc_info=error)
    return TransferFailed(f"in the learner, {' '.join(str(error).split())[:400]}")


def _report_failure(channel: ParentChannel, error: BaseException) -> None:
    logger.error("The model process failed", exc_info=error)
    channel.send(ModelMessage(Counters(), [], [], _explain(error)))


def _explain(error: BaseException) -> EtudeError:
    if isinstance(error, EtudeError):
        return error
    cause = first_line(error)
    if is_out_of_memory(error):
        return RunError(
            f"The model process ran out of memory: {cause}\nFree the device, lower train.micro_batch_tokens, "
            "or use a smaller model."
        )
    if explained := explain_broken_contact(error):
        return ContactLost(f"The ranks lost contact: {explained}")
    return RunError(f"The model process failed: {type(error).__name__}: {cause}")


def main() -> None:
    ignore_stop_signals()
    logging.basicConfig(format="%(asctime)s %(message)s")
    transformers.logging.disable_progress_bar()
    channel = ParentChannel()
    try:
        ModelServer(channel).serve()
    except (EOFError, ConnectionError):
        os._exit(0)  # nobody is left to commit a save, so its thread is not awaited
    except Exception as error:
        _report_failure(channel, error)
