"""A result as a Markdown comment for an issue."""

import math
import re
from collections.abc import Iterable

import pandas as pd

from slowcase.model.measurements import Machine
from slowcase.results.explanation import Explanation

MAX_ROWS = 200  # GitHub takes 65,536 characters
MAX_VERDICTS = 10


def inert(text: object) -> str:
    """Text that stays text: no markup, no table break, and no mention or link that would notify anyone."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&$!])", r"\\\1", " ".join(str(text).split()))
    return re.sub(r"([@#]|:(?=//)|www(?=\.))", "\\1\u2060", escaped)


def _line(cells: Iterable[object]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"
        return "" if value is None else inert(value)

    return f"| {' | '.join(map(cell, cells))} |"


def comment(
    table: pd.DataFrame,
    verdicts: Iterable[tuple[str, str, str]],
    cause: Explanation | None,
    notes: Iterable[str],
    machine: Machine | None,
    caption: str,
) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *table[:MAX_ROWS].itertuples(False)]
    parts = ["\n".join(map(_line, rows))]
    if len(table) > MAX_ROWS:
        parts.append(f"And {len(table) - MAX_ROWS:,} more rows.")
    parts += [f"**Verdict:** {inert(name)} over {inert(rival)}: {text}." for name, rival, text in verdicts]
    if cause:
        parts += [f"**Cause:** {inert(cause.headline)}", "\n".join(cause.ranked(inert))]
    parts += map(inert, notes)
    if machine:
        versions = "".join(f", {name} {version}" for name, version in machine.versions.items())
        parts.append(f"**Machine:** {inert(machine.name + versions)}. {inert(caption)}".strip())
    return "\n\n".join(parts) + "\n"
