"""From a group's outcomes to each episode's reward and advantage."""

import statistics

from etude.records import Episode


def reward_failures(group: list[Episode], failure_reward: float) -> None:
    """A failure earns no more than the group's worst score, so that crashing never pays."""
    scores = [
        episode.reward for episode in group if episode.outcome == "scored" and episode.reward is not None
    ]
    for episode in group:
        if episode.outcome == "failed":
            episode.reward = min([failure_reward, *scores])


def grpo_advantages(rewards: list[float]) -> list[float]:
    """Standard scores within a group. Equal rewards get exactly zero, whatever their rounding."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6) for reward in rewards]


def assign_advantages(group: list[Episode]) -> None:
    """Each episode counts once however many calls it made. Unscored ones are left out."""
    rewarded = [(episode, episode.reward) for episode in group if episode.reward is not None]
    for (episode, _), advantage in zip(rewarded, grpo_advantages([r for _, r in rewarded]), strict=True):
        episode.advantage = advantage
