"""Ratios of two contenders' times. Each divides times of one kind, and says which."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from slowcase.errors import UsageError, counted, unknown
from slowcase.model import stats
from slowcase.model.measurements import UNCHECKED, Entry, Kind, QuotedEntry, default_kind

KINDS: tuple[Kind, ...] = ("kernel", "end_to_end")
NAMES = {"kernel": "kernel time", "end_to_end": "end to end"}
# Another tool's file has only one kind of time.
MEASURED_BY = {"kernel": " in kernel time", "end_to_end": " end to end", "reported": ""}
LARGE_RATIO = 20  # from which no decimals are shown
NARROW_INTERVAL = 0.02  # below which a small ratio gets a third decimal
VERDICTS = {
    "faster": "faster",
    "slower": "slower",
    "same": "the same",
    "inconclusive": "not clearly different",
}
Lineup = tuple[Entry, Sequence[Entry]]  # in one case: the contender, and its rivals


def _decimals(ratio: float) -> int:
    return 2 if ratio < LARGE_RATIO else 0


@dataclass(frozen=True)
class Speedup:
    """How many times faster, with a 95% interval. `by` names the kind of time."""

    ratio: float
    low: float
    high: float
    verdict: stats.Verdict
    end_to_end: float
    left_out: int = 0  # cases in which every contender failed
    by: Kind = "kernel"
    kernel: float = math.nan
    disagreement: str = ""  # between kernel time and end-to-end time, in words
    checked: bool = True

    def __str__(self) -> str:
        digits = 3 if self.high - self.low < NARROW_INTERVAL and self.ratio < 2 else _decimals(self.ratio)
        ratio, low, high = (f"{value:.{digits}f}" for value in (self.ratio, self.low, self.high))
        interval = f"{low} to {high}" if math.isfinite(self.high) else "no interval"
        remarks = [interval + MEASURED_BY[self.by]]
        other, value = ("end_to_end", self.end_to_end) if self.by == "kernel" else ("kernel", self.kernel)
        if not math.isnan(value):
            remarks.append(f"{NAMES[other]} {value:.{_decimals(value)}f}x")
        if self.disagreement:
            remarks.append(self.disagreement)
        if self.left_out:
            remarks.append(f"{counted(self.left_out, 'failed case')} left out")
        if not self.checked:
            remarks.append(UNCHECKED)
        return f"{ratio}x ({'; '.join(remarks)})"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(f"{self}: {VERDICTS[self.verdict]}")

    def __format__(self, spec: str) -> str:
        """Return the ratio alone if there is a format, as in `f"{speedup:.2f}"`."""
        return format(self.ratio, spec) if spec else str(self)


def ratio(first: Entry, second: Entry, kind: Kind) -> stats.Interval:
    """Return the first entry's times over the second's."""
    if isinstance(first, QuotedEntry):
        medians = statistics.median(first.time_ns) / statistics.median(second.time_ns)
        return stats.unpaired_ratio(medians, first.standard_error, second.standard_error)
    return stats.paired_ratio(first.times(kind), second.times(kind))


def _over_the_fastest(lineups: Iterable[Lineup], kind: Kind) -> stats.Interval:
    intervals = []
    for ours, rivals in lineups:
        fastest = min(rivals, key=lambda rival: statistics.median(rival.times(kind)))
        intervals.append(ratio(fastest, ours, kind))
    return stats.geometric_mean(intervals)


def _disagreement(kernel: stats.Interval, whole: stats.Interval) -> str:
    verdicts = {kernel.verdict(), whole.verdict()}
    overlap = kernel.low <= whole.high and whole.low <= kernel.high
    if len(verdicts) == 1 or not verdicts & {"faster", "slower"} or overlap:
        return ""
    first, second = VERDICTS[kernel.verdict()], VERDICTS[whole.verdict()]
    return f"the two disagree: {first} in kernel time, but {second} end to end"


def _chosen(by: str | None, entries: Sequence[Entry]) -> Kind:
    if by is not None and by not in KINDS:
        raise unknown("kind of time", str(by), KINDS)
    default = default_kind(entries)
    if by is None or (by == "kernel" and all(entry.timer == "wall" and entry.held for entry in entries)):
        return default  # a CPU has one time
    if default == "reported":
        raise UsageError(f"by={by!r} needs a race: this file has one time for each contender.")
    if by == "kernel" and not all(entry.has_kernel_time for entry in entries):
        raise UsageError("This race has no kernel time without the host's in it. Use by='end_to_end'.")
    return by


def speedup(lineups: Sequence[Lineup], by: str | None, left_out: int) -> Speedup:
    """Return the geometric mean over the cases of each contender's speed-up over its fastest rival."""
    entries = [entry for ours, rivals in lineups for entry in (ours, *rivals)]
    kind = _chosen(by, entries)
    main = _over_the_fastest(lineups, kind)
    absent = stats.Interval(math.nan, math.nan, math.nan)
    whole = absent if kind == "reported" else _over_the_fastest(lineups, "end_to_end")
    has_kernel_time = all(entry.has_kernel_time for entry in entries)
    kernel = _over_the_fastest(lineups, "kernel") if has_kernel_time else absent
    return Speedup(
        *main,
        main.verdict(),
        whole.ratio,
        left_out,
        kind,
        kernel.ratio,
        _disagreement(kernel, whole) if has_kernel_time else "",
        checked=all(entry.is_checked for entry in entries),
    )
