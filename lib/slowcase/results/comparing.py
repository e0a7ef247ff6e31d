"""Two files of results, case by case: what got slower, allowing for chance and for drift between runs."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from slowcase.errors import UsageError, counted
from slowcase.model import stats
from slowcase.model.measurements import Entry, Machine, QuotedEntry, describe
from slowcase.results import hidden_changes
from slowcase.results.result import Result

# How far two separate runs of the same code differ, as a standard deviation. Samples within one run
# cannot show that, so it is taken from the scatter of all the cases' changes, within these bounds.
DRIFT, HOST_DRIFT, CASES_FOR_DRIFT = (0.01, 0.03), (0.08, 0.2), 10
REGRESSION = "REGRESSION: slower"
SAME_WITHIN = 0.05  # unless the threshold is larger
MAX_KERNELS = 6  # listed for one case
UNKNOWN_ERROR = 0.01  # for a figure that comes with no spread
LAUNCH_AXES = ("grid", "block")
Key = tuple[str, str]  # contender and case


@dataclass(frozen=True)
class Comparison:
    table: pd.DataFrame
    regressions: int
    changes: list[str]  # in the machine, versions and settings
    only_old: list[Key]
    only_new: list[Key]
    kernels: dict[Key, str]  # what differs in the launches
    lost: int  # results that the old file has, and the new one has not
    unsettled: list[str]

    def outcome(self, threshold: float) -> str:
        """It is "No regression" only if nothing is lost or unsettled."""
        at = f"at a threshold of {100 * threshold:g}%."
        parts = [
            f"Regressions: {self.regressions}, {at}" if self.regressions else "",
            f"Lost: {counted(self.lost, 'result')} that the old file has." if self.lost else "",
            f"Unsettled: {'; '.join(self.unsettled)}." if self.unsettled else "",
        ]
        return " ".join(filter(None, parts)) or f"No regression, {at}"


class Change(NamedTuple):
    """New time over old, as a logarithm, and its standard error within the two runs."""

    log: float
    error: float
    host_share: float = 0.0  # of the time, which drifts more than the GPU's


def _named(values: dict[str, Any], without: tuple[str, ...] = ()) -> str:
    present = {axis: v for axis, v in sorted(values.items()) if v is not None and axis not in without}
    return describe(present) if present else ""


def _entries(result: Result) -> dict[Key, Entry]:
    return {
        (name, _named(case.values)): entry for case in result.cases for name, entry in case.entries.items()
    }


def _unmatched_kernels(result: Result, others: dict[Key, Entry]) -> dict[Key, Key]:
    """Kernels with one launch shape that the other file lacks, by their keys without that shape."""
    found = defaultdict(list)
    for case in result.cases:
        for name, entry in case.entries.items():
            if isinstance(entry, QuotedEntry) and (key := (name, _named(case.values))) not in others:
                found[name, _named(case.values, LAUNCH_AXES)].append(key)
    return {bare: keys[0] for bare, keys in found.items() if len(keys) == 1}


def _matched(old: Result, new: Result) -> tuple[dict[Key, Entry], dict[Key, Entry]]:
    """A kernel whose grid or block changed is still that kernel."""
    before, after = _entries(old), _entries(new)
    only_old, only_new = _unmatched_kernels(old, after), _unmatched_kernels(new, before)
    for bare in (bare for bare in only_old if bare in only_new):
        key = bare[0], f"{only_old[bare][1]} -> {only_new[bare][1]}"
        before[key], after[key] = before.pop(only_old[bare]), after.pop(only_new[bare])
    return before, after


def _has_result(entry: Entry) -> bool:
    figures = (getattr(entry, name, None) for name in ("gbs", "tflops", "value"))
    return entry.status == "ok" and bool(entry.time_ns or any(figure is not None for figure in figures))


def _log_ratio(old: Entry, new: Entry) -> float | None:
    """New time over old. A file's rates can have more digits than its times, or be all that it has."""
    are_rates = all(getattr(entry, "is_rate", False) for entry in (old, new))
    for rate in ("tflops", "gbs", *(["value"] if are_rates else [])):
        before, after = getattr(old, rate, None), getattr(new, rate, None)
        if before and after and _rates_decide(old, new, before / after):
            return math.log(before / after)
    if old.time_ns and new.time_ns:
        return math.log(statistics.median(new.time_ns) / statistics.median(old.time_ns))
    return None


def _rates_decide(old: Entry, new: Entry, ratio: float) -> bool:
    """Where they tell the times' story, rounding aside. They do not if the declared work changed."""
    if not (old.time_ns and new.time_ns) or all(getattr(entry, "is_rounded", False) for entry in (old, new)):
        return True
    are_single = len(old.time_ns) == len(new.time_ns) == 1
    return are_single and abs(math.log(new.time_ns[0] / old.time_ns[0] / ratio)) < 0.1


