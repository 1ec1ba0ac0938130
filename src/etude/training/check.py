"""The pre-flight check: a few real groups and one real backward pass, with no update and nothing stored."""

import asyncio
import dataclasses
import math
import statistics
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from etude.config import Config
from etude.config.algorithm import is_plugged_in
from etude.errors import DataError, RunError
from etude.gateway import ChatTokenizer
from etude.learner.batch import (
    OUT_OF_MEMORY,
    Example,
    MiniBatch,
    OptimizerSettings,
    PolicyObjective,
    TrainBatch,
)
from etude.records import ROUTING, Call, Episode, Group, Task
from etude.rollout.outcomes import (
    commonest_error,
    describe_without_calls,
    require_mostly_rewarded,
    roles_seen,
    summarize,
    why_untrainable,
)
from etude.rollout.source import TaskRollouts
from etude.rollout.workspace.source import CopySource
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.runtime import Runtime
from etude.runtime.status import Status
from etude.sampler.remote.weights import WholeModelNeeded
from etude.store.checkpoints import TrainState
from etude.store.run_folder import RunFolder
from etude.store.trackers import Trackers
from etude.training.advantages import AdvantageEstimator
from etude.training.health import why_no_signal
from etude.training.inputs import Inputs, loading_images
from etude.training.warm_start import SftBatches

_GROUPS = 4


@dataclass(frozen=True)
class Finding:
    topic: str
    verdict: Literal["ok", "warning", "problem"]
    text: str
    fix: str = ""


async def check(config: Config, log_dir: Path, show: Callable[[Status], None]) -> list[Finding]:
    inputs = Inputs.read(config)
    folder = RunFolder(config.run_dir)
    folder.require_ours()
    folder.resume_point(inputs.identity)
    advantages = AdvantageEstimator(config)
    Trackers(config, folder.path)  # refuses one that is not installed

    async def collect(runtime: Runtime) -> list[Finding]:
        return [finding async for finding in _findings(runtime, inputs, folder, advantages)]

    async def run(request: LoadRequest) -> list[Finding]:
        async with Runtime.open(config, log_dir, show) as runtime:
            await runtime.start_with_model(request)
            return await runtime.supervise(collect(runtime))

    request = LoadRequest.for_training(config)
    try:
        return await run(request)
    except WholeModelNeeded:  # as training would
        return await run(dataclasses.replace(request, keep_whole=True))


async def _findings(
    runtime: Runtime, inputs: Inputs, folder: RunFolder, advantages: AdvantageEstimator
) -> AsyncIterator[Finding]:
    config = runtime.config
    sizes = f"{len(inputs.train)} training tasks, {len(inputs.val)} for validation, {inputs.steps} steps"
    yield Finding("data", "ok", sizes)
    if config.warm_start:
        batches = await asyncio.to_thread(SftBatches, runtime, config.warm_start, inputs.demonstrations)
        warning = inputs.demonstrations.warning
        yield Finding("warm start", "warning" if warning else "ok", batches.describe(), warning)
    info = runtime.workers.info
    formats = runtime.tokenizer.template.describe()
    yield Finding("model", "ok", f"{info.path}: {info.reason}. Training {info.trained}. It writes {formats}")
    yield Finding("memory plan", "ok", info.memory_plan)
    why_not = "the servers sample" if runtime.remote_sampler else info.why_no_speculation
    if config.sampling.speculate and why_not:
        yield Finding("speculation", "ok", f"off, because {why_not}")
    if config.agent_services:
        yield Finding(
            "services", "ok", f"ready: {', '.join(service.name for service in config.agent_services)}"
        )
    if config.workspace:
        yield await asyncio.to_thread(_workspace, config, inputs.train + inputs.val)
    if runtime.remote_sampler:
        yield Finding("sampler", "ok", runtime.remote_sampler.describe())

    runtime.status.activity = "running a few groups"
    rollouts = TaskRollouts(
        config, inputs.train, TrainState(config.seed), loading_images(runtime.run_episode)
    )
    rollouts.fill(_GROUPS)
    try:
        groups = await rollouts.take(_GROUPS)
    finally:
        await rollouts.stop()
    episodes = [episode for group in groups for episode in group]
    yield _episodes(episodes, config)
    if calls := [call for episode in episodes for call in episode.calls if call.completion_ids]:
        yield _prompts(calls, config, runtime.workers.max_context)
        if offered := [call for call in calls if call.tools]:
            yield _tool_calls(offered, runtime.tokenizer)
        advantages.assign(groups)
        yield _rewards(groups, 1 - advantages.count_zero_advantage(groups) / len(groups), config)
        runtime.status.activity = "trying the learner"
        for finding in await _learning(runtime, calls):
            yield finding
    yield _disk(folder, runtime.workers.info.checkpoint_bytes, config.train.keep_checkpoints)


