"""A model that examples are run through: the policy, its reference or its critic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from etude.errors import RunError
from etude.learner.batch import OUT_OF_MEMORY, Example, TrainStats, UpdateAborted
from etude.learner.heads import Head
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.optimizer import Optimizer
from etude.learner.packing import pack_rows, pack_trees
from etude.learner.passes import LossFunction, plain_pass, tree_pass
from etude.learner.paths import TokenPath, sorted_paths
from etude.learner.prefix_store import PrefixStore
from etude.learner.process_group import ProcessGroup
from etude.learner.tree import PaddedRows, Tree
from etude.model.decoder import Decoder
from etude.model.device import is_out_of_memory
from etude.model.image_encoder import require_encoder
from etude.model.policy import Policy

_FILLER = [Example([0], [0])]
_NO_PASS, _WHOLE_PASS, _FORWARD_PASS = range(3)  # ranks take the highest kind that any of them waits with


@dataclass
class PassContext:
    """What a process's networks share."""

    limits: MicroBatchLimits = field(default_factory=MicroBatchLimits)
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    on_progress: Callable[[], None] = lambda: None


class Network:
    replays_routing = False  # only the policy's log-probabilities must equal the sampler's

    def __init__(self, policy: Policy, decoder: Decoder | None, context: PassContext) -> None:
        """With no decoder, examples take the model's own forward pass."""
        self.policy = policy
        self._decoder = decoder
        self._context = context

    def read(self, examples: list[Example], head: Head, stats: TrainStats) -> Tensor:
        """A number for each reply token, with no gradient."""
        numbers = torch.zeros(sum(len(e.completion_ids) for e in examples), device=self.policy.device)

        def record(indices: Tensor, read: Tensor) -> None:
            numbers[indices] = read[:, 0]

        with torch.no_grad():
            self.run(examples, head, record, stats)
        return numbers

    def run(self, examples: list[Example], head: Head, score: LossFunction, stats: TrainStats) -> None:
        """Accumulates the gradient of `score`. Out of memory, it starts again with smaller micro-batches."""
        paths = sorted_paths(examples)
        if self.policy.root is not None:
            self._run_sharded(paths, head, score, stats)
            return
        limits = self._context.limits
        while failed_tokens := self._try_run(paths, head, score, stats):
            self._abandon_pass()
            if limits.is_exhausted(failed_tokens, in_pieces=bool(self._decoder)):
                raise (RunError if stats.updates else UpdateAborted)(
                    f"Out of memory while learning from one call of {max(p.length for p in paths)} tokens. "
                    "Shorten the agent's prompts, lower sampling.max_tokens, or use a smaller model or more "
                    "memory."
                )
            limits.halve(failed_tokens)
            stats.warnings.append(f"{OUT_OF_MEMORY}; going on with {limits.tokens} tokens in a pass.")

    def _abandon_pass(self) -> None:
        pass

    def _try_run(self, paths: list[TokenPath], head: Head, score: LossFunction, stats: TrainStats) -> int:
        """Returns the size of the micro-batch that did not fit, or 0."""
        micro_batches, store = self._pack(paths)
        for micro_batch in micro_batches:
            try:
                self._pass(micro_batch, head, score, store)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                return micro_batch.size
            stats.tokens_computed += 0 if micro_batch.forward_only else micro_batch.size
        return 0

    def _run_sharded(
        self, paths: list[TokenPath], head: Head, score: LossFunction, stats: TrainStats
    ) -> None:
        """Every pass is a collective, so a rank with none of that kind adds one, and none can try again."""
        process_group = self._context.process_group

        def undo_averaging(indices: Tensor, read: Tensor) -> Tensor | None:
            return None if (loss := score(indices, read)) is None else loss * process_group.size

        def nothing(_: Tensor, read: Tensor) -> Tensor | None:
            return 0 * read.sum() if read.requires_grad else None

        def kind(micro_batch: Tree | PaddedRows | None) -> int:
            return _NO_PASS if not micro_batch else _FORWARD_PASS if micro_batch.forward_only else _WHOLE_PASS

        filler = next(self._pack(sorted_paths(_FILLER))[0])
        micro_batches, store = self._pack(paths)
        waiting = next(micro_batches, None)
        while (agreed := process_group.max(kind(waiting))) != _NO_PASS:
            if waiting and kind(waiting) == agreed:
                self._pass(waiting, head, undo_averaging, store)
                stats.tokens_computed += 0 if waiting.forward_only else waiting.size
                waiting = next(micro_batches, None)
            else:
                with torch.set_grad_enabled(torch.is_grad_enabled() and agreed == _WHOLE_PASS):
                    self._pass(filler, head, nothing, store)

    def _pack(self, paths: list[TokenPath]) -> tuple[Iterator[Tree | PaddedRows], PrefixStore]:
        limits = self._context.limits
        one_image = next((path.example.images[:1] for path in paths if path.example.images), ())
        encoded = require_encoder(self._decoder).encode(one_image) if one_image else {}
        looks_ahead = any(image.lookahead for image in encoded.values())
        if not self._decoder:
            return pack_rows(paths, limits.tokens, limits.logit_cost), PrefixStore()
        longest = max((path.length for path in paths), default=0)
        largest = limits.largest_piece(longest)
        store = PrefixStore(longest, min(largest, sum(len(path.new_ids) for path in paths)))
        return pack_trees(paths, limits.tokens, largest, torch.is_grad_enabled(), looks_ahead), store

    def _pass(
        self, micro_batch: Tree | PaddedRows, head: Head, score: LossFunction, store: PrefixStore
    ) -> None:
        limits = self._context.limits

        def work() -> Tensor | None:
            if isinstance(micro_batch, PaddedRows):
                return plain_pass(self.policy.model, limits, micro_batch, head, score)
            assert self._decoder
            return tree_pass(self._decoder, limits, micro_batch, head, score, self.replays_routing, store)

        with torch.set_grad_enabled(torch.is_grad_enabled() and not micro_batch.forward_only):
            loss = work() if self.policy.root is None else self.policy.root(work)
        if loss is not None:
            loss.backward()
        self._context.on_progress()


class TrainedNetwork(Network):
    def __init__(self, policy: Policy, decoder: Decoder | None, context: PassContext) -> None:
        super().__init__(policy, decoder, context)
        self.optimizer = Optimizer(policy, context.process_group, bool(decoder and decoder.uses_kernels))

    def _abandon_pass(self) -> None:
        self.optimizer.discard_gradients()
