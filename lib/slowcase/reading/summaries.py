"""Read the tables of `nsys stats`, rocprof and rocprof-compute that give each kernel's mean time."""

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
    """Return each row's quote, and whether it is of a call on the host."""
    mean_at, calls_at, name_at, spread_at = map(table.column, (MEAN, CALLS, NAME, SPREAD))
    unit = mean_at.partition("(")[2][:-1] or "ns"
    may_be_times = "(" in mean_at or mean_at == "AverageNs" or table.column(r"Time ?\(%\)")
    if unit not in units.UNITS or not may_be_times:
        return []  # it gives the sizes of copies
    quotes = []
    for row in table.records():
        mean = table.number(row[mean_at])
        calls = int(table.number(row[calls_at]))
        spread = row.get(spread_at, "")
        noise = table.number(spread) / mean if tables.is_number(spread) and mean else None
        entry = timed(units.microseconds(mean, unit), noise=noise, samples=calls, launches=calls)
        shape = {axis: f"({', '.join(row[name].split())})" for name, axis in SHAPES.items() if row.get(name)}
        name = without_descriptor(row[name_at])
        quotes.append((Quote(name, shape, entry), _is_on_host(table, row, name)))
    return quotes


def from_text(text: Text) -> Contents | None:
    """Read the summaries, or return None if the text has none.

    The host's calls are left out, unless the text has nothing else.
    """
    summaries = tables.find(text, MEAN, CALLS, NAME, SHARE, delimiters=(*DELIMITERS, ALIGNED))
    groups = [_quotes(table) for table in summaries]
    if not any(groups):
        return None
    only_host = all(on_host for group in groups for _, on_host in group)

    def is_kept(quote: Quote, on_host: bool) -> bool:
        return on_host == only_host and quote.contender.lower() not in ("", "total", "totals", "sum")

    kept = [[quote for quote, on_host in group if is_kept(quote, on_host)] for group in groups]
    contents = kept_apart(kept)
    if only_host:
        contents.notes.append("These are the times of the host's calls, not of kernels.")
    if others := sum(len(table.rows) for table in summaries) - len(contents.quotes):
        contents.notes.append(f"Left out, as the host's calls, sizes or totals: {counted(others, 'row')}.")
    return contents
