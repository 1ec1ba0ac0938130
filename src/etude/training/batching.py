"""From groups with advantages to the learner's batch: mini-batches, loss weights and learning rate."""

import math
import statistics

from etude.config import Config
from etude.config.algorithm import Aggregation, is_plugged_in
from etude.config.train import Schedule
from etude.learner.batch import Example, MiniBatch, OptimizerSettings, PolicyObjective, TrainBatch, TrainStats
from etude.records import Call, Episode, Group, derive_seed
from etude.sampler.protocol import Sampler, SampleRequest
from etude.training.returns import turns_of

_PROBE_TOKENS = 8


def calls_in_loss(episode: Episode) -> list[Call]:
    """Those that count in the loss."""
    return [call for call in episode.calls if call.advantage is not None]


async def make_train_batch(
    groups: list[Group], config: Config, step: int, steps: int, sampler: Sampler
) -> TrainBatch:
    train = config.train
    batches = split_into_mini_batches(groups, config)
    calls = [call for group in groups for episode in group for call in episode.calls if call.prompt_ids]
    probe = None
    if calls and not any(step - 1 in example.versions for batch in batches for example in batch.examples):
        probe = await _probe(min(calls, key=lambda call: len(call.prompt_ids)), config, step - 1, sampler)
    lr = train.lr * lr_multiplier(train.lr_schedule, train.warmup_steps, step, steps)
    objective = PolicyObjective(step - 1, config.sampling.temperature, train, probe, config.teacher_coef)
    return TrainBatch(batches, OptimizerSettings(lr, train.max_grad_norm, train.weight_decay), objective)


def split_into_mini_batches(groups: list[Group], config: Config) -> list[MiniBatch]:
    """Episodes are numbered through the groups. A call that has no gradient is only counted."""
    train = config.train
    partitions: list[dict[int, Episode]] = [{} for _ in range(train.updates_per_step)]
    members = ((index, episode) for index, group in enumerate(groups) for episode in group)
    for number, (index, episode) in enumerate(members):
        if calls_in_loss(episode):
            partitions[index % len(partitions)][number] = episode

    has_other_terms = bool(train.kl_coef or train.entropy_coef or config.teacher)
    needs_all = has_other_terms or train.has_critic or is_plugged_in(train.loss)
    batches = []
    for episodes in filter(None, partitions):
        lengths = [sum(len(call.completion_ids) for call in calls_in_loss(e)) for e in episodes.values()]
        weights = token_weights(
            lengths, train.aggregation, train.episode_tokens or config.sampling.max_tokens
        )
        examples = []
        for (number, episode), weight in zip(episodes.items(), weights, strict=True):
            whole = _examples(episode, number, weight, train.discount)
            is_needed = needs_all or (train.loss == "gspo" and any(example.advantage for example in whole))
            examples += [example for example in whole if is_needed or example.advantage]
        if examples:
            batches.append(MiniBatch(examples, sum(lengths)))
    return batches


def note_critic_advantages(groups: list[Group], stats: TrainStats) -> None:
    for number, episode in enumerate(episode for group in groups for episode in group):
        advantages = stats.advantages.get(number, [])
        for call, advantage in zip(calls_in_loss(episode), advantages, strict=True):
            call.advantage = advantage
        episode.advantage = statistics.fmean(advantages) if advantages else None


def note_teacher_log_ratios(groups: list[Group], stats: TrainStats) -> None:
    for number, episode in enumerate(episode for group in groups for episode in group):
        for call, ratios in zip(
            calls_in_loss(episode), stats.teacher_log_ratios.get(number, []), strict=True
        ):
            call.teacher_log_ratios = ratios


def _examples(episode: Episode, number: int, weight: float, discount: float) -> list[Example]:
    """For a critic, a call's advantage is still its return, and its reward is what the next one's lacks.

    No single call follows or precedes a turn of several, so there the reward is the whole return.
    """
    examples = []
    later: tuple[int, float] | None = None
    for position, turn in reversed(list(enumerate(turns_of(episode)))):
        if len(turn) > 1:
            later = None
        for call in reversed(turn):
            if (value := call.advantage) is None:
                continue
            factor = discount ** (later[0] - position) if later else 0.0
            reward = value - (factor * later[1] if later else 0.0)
            tokens, sampled = (call.prompt_ids, call.completion_ids), (call.logprobs, call.versions)
            examples.append(
                Example(
                    *tokens, value, *sampled, number, weight, reward, factor, call.token_values, call.images
                )
            )
            later = (position, value) if len(turn) == 1 else None
    return examples[::-1]


async def _probe(call: Call, config: Config, version: int, sampler: Sampler) -> Example:
    """A few fresh tokens, so that a step with none to train still compares the sampler and the learner."""
    tokens = min(_PROBE_TOKENS, sampler.max_context - len(call.prompt_ids))
    seed = derive_seed(config.seed, "probe", version)
    request = SampleRequest(call.prompt_ids, tokens, config.sampling.temperature, seed, images=call.images)
    (reply,) = [piece async for piece in sampler.sample(request)]
    return Example(
        call.prompt_ids,
        reply.ids,
        0.0,
        reply.logprobs,
        reply.versions,
        token_values=reply.token_values,
        images=call.images,
    )


def token_weights(lengths: list[int], mode: Aggregation, horizon: int) -> list[float]:
    """Loss aggregation. For each sequence, the weight of its tokens, where a token mean gives each 1."""
    mean_length = sum(lengths) / len(lengths)
    if mode == "seq-mean-token-mean":
        return [mean_length / length for length in lengths]
    weight = {
        "token-mean": 1.0,
        "token-sum": float(sum(lengths)),
        "seq-mean-token-sum": mean_length,
        "seq-mean-token-sum-norm": mean_length / horizon,
    }
    return [weight[mode]] * len(lengths)


def lr_multiplier(schedule: Schedule, warmup_steps: int, step: int, steps: int) -> float:
    """For a step counted from 1. It is never zero, which would waste that step's episodes."""
    if step <= warmup_steps:
        return step / warmup_steps
    if schedule == "constant":
        return 1.0
    done = (step - 1 - warmup_steps) / (steps - warmup_steps)
    return 1 - done if schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
