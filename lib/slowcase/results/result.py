"""A finished race: its table, its ratios and its figure."""

import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from html import escape
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from slowcase.casebook import recording
from slowcase.errors import UsageError, unknown
from slowcase.files import write_atomically
from slowcase.model import stats
from slowcase.model.measurements import Case, Entry, Machine, QuotedEntry, default_kind, describe
from slowcase.results import markdown, ratios
from slowcase.results.explanation import Explanation, explain
from slowcase.results.ratios import Lineup, Speedup

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Investigate = Callable[[dict[str, Any], Sequence[str], bool], dict[str, Any] | None]  # case, names, counters
ABOVE_PEAK = "the rate is above the GPU's peak: the cache served it, or the work is overcounted"
ALL_WRONG = "Every contender is wrong: check that reference= computes what they do."


class Result:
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
        """The geometric mean over the cases that match `where`, such as `n=1024` or `n=[1024, 2048]`.

        `by` is "kernel" or "end_to_end". By default it is kernel time, unless a side cannot be held.
        Given several rivals, each case takes the fastest of them. Cases that a side skipped are left
        out; a wrong or failed side is an error. Cases that failed as a whole are left out, and counted.
        """
        rivals = [over] if isinstance(over, str) else list(over)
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
        """`speedup` for each value of `axes`, or for each case: its ratio, low, high, end_to_end and text."""
        rivals, groups = [over] if isinstance(over, str) else list(over), dict[Any, list[Lineup]]()
        self._check_names(contender, *rivals)
        for case in _survivors(self.cases):
            if lineup := _lineup(case, contender, rivals):
                groups.setdefault(self._key(case, axes), []).append(lineup)
        found = [ratios.speedup(lineups, None, left_out=0) for lineups in groups.values()]
        columns = {
            name: [getattr(one, name) for one in found] for name in ("ratio", "low", "high", "end_to_end")
        }
        return pd.DataFrame(columns | {"text": list(map(str, found))}, self._index(groups, axes))

    def wide(self, column: str = "time_us", *axes: str) -> pd.DataFrame:
        """One column of `table`, with a row for each case and a column for each contender that has values.

        The rows are named by `axes`, which must tell the cases apart. By default they are all the axes.
        """
        rows: dict[Any, dict[str, Any]] = {}
        for case in self.cases:
            if (key := self._key(case, axes)) in rows:
                raise UsageError(f"Several cases have the same {', '.join(axes)}: name more axes.")
            rows[key] = {name: _row(case, name, entry).get(column) for name, entry in case.entries.items()}
        table = pd.DataFrame(rows.values(), self._index(rows, axes)).dropna(axis=1, how="all")
        if table.empty and column not in self.table:
            raise unknown("column", column, self.table.columns)
        return table

    def speed_over(self, over: str | Sequence[str], *axes: str) -> pd.DataFrame:
        """Like `wide`, each other contender's speed over the fastest of `over`: a ratio of median times."""
        rivals, times = [over] if isinstance(over, str) else list(over), self.wide("time_us", *axes)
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `sc.read` and `slowcase compare`. It is a recording of this one race."""
        entries = [entry for case in self.cases for entry in case.entries.values()]
        if not self.machine or default_kind(entries) == "reported":
            raise UsageError(
                "Only a race can be saved. `slowcase compare` takes another tool's file as it is."
            )
        cases = [recording.case_as_json(case) for case in self.cases]
        race = {"name": "", "arguments": {}, "settings": self.settings, "cases": cases}
        text = recording.Recording("", recording.now(), asdict(self.machine), races=[race]).to_text()
        try:
            recording.parse(text.encode())
            write_atomically(Path(path), text)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot save {path}: {getattr(error, 'strerror', error)}.") from None

    def explain(
        self, contender: str | None = None, over: str | None = None, *, counters: bool = False, **where: Any
    ) -> Explanation:
        """Why `contender` is slower than `over`, in the matching case where the gap is clearest.

        By default they are the slowest and the fastest; a lone contender is held against its ceiling. Each is
        called a few more times, on new inputs. `counters` adds what Nsight Compute reads of the hardware.
        """
        if not self._investigate:
            raise UsageError("explain() needs a race: a file holds only its times.")
        gaps = self._gaps(contender, over, where)
        for case, names in gaps:  # a recording has evidence for only some
            if (key := (id(case), names, counters)) not in self._evidence:  # asked again, it says the same
                self._evidence[key] = self._investigate(case.values, names, counters)
            if self._evidence[key]:
                return explain(case, names, self._evidence[key])
        return explain(*gaps[0], None)

    def markdown(self) -> str:
        """A comment to paste into an issue: the table, the verdicts, the cause and the machine."""
        verdicts = [
            (name, first, f"{found}, {found.verdict}") for name, first, found in self._over_the_first()
        ]
        cause = None
        with suppress(UsageError):
            cause = self.explain()
        return markdown.comment(self.summary(), verdicts, cause, self.notes, self.machine, self._caption)

    def _over_the_first(self) -> list[tuple[str, str, Speedup]]:
        first, *others = dict.fromkeys(name for case in self.cases for name in case.entries)
        found = []
        for name in others[: markdown.MAX_VERDICTS]:
            with suppress(UsageError):  # it was wrong, or shares no case, and the table says so
                found.append((name, first, self.speedup(name, over=first)))
        return found

    def _remarks(self) -> list[str]:
        has_kernel_time = any(entry.has_kernel_time for case in self.cases for entry in case.entries.values())
        found = self._over_the_first() if has_kernel_time else []
        remarks = [f"{name} over {first}: {one}." for name, first, one in found if one.disagreement]
        return remarks + [ALL_WRONG] * any(map(_are_all_wrong, self.cases)) + self.notes

    def _gaps(
        self, slow: str | None, fast: str | None, where: dict[str, Any]
    ) -> list[tuple[Case, tuple[str, ...]]]:
        """Clearest first, by the low ends of the ratios. For a lone contender, the longest time first."""
        self._check_names(slow, fast)
        gaps, alone = list[tuple[float, Case, tuple[str, ...]]](), list[tuple[float, Case, tuple[str, ...]]]()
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
        """Rates if the race declared its work, else times. Only contenders that were right are drawn."""
        from slowcase import plots

        table, peaks = self.table, {case.peak_gbs for case in self.cases}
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
                _as_held(axis, one, known) for one in (wanted if isinstance(wanted, list) else [wanted])
            ]
            cases = [case for case in cases if case.values[axis] in allowed]
        return cases

    def summary(self) -> pd.DataFrame:
        table = self.table.drop(columns=["low_us", "high_us", "above_peak", "throttled_rounds", "kernels"])
        table = table if "diagnosis" in self._axes else table.drop(columns="diagnosis", errors="ignore")
        return table.loc[:, [not (table[column].isna() | (table[column] == "")).all() for column in table]]

    def __repr__(self) -> str:
        return "\n".join(
            [self.summary().to_string(index=False, float_format="{:.2f}".format), *self._remarks()]
        )

    def _repr_html_(self) -> str:
        table = self.summary().to_html(index=False, float_format="{:.2f}".format, border=0)
        return "".join([table, *(f"<p>{escape(note)}</p>" for note in self._remarks())])


def _as_held(axis: str, value: Any, known: Sequence[Any]) -> Any:
    """A lab's cases have been through JSON, where a dtype is text and a tuple a list."""
    if value in known:
        return value
    with suppress(UsageError):
        if (plain := recording.through_json(value)) in known:
            return plain
    raise unknown(f"case with {axis} =", str(value), dict.fromkeys(map(str, known)))


