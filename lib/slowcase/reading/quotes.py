"""Define what the readers hand over, and turn it into the cases of a result."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from slowcase.errors import UsageError, counted
from slowcase.markup import plain
from slowcase.model.cases import RESERVED
from slowcase.model.measurements import Case, Entry, Machine, QuotedEntry, describe

MAX_AXES = 64
MAX_RESULTS = 200_000
TOO_MANY = f"it has more than {MAX_RESULTS:,} results"


@dataclass
class Quote:
    """One contender's result in one case, as a file gives it. `values` are those of the case's axes."""

    contender: str
    values: dict[str, Any]
    entry: Entry
    flops: float | None = None
    bytes: float | None = None
    peak_gbs: float | None = None
    peak_tflops: float | None = None
    cache: str = ""


@dataclass
class Contents:
    """All that a reader has taken from a file."""

    quotes: list[Quote]
    machine: Machine | None = None
    notes: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)


def timed(*times_us: float, **facts: Any) -> QuotedEntry:
    """Return an entry with the file's time, or with one for each of its repeats. A zero is left out."""
    for time in times_us:
        if not 0 <= time < math.inf:
            raise UsageError(f"{time} cannot be a time")
    return QuotedEntry(time_ns=[1e3 * time for time in times_us if time], **facts)  # type: ignore[misc]


def axis_value(value: Any) -> Any:
    """Return an axis's value in one form for every format: 1024, "1024.0" and "2^10 = 1024" all give 1024."""
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    text = re.sub(r"^2\^\d+ = ", "", value.strip())
    if re.fullmatch(r"[+-]?\d{1,30}", text):
        return int(text)
    if re.fullmatch(r"[+-]?\d{0,30}\.?\d{1,30}([eE][+-]?\d{1,2})?", text):
        return axis_value(float(text))
    return plain(text)


def numbered(names: Sequence[str]) -> list[str]:
    """Return the names with their repeats numbered, so that the second of one name ends in " #2"."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return distinct


def kept_apart(tables: Sequence[Sequence[Quote]]) -> Contents:
    """Join the quotes of several tables so that none is pooled with another.

    This is for tables in which no row is a repeat, though a name that was cut short may look like one.
    Such names are numbered, and where two tables have the same row, the table becomes an axis.
    """
    keys = []
    is_numbered = False
    for quotes in tables:
        seen: Counter[tuple[str, str]] = Counter()
        for quote in quotes:
            key = quote.contender, repr(quote.values)
            seen[key] += 1
            if seen[key] > 1:
                quote.contender += f" #{seen[key]}"
                is_numbered = True
        keys += list(seen)
    if len(set(keys)) < len(keys):
        for index, quotes in enumerate(filter(None, tables), 1):
            for quote in quotes:
                quote.values = {"table": index} | quote.values
    notes = ["Rows of one name are numbered in the file's order, as in #2."] if is_numbered else []
    return Contents([quote for quotes in tables for quote in quotes], notes=notes)


def _pooled(repeats: Sequence[Entry]) -> Entry:
    """Merge the repeats of one result into one entry. A repeat that was wrong or failed speaks for all."""
    faulty = [entry for entry in repeats if entry.status in ("wrong", "failed")]
    ran = [entry for entry in repeats if entry.status == "ok"]
    entry = (faulty or ran or repeats)[0]
    if not faulty and len(ran) > 1 and isinstance(entry, QuotedEntry):
        entry.time_ns = [time for repeat in ran for time in repeat.time_ns]
        for figure in ("gbs", "tflops", "value"):
            known = [value for repeat in ran if (value := getattr(repeat, figure)) is not None]
            setattr(entry, figure, statistics.median(known) if known else None)
    entry.reason = plain(entry.reason)
    entry.notes = list(map(plain, entry.notes))
    if isinstance(entry, QuotedEntry):
        entry.diagnosis = list(map(plain, entry.diagnosis))
    entry.kernels = {plain(name): count for name, count in entry.kernels.items()}
    return entry


def as_cases(contents: Contents) -> list[Case]:
    """Group the quotes into one case for each set of values. An axis that a quote lacks is None.

    Repeats are pooled, and a note in `contents` says so.
    """
    axes = dict.fromkeys(axis for quote in contents.quotes for axis in quote.values)
    if len(axes) > MAX_AXES:
        raise UsageError(f"it has more than {MAX_AXES} axes")
    if len(contents.quotes) > MAX_RESULTS:
        raise UsageError(TOO_MANY)
    names = [f"{axis}_" if axis in RESERVED or axis == "value" else plain(axis) for axis in axes]
    cases: dict[tuple[Any, ...], Case] = {}
    repeats = defaultdict(list)
    for quote in contents.quotes:
        values = [quote.values.get(axis) for axis in axes]
        # Contenders whose declared work differs cannot share a case's rates.
        key = repr(values), quote.flops, quote.bytes
        if key not in cases:
            facts = (quote.cache, quote.flops, quote.bytes, quote.peak_gbs, quote.peak_tflops)
            cases[key] = Case(dict(zip(names, values, strict=True)), {}, *facts)
        repeats[key, plain(quote.contender)].append(quote.entry)
    for (key, contender), entries in repeats.items():
        cases[key].entries[contender] = _pooled(entries)
    if pooled := [place for place, entries in repeats.items() if len(entries) > 1]:
        key, contender = pooled[0]
        contents.notes.append(
            f"Rows of one case are taken as repeats, by their median, in {counted(len(pooled), 'result')}. "
            f"The first is {contender[:60]} with {describe(cases[key].values)}."
        )
    return list(cases.values())
