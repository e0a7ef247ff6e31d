"""Read the tables that torch's profiler and `torch.utils.benchmark.Compare` print."""

import re
from itertools import pairwise

from slowcase.errors import UsageError, counted
from slowcase.model.measurements import QuotedEntry
from slowcase.model.trace import without_descriptor
from slowcase.reading import tables, units
from slowcase.reading.hints import Hints
from slowcase.reading.quotes import Contents, Quote, axis_value, kept_apart, timed
from slowcase.reading.tables import ALIGNED, DELIMITERS, Table, Text

CALLS = "(#|Number) of Calls"
ON_HOST = "CPU time avg"
ON_DEVICE = r"(?!CPU)\w+ time avg"
AXES = {"Input Shapes": "shapes", "Overload Name": "overload", "Source Location": "source"}
TITLE = re.compile(r"\[-* .* -*\]")
THREADS = re.compile(r"(\d+) threads: -*")
UNIT = re.compile(r"Times are in \w+ \((\w+)\)\.?")
FIGURE = re.compile(r"([\d.]+)(?: \((! \d+%)\))?")


def _microseconds(cell: str) -> float:
    time = re.fullmatch(r"([\d.]+)([mu]?s)", cell)
    if not time:
        raise UsageError(f"{cell[:40]!r} should be a time")
    return units.microseconds(float(time[1]), time[2])


def _operators(table: Table, column: str) -> list[Quote]:
    """Return a quote for each row whose time in `column` is not zero."""
    quotes = []
    for row in table.records():
        calls = int(table.number(row[table.column(CALLS)]))
        entry = timed(_microseconds(row[column]), samples=calls, launches=calls)
        values = {axis: row[name] for name, axis in AXES.items() if row.get(name)}
        if entry.time_ns:
            quotes.append(Quote(without_descriptor(row["Name"]), values, entry))
    return quotes


def from_profiler(text: Text) -> Contents | None:
    """Read the profiler's tables, or return None if the text has none.

    The times are the GPU's if there are any, and otherwise the host's.
    """
    printed = tables.find(text, CALLS, "Name", ON_HOST, delimiters=(ALIGNED, *DELIMITERS))
    if not printed:
        return None
    side = "GPU"
    groups = [_operators(table, table.column(ON_DEVICE)) for table in printed if table.column(ON_DEVICE)]
    if not any(groups):
        side = "host"
        groups = [_operators(table, ON_HOST) for table in printed]
    contents = kept_apart(groups)
    contents.notes.append(
        f"A time is the {side}'s mean for a call, with all that it calls, so times overlap."
    )
    if others := sum(len(table.rows) for table in printed) - len(contents.quotes):
        contents.notes.append(f"Left out, as taking no time on the {side}: {counted(others, 'row')}.")
    return contents


def _entry(cell: str, unit: units.Unit) -> QuotedEntry:
    if not cell:
        return QuotedEntry("skipped", "it has no figure")
    figure = FIGURE.fullmatch(cell)
    if not figure:
        raise UsageError(f"{cell[:40]!r} should be a time")
    amount, warning = figure.groups()
    notes = [f"torch marks it as noisy ({warning})"] if warning else []
    return timed(float(amount) * unit.size, notes=notes)


def _compared(text: Text, numbers: range, label: str, unit: units.Unit) -> list[Quote]:
    """Read the table of Compare at these line `numbers`.

    Its counts of threads stand above their rows, and its environments before the first of theirs.
    """
    quotes = []
    names: list[str] = []
    threads = None
    environment = ""
    for number in numbers:
        line = text.lines[number].strip()
        first, *cells = (cell.strip() for cell in line.split("|"))
        if count := THREADS.fullmatch(line):
            threads = int(count[1])
            environment = ""
        elif cells and not names:
            names = cells
        elif cells and len(cells) == len(names):
            if prefix := re.match(r"\(([^()]*)\) {2,}", first):
                environment = prefix[1]
                first = first[prefix.end() :]
            axes = {"label": label, "threads": threads, "environment": environment, "case": first}
            values = {axis: axis_value(value) for axis, value in axes.items() if value}
            for name, cell in zip(names, cells, strict=True):
                quotes.append(Quote(name or "time", values, _entry(cell, unit)))
        elif cells:
            text.left_out.append(number)
    return quotes


def _stated_unit(text: Text, start: int, end: int) -> tuple[int, str]:
    """Return the line that ends a table by stating its unit, and that unit; or else `end`, and no unit."""
    for number in range(start, end):
        if stated := UNIT.search(text.lines[number]):
            return number, stated[1]
    return end, ""


def from_compare(text: Text, hints: Hints) -> Contents | None:
    """Read the tables of `torch.utils.benchmark.Compare`, or return None if the text has none."""
    starts = [number for number, line in enumerate(text.lines) if TITLE.fullmatch(line.strip())]
    groups = []
    used_hint = ""
    for start, next_start in pairwise([*starts, len(text.lines)]):
        if not any(THREADS.fullmatch(line.strip()) for line in text.lines[start:next_start]):
            continue
        end, unit_name = _stated_unit(text, start, next_start)
        unit = units.UNITS.get(unit_name, hints.unit)
        if not unit or unit.kind != "time":
            raise UsageError("its line 'Times are in ...' is missing: pass --unit, such as us or ms")
        if not unit_name:
            used_hint = "unit"
        label = text.lines[start].strip()[1:-1].strip("- ")
        groups.append(_compared(text, range(start + 1, end), label, unit))
    if not any(groups):
        return None
    contents = kept_apart(groups)
    contents.notes += hints.unused(used_hint)
    return contents
