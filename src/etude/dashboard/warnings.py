"""Signs that a run is going wrong, as a pure function of its metrics, validations and settings."""

import math
import statistics
from dataclasses import dataclass

from etude.config.algorithm import is_plugged_in
from etude.store.files import Row

_RECENT = 5  # steps that a sign must hold over, on average
_NO_SIGNAL_SHARE = 0.9
_COLLAPSED_SHARE, _COLLAPSED_NATS = 0.2, 0.1  # entropy must be under both
_TREND_STEPS = 10


@dataclass(frozen=True)
class RunWarning:
    title: str
    text: str  # what was seen, then what to try


def find_warnings(metrics: list[Row], validations: list[Row], train: Row) -> list[RunWarning]:
    """Only current problems count, so a recovered run has none. Any metric or setting may be absent."""
    found = (
        _without_calls(metrics),
        _no_signal(metrics, train),
        _entropy_collapse(metrics, train),
        _validation_falls(metrics, validations),
    )
    return [warning for warning in found if warning]


def no_signal_share(row: Row) -> float | None:
    """The share of groups with no advantage. Format 1 stored only its complement."""
    share: float | None = row.get("no_signal_share")
    if share is None and row.get("signal_share") is not None:
        share = 1 - row["signal_share"]
    return share


def _values(rows: list[Row], name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None]


def _without_calls(metrics: list[Row]) -> RunWarning | None:
    if not (count := sum(_values(metrics[-_RECENT:], "episodes_without_calls"))):
        return None
    return RunWarning(
        "Episodes with no model call",
        f"In the last {len(metrics[-_RECENT:])} steps, the agent was scored without calling the model in "
        f"{count} episodes, so those rewards are not the model's. If its client caches replies, as DSPy does "
        "by default, turn that off.",
    )


def _no_signal(metrics: list[Row], train: Row) -> RunWarning | None:
    shares = [share for row in metrics[-_RECENT:] if (share := no_signal_share(row)) is not None]
    if len(shares) < 3 or (share := statistics.fmean(shares)) < _NO_SIGNAL_SHARE:
        return None
    cause = "Their rewards were equal."
    if train.get("drop_truncated"):
        cause = (
            "Either their rewards were equal, or replies were cut off: for that, raise the limit on their "
            "length, or turn off train.drop_truncated."
        )
    return RunWarning(
        "No signal",
        f"In the last {len(shares)} steps, {share:.0%} of groups had no advantage. {cause} If the episodes "
        "all fail, check the scorer, add easier tasks, or start a new run with more demonstrations in "
        "[warm_start]. If they all succeed, add harder tasks.",
    )


def _entropy_collapse(metrics: list[Row], train: Row) -> RunWarning | None:
    entropy = _values(metrics, "entropy")
    if len(entropy) < 2 * _RECENT or _values(metrics[-1:], "teacher_kl"):  # a student takes on its teacher's
        return None
    first, now = statistics.fmean(entropy[:_RECENT]), statistics.fmean(entropy[-_RECENT:])
    if now >= min(first * _COLLAPSED_SHARE, _COLLAPSED_NATS):
        return None
    # The ratio is 1 at a step's first update, and a custom loss does its own clipping.
    updates = train.get("updates_per_step", 1) * train.get("epochs_per_step", 1)
    clipping = " or train.clip_high" if updates > 1 and not is_plugged_in(train.get("loss", "")) else ""
    return RunWarning(
        "Entropy collapse",
        f"Entropy fell from {first:.2g} to {now:.2g} nats a token, so the model has nearly stopped trying "
        "other answers. Unless it has mastered the tasks, lower train.lr, or raise "
        f"train.entropy_coef{clipping}.",
    )


def _validation_falls(metrics: list[Row], validations: list[Row]) -> RunWarning | None:
    validations = [row for row in validations if row.get("reward_mean") is not None]
    # What a warm start lost is not the doing of the training reward.
    validations = [row for row in validations if row["step"] == 0][-1:] + [
        row for row in validations if row["step"] > 0
    ]
    if not validations:
        return None
    best, last = max(validations, key=lambda row: row["reward_mean"]), validations[-1]
    if best["reward_mean"] - last["reward_mean"] <= _noise(best, last):
        return None
    between = _values([row for row in metrics if best["step"] < row["step"] <= last["step"]], "reward_mean")
    if (window := min(_TREND_STEPS, len(between) // 2)) < 2:
        return None
    early, late = between[:window], between[-window:]
    then, now = statistics.fmean(early), statistics.fmean(late)
    if now - then <= math.sqrt((statistics.variance(early) + statistics.variance(late)) / window):
        return None
    return RunWarning(
        "Training reward rises while validation falls",
        f"Since step {best['step']}, training reward rose from {then:.3f} to {now:.3f}, but validation fell "
        f"from {best['reward_mean']:.3f} to {last['reward_mean']:.3f}. The model may be memorising tasks or "
        "exploiting the scorer. Read some high-reward episodes, and use the best checkpoint.",
    )


def _noise(best: Row, last: Row) -> float:
    """Two standard errors of a pass rate. For rewards on another scale, a twentieth of the best."""
    rate: float = (best["reward_mean"] + last["reward_mean"]) / 2
    if not 0 <= last["reward_mean"] <= best["reward_mean"] <= 1:
        return float(abs(best["reward_mean"])) / 20
    episodes = last.get("episodes_scored", 0) + last.get("episodes_failed", 0)
    return 2 * math.sqrt(rate * (1 - rate) / max(episodes, 1))
