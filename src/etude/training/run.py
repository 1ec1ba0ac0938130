"""A training run from start to end: resumes it, and starts it again when its ranks must change."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator

from etude.config import Config
from etude.gateway import Gateway
from etude.records import TrainResult
from etude.rollout.source import GroupSource, TaskRollouts
from etude.runtime.model_process.protocol import JoinFailed, LoadRequest, ProcessLost
from etude.runtime.runtime import Runtime
from etude.runtime.status import Status
from etude.sampler.remote.weights import WholeModelNeeded
from etude.store.checkpoints import TrainState
from etude.store.run_folder import RunFolder
from etude.store.settings import split_secrets
from etude.store.trackers import Trackers
from etude.training.advantages import AdvantageEstimator
from etude.training.checkpointing import Checkpointer
from etude.training.health import HealthMonitor
from etude.training.inputs import Inputs, loading_images
from etude.training.loop import Trainer
from etude.training.metrics import StepRecorder
from etude.training.validation import Validator, is_validated

logger = logging.getLogger(__name__)

# From the resumed state, the gateway, and a way to show what the source is waiting for.
MakeSource = Callable[[TrainState, Gateway, Callable[[str], None]], GroupSource]

_RESTARTS = 3  # in a row from one checkpoint
_RECORDED = ("activity", "waiting_for", "idle_s", "steps", "seconds_left")


async def train(
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    show: Callable[[Status], None],
    make_source: MakeSource | None = None,
) -> TrainResult:
    """The caller holds the folder's claim. By default, the agent is run on the training tasks."""
    restarts, restarted_from = 0, None
    keep_whole = bool(make_source)  # outside agents would see a restart as an error
    with _recording_status(folder, show) as show_and_record:
        while True:
            try:
                return await _resume(config, inputs, folder, show_and_record, make_source, keep_whole)
            except WholeModelNeeded:
                if keep_whole:
                    raise
                keep_whole = True
                logger.warning("Servers cannot take a call, so the run starts again with the whole model.")
            except ProcessLost as lost:
                checkpoint = folder.checkpoints.last()
                restarts = restarts + 1 if checkpoint == restarted_from else 1
                restarted_from = checkpoint
                is_alone = config.cluster.devices == 1 and config.cluster.address is None
                if is_alone or isinstance(lost, JoinFailed) or restarts > _RESTARTS:
                    raise
                origin = checkpoint.state.name if checkpoint else "the beginning"
                logger.warning("%s\nRestarting from %s (%d of %d).", lost, origin, restarts, _RESTARTS)


@contextlib.contextmanager
def _recording_status(
    folder: RunFolder, show: Callable[[Status], None]
) -> Iterator[Callable[[Status], None]]:
    with folder.status.recording() as record:

        def show_and_record(status: Status) -> None:
            show(status)
            state = "training" if status.has_started else "starting"
            record(state=state, **{name: getattr(status, name) for name in _RECORDED})

        yield show_and_record


async def _resume(
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    show: Callable[[Status], None],
    make_source: MakeSource | None,
    keep_whole: bool,
) -> TrainResult:
    trackers = Trackers(config, folder.path)
    checkpoint = folder.resume_point(inputs.identity)
    state = checkpoint.state if checkpoint else TrainState(config.seed)
    inputs = inputs.resumed_at(state, config)
    advantages = AdvantageEstimator(config, state.baseline)
    settings, checksums = split_secrets(config)
    if not folder.exists():  # nothing can be lost yet, and the dashboard can show the run as it starts
        folder.rewind(checkpoint, inputs.identity, settings, checksums)
    if checkpoint and _is_finished(state, inputs, folder):
        logger.info("%s is already at step %d. Raise train.steps to go on.", folder.path, state.step)
        return TrainResult(folder.path, state.step, [v for v in folder.validations() if v.step <= state.step])
    if checkpoint:
        logger.info("Resuming from %s", state.name)

    request = LoadRequest.for_training(config, state.step, checkpoint.folder if checkpoint else None)
    failed = True
    try:
        async with Runtime.open(config, folder.logs, show) as runtime:
            await runtime.start_with_model(dataclasses.replace(request, keep_whole=keep_whole))
            folder.require_space(runtime.workers.info.checkpoint_bytes, config.train.keep_checkpoints)
            folder.rewind(checkpoint, inputs.identity, settings, checksums)
            await trackers.start()
            source = (
                make_source(state, runtime.gateway, functools.partial(setattr, runtime.status, "activity"))
                if make_source
                else TaskRollouts(config, inputs.train, state, loading_images(runtime.run_episode))
            )
            checkpointer = Checkpointer(runtime, folder, state, source.release)
            recorder = StepRecorder(runtime, folder, trackers, state.step, inputs.steps)
            validator = Validator(runtime, inputs, checkpointer, recorder)
            health = HealthMonitor(config.train.roles, config.train.max_staleness, source.is_online)
            trainer = Trainer(runtime, inputs, source, advantages, checkpointer, validator, recorder, health)
            runtime.status.has_started = True
            show(runtime.status)  # a run may end before the next refresh
            await runtime.supervise(trainer.run())
        failed = False
    finally:
        await trackers.stop(failed=failed)
    return TrainResult(folder.path, checkpointer.state.step, folder.validations())


def _is_finished(state: TrainState, inputs: Inputs, folder: RunFolder) -> bool:
    trained = state.step >= inputs.steps and (state.warm_started or not inputs.demonstrations.kept)
    return trained and (not inputs.val or is_validated(state, folder.validations()))
