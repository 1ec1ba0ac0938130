"""Decides which reward an episode gets, and which of its calls may be trained."""

import re
from dataclasses import replace

from etude.config.agent import AgentSettings
from etude.records import Call, Episode
from etude.rollout.jobs import JobResult
from etude.rollout.protocol import Score


def apply_score(score: Score, episode: Episode) -> None:
    if unknown := sorted(score.call_rewards.keys() - {call.id for call in episode.calls}):
        score = Score(
            problem=f"call_rewards names {unknown[0][:80]!r}, which is none of this episode's "
            f"{len(episode.calls)} calls. Use the id of a reply, which a scorer finds in episode.calls."
        )
    episode.outcome = "unscored" if score.reward is None else "scored"
    episode.reward, episode.scores, episode.error = score.reward, score.others, score.problem
    episode.role_rewards = score.role_rewards
    for call in episode.calls:
        call.reward = score.call_rewards.get(call.id, 0.0)


def with_posted_reward(
    result: JobResult, posted: float | None, agent: AgentSettings, is_optional: bool = False
) -> JobResult:
    """A reward posted to the gateway overrides the agent's output, which may be a number by accident."""
    if result.status != "returned":
        return result
    if posted is not None:
        return replace(result, score=Score(posted))
    if is_optional and (agent.agent_class or not result.score or result.score.reward is None):
        return replace(result, score=Score(0.0))
    if agent.agent_class:  # Agent Lightning charges the policy for this, and its agents count on that
        error = "The agent posted no reward. Post a reward event to AGL_EVENT_URL, or set agent.scorer."
        return JobResult("raised", error)
    return result


def mark_unmatched_untrainable(calls: list[Call], pattern: str | None) -> None:
    for call in calls:
        if pattern and not re.search(pattern, call.role):
            call.trainable = False


def reward_failures(group: list[Episode], failure_reward: float) -> None:
    """Gives each failed episode at most the group's worst score, so that crashing never pays."""
    scores = [
        episode.reward for episode in group if episode.outcome == "scored" and episode.reward is not None
    ]
    for episode in group:
        if episode.outcome == "failed":
            episode.reward = min([failure_reward, *scores])
