"""What a model process holds once it has loaded."""

from collections.abc import Callable
from dataclasses import dataclass

from etude.learner.learner import Learner
from etude.learner.network import Network
from etude.records import ModelInfo
from etude.runtime.model_process.memory_plan import MemoryPlan
from etude.sampler.embedded.base import EmbeddedSampler


@dataclass
class Parts:
    whole: Network | None  # the weights that sample, unless the rank has only its shard. Never a collective
    learner: Learner | None
    info: ModelInfo
    plan: MemoryPlan
    sampler: EmbeddedSampler | None = None
    # With servers, the sampler is made only for a call that they cannot take.
    make_sampler: Callable[[], EmbeddedSampler] | None = None

    @property
    def network(self) -> Network:
        """The policy, to score with and to read weights from."""
        if self.whole:
            return self.whole
        assert self.learner
        return self.learner.actor

    def refresh_sampler(self) -> None:
        if self.whole and self.learner and self.learner.actor.policy.root:
            from etude.learner.sharding import refresh

            refresh(self.whole.policy.model, self.learner.actor.policy)
