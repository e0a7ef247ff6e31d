"""Read kernel times from Nsight Compute's text and CSV."""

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
    """What ncu prints for one launch, or for several in a summary, whose rows each end in the mean."""

    kernel: str
    grid: str
    block: str
    invocations: int | None
    metrics: dict[str, tuple[str, str]] = field(default_factory=dict)  # name: value, unit
    lines: Sequence[str] = ()


def numbers_in(table: Table) -> Numbers:
    """Return the reader of a table's numbers. It ignores two columns that need not follow ncu's locale."""
    pairs = (pair for row in table.rows for pair in zip(table.header, row, strict=False))
    cells = [cell for name, cell in pairs if name not in ("CC", "Estimated Speedup")]
    return Numbers(cells, table.delimiter, table.decimal)


def _microseconds(amount: str, unit: str, number: Numbers) -> float:
    """Read a duration. ncu counts whole nanoseconds, so 117.344 of them has a thousands mark."""
    if unit.startswith("ns") and re.fullmatch(r"\d{1,3}([.,]\d{3})+", amount):
        amount = re.sub("[.,]", "", amount)
    return microseconds(number(amount), unit)


def _machine(capabilities: list[str]) -> Machine:
    known = dict.fromkeys(filter(None, capabilities))
    return Machine("", {"compute capability": ", ".join(known)} if known else {})


def _diagnose(quotes: Iterable[Quote], advice: Mapping[tuple[str, ...], list[str]]) -> None:
    """Give each quote ncu's advice, which is that for the first launch of its kernel, grid and block."""
    for quote in quotes:
        if isinstance(quote.entry, QuotedEntry):
            key = quote.contender, quote.values.get("grid", ""), quote.values.get("block", "")
            quote.entry.diagnosis = ncu_advice.ranked(advice.get(key, []))


def _is_row(header: list[str], row: list[str]) -> bool:
    id_at = header.index("ID")
    return len(row) > id_at and bool(re.fullmatch(r"\d*", row[id_at]))


def from_csv(text: Text) -> Contents | None:
    """Read the details page or the raw page of `ncu --csv`, or return None if the text is neither."""
    pages = tables.find(text, "Kernel Name", "ID", is_row=_is_row)
    if not pages:
        return None
    seen = set()
    timings = {}
    advice = defaultdict(list)
    capabilities = []
    for table in pages:
        number = numbers_in(table)
        # The raw page has a column for each metric, and their units in its first row.
        raw_column = next((name for name in DURATIONS if name in table.header), None)
        first_row = next(table.records(), {})
        for row in table.records():
            if not row["ID"]:
                continue
            launch = table.line, row["ID"]
            seen.add(launch)
            if paragraph := ncu_advice.in_row(row):
                advice[launch].append(paragraph)
            if raw_column:
                time = _microseconds(row[raw_column], first_row[raw_column], number)
            elif row.get("Metric Name") in DURATIONS:
                time = _microseconds(row["Metric Value"], row["Metric Unit"], number)
            else:
                continue
            timings[launch] = row["Kernel Name"], row.get("Grid Size", ""), row.get("Block Size", ""), time
            capabilities.append(row.get("CC", "").replace(",", "."))
    if not timings:
        raise UsageError(NO_DURATIONS)
    contents = launches.pooled(timings.values())
    # Going backwards leaves each kernel and shape with the advice for its first launch.
    timed_launches = (launch for launch in reversed(advice) if launch in timings)
    _diagnose(contents.quotes, {timings[launch][:-1]: advice[launch] for launch in timed_launches})
    contents.machine = _machine(capabilities)
    if untimed := len(seen - timings.keys()):
        contents.notes.append(UNTIMED.format(untimed))
    return contents


def _report(line: str, after_name: re.Match[str]) -> Report:
    """Start a report from the line that names its kernel."""
    count = re.search(r"Invocations (\d+)|(\d+) invocations", line[after_name.end() :])
    return Report(
        kernel=line[: after_name.start()].strip(),
        grid=after_name["grid"] or after_name["blocks"] or "",
        block=after_name["block"] or after_name["threads"] or "",
        invocations=int(count[1] or count[2]) if count else None,
    )


def from_text(text: Text) -> Contents | None:
    """Read the reports that ncu prints, or return None if the text has none."""
    reports = []
    starts = []
    figures = []  # from which the decimal mark is told
    capabilities = []
    for at, line in enumerate(text.lines):
        if ", Context " in line or "nvocations" in line:
            after_name = AFTER_NAME.search(line)
            if after_name:
                reports.append(_report(line, after_name))
                starts.append(at)
                capabilities += re.findall(r", CC (\d+\.\d+)", line[after_name.end() :])
                continue
        if not reports:
            continue
        words = line.split()
        if len(words) > 1 and tables.is_number(words[-1]):
            if words[0] in DURATIONS:
                reports[-1].metrics["time"] = words[-1], words[1]
            elif words[:2] in (["Grid", "Size"], ["Block", "Size"]):
                reports[-1].metrics[words[0]] = words[-1], ""
            # A figure that stands apart is in a table, and not at the end of a sentence.
            if words[0] in DURATIONS or line.rstrip().endswith("  " + words[-1]):
                figures.append(words[-1])
    if not reports:
        return None
    for report, (start, end) in zip(reports, pairwise([*starts, len(text.lines)]), strict=True):
        report.lines = text.lines[start:end]
    return _contents(reports, Numbers(figures, SPACES, text.decimal), _machine(capabilities))


def _contents(reports: list[Report], number: Numbers, machine: Machine) -> Contents:
    """Turn reports into quotes. Single launches are pooled, while a summary is a quote of its own."""
    single = []
    summaries = []
    advice: dict[tuple[str, ...], list[str]] = {}
    for report in reports:
        if "time" not in report.metrics:
            continue
        amount, unit = report.metrics["time"]
        time = _microseconds(amount, unit, number)
        sizes = {name: f"{number(value):.0f}" for name, (value, _) in report.metrics.items()}
        grid = report.grid or sizes.get("Grid", "")
        block = report.block or sizes.get("Block", "")
        key = report.kernel, grid, block
        if key not in advice:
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
    quotes = contents.quotes + summaries
    _diagnose(quotes, advice)
    return Contents(quotes, machine, contents.notes)
