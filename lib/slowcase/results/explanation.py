"""Put a case's times and its evidence together, as ranked sentences and a table."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd

from slowcase.explaining import leads, rules, side_by_side
from slowcase.explaining.facts import NOTHING, Facts
from slowcase.explaining.finding import duration
from slowcase.explaining.gap import Cause, Gap, Side
from slowcase.model import stats
from slowcase.model.measurements import Case, Entry, default_kind, describe
from slowcase.model.step import Ceilings

# Below these ratios there is no gap to explain. The host's time is the noisier.
LEAST_GAP, LEAST_END_TO_END_GAP = 1.03, 1.2
NEAR_ITS_CEILING = 0.8
NOT_RECORDED = "The recording has no evidence for this case: only a live run can gather it."


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    headline: str
    causes: list[Cause]  # the largest first
    table: pd.DataFrame  # the contenders side by side
    limit: str = ""  # with no cause: where the gap lies, and what to measure next

    @property
    def sentences(self) -> list[str]:
        return [cause.text for cause in self.causes] or [f"No cause found. {self.limit}".strip()]

    def _items(self) -> list[str]:
        places = (f", at {cause.where}" if cause.where else "" for cause in self.causes)
        return [
            f"{cause.kind}, up to {duration(cause.us)}{place}. {cause.text} {cause.remedy}"
            for cause, place in zip(self.causes, places, strict=True)
        ]

    def ranked(self, escaped: Callable[[str], str] = str) -> list[str]:
        numbered = [f"{rank}. {escaped(item)}" for rank, item in enumerate(self._items(), 1)]
        return numbered or [escaped(self.sentences[0])]

    def __repr__(self) -> str:
        return "\n".join([self.headline, *self.ranked(), "", self.table.to_string()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(item)}</li>" for item in self._items())
        ranked = f"<ol>{items}</ol>" if self.causes else f"<p>{escape(self.sentences[0])}</p>"
        return f"<p>{escape(self.headline)}</p>{ranked}{self.table.to_html(border=0)}"


def _side(name: str, entry: Entry, facts: Facts, ceilings: Ceilings | None) -> Side:
    time, host, whole = (
        statistics.median(ns) / 1e3 for ns in (entry.time_ns, entry.host_ns, entry.end_to_end_ns)
    )
    # Only calls that are traced give the GPU's time, and tracing slows a copy that the host takes part in.
    return Side(name, time if entry.held else min(time, whole), host, whole, facts, ceilings)


def _against_the_rival(case: Case, slow: Side, fast: Side, limits: dict[str, int]) -> tuple[Gap, str, bool]:
    entries = [case.entries[side.name] for side in (slow, fast)]
    kernel = stats.paired_ratio(*(entry.time_ns for entry in entries))
    whole = stats.paired_ratio(*(entry.end_to_end_ns for entry in entries))
    by_kernel = default_kind(entries) == "kernel"
    main = kernel if by_kernel else whole
    on_gpu, on_host = kernel.points_above(LEAST_GAP) and slow.us > fast.us, whole.points_above(LEAST_GAP)
    moved = case.bytes or fast.profile["bytes"]
    gap = Gap(slow, fast, on_gpu, on_host, moved, case.peak_gbs, case.cache, limits)
    # The paired ratios decide, but the sentence quotes the medians that stand in the table under it.
    in_kernel_time, end_to_end = slow.us / fast.us, slow.end_to_end_us / fast.end_to_end_us
    headline = (
        f"{slow.name} takes {in_kernel_time if by_kernel else end_to_end:.2f} times as long as {fast.name}"
    )
    if by_kernel:
        headline += f" in kernel time ({end_to_end:.2f} end to end)"
    elif all(entry.has_kernel_time for entry in entries):
        headline += f" end to end ({in_kernel_time:.2f} in kernel time)"
    if (on_gpu or whole.points_above(LEAST_END_TO_END_GAP)) if by_kernel else on_host:
        loss = kernel if by_kernel and on_gpu else whole
        if loss.low <= 1:
            headline += ", but not in every round: confirm that with more rounds"
        return gap, f"{headline}.", True
    if main.points_below(1 / LEAST_GAP):
        ending = "so it is the faster one"
    elif main.low > 1 and main.verdict != "same":
        ending = "which is too small a loss to explain"
    else:
        ending = "which is no clear loss"
    return gap, f"{headline}, {ending}.", False


def _against_its_ceiling(case: Case, slow: Side, limits: dict[str, int]) -> tuple[Gap, str, bool]:
    floor, moved = leads.floor_us(case, slow), case.bytes or slow.profile["bytes"]
    ceiling = Side("its ceiling", floor, 0, floor, NOTHING)
    on_gpu, on_host = floor < NEAR_ITS_CEILING * slow.us, slow.end_to_end_us > 2 * slow.us
    gap = Gap(slow, ceiling, on_gpu, on_host, moved, case.peak_gbs, case.cache, limits, is_alone=True)
    headline = f"{slow.name} takes {duration(slow.us)}"
    headline += f" in kernel time ({duration(slow.end_to_end_us)} end to end)" if limits else ""
    headline += f", and at its ceiling it would take {duration(floor)}." if floor else "."
    return gap, headline, on_gpu or on_host


def explain(case: Case, names: Sequence[str], evidence: dict[str, Any] | None) -> Explanation:
    """Why the first of `names` is slower than the second, or with no second, than its ceiling.

    `evidence` has `profiles` and `limits`, and perhaps `ceilings` and `counters`.
    """
    known = evidence or {"profiles": [NOTHING] * len(names)}
    ceilings, limits = known.get("ceilings") and Ceilings(**known["ceilings"]), known.get("limits", {})
    sides = [
        _side(name, case.entries[name], facts, ceilings)
        for name, facts in zip(names, known["profiles"], strict=True)
    ]
    gap, headline, is_slower = (
        _against_the_rival(case, sides[0], sides[1], limits)
        if sides[1:]
        else _against_its_ceiling(case, sides[0], limits)
    )
    headline = f"With {describe(case.values)}, {headline}" if case.values else headline
    causes = rules.causes(gap) if is_slower and evidence else []
    if causes and not limits:
        headline += f" {leads.on_a_cpu(gap)}"
    table = side_by_side.table(case, gap, known.get("counters", ()), causes)
    limit = (
        ""
        if causes or not is_slower
        else leads.lead(case, gap, "counters" in known)
        if evidence
        else NOT_RECORDED
    )
    return Explanation(headline, causes, table, limit)
