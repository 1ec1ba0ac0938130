"""The teacher's log-probabilities of the sampled tokens, from a local model or as a server gave them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from etude.learner.batch import Example, TrainStats, UpdateAborted
from etude.learner.heads import LogprobHead
from etude.learner.network import Network
from etude.learner.objective import TeacherScores
from etude.learner.process_group import ProcessGroup
from etude.model.image_processor import ImagesUnsupported
from etude.records import MASKS, TEACHER_LOGPROBS
from etude.trie import SharedSequence, Trie, token_array


@dataclasses.dataclass(frozen=True)
class LocalTeacher:
    network: Network
    student_vocab_size: int

    def score(
        self, examples: list[Example], temperature: float, process_group: ProcessGroup, stats: TrainStats
    ) -> TeacherScores:
        """At the sampling temperature and under the sampled masks, as the student's are."""
        problem = ""
        try:
            logprobs = self._read(examples, temperature, stats)
            if logprobs.isnan().any():
                problem = "Its log-probabilities are not numbers. Check its weights, in teacher.path."
        except (UpdateAborted, ImagesUnsupported) as error:
            problem = str(error)
        if process_group.max(bool(problem)):  # or the other ranks would wait for this one
            cause = problem or "That was on another rank; check its memory."
            raise UpdateAborted(f"The teacher failed, so this step was not trained. {cause}")
        return TeacherScores(logprobs)

    def _read(self, examples: list[Example], temperature: float, stats: TrainStats) -> Tensor:
        head, size = LogprobHead(temperature), self.network.policy.vocab_size
        if size >= self.student_vocab_size:
            return self.network.read(examples, head, stats)
        # A model pads its vocabulary with ids that no text has, and the student may have more of them.
        logprobs = self.network.read(_within_vocabulary(examples, size), head, stats)
        sampled = np.fromiter(itertools.chain.from_iterable(e.completion_ids for e in examples), np.int64)
        return logprobs.masked_fill(torch.from_numpy(sampled >= size).to(logprobs.device), -math.inf)


def _within_vocabulary(examples: list[Example], size: int) -> list[Example]:
    """Puts 0 for each id from `size` on. What the prompts share is read once."""

    def known(ids: Iterable[int]) -> list[int]:
        return [token if token < size else 0 for token in ids]

    given = Trie(token_array())
    numbers = [given.add(example.prompt_ids).number for example in examples]
    prompts = Trie(given.empty, [d._replace(rest=token_array(known(d.rest))) for d in given.deltas])
    return [
        dataclasses.replace(e, prompt_ids=SharedSequence(prompts, n), completion_ids=known(e.completion_ids))
        for e, n in zip(examples, numbers, strict=True)
    ]


def served_scores(
    examples: list[Example],
    temperature: float,
    student: Network,
    process_group: ProcessGroup,
    stats: TrainStats,
) -> TeacherScores:
    """A server scores at temperature 1 with no mask, so it is compared with the student scored in that way.

    Over the temperature, that log-ratio differs from the true one by a number that is the same for every
    token that could have been sampled in that place. So the expected gradient is the same.
    """
    packed = bytearray(b"".join(example.token_values[TEACHER_LOGPROBS] for example in examples))
    logprobs = torch.from_numpy(np.frombuffer(packed, np.float32)).to(student.policy.device)
    is_masked = process_group.max(any(MASKS in example.token_values for example in examples))
    if temperature == 1 and not is_masked:
        return TeacherScores(logprobs)
    unmasked = [
        dataclasses.replace(e, token_values={name: v for name, v in e.token_values.items() if name != MASKS})
        for e in examples
    ]
    return TeacherScores(logprobs / temperature, student.read(unmasked, LogprobHead(), stats) / temperature)
