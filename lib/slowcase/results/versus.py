"""Two programs' runs, judged as `compare` judges two files."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from html import escape
from typing import Any

import pandas as pd

from slowcase.explaining.finding import duration
from slowcase.model import stats
from slowcase.model.measurements import Case, Entry, Machine
from slowcase.model.trace import short_name
from slowcase.results import comparing
from slowcase.results.explanation import LEAST_GAP, Explanation, explain
from slowcase.results.result import Result

SIDES = "A", "B"
WALL, START_UP, AFTER, GPU, KERNELS = "wall time", "start-up", "after start-up", "GPU time", "kernel time"
MOST_PRINTED, NAME_LENGTH = 12, 40
Kernels = dict[str, dict[str, Any]]  # by name: launches, and each run's nanoseconds


def differ_in(times: Sequence[dict[str, list[int]]], row: str) -> bool:
    ratio = stats.paired_ratio(times[0][row], times[1][row])
    return ratio.points_above(LEAST_GAP) or ratio.points_below(1 / LEAST_GAP)


def _stem(name: str) -> str:
    return re.split(r"[<(]", short_name(name))[0]


def _unique(names: Sequence[str], key: Callable[[str], str]) -> dict[str, str]:
    counts = Counter(map(key, names))
    return {key(name): name for name in names if counts[key(name)] == 1}


def matched(old: Kernels, new: Kernels) -> list[tuple[str | None, str | None]]:
    """By name; then by the name without its arguments; then as the only ones left, if launched as often."""
    pairs: dict[str, str] = {}
    ours, theirs = list(old), list(new)
    for key in (str, _stem):
        others = _unique(theirs, key)
        pairs |= {name: others[mark] for mark, name in _unique(ours, key).items() if mark in others}
        taken = set(pairs.values())
        ours, theirs = (
            [name for name in ours if name not in pairs],
            [name for name in theirs if name not in taken],
        )
    if len(ours) == len(theirs) == 1 and old[ours[0]]["launches"] == new[theirs[0]]["launches"]:
        pairs[ours.pop()] = theirs.pop()
    return [*pairs.items(), *((name, None) for name in ours), *((None, name) for name in theirs)]


def _median_us(samples: Sequence[int]) -> float:
    return statistics.median(samples) / 1e3


def _as_result(rows: dict[str, dict[str, Entry]], machine: Machine) -> Result:
    return Result([Case({"part": row}, entries, "warm") for row, entries in rows.items()], machine=machine)


class Versus:
    """From what racing/versus.py measured. Ratios are of B's time over A's."""

    def __init__(self, data: dict[str, Any], threshold: float = 0.05) -> None:
        self._data, self._threshold, self.machine = data, threshold, Machine(**data["machine"])

    def _entries(self, side: int) -> dict[str, Entry]:
        if not (times := self._data["times"][side]):
            return {WALL: Entry(self._data["status"], self._data["reason"]) if side else Entry("skipped")}
        return {
            row: Entry(timer="wall", time_ns=ns, host_ns=ns, end_to_end_ns=ns) for row, ns in times.items()
        }

    def side(self, side: int) -> Result:
        """What the verdict rests on. Start-up alone is too noisy for that, and is in the wall time."""
        rows = {row: {"command": entry} for row, entry in self._entries(side).items() if row != START_UP}
        return _as_result(rows, self.machine)

    def both(self) -> Result:
        a, b = self._entries(0), self._entries(1)
        return _as_result({row: dict(zip(SIDES, (a[row], b[row]), strict=True)) for row in a}, self.machine)

    @cached_property
    def comparison(self) -> comparing.Comparison:
        return comparing.compare(self.side(0), self.side(1), self._threshold)

    @property
    def times(self) -> pd.DataFrame:
        judged, (a, b), rows = self.comparison.table.set_index("case"), self._data["times"], []
        for row in a:
            ratio = [*stats.paired_ratio(b[row], a[row]), ""]
            if row != START_UP:
                ratio = judged.loc[f"part={row}", ["ratio", "low", "high", "verdict"]].tolist()
            rows.append([row, duration(_median_us(a[row])), duration(_median_us(b[row])), *ratio])
        return pd.DataFrame(rows, columns=["", *SIDES, "ratio", "low", "high", "verdict"])

    @property
    def kernels(self) -> pd.DataFrame:
        """The time of all of a kernel's launches in one run, the largest change first."""
        rows, (old, new) = list[list[Any]](), self._data["kernels"]
        for names in matched(old, new):
            found = [
                side.get(name, {"launches": 0, "ns": [0]})
                for side, name in zip((old, new), names, strict=True)
            ]
            ratio = stats.paired_ratio(found[1]["ns"], found[0]["ns"]) if all(names) else [float("nan")] * 3
            name = " -> ".join(dict.fromkeys(short_name(name)[:NAME_LENGTH] for name in names if name))
            rows.append(
                [name, *(k["launches"] for k in found), *(_median_us(k["ns"]) for k in found), *ratio]
            )
        rows.sort(key=lambda row: -abs(row[4] - row[3]))
        return pd.DataFrame(
            rows, columns=["kernel", "A_launches", "B_launches", "A_us", "B_us", "ratio", "low", "high"]
        )

    def explain(self) -> Explanation | None:
        """Of the slower one, after start-up. None if they were not traced."""
        if not (evidence := self._data["evidence"]):
            return None
        times, row = self._data["times"], evidence["row"]
        entries = {
            name: Entry(timer="busy", time_ns=own[row], host_ns=own[AFTER], end_to_end_ns=own[AFTER])
            for name, own in zip(SIDES, times, strict=True)
        }
        deciding = row if differ_in(times, row) else AFTER
        order = sorted((0, 1), key=lambda side: -statistics.median(times[side][deciding]))
        case = Case({}, entries, "warm", peak_gbs=self.machine.peak_gbs)
        ordered = evidence | {"profiles": [evidence["profiles"][side] for side in order]}
        return explain(case, [SIDES[side] for side in order], ordered)

    @property
    def outcome(self) -> str:
        failure = f"B {self._data['reason']}\n" if self._data["reason"] else ""
        return failure + self.comparison.outcome(self._threshold)

    def _parts(self) -> list[str | pd.DataFrame | Explanation]:
        parts: list[str | pd.DataFrame | Explanation] = [
            "\n".join(f"{name}: {line}" for name, line in zip(SIDES, self._data["commands"], strict=True))
        ]
        if runs := len(self._data["times"][0].get(WALL, ())):
            parts += [
                f"Medians of {runs} runs each, on {self.machine.name}. A ratio is B's time over A's.",
                self.times,
            ]
        if explanation := self.explain():
            parts += [self.kernels.head(MOST_PRINTED), explanation]
        return [*parts, "\n".join([*self._data["notes"], self.outcome])]

    def __repr__(self) -> str:
        def text(part: Any) -> str:
            if isinstance(part, pd.DataFrame):
                return str(part.to_string(index=False, float_format="{:,.3f}".format, na_rep=""))
            return "\n".join([part.headline, *part.ranked()]) if isinstance(part, Explanation) else str(part)

        return "\n\n".join(map(text, self._parts()))

    def _repr_html_(self) -> str:
        def html(part: Any) -> str:
            if isinstance(part, pd.DataFrame):
                return str(part.to_html(index=False, float_format="{:,.3f}".format, na_rep="", border=0))
            if isinstance(part, Explanation):
                return part._repr_html_()
            return f"<p>{'<br>'.join(map(escape, part.splitlines()))}</p>"

        return "".join(map(html, self._parts()))
