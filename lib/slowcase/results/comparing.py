"""Two files of results, case by case: what got slower, and whether that fails a gate."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from slowcase.errors import UsageError, counted
from slowcase.model import matching, stats
from slowcase.model.measurements import Entry, Machine, QuotedEntry, describe
from slowcase.results import changes, hidden_changes
from slowcase.results.judging import SAME_WITHIN, Gate, Judgement, has_result, judged
from slowcase.results.report import Block, Report, Reported, Text, terminal_table
from slowcase.results.result import Result

MAX_KERNELS = 6  # listed for one case
LONGEST_NAME = 80
LAUNCH_AXES = ("grid", "block")
Key = tuple[str, str]  # contender and case
ALL_LAUNCHES: Key = ("(all launches)", "")


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Reported):
    """What `compare` says of two results."""

    table: pd.DataFrame
    judgements: dict[Key, Judgement]
    threshold: float
    lost: int  # results that the old file has, and the new one has not
    unsettled: list[str]
    remarks: dict[str, list[str]]  # by heading

    @property
    def regressions(self) -> int:
        """How many results got worse."""
        return sum(judgement.gate == Gate.REGRESSION for judgement in self.judgements.values())

    @property
    def fails(self) -> bool:
        """Whether it fails a gate."""
        return bool(self.regressions or self.lost)

    @property
    def outcome(self) -> str:
        """Its last line, which is "No regression" only if nothing is lost or unsettled."""
        at = f"at a threshold of {100 * self.threshold:g}%."
        parts = [
            f"Regressions: {self.regressions}, {at}" if self.regressions else "",
            f"Lost: {counted(self.lost, 'result')} that the old file has." if self.lost else "",
            f"Unsettled: {'; '.join(self.unsettled)}." if self.unsettled else "",
        ]
        return " ".join(filter(None, parts)) or f"No regression, {at}"

    def report(self) -> Report:
        remarks = {heading: lines for heading, lines in self.remarks.items() if lines}
        counts = ", ".join(f"{count} {words}" for words, count in Counter(self.table.verdict).most_common())
        blocks: list[Block] = [terminal_table(self.table.round(3))]
        blocks += [Text("\n  ".join([f"{heading}:", *lines])) for heading, lines in remarks.items()]
        blocks.append(Text(f"The ratio is new time over old. {counts}.\n{self.outcome}"))
        return Report(
            blocks, {"results": self.table, "remarks": remarks, "outcome": self.outcome, "fails": self.fails}
        )


class Row(NamedTuple):
    """One result of a file."""

    key: Key
    key_in_any_shape: Key  # a kernel whose grid or block has changed is still that kernel
    entry: Entry


def key_of(contender: str, values: dict[str, Any], without: tuple[str, ...] = ()) -> Key:
    """Return what a result is known by in both files."""
    present = {
        axis: value for axis, value in sorted(values.items()) if value is not None and axis not in without
    }
    return contender, describe(present) if present else ""


def _rows(result: Result) -> list[Row]:
    rows = {}
    for case in result.cases:
        for name, entry in case.entries.items():
            key = key_of(name, case.values)
            in_any_shape = key_of(name, case.values, LAUNCH_AXES) if isinstance(entry, QuotedEntry) else key
            rows[key] = Row(key, in_any_shape, entry)
    return list(rows.values())


def _matched(old: Result, new: Result) -> tuple[dict[Key, Entry], dict[Key, Entry]]:
    """Return each file's entries, with one key for each two that match."""
    before, after = {}, {}
    keys = [lambda row: row.key, lambda row: row.key_in_any_shape]
    for ours, theirs in matching.matched(_rows(old), _rows(new), keys):
        rows = [row for row in (ours, theirs) if row]
        key = rows[0].key[0], " -> ".join(dict.fromkeys(row.key[1] for row in rows))
        if ours:
            before[key] = ours.entry
        if theirs:
            after[key] = theirs.entry
    return before, after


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
    change = {name: abs(after - before) for name, (before, after) in counts.items() if before != after}
    differing = sorted(change, key=lambda name: -change[name])
    listed = [f"{name}: {counts[name][0]} -> {counts[name][1]}" for name in differing[:MAX_KERNELS]]
    if len(differing) > MAX_KERNELS:
        listed.append(f"and {len(differing) - MAX_KERNELS} more")
    return "; ".join(listed)


