"""Ratios with 95% intervals, assuming nothing about the shape of the noise."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "same", "inconclusive"]
SAME_WITHIN = 1.01
FAR_BEYOND = 1.2
Z = 1.96
EXACT_UP_TO = 500  # samples; beyond, the normal approximation is as good, and takes no time


class Interval(NamedTuple):
    ratio: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return math.log(self.high / self.low) / 2

    def points_above(self, mark: float) -> bool:
        """Reason to look further, and no verdict: with few rounds, one stall sets an end of the interval."""
        return self.low > mark or self.ratio > mark * FAR_BEYOND

    def points_below(self, mark: float) -> bool:
        return self.high < mark or self.ratio < mark / FAR_BEYOND

    @property
    def verdict(self) -> Verdict:
        if self.low >= 1 / SAME_WITHIN and self.high <= SAME_WITHIN:
            return "same"
        if self.low > 1:
            return "faster"
        return "slower" if self.high < 1 else "inconclusive"


@cache
def _outside(count: int) -> int:
    """How many of `count` sorted samples lie beyond each end of the sign test's interval."""
    if count > EXACT_UP_TO:
        return math.floor((count - 1 - Z * math.sqrt(count)) / 2)
    tail = 0
    for rank in range(count):
        tail += math.comb(count, rank)
        if 40 * tail > 2**count:
            return rank - 1
    return -1


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """The median of the round-by-round ratios. Drift that both sides share cancels."""
    logs = sorted(math.log(max(a, 1) / max(b, 1)) for a, b in zip(numerators, denominators, strict=True))
    ratio, outside = math.exp(statistics.median(logs)), _outside(len(logs))
    if outside < 0:
        return Interval(ratio, math.ulp(0), math.inf)
    return Interval(ratio, math.exp(logs[outside]), math.exp(logs[-1 - outside]))


def median_error(samples: Sequence[float]) -> float:
    """The standard error of the logarithm of the median of six or more samples."""
    return paired_ratio(samples, [1] * len(samples)).half_width / Z


def unpaired_ratio(ratio: float, *errors: float | None) -> Interval:
    """From standard errors of logarithms. If one is unknown, so is the interval."""
    if None in errors:
        return Interval(ratio, math.ulp(0), math.inf)
    margin = math.exp(min(Z * math.hypot(*filter(None, errors)), 100))
    return Interval(ratio, ratio / margin, ratio * margin)


def geometric_mean(intervals: Sequence[Interval]) -> Interval:
    """Across independent cases, each side's uncertainty adds in quadrature."""
    ratio = math.exp(statistics.fmean(math.log(i.ratio) for i in intervals))
    below = math.hypot(*(math.log(i.ratio) - math.log(i.low) for i in intervals)) / len(intervals)
    above = math.hypot(*(math.log(i.high) - math.log(i.ratio) for i in intervals)) / len(intervals)
    return Interval(ratio, ratio * math.exp(-below), ratio * math.exp(above))
