"""Read Google Benchmark's JSON. The time is `real_time`, or a counter that the user names."""

import re
from collections import Counter, defaultdict
from typing import Any

from slowcase.errors import UsageError, unknown
from slowcase.model.measurements import Machine, QuotedEntry
from slowcase.reading import units
from slowcase.reading.hints import Hints
from slowcase.reading.quotes import Contents, Quote, axis_value, timed

CONTEXT = ("library_version", "library_build_type", "num_cpus", "mhz_per_cpu")
OWN_TIMES = ("real_time", "cpu_time")  # which are in the row's time_unit
HOW_TIMED = r"/(repeats:\d+|(real|manual|process)_time)\b"
MOST_SUGGESTED_COUNTERS = 3


def _entry(rows: list[dict[str, Any]], field: str, size: float | None) -> QuotedEntry:
    """Read one benchmark's `field` from its repetitions, or else from their median or mean.

    `size` is the microseconds in the field's unit, or None if each row gives its unit.
    """
    for row in rows:
        if row.get("error_occurred"):
            return QuotedEntry("failed", row.get("error_message", ""))
        if row.get("skipped"):
            return QuotedEntry("skipped", row.get("skip_message", ""))

    def times(kind: str | None) -> list[float]:
        chosen = (row for row in rows if row.get("aggregate_name") == kind and field in row)
        return [
            row[field] * size if size else units.microseconds(row[field], row["time_unit"]) for row in chosen
        ]

    rate = rows[0].get("bytes_per_second") if len(rows) == 1 and field == "real_time" else None
    if repeats := times(None):
        return timed(*repeats, gbs=rate and rate / 1e9)
    middle = times("median") or times("mean")
    if not middle:
        return QuotedEntry("skipped", f"it has no {field}")
    noise = next((deviation / middle[0] for deviation in times("stddev") if middle[0]), None)
    return timed(middle[0], noise=noise, samples=int(rows[0].get("repetitions", 1)))


def _counter_size(name: str, fields: dict[str, None], hints: Hints) -> float | None:
    """Return the microseconds in a counter's unit, or None for one that is in each row's `time_unit`."""
    if name not in fields:
        raise unknown("counter", name, fields)
    if name in OWN_TIMES:
        return None
    named_unit = units.in_name(name)[1]
    if named_unit and hints.unit and named_unit != hints.unit:
        raise UsageError(f"the counter {name!r} has its own unit, which is not that of --unit")
    unit = named_unit or hints.unit
    if not unit or unit.kind != "time":
        raise UsageError(f"the counter {name!r} has no unit of time: pass --unit, such as ms")
    return unit.size


def from_json(data: dict[str, Any], hints: Hints) -> Contents:
    """Read the parsed JSON. A benchmark's family is the contender, and its arguments are one axis."""
    runs = defaultdict(list)
    fields: dict[str, None] = {}
    for row in data["benchmarks"]:
        if "real_time" in row or row.get("error_occurred") or row.get("skipped"):  # BigO and RMS have none
            runs[row.get("run_name", row["name"])].append(row)
            fields |= {key: None for key, value in row.items() if isinstance(value, int | float)}
    size = _counter_size(hints.counter, fields, hints) if hints.counter else None
    bare_names = Counter(re.sub(HOW_TIMED, "", name) for name in runs)
    quotes = []
    for name, rows in runs.items():
        bare = re.sub(HOW_TIMED, "", name)
        # How a benchmark was timed stays in its name only where that tells two apart.
        family, *arguments = (bare if bare_names[bare] == 1 else name).split("/")
        values = {"arguments": axis_value("/".join(arguments))} if arguments else {}
        quotes.append(Quote(family, values, _entry(rows, hints.counter or "real_time", size)))
    if hints.counter:
        notes = [f"The times are the counter {hints.counter}.", *hints.unused("counter", "unit")]
    else:
        likely = [key for key in fields if re.search("gpu|cuda|hip_|kernel|device", key, re.IGNORECASE)]
        notes = [
            f"The times are real_time. For the counter {key}, pass --counter."
            for key in likely[:MOST_SUGGESTED_COUNTERS]
        ]
        notes += hints.unused()
    context = data.get("context", {})
    return Contents(quotes, Machine("", {key: str(context[key]) for key in CONTEXT if key in context}), notes)
