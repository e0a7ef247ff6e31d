"""A row for each kernel, with its mean time: from `nsys stats`, rocprof and rocprof-compute."""

import re

from slowcase.errors import counted
from slowcase.model.trace import without_descriptor
from slowcase.reading import tables, units
from slowcase.reading.quotes import Contents, Quote, kept_apart, timed
from slowcase.reading.tables import ALIGNED, DELIMITERS, Table, Text

MEAN = r"AverageNs|(Avg|Average|AVERAGE)( ?\(\w+\))?|Mean ?\(\w+\)"
CALLS = "Calls|CALLS|Instances|Count|Operations|Num Calls"
NAME = "Name|NAME|Kernel_?Name|Operation|Range"
SHARE = r"Time ?\(%\)|Percentage|PERCENT \(INC\)|Percent \(Inc\)|Total ?\(\w+\)|TotalDurationNs|DurationNs"
SHARE += r"|Sum ?\(\w+\)"  # rocprof-compute's
SPREAD = r"(StdDev|STDDEV|STD_DEV|Std_Dev)( ?\(\w+\))?"
SHAPES = {"GridXYZ": "grid", "BlockXYZ": "block"}
HOST_CALL = re.compile(r"(hip|cuda|cu)[A-Z]\w+|__hip\w+|hsa_\w+")


def _is_on_host(table: Table, row: dict[str, str], name: str) -> bool:
    if domain := row.get("DOMAIN"):
        return domain not in ("KERNEL_DISPATCH", "MEMORY_COPY")
    return bool(table.column("Num Calls|Range") or HOST_CALL.fullmatch(name))


def _quotes(table: Table) -> list[tuple[Quote, bool]]:
    """With whether each is the host's."""
    mean_at, calls_at, name_at, spread_at = map(table.column, (MEAN, CALLS, NAME, SPREAD))
    unit, found = mean_at.partition("(")[2][:-1] or "ns", []
    if unit not in units.UNITS or not (
        "(" in mean_at or mean_at == "AverageNs" or table.column(r"Time ?\(%\)")
    ):
        return []  # sizes of copies
    for row in table.records():
        mean, calls = table.number(row[mean_at]), int(table.number(row[calls_at]))
        spread = row.get(spread_at, "")
        noise = table.number(spread) / mean if tables.is_number(spread) and mean else None
        entry = timed(units.microseconds(mean, unit), noise=noise, samples=calls, launches=calls)
        shape = {axis: f"({', '.join(row[name].split())})" for name, axis in SHAPES.items() if row.get(name)}
        name = without_descriptor(row[name_at])
        found.append((Quote(name, shape, entry), _is_on_host(table, row, name)))
    return found


def from_text(text: Text) -> Contents | None:
    found = tables.find(text, MEAN, CALLS, NAME, SHARE, delimiters=(*DELIMITERS, ALIGNED))
    groups = [_quotes(table) for table in found]
    rows = [row for group in groups for row in group]
    if not rows:
        return None
    only_host = all(on_host for _, on_host in rows)

    def is_kept(quote: Quote, on_host: bool) -> bool:
        return on_host == only_host and quote.contender.lower() not in ("", "total", "totals", "sum")

    contents = kept_apart([[row[0] for row in group if is_kept(*row)] for group in groups])
    if only_host:
        contents.notes.append("These are the times of the host's calls, not of kernels.")
    if others := sum(len(table.rows) for table in found) - len(contents.quotes):
        contents.notes.append(f"Left out, as the host's calls, sizes or totals: {counted(others, 'row')}.")
    return contents
