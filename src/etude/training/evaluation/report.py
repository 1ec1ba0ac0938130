"""What `etude eval` reports of a round: labelled figures, what was left out, and breakdowns."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from etude.training.evaluation.estimates import (
    Comparison,
    Estimate,
    compare,
    estimate_mean,
    estimate_proportion,
)
from etude.training.evaluation.rounds import ByTask, Round, task_index


@dataclass(frozen=True)
class Figure:
    name: str  # accuracy, mean reward, pass@k or majority vote
    estimate: Estimate
    comparison: Comparison | None


@dataclass(frozen=True)
class RoundReport:
    temperature: float
    samples: int
    figures: list[Figure]
    episodes: int
    failed: dict[str, int]  # by cause, commonest first
    unscored: dict[str, int]
    tasks_left_out: list[int]  # those with only unscored episodes, counted from 1
    by: dict[str, dict[str, Estimate]]  # the first figure, for each value of a name


def report_rounds(
    rounds: Sequence[Round], baselines: Sequence[Round] = (), pass_reward: float = 1.0, by: Sequence[str] = ()
) -> list[RoundReport]:
    """Only the first round is split. One graded reward anywhere shows that 0 and 1 are no verdicts."""
    right_or_wrong = all(each.is_right_or_wrong() for each in (*rounds, *baselines))
    return [
        _report(results, baseline, right_or_wrong, pass_reward, () if number else by)
        for number, (results, baseline) in enumerate(itertools.zip_longest(rounds, baselines))
    ]


def _report(
    results: Round, baseline: Round | None, right_or_wrong: bool, pass_reward: float, by: Sequence[str]
) -> RoundReport:
    def share(values: ByTask, source: Round) -> Estimate:
        counted = source.counted()
        return estimate_proportion(list(values.values()), sum(len(counted[index]) for index in values))

    def mean(source: Round) -> Estimate:
        values = source.means()
        return share(values, source) if right_or_wrong else estimate_mean(list(values.values()))

    comparison = _compare(results.means(), baseline.means() if baseline else {})
    figures = [Figure("accuracy" if right_or_wrong else "mean reward", mean(results), comparison)]
    for k in _sizes(results, skip_one=right_or_wrong and 0 < pass_reward <= 1):
        if values := results.pass_rates(k, pass_reward):
            comparison = _compare(values, baseline.pass_rates(k, pass_reward) if baseline else {})
            figures.append(Figure(f"pass@{k}", share(values, results), comparison))
    left_out = set(map(task_index, results.episodes)) - results.counted().keys()
    return RoundReport(
        results.temperature,
        results.samples,
        figures,
        episodes=len(results.episodes),
        failed=_causes(results, "failed"),
        unscored=_causes(results, "unscored"),
        tasks_left_out=sorted(index + 1 for index in left_out),
        by={
            name: {label: mean(part) for label, part in results.split(name).items() if part.counted()}
            for name in by
        },
    )


def _sizes(results: Round, skip_one: bool) -> list[int]:
    """Powers of two, and all the samples. Greedy repeats are no fresh tries, and pass@1 may be accuracy."""
    most = results.samples if results.temperature else 1
    return [k for k in sorted({most, *(2**n for n in range(most.bit_length()))}) if k > 1 or not skip_one]


def _compare(values: ByTask, baseline: ByTask) -> Comparison | None:
    shared = sorted(values.keys() & baseline.keys())
    return compare([values[i] for i in shared], [baseline[i] for i in shared]) if shared else None


def _causes(results: Round, outcome: str) -> dict[str, int]:
    errors = (episode.error or "" for episode in results.episodes if episode.outcome == outcome)
    return dict(Counter(error.partition("\n")[0] for error in errors).most_common())
