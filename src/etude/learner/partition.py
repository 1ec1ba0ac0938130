"""Partitions a batch among data-parallel ranks, and merges their statistics. No tensors."""

import dataclasses
from collections import Counter

from etude.learner.batch import Example, MiniBatch, TrainBatch, TrainStats
from etude.learner.paths import sorted_paths


def partition_batch(batch: TrainBatch, ranks: int) -> list[TrainBatch]:
    if ranks == 1:
        return [batch]
    partitioned = [
        (partition_examples(mini_batch.examples, ranks), mini_batch.loss_tokens)
        for mini_batch in batch.mini_batches
    ]
    return [
        dataclasses.replace(batch, mini_batches=[MiniBatch(parts[rank], size) for parts, size in partitioned])
        for rank in range(ranks)
    ]


def partition_examples(examples: list[Example], ranks: int) -> list[list[Example]]:
    """Equal runs of the prefix tree's tokens, cut between episodes, since some losses need one whole."""
    costs: Counter[int] = Counter()
    for path in sorted_paths(examples):
        costs[path.example.episode] += len(path.new_ids) + 1
    total, passed = costs.total(), 0
    rank_of = {}
    for episode, cost in costs.items():
        rank_of[episode] = min(ranks - 1, int((passed + cost / 2) * ranks / total))
        passed += cost
    parts: list[list[Example]] = [[] for _ in range(ranks)]
    for example in examples:
        parts[rank_of[example.episode]].append(example)
    return parts


def merge_stats(all_stats: list[TrainStats]) -> TrainStats:
    merged, *others = all_stats
    for other in others:
        for name in ("loss", "clip_fraction", "kl", "teacher_kl", "value_loss", "tokens_computed"):
            if (value := getattr(other, name)) is not None:
                setattr(merged, name, getattr(merged, name) + value)
        merged.advantages |= other.advantages
        merged.teacher_log_ratios |= other.teacher_log_ratios
    return merged