def _survivors(cases: list[Case]) -> list[Case]:
    """Without those in which everyone failed, as after a crash; unless that leaves none."""
    return [case for case in cases if any(e.status != "failed" for e in case.entries.values())] or cases


def _are_all_wrong(case: Case) -> bool:
    return len(case.entries) > 1 and all(entry.status == "wrong" for entry in case.entries.values())


def _lineup(case: Case, contender: str, rivals: Sequence[str]) -> Lineup | None:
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

    rounds, time_us, extra = len(entry.time_ns), median_us(entry.time_ns), {}
    gbs, tflops = (case.bytes or nan) / time_us / 1e3, (case.flops or nan) / time_us / 1e6
    if isinstance(entry, QuotedEntry):
        error = entry.standard_error
        _, low, high = (nan, nan, nan) if error is None else stats.unpaired_ratio(time_us, error)
        rounds, gbs, tflops = rounds * entry.samples, entry.gbs or gbs, entry.tflops or tflops
        extra = {} if entry.value is None else {"value": entry.value}
    else:
        _, low, high = stats.paired_ratio(entry.time_ns, [1000] * rounds) if rounds else (nan, nan, nan)
    above_peak = gbs > (case.peak_gbs or nan) or tflops > (case.peak_tflops or nan)
    later, advice = {}, getattr(entry, "diagnosis", None)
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
        "notes": "; ".join([*entry.notes, ABOVE_PEAK] if above_peak else entry.notes),
        **({"diagnosis": "\n".join(advice)} if advice else {}),
    }
