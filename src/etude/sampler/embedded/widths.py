"""Chooses how many rows each sequence has in a decoding pass, from what they gain and cost. No tensors."""

import math
from typing import NamedTuple

NO_DRAFTS = (1,)
# For each value of `sampling.speculate`.
WIDTHS: dict[bool | str, tuple[int, ...]] = {False: NO_DRAFTS, True: (2, 4, 8), "auto": (1, 2, 4, 8)}

# A step waits for its slowest reply, which gains less than the mean. So drafts must win by this much.
_MARGIN = 1.15
_GUESSES_REMEMBERED = 100
_FRESH_FOR = 256  # later timings; contexts grow, and other programs come and go
_LONGEST_WITHOUT_MEASUREMENT = 32


class _Timing(NamedTuple):
    latest_s: float
    earlier_s: float | None
    taken_at: int


class WidthChooser:
    def __init__(self, widths: tuple[int, ...]) -> None:
        self.acceptance = 0.0  # of a draft whose context is right
        self._widths = widths
        self._timings: dict[tuple[int, int], _Timing] = {}
        self._times_timed = 0
        self._times_without_drafts = 0

    def choose(self, batch_size: int, widest: int) -> int:
        """A width with no timing is tried if it would win at the cost of the one below."""
        rates, cost = {}, 0.0
        for width in (width for width in self._candidates(batch_size) if width <= widest):
            measured = self.cost(batch_size, width)
            if not (cost := measured or cost):
                return width
            rates[width] = self._gain(width) / cost
            if not measured and rates[width] == max(rates.values()):
                return width
        return max(rates, key=rates.__getitem__)

    def needs_measurement(self, width: int) -> bool:
        """Without drafts, their acceptance is found by guessing tokens already sampled, ever more rarely."""
        times = self._times_without_drafts = self._times_without_drafts + 1 if width == 1 else 0
        return times > 0 and (times.bit_count() == 1 or times % _LONGEST_WITHOUT_MEASUREMENT == 0)

    def note_guesses(self, right: int, guesses: int) -> None:
        if guesses:
            weight = -math.expm1(-guesses / _GUESSES_REMEMBERED)
            self.acceptance += weight * (right / guesses - self.acceptance)

    def note_cost(self, batch_size: int, width: int, pass_s: float) -> None:
        self._times_timed += 1
        before = self._timings.get((batch_size, width))
        earlier_s = before.latest_s if before else None
        self._timings[batch_size, width] = _Timing(pass_s, earlier_s, self._times_timed)

    def cost(self, batch_size: int, width: int) -> float | None:
        """The lower of two timings, since the first includes capturing a graph."""
        timing = self._timings.get((batch_size, width))
        if not (timing and timing.earlier_s) or timing.taken_at < self._times_timed - _FRESH_FOR:
            return None
        return min(timing.latest_s, timing.earlier_s)

    def _candidates(self, batch_size: int) -> tuple[int, ...]:
        """A smaller batch has more time to spare, so a width too narrow for a larger one is not tried."""
        widths = self._widths
        for larger in sorted({size for size, _ in self._timings if size > batch_size}, reverse=True):
            rates = {
                width: self._gain(width) / cost for width in widths if (cost := self.cost(larger, width))
            }
            if widths[0] in rates:
                widths = widths[widths.index(max(rates, key=rates.__getitem__)) :]
        return widths

    def _gain(self, width: int) -> float:
        return sum(self.acceptance**row for row in range(width)) if width > 1 else _MARGIN