def _changed_settings(old: Result, new: Result) -> list[str]:
    before, after = facts(old), facts(new)
    if old.settings and new.settings:  # not every file has them
        before, after = before | old.settings, after | new.settings
    return [
        f"{name}: {before.get(name, 'not given')} -> {after.get(name, 'not given')}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def facts(result: Result) -> dict[str, str]:
    """Return the machine and the versions, as far as the file gives them."""
    machine = result.machine or Machine("", {})
    return {name: value for name, value in {"machine": machine.name, **machine.versions}.items() if value}


def _listed(key: Key) -> str:
    contender, case = key
    return f"{contender[:LONGEST_NAME]} {case}".strip()


def _remarks(
    old: Result, new: Result, before: dict[Key, Entry], after: dict[Key, Entry]
) -> dict[str, list[str]]:
    launches = {key: _launches(before[key], after[key]) for key in before if key in after}
    return {
        "Notes": [note for note in old.notes if note in new.notes],
        "Notes on the old file": [note for note in old.notes if note not in new.notes],
        "Notes on the new file": [note for note in new.notes if note not in old.notes],
        "Changed": _changed_settings(old, new),
        "Launches that changed": [f"{_listed(key)}: {text}" for key, text in launches.items() if text],
        "Only in the old file": [_listed(key) for key in before if key not in after],
        "Only in the new file": [_listed(key) for key in after if key not in before],
    }


def _doubtful(intervals: dict[Key, stats.Interval], threshold: float) -> dict[Key, float]:
    """Return the upper end of each interval that includes both 1 and a regression."""
    bound = 1 + max(threshold, SAME_WITHIN)
    return {
        key: change.high
        for key, change in intervals.items()
        if change.low <= 1 and (change.high > bound or change.ratio > 1 + threshold)
    }


def _median_us(samples: list[int]) -> float:
    return statistics.median(samples or [math.nan]) / 1e3


def _figures(
    old: Entry, new: Entry, judgement: Judgement, has_main: bool, whole: stats.Interval | None
) -> dict[str, Any]:
    """Return a row's figures. End-to-end times stand in for main times that are of two kinds."""
    times = [entry.end_to_end_ns if whole and not has_main else entry.time_ns for entry in (old, new)]
    return {
        "old_us": _median_us(times[0]),
        "new_us": _median_us(times[1]),
        **judgement.interval._asdict(),
        "old_end_to_end_us": _median_us(old.end_to_end_ns),
        "new_end_to_end_us": _median_us(new.end_to_end_ns),
        "end_to_end_ratio": whole.ratio if whole else math.nan,
    }


def compare(old: Result, new: Result, threshold: float) -> Comparison:
    """Compare two results. A regression is a time that clearly grew by over `threshold`, or a new fault."""
    before, after = _matched(old, new)
    pairs = {key: (before[key], after[key]) for key in before if key in after}
    if not pairs:
        raise UsageError("The two files have no case in common.")
    timed = {key: pair for key, pair in pairs.items() if all(map(has_result, pair))}
    mains, wholes = changes.intervals(timed)
    if not (mains or wholes) and len(timed) == len(pairs):
        raise UsageError(
            "The files give no times, and no rates of one kind. For a table with no unit, pass --unit."
        )
    judgements, figures, doubts = {}, {}, Counter[str]()
    for key, pair in pairs.items():
        judgement = judged(*pair, mains.get(key), wholes.get(key), threshold)
        if key in timed:
            hidden = hidden_changes.of(*pair, threshold)
            doubts.update(hidden.doubts)
            if hidden.regression and judgement.gate != Gate.REGRESSION:
                judgement = Judgement(Gate.REGRESSION, hidden.regression, judgement.interval)
        judgements[key] = judgement
        figures[key] = _figures(*pair, judgement, key in mains, wholes.get(key))
    if growth := hidden_changes.by_new_kernels(before, after, threshold):
        judgements[ALL_LAUNCHES] = Judgement(Gate.REGRESSION, "new kernels")
        figures[ALL_LAUNCHES] = growth
    table = pd.DataFrame(
        {"contender": key[0], "case": key[1], **figures[key], "verdict": judgements[key].words}
        for key in figures
    )
    if not wholes:
        table = table.drop(columns=["old_end_to_end_us", "new_end_to_end_us", "end_to_end_ratio"])

    only_old = [before[key] for key in before if key not in after]
    lost = sum(map(has_result, only_old)) + sum(
        judgement.gate == Gate.LOST for judgement in judgements.values()
    )
    strays = [entry for entry in only_old if not has_result(entry)] + [
        after[key] for key in after if key not in before
    ]
    unsettled = Counter(
        judgement.verdict for judgement in judgements.values() if judgement.gate == Gate.UNSETTLED
    )
    unsettled["in one file only"] = sum(entry.status != "skipped" for entry in strays)
    if doubtful := _doubtful(wholes, max(threshold, changes.HOST_DRIFT[1])) | _doubtful(mains, threshold):
        unsettled[f"inconclusive, at up to {max(doubtful.values()):.2f}x"] = len(doubtful)
    in_words = [f"{count} {what}" for what, count in (unsettled + doubts).items()]
    return Comparison(table, judgements, threshold, lost, in_words, _remarks(old, new, before, after))
