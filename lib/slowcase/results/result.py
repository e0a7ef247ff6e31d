"""A finished race: its table, its ratios and its figure."""

import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from slowcase.casebook import protocols, recording
from slowcase.errors import UsageError, unknown
from slowcase.model import stats
from slowcase.model.measurements import Case, Entry, Machine, QuotedEntry, default_kind, describe
from slowcase.model.outcomes import Evidence
from slowcase.results import ratios
from slowcase.results.explanation import Explanation, explain
from slowcase.results.ratios import Lineup, Speedup
from slowcase.results.report import Block, Report, Reported, Table, Text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# Given a case, contenders' names, and whether to read the hardware's counters: the evidence about those.
Investigate = Callable[[Case, Sequence[str], bool], Evidence | None]
MOST_VERDICTS = 10
ABOVE_PEAK = "the rate is above the GPU's peak: the cache served it, or the work is overcounted"
ALL_WRONG = "Every contender is wrong: check that reference= computes what they do."


class Result(Reported):
    """The times of a race, or of another tool's file, with an entry for each case and contender."""

    def __init__(
        self,
        cases: Sequence[Case],
        caption: str = "",
        machine: Machine | None = None,
        investigate: Investigate | None = None,
        notes: Sequence[str] = (),
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self.cases = list(cases)
        self._caption = caption
        self.notes = list(notes)  # about the result as a whole
        self.machine = machine
        self.settings = dict(settings or {})  # torch's flags and the like
        self._investigate = investigate
        self._evidence: dict[Any, Any] = {}
        self._axes = list(cases[0].values)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each case and contender. Times are medians, and in a race NaN unless the status is ok."""
        rows = [_row(case, name, entry) for case in self.cases for name, entry in case.entries.items()]
        table = pd.DataFrame(rows)
        for axis in self._axes:
            if table[axis].hasnans:  # so that its whole numbers stay whole
                table[axis] = pd.Series([row[axis] for row in rows], dtype=object)
        return table

    def speedup(self, contender: str, over: str | Sequence[str], *, by: Any = None, **where: Any) -> Speedup:
        """Return the geometric mean over the cases that match `where`, such as `n=1024` or `n=[1024, 2048]`.

        `by` is "kernel" or "end_to_end". By default it is kernel time, unless a side cannot be held.
        Given several rivals, each case takes the fastest of them. Cases that a side skipped are left
        out; a wrong or failed side is an error. Cases that failed as a whole are left out, and counted.
        """
        rivals = _listed(over)
        self._check_names(contender, *rivals)
        if "by" in self._axes and by is not None and by not in ratios.KINDS:
            where, by = where | {"by": by}, None
        selected = self._select(where)
        cases = _survivors(selected)
        lineups = [lineup for case in cases if (lineup := _lineup(case, contender, rivals))]
        if not lineups:
            raise UsageError(f"There is no case that both {contender!r} and {over!r} ran.")
        return ratios.speedup(lineups, by, left_out=len(selected) - len(cases))

    def speedups(self, contender: str, over: str | Sequence[str], *axes: str) -> pd.DataFrame:
        """Return a row for each value of `axes`, or each case, with its `speedup`'s figures and text."""
        rivals = _listed(over)
        groups: dict[Any, list[Lineup]] = {}
        self._check_names(contender, *rivals)
        for case in _survivors(self.cases):
            if lineup := _lineup(case, contender, rivals):
                groups.setdefault(self._key(case, axes), []).append(lineup)
        speedups = [ratios.speedup(lineups, None, left_out=0) for lineups in groups.values()]
        columns = {
            name: [getattr(speedup, name) for speedup in speedups]
            for name in ("ratio", "low", "high", "end_to_end")
        }
        return pd.DataFrame(columns | {"text": list(map(str, speedups))}, self._index(groups, axes))

    def wide(self, column: str = "time_us", *axes: str) -> pd.DataFrame:
        """Return one column of `table`, with a row for each case and a column for each contender that has it.

        The rows are named by `axes`, which must tell the cases apart. By default they are all the axes.
        """
        rows: dict[Any, dict[str, Any]] = {}
        for case in self.cases:
            key = self._key(case, axes)
            if key in rows:
                raise UsageError(f"Several cases have the same {', '.join(axes)}: name more axes.")
            rows[key] = {name: _row(case, name, entry).get(column) for name, entry in case.entries.items()}
        table = pd.DataFrame(rows.values(), self._index(rows, axes)).dropna(axis=1, how="all")
        if table.empty and column not in self.table:
            raise unknown("column", column, self.table.columns)
        return table

    def speed_over(self, over: str | Sequence[str], *axes: str) -> pd.DataFrame:
        """Return a table like `wide` of each other contender's speed over the fastest of `over`."""
        rivals = _listed(over)
        times = self.wide("time_us", *axes)
        self._check_names(*rivals)
        return times.drop(columns=rivals, errors="ignore").rdiv(times.filter(rivals).min(axis=1), axis=0)

    def _key(self, case: Case, axes: Sequence[str]) -> tuple[Any, ...]:
        for axis in set(axes) - set(self._axes):
            raise unknown("axis", axis, self._axes)
        values = (case.values[axis] for axis in axes or self._axes)
        return tuple(str(value) if isinstance(value, list | dict) else value for value in values)

    def _index(self, keys: Iterable[tuple[Any, ...]], axes: Sequence[str]) -> pd.Index | None:
        if not (names := list(axes or self._axes)):
            return None
        return pd.DataFrame(list(keys), columns=names).set_index(names).index

    def as_recording(self, name: str = "") -> recording.Recording:
        """Return a recording of this one race."""
        entries = [entry for case in self.cases for entry in case.entries.values()]
        if not self.machine or default_kind(entries) == "reported":
            raise UsageError(
                "Only a race can be saved. `slowcase compare` takes another tool's file as it is."
            )
        cases = msgspec.convert([recording.case_as_json(case) for case in self.cases], list[Case])
        race = recording.StoredRace("", {}, cases, self.settings)
        saved = recording.Recording(name, recording.now(), self.machine, races=[race])
        saved.protocols = protocols.used_by(saved)
        return saved

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `sc.read` and `slowcase compare`."""
        recording.write(Path(path), self.as_recording())

    def explain(
        self, contender: str | None = None, over: str | None = None, *, counters: bool = False, **where: Any
    ) -> Explanation:
        """Say why `contender` is slower than `over`, in the matching case where the gap is clearest.

        By default they are the slowest and the fastest; a lone contender is held against its ceiling. Each is
        called a few more times, on new inputs. `counters` adds what Nsight Compute reads of the hardware.
        """
        if not self._investigate:
            raise UsageError("explain() needs a race: a file holds only its times.")
        gaps = self._gaps(contender, over, where)
        for case, names in gaps:  # a recording has evidence for only some
            key = id(case), names, counters
            if key not in self._evidence:  # asked again, it says the same
                self._evidence[key] = self._investigate(case, names, counters)
            if self._evidence[key]:
                return explain(case, names, self._evidence[key])
        return explain(*gaps[0], None)

    def markdown(self) -> str:
        """Return a comment to paste into an issue: the table, the verdicts, the cause and the machine."""
        blocks: list[Block] = [Table(self.summary())]
        for name, first, speedup in self._over_the_first():
            blocks.append(Text(f"{name} over {first}: {speedup}, {speedup.verdict}.", "Verdict"))
        with suppress(UsageError):
            blocks += self.explain().in_words("Cause")
        blocks += map(Text, self.notes)
        if self.machine:
            versions = "".join(f", {name} {version}" for name, version in self.machine.versions.items())
            blocks.append(Text(f"{self.machine.name}{versions}. {self._caption}", "Machine"))
        return Report(blocks, {}).markdown()

    def _over_the_first(self) -> list[tuple[str, str, Speedup]]:
        """Return each other contender's name, the first one's, and its speed-up over that."""
        first, *others = dict.fromkeys(name for case in self.cases for name in case.entries)
        speedups = []
        for name in others[:MOST_VERDICTS]:
            with suppress(UsageError):  # it was wrong, or shares no case, and the table says so
                speedups.append((name, first, self.speedup(name, over=first)))
        return speedups

    def _remarks(self) -> list[str]:
        has_kernel_time = any(entry.has_kernel_time for case in self.cases for entry in case.entries.values())
        speedups = self._over_the_first() if has_kernel_time else []
        remarks = [
            f"{name} over {first}: {speedup}." for name, first, speedup in speedups if speedup.disagreement
        ]
        if any(map(_are_all_wrong, self.cases)):
            remarks.append(ALL_WRONG)
        return remarks + self.notes

    def _gaps(
        self, slow: str | None, fast: str | None, where: dict[str, Any]
    ) -> list[tuple[Case, tuple[str, ...]]]:
        """List the cases and contenders to explain: the clearest gap first, or if alone, the longest time."""
        self._check_names(slow, fast)
        gaps: list[tuple[float, Case, tuple[str, ...]]] = []
        alone: list[tuple[float, Case, tuple[str, ...]]] = []
        for case in _survivors(self._select(where)):
            for name in filter(None, (slow, fast)):
                _lineup(case, name, [])  # refuses one that was wrong
            timed = [name for name, entry in case.entries.items() if entry.status == "ok"]
            for names in permutations(timed, 2):
                if slow in (None, names[0]) and fast in (None, names[1]):
                    first, second = (case.entries[name] for name in names)
                    main = ratios.ratio(first, second, default_kind([first, second]))
                    whole = ratios.ratio(first, second, "end_to_end")
                    gaps.append((main.low * whole.low, case, names))
            if len(timed) == 1 and not fast and slow in (None, *timed):
                alone.append((statistics.median(case.entries[timed[0]].time_ns), case, tuple(timed)))
        if not (gaps or alone):
            raise UsageError(
                "explain() needs a case in which a contender, and its rival if one is named, was right."
            )
        return [gap[1:] for gap in sorted(gaps or alone, key=lambda gap: -gap[0])]

    def plot(self) -> "Figure":
        """Draw the contenders that were right: their rates if the work is declared, or else times."""
        from slowcase import plots

        table = self.table
        peaks = {case.peak_gbs for case in self.cases}
        drawn = table[table.status == "ok"].reindex(columns=["tflops", "gbs", "time_us", "value"])
        column = str(drawn.count().idxmax()) if len(drawn) else "time_us"
        peak = peaks.pop() if column == "gbs" and len(peaks) == 1 else None
        return plots.race(table, self._axes, column, peak, self._caption)

    def _check_names(self, *names: str | None) -> None:
        known = dict.fromkeys(name for case in self.cases for name in case.entries)
        for name in names:
            if name is not None and name not in known:
                raise unknown("contender", name, known)

    def _select(self, where: dict[str, Any]) -> list[Case]:
        cases = self.cases
        for axis, wanted in where.items():
            if axis not in self._axes:
                raise unknown("axis", axis, self._axes)
            known = [case.values[axis] for case in self.cases]
            allowed = [
                _as_held(axis, value, known) for value in (wanted if isinstance(wanted, list) else [wanted])
            ]
            cases = [case for case in cases if case.values[axis] in allowed]
        return cases

    def summary(self) -> pd.DataFrame:
        """Return `table` without its finer columns, and without those that are empty."""
        table = self.table.drop(columns=["low_us", "high_us", "above_peak", "throttled_rounds", "kernels"])
        table = table if "diagnosis" in self._axes else table.drop(columns="diagnosis", errors="ignore")
        return table.loc[:, [not (table[column].isna() | (table[column] == "")).all() for column in table]]

    def report(self) -> Report:
        remarks = self._remarks()
        blocks: list[Block] = [
            Table(self.summary(), missing="NaN"),
            *(Text(text, leads_in=True) for text in remarks),
        ]
        return Report(blocks, {"results": self.table, "notes": remarks})


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _as_held(axis: str, value: Any, known: Sequence[Any]) -> Any:
    """Return an axis's value as the cases hold it. A lab's have been through JSON, where a dtype is text."""
    if value in known:
        return value
    with suppress(UsageError):
        if (plain := recording.through_json(value)) in known:
            return plain
    raise unknown(f"case with {axis} =", str(value), dict.fromkeys(map(str, known)))


def _survivors(cases: list[Case]) -> list[Case]:
    """Return the cases without those in which everyone failed, as after a crash, unless that leaves none."""
    return [
        case for case in cases if any(entry.status != "failed" for entry in case.entries.values())
    ] or cases


def _are_all_wrong(case: Case) -> bool:
    return len(case.entries) > 1 and all(entry.status == "wrong" for entry in case.entries.values())


def _lineup(case: Case, contender: str, rivals: Sequence[str]) -> Lineup | None:
    """Return the entries to compare, or None if a side has no time. Raises if one was wrong or failed."""
    for name in (contender, *rivals):
        if name not in case.entries:  # as in a file
            return None
        if (entry := case.entries[name]).status in ("wrong", "failed"):
            problem = f"{name!r} has no time for {describe(case.values)}: {entry.status}, {entry.reason}"
            raise UsageError(f"{problem}. {ALL_WRONG}" if _are_all_wrong(case) else problem)
    ran = [case.entries[name] for name in rivals if case.entries[name].time_ns]
    if not ran or not case.entries[contender].time_ns:
        return None
    return case.entries[contender], ran


def _row(case: Case, contender: str, entry: Entry) -> dict[str, Any]:
    nan = float("nan")

    def median_us(samples: Sequence[int]) -> float:
        return statistics.median(samples) / 1e3 if samples else nan

    rounds = len(entry.time_ns)
    time_us = median_us(entry.time_ns)
    gbs = (case.bytes or nan) / time_us / 1e3
    tflops = (case.flops or nan) / time_us / 1e6
    extra = {}
    if isinstance(entry, QuotedEntry):
        error = entry.standard_error
        _, low, high = (nan, nan, nan) if error is None else stats.unpaired_ratio(time_us, error)
        rounds *= entry.samples
        gbs, tflops = entry.gbs or gbs, entry.tflops or tflops
        extra = {} if entry.value is None else {"value": entry.value}
    else:
        _, low, high = stats.paired_ratio(entry.time_ns, [1000] * rounds) if rounds else (nan, nan, nan)
    above_peak = gbs > (case.peak_gbs or nan) or tflops > (case.peak_tflops or nan)
    advice = getattr(entry, "diagnosis", None)
    later = {}
    if entry.first_call_ns:
        later["first_call_us"] = entry.first_call_ns / 1e3
    if entry.watts:
        later |= {"power_w": entry.watts, "energy_mj": entry.watts * time_us / 1e3}
    return case.values | {
        "contender": contender,
        "status": entry.status,
        **extra,
        "time_us": time_us,
        "low_us": low,
        "high_us": high,
        "host_us": median_us(entry.host_ns),
        "end_to_end_us": median_us(entry.end_to_end_ns),
        **{column: value for column, value in later.items() if column not in case.values},
        "gbs": gbs,
        "tflops": tflops,
        "above_peak": above_peak,
        "rounds": rounds,
        "throttled_rounds": case.throttled_rounds,
        "timer": entry.timer,
        "cache": case.cache,
        "kernels": "; ".join(name if n == 1 else f"{n} x {name}" for name, n in entry.kernels.items()),
        "reason": entry.reason,
        "notes": "; ".join([*entry.remarks, ABOVE_PEAK] if above_peak else entry.remarks),
        **({"diagnosis": "\n".join(advice)} if advice else {}),
    }
