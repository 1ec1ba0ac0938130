"""From scored groups to the learner's work."""

from etude.config import Config
from etude.learner.batch import Example, Lesson, MiniBatch, PolicyObjective
from etude.records import Call, Episode, derive_seed
from etude.sampler.protocol import Sampler, SampleRequest

_PROBE_TOKENS = 8


def trained_calls(episodes: list[Episode], roles: list[str] | None) -> list[tuple[Call, float]]:
    """Each call that counts in the loss, with its episode's advantage."""
    return [
        (call, episode.advantage)
        for episode in episodes
        if episode.advantage is not None
        for call in episode.calls
        if call.completion_ids and (roles is None or call.role in roles)
    ]


def as_example(call: Call, advantage: float) -> Example:
    return Example(call.prompt_ids, call.completion_ids, advantage, call.logprobs, call.versions)


def policy_lesson(mini_batches: list[MiniBatch], config: Config, version: int) -> Lesson:
    train = config.train
    objective = PolicyObjective(
        version, config.sampling.temperature, train.clip_low, train.clip_high, train.max_logprob_gap
    )
    return Lesson(mini_batches, train.lr, train.max_grad_norm, objective)


def split_into_mini_batches(groups: list[list[Episode]], config: Config) -> list[MiniBatch]:
    """Calls with a zero advantage have no gradient, so they are only counted."""
    batches = []
    for index in range(updates := config.train.updates_per_step):
        calls = trained_calls([e for group in groups[index::updates] for e in group], config.train.roles)
        if examples := [as_example(call, advantage) for call, advantage in calls if advantage]:
            batches.append(MiniBatch(examples, sum(len(call.completion_ids) for call, _ in calls)))
    return batches


async def make_lesson(groups: list[list[Episode]], config: Config, version: int, sampler: Sampler) -> Lesson:
    batches = split_into_mini_batches(groups, config)
    calls = [call for group in groups for episode in group for call in episode.calls]
    if calls and not any(version in example.versions for batch in batches for example in batch.examples):
        probe = await _probe(min(calls, key=lambda call: len(call.prompt_ids)), config, version, sampler)
        batches = batches or [MiniBatch([], 1)]
        batches[0].examples.append(probe)
    return policy_lesson(batches, config, version)


async def _probe(call: Call, config: Config, version: int, sampler: Sampler) -> Example:
    """A few fresh tokens, so that a step with none to train still compares the sampler and the learner."""
    tokens = min(_PROBE_TOKENS, sampler.max_context - len(call.prompt_ids))
    seed = derive_seed(config.seed, "probe", version)
    request = SampleRequest(call.prompt_ids, tokens, config.sampling.temperature, seed)
    (reply,) = [piece async for piece in sampler.sample(request)]
    return Example(call.prompt_ids, reply.ids, 0.0, reply.logprobs, reply.versions)
