"""Read lists of launches: rocprof's kernel traces, and the GPU trace of `nsys stats`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from slowcase.errors import UsageError, counted
from slowcase.model.trace import without_descriptor
from slowcase.reading import tables, units
from slowcase.reading.quotes import Contents, Quote, axis_value, timed
from slowcase.reading.tables import ALIGNED, DELIMITERS, Table, Text

Launch = tuple[str, *tuple[Any, ...], float]  # the kernel, a value for each axis, and microseconds
START = "Start_Timestamp|BeginNs"
END = "End_Timestamp|EndNs"
NAME = "Kernel_?Name"
GRID = "Grid_Size(_[XYZ])?|grd|GRD|Grd[XYZ]"
BLOCK = "Workgroup_Size(_[XYZ])?|wgr|WGR|Blk[XYZ]"
DURATION = r"Duration ?\(\w+\)"


def pooled(launches: Iterable[Launch], axes: Iterable[str] = ("grid", "block")) -> Contents:
    """Return a quote for each kernel and shape, with the times of its launches as the samples."""
    times = defaultdict(list)
    for launch in launches:
        times[launch[:-1]].append(launch[-1])
    quotes = [
        Quote(
            name,
            {axis: size for axis, size in zip(axes, shape, strict=True) if size != ""},
            timed(*samples, launches=len(samples)),
        )
        for (name, *shape), samples in times.items()
    ]
    note = "A time is the median over a kernel's launches in one shape, and rounds counts them."
    return Contents(quotes, notes=[note] if any(len(samples) > 1 for samples in times.values()) else [])


def _shaped(table: Table) -> Iterator[tuple[dict[str, str], str, str]]:
    """Yield each row, with its grid and block written as ncu writes them."""
    sides = [sorted(table.columns(pattern)) for pattern in (GRID, BLOCK)]
    for row in table.records():
        sizes = [[f"{table.number(row[name]):.0f}" for name in names if row[name]] for names in sides]
        grid, block = (f"({', '.join(size)})" if size else "" for size in sizes)
        yield row, grid, block


def _nanoseconds(stamp: str) -> int:
    """Read a timestamp without going through a float, which has too few digits."""
    digits = re.sub(r"[.,]00?$", "", stamp).translate(str.maketrans("", "", ".,' "))
    if not digits.isdigit():
        raise UsageError(
            f"the timestamp {stamp[:30]!r} is cut or rounded, as by a spreadsheet: use the original"
        )
    return int(digits)


def from_rocprof(text: Text) -> Contents | None:
    """Read rocprof's kernel trace, or return None if the text is not one."""
    traces = tables.find(text, START, END, NAME)
    if not traces:
        return None
    launches = {}
    untimed = 0
    for table in traces:
        start_at, end_at, name_at = map(table.column, (START, END, NAME))
        for index, (row, grid, block) in enumerate(_shaped(table)):
            start = _nanoseconds(row[start_at])
            end = _nanoseconds(row[end_at])
            if 0 < start <= end:
                # With counters, a launch has a row for each.
                key = table.line, row.get("Dispatch_Id", index), start
                launches[key] = without_descriptor(row[name_at]), grid, block, (end - start) / 1e3
            else:
                untimed += 1
    if untimed and not launches:
        raise UsageError("it is from rocprof, but its timestamps are not valid: record with --kernel-trace")
    contents = pooled(launches.values())
    if untimed:
        contents.notes.append(f"Left out, as their timestamps are not valid: {counted(untimed, 'row')}.")
    return contents


def from_nsys(text: Text) -> Contents | None:
    """Read the GPU trace of `nsys stats`, with its copies, or return None if the text is not one."""
    traces = tables.find(text, DURATION, r"Start ?\(\w+\)", "GrdX", "Name", delimiters=(*DELIMITERS, ALIGNED))
    launches = []
    size_at = ""
    for table in traces:
        duration_at = table.column(DURATION)
        size_at = table.column(r"Bytes( ?\(\w+\))?")
        unit = duration_at.partition("(")[2][:-1]
        for row, grid, block in _shaped(table):
            copied = axis_value(table.number(row[size_at])) if row.get(size_at) else ""
            time = units.microseconds(table.number(row[duration_at]), unit)
            launches.append((row["Name"], grid, block, copied, time))
    copied_axis = "_".join(["copied", *re.findall(r"\w+", size_at.lower())[-1:]])  # such as copied_mb
    return pooled(launches, ("grid", "block", copied_axis)) if launches else None
