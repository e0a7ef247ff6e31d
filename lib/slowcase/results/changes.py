"""How much a result's time changed between two runs, with an interval that allows for drift between runs."""

import math
import statistics
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from slowcase.model import stats
from slowcase.model.measurements import Entry, QuotedEntry

Key = TypeVar("Key", bound=Hashable)
# How far two separate runs of the same code differ, as a standard deviation. Samples within one run
# cannot show that, so it is taken from the scatter of all the cases' changes, within these bounds.
DRIFT = (0.01, 0.03)
HOST_DRIFT = (0.08, 0.2)
CASES_FOR_DRIFT = 10
DEVIATION_OVER_MEDIAN_DEVIATION = 1.4826  # for normal noise
UNKNOWN_ERROR = 0.01  # for a figure that comes with no spread
ROUNDING = 0.1  # how far a file's rates and times may disagree, on a log scale
LARGEST_LOG = 700  # whose exponential a float holds


class Change(NamedTuple):
    """The logarithm of new time over old, and its standard error within the two runs."""

    log: float
    error: float
    host_share: float = 0.0  # of the time, which drifts more than the GPU's


def _log_ratio(old: Entry, new: Entry) -> float | None:
    """Return the logarithm of new time over old. A file may have only rates, or more digits in those."""
    are_rates = all(getattr(entry, "is_rate", False) for entry in (old, new))
    for rate in ("tflops", "gbs", *(["value"] if are_rates else [])):
        before, after = getattr(old, rate, None), getattr(new, rate, None)
        if before and after and _rates_decide(old, new, before / after):
            return math.log(before / after)
    if old.time_ns and new.time_ns:
        return math.log(statistics.median(new.time_ns) / statistics.median(old.time_ns))
    return None


def _rates_decide(old: Entry, new: Entry, ratio: float) -> bool:
    """Say whether the rates agree with the times. They do not if the declared work changed."""
    if not (old.time_ns and new.time_ns) or all(getattr(entry, "is_rounded", False) for entry in (old, new)):
        return True
    are_single = len(old.time_ns) == len(new.time_ns) == 1
    return are_single and abs(math.log(new.time_ns[0] / old.time_ns[0] / ratio)) < ROUNDING


def _in_main_time(old: Entry, new: Entry) -> Change | None:
    is_quoted = isinstance(old, QuotedEntry) or isinstance(new, QuotedEntry)
    if not is_quoted and (old.has_kernel_time or new.has_kernel_time) and not _are_alike(old, new):
        return None
    if (log := _log_ratio(old, new)) is None:
        return None
    errors = (UNKNOWN_ERROR if entry.standard_error is None else entry.standard_error for entry in (old, new))
    return Change(log, math.hypot(*errors))


def _are_alike(old: Entry, new: Entry) -> bool:
    """Say whether both are kernel times, and either both or neither have the gaps between kernels."""
    if not (old.has_kernel_time and new.has_kernel_time):
        return False
    have_no_gaps = sum(old.kernels.values()) == sum(new.kernels.values()) == 1
    return have_no_gaps or (old.timer == "busy") == (new.timer == "busy")


def _end_to_end(old: Entry, new: Entry) -> Change | None:
    if not (old.end_to_end_ns and new.end_to_end_ns):
        return None
    before, after = (statistics.median(entry.end_to_end_ns) for entry in (old, new))
    errors = (Entry(time_ns=entry.end_to_end_ns).standard_error or UNKNOWN_ERROR for entry in (old, new))
    on_gpu = statistics.median(old.time_ns) if old.has_kernel_time else 0
    hosts_part = max(before - on_gpu, statistics.median(old.host_ns) if old.held else 0)
    return Change(math.log(after / before), math.hypot(*errors), min(1, hosts_part / before))


def _is_wall_clock(entry: Entry) -> bool:
    """Say whether a GPU program's time has the host's in it, which only the end-to-end gate allows for."""
    return entry.timer == "sustained" or not (entry.held or entry.has_kernel_time)


def _drift(changes: list[Change], bounds: tuple[float, float]) -> float:
    if len(changes) < CASES_FOR_DRIFT:
        return bounds[0]
    middle = statistics.median(change.log for change in changes)
    scatter = DEVIATION_OVER_MEDIAN_DEVIATION * statistics.median(
        abs(change.log - middle) for change in changes
    )
    return min(bounds[1], max(bounds[0], scatter))


def _intervals(changes: dict[Key, Change], drift: float, host_drift: float) -> dict[Key, stats.Interval]:
    # Bonferroni: all the intervals hold together, 19 times in 20.
    width = statistics.NormalDist().inv_cdf(1 - 0.025 / max(1, len(changes)))
    by_key = {}
    for key, change in changes.items():
        error = math.hypot(change.error, drift, host_drift * change.host_share)
        by_key[key] = stats.Interval(
            *(math.exp(min(change.log + side * width * error, LARGEST_LOG)) for side in (0, -1, 1))
        )
    return by_key


def intervals(
    pairs: Mapping[Key, tuple[Entry, Entry]],
) -> tuple[dict[Key, stats.Interval], dict[Key, stats.Interval]]:
    """Return new time over old for pairs of entries: in their main times, and end to end."""
    main, whole = {}, {}
    for key, pair in pairs.items():
        if not any(map(_is_wall_clock, pair)) and (change := _in_main_time(*pair)):
            main[key] = change
        if any(entry.timer != "wall" or not entry.held for entry in pair) and (change := _end_to_end(*pair)):
            whole[key] = change
    drift = _drift(list(main.values()), DRIFT)
    host_drift = _drift(list(whole.values()), HOST_DRIFT)
    return _intervals(main, drift, 0), _intervals(whole, drift, host_drift)