def _in_main_time(old: Entry, new: Entry) -> Change | None:
    is_quoted = isinstance(old, QuotedEntry) or isinstance(new, QuotedEntry)
    if not is_quoted and (old.has_kernel_time or new.has_kernel_time) and not _are_alike(old, new):
        return None
    if (log := _log_ratio(old, new)) is None:
        return None
    errors = (UNKNOWN_ERROR if entry.standard_error is None else entry.standard_error for entry in (old, new))
    return Change(log, math.hypot(*errors))


def _are_alike(old: Entry, new: Entry) -> bool:
    """Whether both are kernel times, and either both or neither have the gaps between kernels."""
    if not (old.has_kernel_time and new.has_kernel_time):
        return False
    return (old.timer == "busy") == (new.timer == "busy") or sum(old.kernels.values()) == sum(
        new.kernels.values()
    ) == 1


def _end_to_end(old: Entry, new: Entry) -> Change | None:
    if not (old.end_to_end_ns and new.end_to_end_ns):
        return None
    before, after = (statistics.median(entry.end_to_end_ns) for entry in (old, new))
    errors = (Entry(time_ns=entry.end_to_end_ns).standard_error or UNKNOWN_ERROR for entry in (old, new))
    on_gpu = statistics.median(old.time_ns) if old.has_kernel_time else 0
    hosts_part = max(before - on_gpu, statistics.median(old.host_ns) if old.held else 0)
    return Change(math.log(after / before), math.hypot(*errors), min(1, hosts_part / before))


def _is_wall_clock(entry: Entry) -> bool:
    """A time of a GPU's program with the host's in it, which only the end-to-end gate allows for."""
    return entry.timer == "sustained" or not (entry.held or entry.has_kernel_time)


def _drift(changes: list[Change], bounds: tuple[float, float]) -> float:
    if len(changes) < CASES_FOR_DRIFT:
        return bounds[0]
    middle = statistics.median(change.log for change in changes)
    scatter = 1.4826 * statistics.median(abs(change.log - middle) for change in changes)
    return min(bounds[1], max(bounds[0], scatter))


def _intervals(changes: dict[Key, Change], drift: float, host_drift: float) -> dict[Key, stats.Interval]:
    # Bonferroni: all the intervals hold together, 19 times in 20.
    width, found = statistics.NormalDist().inv_cdf(1 - 0.025 / max(1, len(changes))), {}
    for key, change in changes.items():
        error = math.hypot(change.error, drift, host_drift * change.host_share)
        found[key] = stats.Interval(
            *(math.exp(min(change.log + side * width * error, 700)) for side in (0, -1, 1))
        )
    return found


def _launches(old: Entry, new: Entry) -> str:
    """Say how the launches differ. Empty if they are the same, or either is unknown."""
    before, after = (getattr(entry, "launches", None) for entry in (old, new))
    if before and after and before != after:
        return f"{before:,} -> {after:,}"
    if not (old.kernels and new.kernels):
        return ""
    counts = {
        name: (old.kernels.get(name, 0), new.kernels.get(name, 0)) for name in old.kernels | new.kernels
    }
    differing = sorted(
        (n for n, (a, b) in counts.items() if a != b), key=lambda n: -abs(counts[n][1] - counts[n][0])
    )
    listed = [f"{name}: {counts[name][0]} -> {counts[name][1]}" for name in differing[:MAX_KERNELS]]
    if len(differing) > MAX_KERNELS:
        listed.append(f"and {len(differing) - MAX_KERNELS} more")
    return "; ".join(listed)


