"""The warm start: supervised fine-tuning (SFT) on demonstrations, before the first RL step."""

import asyncio
import logging
import math
from dataclasses import replace

from etude.config.train import WarmStartSettings
from etude.data.demonstrations import Demonstration, Demonstrations, describe_counts
from etude.data.tasks import ShuffledIndices
from etude.errors import DataError
from etude.learner.batch import Example, MiniBatch, OptimizerSettings, TrainBatch
from etude.model.image_processor import TextOnlyModel
from etude.processes.concurrency import uninterrupted
from etude.records import derive_seed
from etude.runtime.runtime import Runtime
from etude.store.checkpoints import TrainState
from etude.training.batching import lr_multiplier
from etude.training.checkpointing import Checkpointer
from etude.training.health import HealthMonitor
from etude.training.inputs import Inputs, rows_left
from etude.training.metrics import StepRecorder
from etude.training.validation import Validator
from etude.trie import Trie, token_array

logger = logging.getLogger(__name__)


async def warm_start(
    runtime: Runtime,
    inputs: Inputs,
    checkpointer: Checkpointer,
    validator: Validator,
    recorder: StepRecorder,
    health: HealthMonitor,
) -> None:
    async def sft_step(step: int) -> None:
        with checkpointer.updating():
            stats = await runtime.workers.learn(batches.batch(step))
            health.inspect_update(stats)
        row = {"step": step, "loss": stats.loss, "grad_norm": stats.grad_norm}
        recorder.folder.warm_start_log.append(row | {"tokens_computed": stats.tokens_computed})
        checkpointer.advance(warm_start_step=step, demonstrations_done=batches.done_after(step))
        logger.info("Warm start %d/%d: loss %.3f", step, batches.steps, stats.loss)

    async def reset_optimizer() -> None:
        """Adam's averages of supervised gradients are on another scale than those to come."""
        await runtime.workers.reset_optimizer()
        checkpointer.advance(warm_started=True)

    if not runtime.config.warm_start or checkpointer.state.warm_started:
        return
    runtime.status.activity = "tokenizing the demonstrations"
    batches = await asyncio.to_thread(
        SftBatches, runtime, runtime.config.warm_start, inputs.demonstrations, checkpointer.state
    )
    logger.info("The warm start has %s.", batches.describe())
    if inputs.demonstrations.warning:
        logger.warning(inputs.demonstrations.warning)
    if not checkpointer.state.warm_start_step:
        await validator.validate_if_due()
    for step in range(checkpointer.state.warm_start_step + 1, batches.steps + 1):
        runtime.status.activity = f"on warm start step {step}/{batches.steps}"
        checkpointer.raise_if_failed()
        await uninterrupted(sft_step(step))
        if step < batches.steps and checkpointer.is_due(step):
            await checkpointer.save()
    await uninterrupted(reset_optimizer())
    await runtime.sync_weights(0)
    await checkpointer.save()


class SftBatches:
    def __init__(
        self,
        runtime: Runtime,
        settings: WarmStartSettings,
        demonstrations: Demonstrations,
        resumed: TrainState | None = None,
    ) -> None:
        """Tokenizes every demonstration, so that a bad one is found before the first step."""
        self._runtime = runtime
        self._settings = settings
        self._left_out = demonstrations.left_out.copy()
        self._examples = [examples for each in demonstrations.kept if (examples := self._encode(each))]
        if not self._examples:
            raise DataError(f"warm_start.data has nothing that this model can learn. {self.describe()}.")
        self._first_step = resumed.warm_start_step if resumed else 0
        self._done = (resumed and resumed.demonstrations_done) or self._first_step * settings.batch_size
        left = rows_left(settings.epochs, len(self._examples), self._done)
        self.steps = settings.steps or self._first_step + math.ceil(left / settings.batch_size)
        self._order = ShuffledIndices(len(self._examples), derive_seed(runtime.config.seed, "demonstrations"))

    def describe(self) -> str:
        text = f"{len(self._examples):,} demonstrations with {sum(map(len, self._examples)):,} turns to learn"
        return f"{text}. Left out: {counts}" if (counts := describe_counts(self._left_out)) else text

    def done_after(self, step: int) -> int:
        return self._done + (step - self._first_step) * self._settings.batch_size

    def batch(self, step: int) -> TrainBatch:
        rows = [self._order[position] for position in range(self.done_after(step - 1), self.done_after(step))]
        examples = [replace(e, episode=n) for n, row in enumerate(rows) for e in self._examples[row]]
        mini_batch = MiniBatch(examples, sum(len(example.completion_ids) for example in examples))
        settings, train = self._settings, self._runtime.config.train
        lr = settings.lr * lr_multiplier(settings.lr_schedule, settings.warmup_steps, step, self.steps)
        return TrainBatch([mini_batch], OptimizerSettings(lr, train.max_grad_norm, train.weight_decay))

    def _encode(self, demonstration: Demonstration) -> list[Example]:
        """A row can be corrected, so it is refused. A recorded call cannot, so it is left out and counted."""
        examples, limit = [], self._runtime.workers.max_context
        prompts, tokenizer = Trie(token_array()), self._runtime.tokenizer
        for turn in demonstration.turns:
            try:
                prompt_ids, reply_ids, images = tokenizer.encode_turn(turn, demonstration.is_episode)
            except TextOnlyModel:
                self._left_out["turns with images, which this model cannot see"] += 1
                continue
            except DataError as error:
                if not demonstration.is_episode:
                    raise DataError(f"{demonstration.place}: {error}") from error
                self._left_out[f"calls that this model cannot write ({error})"] += 1
                continue
            length = len(prompt_ids) + len(reply_ids)
            if length > limit and not demonstration.is_episode:
                raise DataError(
                    f"{demonstration.place}: it has {length} tokens, past the context of {limit}. "
                    "Shorten or remove it."
                )
            if length > limit:
                self._left_out[f"calls past the context of {limit} tokens"] += 1
            elif not reply_ids:
                self._left_out["calls that were cut off before their answer"] += 1
            else:
                examples.append(
                    Example(prompts.add(prompt_ids), reply_ids, weight=turn.weight, images=images)
                )
        return examples
