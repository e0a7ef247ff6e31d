"""Regressions that a result's own time hides: more launches, new kernels, and the columns beside it."""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from slowcase.model.measurements import Entry, QuotedEntry

BEYOND_NOISE = 0.1  # for a figure that comes with no spread


class Hidden(NamedTuple):
    """What fails the gate, if anything, and what only keeps the outcome unsettled."""

    regression: str
    doubts: list[str]


def _total_us(entry: Entry) -> float:
    """Return the time of all of a kernel's launches, or 0 if the file does not count them."""
    if not isinstance(entry, QuotedEntry) or not entry.launches or not entry.time_ns:
        return 0
    return entry.launches * statistics.fmean(entry.time_ns) / 1e3


def of(old: Entry, new: Entry, threshold: float) -> Hidden:
    """Compare the launches of two entries from other tools' files, and the figures beside them."""
    if not (isinstance(old, QuotedEntry) and isinstance(new, QuotedEntry)):
        return Hidden("", [])
    regressions, doubts = [], []
    if _total_us(old) and _total_us(new) and old.launches and new.launches:
        more, longer = new.launches / old.launches, _total_us(new) / _total_us(old)
        if min(more, longer) > 1 + threshold:
            regressions.append(f"{more:.3g} times the launches")
        elif (
            longer > 1 + max(threshold, BEYOND_NOISE)
            and statistics.median(new.time_ns) / statistics.median(old.time_ns) <= 1 + threshold
        ):
            doubts.append("with a longer total, though the usual launch is no longer")
    for column in (column for column in old.beside if column in new.beside):
        ratio, is_better = new.beside[column].value / old.beside[column].value, old.beside[column].is_better
        if ratio <= 0:
            continue
        worse = {"lower": ratio, "higher": 1 / ratio, "unknown": max(ratio, 1 / ratio)}[is_better]
        if (
            worse > 1 + max(threshold, BEYOND_NOISE)
            and is_better != "unknown"
            and old.beside[column].is_decisive
        ):
            regressions.append(f"{column} is {ratio:.3g} times the old")
        elif worse > 1 + (max(threshold, BEYOND_NOISE) if is_better == "unknown" else threshold):
            doubts.append(f"with a change in {column}, which is not judged")
    return Hidden(next(iter(regressions), ""), doubts)


def by_new_kernels(
    before: Mapping[Any, Entry], after: Mapping[Any, Entry], threshold: float
) -> dict[str, Any]:
    """Return the whole program's times, if kernels that only the new file has make it a regression."""
    old_us, new_us = (sum(map(_total_us, entries.values())) for entries in (before, after))
    added_us = sum(_total_us(entry) for key, entry in after.items() if key not in before)
    if not old_us or min(added_us, new_us - old_us) <= threshold * old_us:
        return {}
    return {"old_us": old_us, "new_us": new_us, "ratio": new_us / old_us}
