"""The tables that torch's profiler and `torch.utils.benchmark.Compare` print."""

import re
from itertools import pairwise

from slowcase.errors import UsageError, counted
from slowcase.model.measurements import QuotedEntry
from slowcase.model.trace import without_descriptor
from slowcase.reading import tables, units
from slowcase.reading.hints import Hints
from slowcase.reading.quotes import Contents, Quote, axis_value, kept_apart, timed
from slowcase.reading.tables import ALIGNED, DELIMITERS, Table, Text

CALLS, ON_HOST, ON_DEVICE = "(#|Number) of Calls", "CPU time avg", r"(?!CPU)\w+ time avg"
AXES = {"Input Shapes": "shapes", "Overload Name": "overload", "Source Location": "source"}
TITLE = re.compile(r"\[-* .* -*\]")
THREADS = re.compile(r"(\d+) threads: -*")
UNIT = re.compile(r"Times are in \w+ \((\w+)\)\.?")
FIGURE = re.compile(r"([\d.]+)(?: \((! \d+%)\))?")


def _microseconds(cell: str) -> float:
    if not (found := re.fullmatch(r"([\d.]+)([mu]?s)", cell)):
        raise UsageError(f"{cell[:40]!r} should be a time")
    return units.microseconds(float(found[1]), found[2])


def _operators(table: Table, column: str) -> list[Quote]:
    quotes = []
    for row in table.records():
        calls = int(table.number(row[table.column(CALLS)]))
        entry = timed(_microseconds(row[column]), samples=calls, launches=calls)
        values = {axis: row[name] for name, axis in AXES.items() if row.get(name)}
        if entry.time_ns:
            quotes.append(Quote(without_descriptor(row["Name"]), values, entry))
    return quotes


def from_profiler(text: Text) -> Contents | None:
    if not (found := tables.find(text, CALLS, "Name", ON_HOST, delimiters=(ALIGNED, *DELIMITERS))):
        return None
    groups = [_operators(table, table.column(ON_DEVICE)) for table in found if table.column(ON_DEVICE)]
    side = "GPU" if any(groups) else "host"
    contents = kept_apart(groups if any(groups) else [_operators(table, ON_HOST) for table in found])
    contents.notes.append(
        f"A time is the {side}'s mean for a call, with all that it calls, so times overlap."
    )
    if others := sum(len(table.rows) for table in found) - len(contents.quotes):
        contents.notes.append(f"Left out, as taking no time on the {side}: {counted(others, 'row')}.")
    return contents


def _figure(cell: str, unit: units.Unit) -> QuotedEntry:
    if not cell:
        return QuotedEntry("skipped", "it has no figure")
    if not (found := FIGURE.fullmatch(cell)):
        raise UsageError(f"{cell[:40]!r} should be a time")
    notes = [f"torch marks it as noisy ({found[2]})"] if found[2] else []
    return timed(float(found[1]) * unit.size, notes=notes)


def _compared(text: Text, numbers: range, label: str, unit: units.Unit) -> list[Quote]:
    """One table. Its counts of threads and its environments stand above or before their rows."""
    quotes, names, threads, environment = [], list[str](), None, ""
    for number in numbers:
        line = text.lines[number].strip()
        first, *cells = (cell.strip() for cell in line.split("|"))
        if count := THREADS.fullmatch(line):
            threads, environment = int(count[1]), ""
        elif cells and not names:
            names = cells
        elif cells and len(cells) == len(names):
            if prefix := re.match(r"\(([^()]*)\) {2,}", first):
                environment, first = prefix[1], first[prefix.end() :]
            axes = {"label": label, "threads": threads, "environment": environment, "case": first}
            values = {axis: axis_value(value) for axis, value in axes.items() if value}
            for name, cell in zip(names, cells, strict=True):
                quotes.append(Quote(name or "time", values, _figure(cell, unit)))
        elif cells:
            text.left_out.append(number)
    return quotes


def from_compare(text: Text, hints: Hints) -> Contents | None:
    starts = [number for number, line in enumerate(text.lines) if TITLE.fullmatch(line.strip())]
    groups, used = [], ""
    for start, end in pairwise([*starts, len(text.lines)]):
        if not any(THREADS.fullmatch(line.strip()) for line in text.lines[start:end]):
            continue
        stated = ((at, found[1]) for at in range(start, end) if (found := UNIT.search(text.lines[at])))
        end, name = next(stated, (end, ""))
        if not (unit := units.UNITS.get(name, hints.unit)) or unit.kind != "time":
            raise UsageError("its line 'Times are in ...' is missing: pass --unit, such as us or ms")
        used = used if name else "unit"
        label = text.lines[start].strip()[1:-1].strip("- ")
        groups.append(_compared(text, range(start + 1, end), label, unit))
    if not any(groups):
        return None
    contents = kept_apart(groups)
    contents.notes += hints.unused(used)
    return contents