def _workspace(config: Config, tasks: list[Task]) -> Finding:
    """Looks at every task's folder, since the few groups that run would miss a bad one."""
    assert config.workspace
    network = "with the network" if config.workspace.network else "with no network"
    text = f"commands run in a sandbox, {network}" if config.workspace.sandbox else "there is no sandbox"
    source, problems = CopySource(config), []
    for task in tasks:
        try:
            source.find(task)
        except DataError as error:
            problems.append(str(error))
    if problems:
        text += f"; {len(problems)} of {len(tasks)} tasks have no folder to copy"
        return Finding("workspace", "problem", text, problems[0])
    return Finding("workspace", "ok", text)


def _episodes(episodes: list[Episode], config: Config) -> Finding:
    summary = summarize(episodes)
    text = ", ".join(
        f"{summary[f'episodes_{outcome}']} {outcome}" for outcome in ("scored", "failed", "unscored")
    )
    try:
        require_mostly_rewarded(episodes, "the check")
    except RunError as error:
        return Finding("episodes", "problem", text, str(error))
    if reason := why_untrainable(episodes, config.train.roles):
        curable = config.warm_start and not summary["episodes_scored"]  # the warm start has not run here
        return Finding("episodes", "warning" if curable else "problem", text, reason)
    if advice := describe_without_calls(episodes):
        return Finding("episodes", "warning", text, advice)
    if error_text := commonest_error(episodes):
        return Finding("episodes", "warning", text, f"Look into the commonest error: {error_text}")
    roles = roles_seen(episodes)
    return Finding("episodes", "ok", f"{text}; roles: {', '.join(roles)}")


def _prompts(calls: list[Call], config: Config, context: int) -> Finding:
    lengths = [len(call.prompt_ids) for call in calls]
    cut = [call for call in calls if call.finish_reason == "length"]
    text = (
        f"median {statistics.median(lengths):.0f} tokens, longest {max(lengths)}, context {context}; "
        f"{len(cut)} of {len(calls)} replies were cut off"
    )
    if any(len(call.prompt_ids) + call.max_tokens >= context for call in calls):
        larger = ", or raise model.max_context" if config.model.max_context == context else ""
        return Finding("prompts", "warning", text, f"Shorten the prompts{larger}.")
    if 2 * len(cut) > len(calls):
        limit = statistics.mode(call.max_tokens for call in cut)
        is_ours = limit == config.sampling.max_tokens
        setting = "sampling.max_tokens" if is_ours else f"the agent's own limit of {limit} tokens"
        return Finding("prompts", "warning", text, f"Raise {setting}, or ask for shorter replies.")
    return Finding("prompts", "ok", text)


def _tool_calls(offered: list[Call], tokenizer: ChatTokenizer) -> Finding:
    read = sum(bool(call.tool_calls) for call in offered)
    text = f"{read} of {len(offered)} replies called a tool as {tokenizer.template.tool_format.name}"
    unread = [
        (call, start)
        for call in offered
        if (start := tokenizer.reply_parser(call.prompt_ids, call.tools).find_unread_call(call.reply))
    ]
    if not unread:
        return Finding("tool calls", "ok", text)
    whole = [start for call, start in unread if call.finish_reason != "length"]
    fix = (
        f"One is {whole[0][:200]!r}. If the model is meant to write that, set model.chat_template to a "
        "template that does. Otherwise, a warm start can teach it the format."
        if whole
        else "They were cut off. Raise sampling.max_tokens."
    )
    return Finding(
        "tool calls", "warning", f"{text}; {len(unread)} seem to hold a call that was not read", fix
    )


