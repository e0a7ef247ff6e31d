"""Kernel times from Nsight Compute's text and CSV."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from slowcase.errors import UsageError
from slowcase.model.measurements import Machine, QuotedEntry
from slowcase.reading import launches, ncu_advice, tables
from slowcase.reading.quotes import Contents, Quote, timed
from slowcase.reading.tables import SPACES, Numbers, Table, Text
from slowcase.reading.units import microseconds

DURATIONS = ("Duration", "gpu__time_duration.sum", "gpu__time_duration.avg")
NO_DURATIONS = "it is from ncu, but has no durations: collect gpu__time_duration.sum"
UNTIMED = "Launches left out, as they have no duration: {}."
# What follows a kernel's name: its shape or, in old versions, a date; then where or how often it ran.
AFTER_NAME = re.compile(
    r"(?:,? (?P<grid>\([\d, ]+\))x(?P<block>\([\d, ]+\))|, \d{4}-\w{3}-\d\d [\d:]+"
    r"|, Block Size (?P<threads>\d+), Grid Size (?P<blocks>\d+))?"
    r", (?=Context \d+, Stream \d|(Device \d+, )?(CC [\d.]+, )?(Invocations \d|\d+ invocations))"
)


@dataclass
class Report:
    """Of one launch, or a summary of several, whose last value in each row is the mean."""

    kernel: str
    grid: str
    block: str
    invocations: int | None
    metrics: dict[str, tuple[str, str]] = field(default_factory=dict)  # name: value, unit
    lines: Sequence[str] = ()


def numbers_in(table: Table) -> Numbers:
    """Two of ncu's columns need not follow its locale."""
    pairs = (pair for row in table.rows for pair in zip(table.header, row, strict=False))
    cells = [cell for name, cell in pairs if name not in ("CC", "Estimated Speedup")]
    return Numbers(cells, table.delimiter, table.decimal)


def _microseconds(amount: str, unit: str, number: Numbers) -> float:
    """ncu counts whole nanoseconds, so 117.344 of them has a thousands mark."""
    if unit.startswith("ns") and re.fullmatch(r"\d{1,3}([.,]\d{3})+", amount):
        amount = re.sub("[.,]", "", amount)
    return microseconds(number(amount), unit)


def _machine(capabilities: list[str]) -> Machine:
    known = dict.fromkeys(filter(None, capabilities))
    return Machine("", {"compute capability": ", ".join(known)} if known else {})


def _diagnose(quotes: Iterable[Quote], advice: Mapping[tuple[str, ...], list[str]]) -> None:
    """`advice` is that of each kernel's first launch in a shape."""
    for quote in quotes:
        if isinstance(quote.entry, QuotedEntry):
            key = quote.contender, quote.values.get("grid", ""), quote.values.get("block", "")
            quote.entry.diagnosis = ncu_advice.ranked(advice.get(key, []))


def from_csv(text: Text) -> Contents | None:
    def is_row(header: list[str], row: list[str]) -> bool:
        return len(row) > header.index("ID") and bool(re.fullmatch(r"\d*", row[header.index("ID")]))

    found, timings, capabilities = tables.find(text, "Kernel Name", "ID", is_row=is_row), {}, []
    seen, advice = set(), defaultdict(list)
    for table in found:
        number = numbers_in(table)
        # The raw page has a column for each metric, and their units in its first row.
        raw, first = (
            next((name for name in DURATIONS if name in table.header), None),
            next(table.records(), {}),
        )
        for row in (row for row in table.records() if row["ID"]):
            seen.add((table.line, row["ID"]))
            if paragraph := ncu_advice.in_row(row):
                advice[table.line, row["ID"]].append(paragraph)
            if raw or row.get("Metric Name") in DURATIONS:
                amount, unit = (row[raw], first[raw]) if raw else (row["Metric Value"], row["Metric Unit"])
                time = _microseconds(amount, unit, number)
                shape = row.get("Grid Size", ""), row.get("Block Size", "")
                timings[table.line, row["ID"]] = row["Kernel Name"], *shape, time
                capabilities.append(row.get("CC", "").replace(",", "."))
    if not found:
        return None
    if not timings:
        raise UsageError(NO_DURATIONS)
    contents = launches.pooled(timings.values())
    _diagnose(contents.quotes, {timings[key][:-1]: advice[key] for key in reversed(advice) if key in timings})
    contents.machine = _machine(capabilities)
    if untimed := len(seen - timings.keys()):
        contents.notes.append(UNTIMED.format(untimed))
    return contents


def from_text(text: Text) -> Contents | None:
    reports, starts, figures, capabilities = [], [], [], []
    for at, line in enumerate(text.lines):
        if (", Context " in line or "nvocations" in line) and (after := AFTER_NAME.search(line)):
            count = re.search(r"Invocations (\d+)|(\d+) invocations", line[after.end() :])
            shape = after["grid"] or after["blocks"] or "", after["block"] or after["threads"] or ""
            reports.append(Report(line[: after.start()].strip(), *shape, count and int(count[1] or count[2])))
            starts.append(at)
            capabilities += re.findall(r", CC (\d+\.\d+)", line[after.end() :])
        elif reports and len(words := line.split()) > 1 and tables.is_number(words[-1]):
            if words[0] in DURATIONS:
                reports[-1].metrics["time"] = words[-1], words[1]
            elif words[:2] in (["Grid", "Size"], ["Block", "Size"]):
                reports[-1].metrics[words[0]] = words[-1], ""
            if words[0] in DURATIONS or line.rstrip().endswith("  " + words[-1]):  # and so is no sentence
                figures.append(words[-1])
    if not reports:
        return None
    for report, (start, end) in zip(reports, pairwise([*starts, len(text.lines)]), strict=True):
        report.lines = text.lines[start:end]
    return _timed(reports, Numbers(figures, SPACES, text.decimal), _machine(capabilities))


def _timed(reports: list[Report], number: Numbers, machine: Machine) -> Contents:
    single, summaries, advice = [], [], dict[tuple[str, ...], list[str]]()
    for report in (report for report in reports if "time" in report.metrics):
        amount, unit = report.metrics["time"]
        time = _microseconds(amount, unit, number)
        sizes = {name: f"{number(value):.0f}" for name, (value, _) in report.metrics.items()}
        grid, block = report.grid or sizes.get("Grid", ""), report.block or sizes.get("Block", "")
        if (key := (report.kernel, grid, block)) not in advice:
            advice[key] = ncu_advice.in_lines(report.lines)
        if report.invocations:
            entry = timed(time, samples=report.invocations, launches=report.invocations)
            summaries.append(Quote(report.kernel, {"grid": grid, "block": block}, entry))
        else:
            single.append((report.kernel, grid, block, time))
    if not (single or summaries):
        raise UsageError(NO_DURATIONS)
    contents = launches.pooled(single)
    if untimed := len(reports) - len(single) - len(summaries):
        contents.notes.append(UNTIMED.format(untimed))
    _diagnose(quotes := contents.quotes + summaries, advice)
    return Contents(quotes, machine, contents.notes)
