"""Runs the agent on validation tasks."""

import asyncio
import logging
import random

from etude.config import Config
from etude.errors import RunError
from etude.processes.concurrency import run_together
from etude.records import Episode, EpisodeSpec, Evaluation, Stage, Task, derive_seed
from etude.rollout.outcomes import describe_without_calls, require_mostly_rewarded, summarize, why_untrainable
from etude.runtime.runtime import Runtime
from etude.store.checkpoints import TrainState
from etude.store.validations import Validation, conditions_in, rank_scores
from etude.training.checkpointing import Checkpointer
from etude.training.inputs import Inputs, loading_images
from etude.training.metrics import StepRecorder

logger = logging.getLogger(__name__)


class Validator:
    def __init__(
        self, runtime: Runtime, inputs: Inputs, checkpointer: Checkpointer, recorder: StepRecorder
    ) -> None:
        self._runtime = runtime
        self._inputs = inputs
        self._checkpointer = checkpointer
        self._recorder = recorder
        self._validations = recorder.folder.validation_records()

    def is_due(self, step: int) -> bool:
        every = self._runtime.config.validation.every
        return bool(self._inputs.val) and (step % every == 0 or step >= self._inputs.steps)

    async def validate_if_due(self) -> None:
        """A new best is saved."""
        state = self._checkpointer.state
        if not self.is_due(state.step) or is_validated(state, [v.result for v in self._validations]):
            return
        episodes = await run_validation(self._runtime, self._inputs.val, state.stage, state.step)
        await asyncio.to_thread(self._recorder.folder.episodes.put, state.step, "val", state.stage, episodes)
        evaluation = summarize_validation(episodes, state.stage, state.step)
        config = self._runtime.config
        conditions = conditions_in(config.model_dump(mode="json"))
        validation = Validation(evaluation, conditions, _wrong_reward(config, episodes))
        self._validations.append(validation)
        scores = rank_scores(self._validations, validation)
        score = scores.pop(validation.moment)
        if all(score > other for (stage, _), other in scores.items() if stage != "untrained"):
            await self._checkpointer.save()
        self._recorder.folder.validation_log.append(validation.as_row())
        self._recorder.record_validation(evaluation)
        ranked = f". It ranks as {score:.3f}, with those as wrong" if evaluation.episodes_unscored else ""
        logger.info("%s%s", describe(evaluation), ranked)


def is_validated(state: TrainState, validations: list[Evaluation]) -> bool:
    return any((v.stage, v.step) == (state.stage, state.step) for v in validations)


async def run_validation(
    runtime: Runtime, tasks: list[Task], stage: Stage, step: int, samples: int | None = None
) -> list[Episode]:
    """Tasks and seeds are the same every time, so that two results differ only by the weights.

    With `samples`, it samples that many as training would, and not as `[validation]` says.
    """
    config = runtime.config
    settings = config.validation
    chosen = list(range(len(tasks)))
    if settings.limit and settings.limit < len(tasks):
        chosen = sorted(random.Random(0).sample(chosen, settings.limit))
    label = "sampled" if samples else step if stage == "rl" else stage
    specs = [
        EpisodeSpec(
            episode_id=f"val-{label}-{index}-{sample}",
            group_id=f"val-{label}-{index}",
            split="val",
            task=tasks[index],
            seed=derive_seed(config.seed, "val", index, sample),
            temperature=config.sampling.temperature if samples else settings.temperature,
            max_tokens=config.sampling.max_tokens,
        )
        for index in chosen
        for sample in range(samples or settings.samples)
    ]
    runtime.status.activity = f"validating on {len(chosen)} tasks"
    episodes: list[Episode] = await run_together(map(loading_images(runtime.run_episode), specs))
    wrong = _wrong_reward(config, episodes)
    for episode in episodes:
        episode.step, episode.stage = step, stage
        if episode.outcome == "failed":
            episode.reward = wrong
    return episodes


def _wrong_reward(config: Config, episodes: list[Episode]) -> float:
    return min(0.0, config.agent.failure_reward, *(e.reward for e in episodes if e.reward is not None))


def summarize_validation(episodes: list[Episode], stage: Stage, step: int) -> Evaluation:
    require_mostly_rewarded(episodes, "the validation")
    if not any(episode.calls for episode in episodes):
        raise RunError(why_untrainable(episodes, None))
    if warning := describe_without_calls(episodes):
        logger.warning(warning)
    return Evaluation(stage, step, **summarize(episodes))


def describe(evaluation: Evaluation) -> str:
    moment = {
        "untrained": "untrained",
        "warm_start": "after the warm start",
        "rl": f"at step {evaluation.step}",
    }
    counted = evaluation.episodes_scored + evaluation.episodes_failed
    return (
        f"Validation {moment[evaluation.stage]}: reward {evaluation.reward_mean:.3f} over {counted} episodes "
        f"({evaluation.episodes_failed} failed, {evaluation.episodes_unscored} unscored and left out)"
    )
