"""The table under an explanation. It holds every figure that a sentence quotes."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from slowcase.explaining import leads
from slowcase.explaining.finding import amount, duration
from slowcase.explaining.gap import MOST_PAIRS, Cause, Gap, Side
from slowcase.explaining.rules import code, measured, rivals, shapes
from slowcase.model.kernels import Launches
from slowcase.model.measurements import Case
from slowcase.model.trace import bare_name


def _roofline(side: Side, gap: Gap, case: Case) -> dict[str, str]:
    facts = {"share of peak bandwidth": f"{gap.of_peak(side):.0%}"} if case.peak_gbs and gap.bytes else {}
    if case.flops and case.peak_gbs and case.peak_tflops and gap.bytes:
        intensity = case.flops / gap.bytes
        roof, bound = min((intensity * case.peak_gbs / 1e3, "memory"), (case.peak_tflops, "tensor core"))
        facts["roofline"] = (
            f"{case.flops / side.us / 1e6 / roof:.0%} of the {bound} roof, at {intensity:,.1f} FLOP/B"
        )
    return facts


def _kernel(number: int, kernel: Launches, limits: dict[str, int], in_full: bool) -> dict[str, str]:
    launches = f" in {kernel['count']:,}" if kernel["count"] > 1 else ""
    found = {"time": duration(kernel["us"]) + launches} | shapes.rows(kernel, limits)
    if in_full:
        found |= measured.rows(kernel) or {"not measured": kernel.get("unmeasured", "")}
        found |= code.rows(kernel) if number > 1 else {}
    named = {f"kernel {number}: {label}": text for label, text in found.items() if text}
    return (
        {f"kernel {number}": bare_name(kernel["name"])} | named | (code.rows(kernel) if number == 1 else {})
    )


def _column(side: Side, gap: Gap, case: Case) -> dict[str, str]:
    facts = {"time (µs)": f"{side.us:,.1f}"}
    if gap.limits:
        facts |= {"host (µs)": f"{side.host_us:,.1f}", "end to end (µs)": f"{side.end_to_end_us:,.1f}"}
        facts |= _roofline(side, gap, case) | {"launches": f"{side.launches:,}"}
    else:
        facts |= {name: duration(leads.by_operator(side)[name]) for name in leads.holders(gap)}
    holders = [
        one for pair in gap.pairs if pair.us >= gap.kernel_us / 10 > 0 for one in (pair.kernel, pair.rival)
    ]
    for number, kernel in enumerate(side.profile["kernels"], 1):
        is_holder = any(kernel is holder for holder in holders)
        if number <= MOST_PAIRS or is_holder:
            facts |= _kernel(number, kernel, gap.limits, in_full=number == 1 or is_holder)
    if moved := rivals.copying_us(side):
        facts["copies"] = duration(moved)
    facts |= {f"copied {way}": amount(totals["bytes"]) for way, totals in side.profile["copies"].items()}
    if duplicates := side.profile.get("duplicates"):
        facts["indices that are the same"] = f"{duplicates['most']:,} of {duplicates['indices']:,}"
    if error := side.profile["error"]:
        facts["relative error" if side.profile.get("rounding") is None else "relative difference"] = (
            f"{error:.1e}"
        )
    return facts


def _in_order(columns: Sequence[dict[str, str]]) -> list[str]:
    """A row that only the second has goes after the row that it follows there."""
    rows = list(columns[0])
    for column in columns[1:]:
        position = 0
        for row in column:
            if row not in rows:
                rows.insert(position, row)
            position = rows.index(row) + 1
    return rows


def table(case: Case, gap: Gap, counters: Sequence[dict[str, Any]], causes: Sequence[Cause]) -> pd.DataFrame:
    sides = [gap.slow] if gap.is_alone else [gap.slow, gap.fast]
    columns = [_column(side, gap, case) for side in sides]
    for facts, counted in zip(columns, counters, strict=False):
        traffic = counted["dram_bytes"]
        facts["DRAM traffic (MB)"] = "not counted" if traffic is None else f"{traffic / 1e6:,.1f}"
        facts["stalls"] = ", ".join(f"{reason} {share:.0%}" for reason, share in counted["stalls"].items())
    columns[0] |= {f"at stake in {cause.kind}": duration(cause.us) for cause in causes}
    rows = _in_order(columns)
    return pd.DataFrame(
        [[facts.get(row, "") for facts in columns] for row in rows], rows, [s.name for s in sides]
    )