def _changes(old: Result, new: Result) -> list[str]:
    before, after = facts(old), facts(new)
    if old.settings and new.settings:  # another tool's file has none, nor has format 1
        before, after = before | old.settings, after | new.settings
    return [
        f"{name}: {before.get(name, 'not given')} -> {after.get(name, 'not given')}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def facts(result: Result) -> dict[str, str]:
    """The machine and the versions, as far as the file gives them."""
    machine = result.machine or Machine("", {})
    return {name: value for name, value in {"machine": machine.name, **machine.versions}.items() if value}


def compare(old: Result, new: Result, threshold: float) -> Comparison:
    """A regression is a time that clearly grew, and by over `threshold`, or a result that turned wrong."""
    before, after = _matched(old, new)
    shared = [key for key in before if key in after]
    if not shared:
        raise UsageError("The two files have no case in common.")
    pairs = {key: (before[key], after[key]) for key in shared}
    main, whole = {}, {}
    timed = {key: pair for key, pair in pairs.items() if all(map(_has_result, pair))}
    for key, pair in timed.items():
        if not any(map(_is_wall_clock, pair)) and (change := _in_main_time(*pair)):
            main[key] = change
        if any(entry.timer != "wall" or not entry.held for entry in pair) and (change := _end_to_end(*pair)):
            whole[key] = change
    if not (main or whole) and len(timed) == len(pairs):
        raise UsageError(
            "The files give no times, and no rates of one kind. For a table with no unit, pass --unit."
        )
    drift, host_drift = _drift(list(main.values()), DRIFT), _drift(list(whole.values()), HOST_DRIFT)
    mains, wholes = _intervals(main, drift, 0), _intervals(whole, drift, host_drift)
    table = pd.DataFrame(
        [_row(key, *pairs[key], mains.get(key), wholes.get(key), threshold) for key in shared]
    )
    hidden = {key: hidden_changes.of(*pair, threshold) for key, pair in timed.items()}
    for number, key in enumerate(shared):
        if key in hidden and hidden[key].regression and not table.verdict[number].startswith("REGRESSION"):
            table.loc[number, "verdict"] = f"REGRESSION: {hidden[key].regression}"
    if growth := hidden_changes.by_new_kernels(before, after, threshold):
        table = pd.concat([table, pd.DataFrame([growth])], ignore_index=True)
    if not whole:
        table = table.drop(columns=[column for column in table if "end_to_end" in column])
    only_old, only_new = (
        [key for key in before if key not in after],
        [key for key in after if key not in before],
    )
    lost = {key for key in only_old if _has_result(before[key])}
    strays = [before[key] for key in only_old if key not in lost] + [after[key] for key in only_new]
    return Comparison(
        table,
        int(table.verdict.str.startswith("REGRESSION").sum()),
        _changes(old, new),
        only_old,
        only_new,
        kernels={key: text for key, pair in pairs.items() if (text := _launches(*pair))},
        lost=len(lost) + int(table.verdict.str.startswith("LOST").sum()),
        unsettled=_unsettled(
            table,
            strays,
            _doubtful(wholes, max(threshold, HOST_DRIFT[1])) | _doubtful(mains, threshold),
            Counter(doubt for change in hidden.values() for doubt in change.doubts),
        ),
    )


def _doubtful(intervals: dict[Key, stats.Interval], threshold: float) -> dict[Key, float]:
    """Return the upper end of each interval that includes both 1 and a regression."""
    bound = 1 + max(threshold, SAME_WITHIN)
    return {
        key: change.high
        for key, change in intervals.items()
        if change.low <= 1 and (change.high > bound or change.ratio > 1 + threshold)
    }


def _unsettled(
    table: pd.DataFrame, strays: list[Entry], doubtful: dict[Key, float], beside: Counter[str]
) -> list[str]:
    counts = Counter(verdict for verdict in table.verdict if verdict.startswith(("still ", "no time")))
    counts["in one file only"] = sum(entry.status != "skipped" for entry in strays)
    if doubtful:
        counts[f"inconclusive, at up to {max(doubtful.values()):.2f}x"] = len(doubtful)
    return [f"{count} {what}" for what, count in (counts + beside).items()]


def _median_us(samples: list[int]) -> float:
    return statistics.median(samples or [math.nan]) / 1e3


def _row(
    key: Key,
    old: Entry,
    new: Entry,
    main: stats.Interval | None,
    whole: stats.Interval | None,
    threshold: float,
) -> dict[str, Any]:
    """Where the main times are of two kinds, the end-to-end times stand in for them."""
    times = [entry.end_to_end_ns if whole and not main else entry.time_ns for entry in (old, new)]
    return {
        "contender": key[0],
        "case": key[1],
        "old_us": _median_us(times[0]),
        "new_us": _median_us(times[1]),
        **(main or whole or stats.Interval(math.nan, math.nan, math.nan))._asdict(),
        "old_end_to_end_us": _median_us(old.end_to_end_ns),
        "new_end_to_end_us": _median_us(new.end_to_end_ns),
        "end_to_end_ratio": whole.ratio if whole else math.nan,
        "verdict": _verdict(old, new, main, whole, threshold),
    }


def _verdict(
    old: Entry, new: Entry, main: stats.Interval | None, whole: stats.Interval | None, threshold: float
) -> str:
    if new.status in ("wrong", "failed") and old.status not in ("wrong", "failed"):
        return f"REGRESSION: now {new.status}"
    if _has_result(old) and not _has_result(new):
        return "LOST: now skipped" if new.status == "skipped" else "LOST: now no time"
    if old.status in ("wrong", "failed") and new.status != "ok":
        return f"still {old.status}" if old.status == new.status else f"still not ok: {new.status}"
    if whole and not main:
        return f"{_judged(whole, threshold)} end to end"
    if not main:
        if old.status != new.status:
            return f"{old.status} -> {new.status}"
        return "no time" if new.status == "ok" else new.status
    first, second = _judged(main, threshold), _judged(whole or main, threshold)
    if second in (first, "same", "inconclusive"):
        return first
    if first == REGRESSION:
        return f"{first} in kernel time, but faster end to end" if second == "faster" else first
    return first if second != REGRESSION and first == "slower" else f"{second} end to end"


def _judged(change: stats.Interval, threshold: float) -> str:
    if change.low > 1:
        return REGRESSION if change.ratio > 1 + threshold else "slower"
    if change.high < 1:
        return "faster"
    bound = 1 + max(threshold, SAME_WITHIN)
    return "same" if 1 / bound <= change.low and change.high <= bound else "inconclusive"