def _rewards(groups: list[Group], share: float, config: Config) -> Finding:
    rewards = [episode.reward for group in groups for episode in group if episode.reward is not None]
    if not rewards:
        return Finding("rewards", "problem", "none", "Make the scorer return a finite number.")
    text = (
        f"mean {statistics.mean(rewards):.3f}, from {min(rewards):g} to {max(rewards):g}; "
        f"{share:.0%} of {len(groups)} groups have signal"
    )
    if share:
        return Finding("rewards", "ok", text)
    advice = why_no_signal([episode for group in groups for episode in group], config.train)
    if config.warm_start:
        advice = f"The warm start has not run here, and may cure that. Without it: {advice}"
    return Finding("rewards", "warning", text, advice)


async def _learning(runtime: Runtime, calls: list[Call]) -> list[Finding]:
    """On the longest calls, whatever their rewards: they decide whether memory fits."""
    longest = sorted(calls, key=lambda call: len(call.prompt_ids) + len(call.completion_ids))[-_GROUPS:]
    if runtime.remote_teacher:
        await runtime.remote_teacher.score([longest])
    examples = [
        Example(
            call.prompt_ids,
            call.completion_ids,
            1.0,
            call.logprobs,
            call.versions,
            number,
            reward=number,
            token_values=call.token_values,
            images=call.images,
        )
        for number, call in enumerate(longest)
    ]
    batch = MiniBatch(examples, sum(len(call.completion_ids) for call in longest))
    train = runtime.config.train
    temperature = runtime.config.sampling.temperature
    objective = PolicyObjective(0, temperature, train, teacher_coef=runtime.config.teacher_coef)
    optimizer = OptimizerSettings(train.lr, train.max_grad_norm)
    stats = await runtime.workers.learn(TrainBatch([batch], optimizer, objective), False)

    limit = train.max_logprob_gap
    text = f"{stats.logprob_gap:.2g} (limit {limit:g}); {stats.logprob_gap_worst:.2g} in the worst call"
    if any(ROUTING in example.token_values for example in examples):
        unrouted = [{name: v for name, v in e.token_values.items() if name != ROUTING} for e in examples]
        examples = [dataclasses.replace(e, token_values=v) for e, v in zip(examples, unrouted, strict=True)]
        batch = dataclasses.replace(batch, examples=examples)
        rerouted = await runtime.workers.learn(TrainBatch([batch], optimizer, objective), False)
        text += f"; {rerouted.logprob_gap:.2g} without replaying the sampler's routing"
    gap = Finding("log-probability gap", "ok", text)
    if stats.logprob_gap is None or not stats.logprob_gap <= limit or stats.calls_past_gap:
        fix = (
            "Raise sampling.temperature if it is very low, or train.max_logprob_gap. Otherwise, report a bug."
        )
        gap = dataclasses.replace(gap, verdict="problem", fix=fix)
    peak = runtime.workers.counters.peak_memory_bytes / 2**30
    memory = Finding(
        "memory", "ok", f"the longest calls fit on {runtime.workers.info.device}; peak {peak:.1f} GiB"
    )
    if any(warning.startswith(OUT_OF_MEMORY) for warning in stats.warnings):
        fix = (
            "Lower train.micro_batch_tokens, or unset it."
            if train.micro_batch_tokens
            else "Passes had to be made smaller. Stop other programs on the device, or shorten the prompts."
        )
        memory = dataclasses.replace(memory, verdict="warning", fix=fix)
    if math.isfinite(stats.grad_norm):
        return [gap, *_teacher(stats.teacher_kl), memory]
    suspect = "train.loss" if is_plugged_in(train.loss) else "the model's weights"
    fix = f"Every update would be skipped. Look for a NaN or an overflow in {suspect}."
    return [gap, Finding("gradient", "problem", "not finite", fix), memory]


def _teacher(kl: float | None) -> list[Finding]:
    if kl is None:
        return []
    return [Finding("teacher", "ok", f"the student's KL to it is {kl:.3g} a token, on the longest calls")]


def _disk(folder: RunFolder, checkpoint_bytes: int, keep_whole: int) -> Finding:
    text = f"a checkpoint takes {checkpoint_bytes / 2**30:.1f} GiB"
    try:
        folder.require_space(checkpoint_bytes, keep_whole)
    except RunError as error:
        return Finding("disk", "problem", text, str(error))
    return Finding("disk", "ok", text)
