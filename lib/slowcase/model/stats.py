"""Ratios with 95% intervals, assuming nothing about the shape of the noise."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "same", "inconclusive"]
NEGLIGIBLE = 0.01  # a difference that counts as none, however certain it is
FAR_BEYOND = 1.2
Z = 1.96
EXACT_UP_TO = 500  # samples; beyond, the normal approximation is as good, and takes no time


class Interval(NamedTuple):
    """A ratio, and the ends of its 95% interval."""

    ratio: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        """Half of its width, on a log scale."""
        return math.log(self.high / self.low) / 2

    def points_above(self, mark: float) -> bool:
        """Say whether to look further. With few rounds, one stall can set an end of the interval."""
        return self.low > mark or self.ratio > mark * FAR_BEYOND

    def points_below(self, mark: float) -> bool:
        """Say the same as `points_above`, of the other direction."""
        return self.high < mark or self.ratio < mark / FAR_BEYOND

    def _is_within(self, margin: float) -> bool:
        return 1 / (1 + margin) <= self.low and self.high <= 1 + margin

    def verdict(self, margin: float = NEGLIGIBLE) -> Verdict:
        """Judge a speed-up. One that may be none is "same" within `margin`, and else "inconclusive"."""
        if self._is_within(NEGLIGIBLE):
            return "same"
        if self.low > 1:
            return "faster"
        if self.high < 1:
            return "slower"
        return "same" if self._is_within(margin) else "inconclusive"

    def inverse(self) -> "Interval":
        """Return the speed-up for a ratio of new time to old, or the other way round."""
        return Interval(*(1 / value if value else math.inf for value in (self.ratio, self.high, self.low)))

    def is_regression(self, threshold: float) -> bool:
        """Say whether a ratio of new time to old is clearly slower, and by more than `threshold`."""
        return self.inverse().verdict() == "slower" and self.ratio > 1 + threshold


@cache
def _outside(count: int) -> int:
    """Return how many of `count` sorted samples lie beyond each end of the sign test's interval."""
    if count > EXACT_UP_TO:
        return math.floor((count - 1 - Z * math.sqrt(count)) / 2)
    tail = 0
    for rank in range(count):
        tail += math.comb(count, rank)
        if 40 * tail > 2**count:  # over 2.5% on this side
            return rank - 1
    return -1


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """Return the median of the round-by-round ratios. Drift that both sides share cancels."""
    logs = sorted(math.log(max(a, 1) / max(b, 1)) for a, b in zip(numerators, denominators, strict=True))
    ratio = math.exp(statistics.median(logs))
    outside = _outside(len(logs))
    if outside < 0:
        return Interval(ratio, math.ulp(0), math.inf)
    return Interval(ratio, math.exp(logs[outside]), math.exp(logs[-1 - outside]))


def ratio_of_totals(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """Return the ratio of the sums, which counts work that only some rounds do.

    Its interval is that of the round-by-round ratios, widened if need be to hold it.
    """
    ratio = sum(numerators) / sum(denominators)
    _, low, high = paired_ratio(numerators, denominators)
    return Interval(ratio, min(low, ratio), max(high, ratio))


def median_error(samples: Sequence[float]) -> float:
    """Return the standard error of the logarithm of the median of six or more samples."""
    return paired_ratio(samples, [1] * len(samples)).half_width / Z


def unpaired_ratio(ratio: float, *errors: float | None) -> Interval:
    """Return a ratio's interval from the standard errors of logarithms. If one is unknown, so is it."""
    if None in errors:
        return Interval(ratio, math.ulp(0), math.inf)
    margin = math.exp(min(Z * math.hypot(*filter(None, errors)), 100))
    return Interval(ratio, ratio / margin, ratio * margin)


def geometric_mean(intervals: Sequence[Interval]) -> Interval:
    """Return the mean over independent cases. The uncertainty on each side adds in quadrature."""
    ratio = math.exp(statistics.fmean(math.log(i.ratio) for i in intervals))
    below = math.hypot(*(math.log(i.ratio) - math.log(i.low) for i in intervals)) / len(intervals)
    above = math.hypot(*(math.log(i.high) - math.log(i.ratio) for i in intervals)) / len(intervals)
    return Interval(ratio, ratio * math.exp(-below), ratio * math.exp(above))
