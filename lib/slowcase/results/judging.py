"""The verdict on one result of a comparison, as data and in words."""

import math
from enum import Enum, auto
from typing import NamedTuple

from slowcase.model import stats
from slowcase.model.measurements import Entry, QuotedEntry

SAME_WITHIN = 0.05  # unless the threshold is larger
NO_INTERVAL = stats.Interval(math.nan, math.nan, math.nan)


class Gate(Enum):
    """What a verdict means for a gate in CI. A regression or a loss fails it."""

    PASSES = auto()
    UNSETTLED = auto()
    REGRESSION = auto()
    LOST = auto()


class Judgement(NamedTuple):
    """A verdict, and the ratio of new time over old that it rests on."""

    gate: Gate
    verdict: str
    interval: stats.Interval = NO_INTERVAL

    @property
    def words(self) -> str:
        """The verdict as a table shows it."""
        return (
            f"{self.gate.name}: {self.verdict}" if self.gate in (Gate.REGRESSION, Gate.LOST) else self.verdict
        )


def has_result(entry: Entry) -> bool:
    """Say whether the entry has a time or a rate."""
    figures = (entry.gbs, entry.tflops, entry.value) if isinstance(entry, QuotedEntry) else ()
    return entry.status == "ok" and bool(entry.time_ns or any(figure is not None for figure in figures))


def _of_a_change(change: stats.Interval, threshold: float) -> Judgement:
    gate = Gate.REGRESSION if change.is_regression(threshold) else Gate.PASSES
    return Judgement(gate, change.inverse().verdict(margin=max(threshold, SAME_WITHIN)), change)


def _of_statuses(old: Entry, new: Entry) -> Judgement | None:
    """Return the verdict where it does not depend on the times."""
    was_faulty = old.status in ("wrong", "failed")
    if new.status in ("wrong", "failed") and not was_faulty:
        return Judgement(Gate.REGRESSION, f"now {new.status}")
    if has_result(old) and not has_result(new):
        return Judgement(Gate.LOST, "now skipped" if new.status == "skipped" else "now no time")
    if was_faulty and new.status != "ok":
        return Judgement(
            Gate.UNSETTLED,
            f"still {old.status}" if old.status == new.status else f"still not ok: {new.status}",
        )
    return None


def _of_both_times(main: Judgement, whole: Judgement) -> Judgement:
    """Join the verdicts in kernel time and end to end. The worse one decides."""
    if whole.words == main.words or whole.verdict in ("same", "inconclusive"):
        return main
    if main.gate == Gate.REGRESSION and whole.verdict == "faster":
        return main._replace(verdict="slower in kernel time, but faster end to end")
    if main.gate == Gate.REGRESSION or (main.verdict == "slower" and whole.gate != Gate.REGRESSION):
        return main
    return Judgement(whole.gate, f"{whole.verdict} end to end", main.interval)


def judged(
    old: Entry, new: Entry, main: stats.Interval | None, whole: stats.Interval | None, threshold: float
) -> Judgement:
    """Judge a result by its statuses, and by its change in its main time and end to end."""
    if by_status := _of_statuses(old, new):
        return by_status
    if main:
        return _of_both_times(_of_a_change(main, threshold), _of_a_change(whole or main, threshold))
    if whole:
        judgement = _of_a_change(whole, threshold)
        return judgement._replace(verdict=f"{judgement.verdict} end to end")
    if old.status != new.status:
        gate = Gate.UNSETTLED if isinstance(old, QuotedEntry) and old.is_zero else Gate.PASSES
        return Judgement(gate, f"{old.status} -> {new.status}")
    return Judgement(Gate.UNSETTLED, "no time") if new.status == "ok" else Judgement(Gate.PASSES, new.status)
