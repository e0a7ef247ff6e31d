"""Read nvbench's JSON, CSV and markdown. The time is the mean of the cold GPU times."""

import re
from collections.abc import Sequence
from typing import Any

from slowcase.errors import UsageError
from slowcase.model.measurements import Machine, QuotedEntry
from slowcase.reading import tables
from slowcase.reading.quotes import Contents, Quote, axis_value, timed
from slowcase.reading.tables import Table, Text
from slowcase.reading.units import microseconds

TAGS = {  # each with its name in files from 2021, and in a benchmark of the CPU alone
    "seconds": ("nv/cold/time/gpu/mean", "Average GPU Time (Cold)", "nv/cpu_only/time/cpu/mean"),
    "noise": (
        "nv/cold/time/gpu/stdev/relative",
        "GPU Relative Standard Deviation (Cold)",
        "nv/cpu_only/time/cpu/stdev/relative",
    ),
    "samples": ("nv/cold/sample_size", "Number of Samples (Cold)", "nv/cpu_only/sample_size"),
    "rate": ("nv/cold/bw/global/bytes_per_second", "Average Global Memory Throughput"),
}
# Columns that are results. Any other is an axis; in markdown the axes come first.
MEASURED = (
    r"Benchmark|Device( Name)?|Skipped|Samples|Noise|Batch.*|.* Time\b.*"
    r"|Elem/s.*|GlobalMem BW.*|BW(Peak|Util)|.*\((pow2|sec|bytes)\)|HBWPeak|(Load|Store)Eff|L[12]HitRate"
)
SUMMARIES = ("NumElements", "DataSize")
ON_CPU = "CPU time"
MARKDOWN_TIMES = {  # the first that is there, and its notes
    "GPU Time": [],
    "Min GPU Time": ["the least time"],
    "CPU Time": [ON_CPU],
    "Min CPU Time": [ON_CPU, "the least time"],
}
PREFIXES = {"": 1e-9, "K": 1e-6, "M": 1e-3, "G": 1.0, "T": 1e3}  # GB/s in a unit with each prefix
COMPUTED = re.compile(r"[.,]\d{9}")  # so many decimals are a result's, and not an axis's


def _by_key(items: Any, key: str) -> dict[str, Any]:
    """Return the items by their `key`, whether the file holds them in a list or in such a dict already."""
    return items if isinstance(items, dict) else {item[key]: item for item in items or ()}


def _summary(
    seconds: float | None, noise: float | None, samples: float | None, rate: float | None
) -> QuotedEntry:
    if seconds is None:
        return QuotedEntry("skipped", "it has no cold GPU time")
    return timed(1e6 * seconds, noise=noise, samples=int(samples or 1), gbs=rate and rate / 1e9)


def _state_entry(state: dict[str, Any]) -> QuotedEntry:
    """Read the result of a state, which is one benchmark with one value of each axis on one device."""
    summaries = _by_key(state.get("summaries"), "tag")
    figures = dict.fromkeys(TAGS)
    for figure, tags in TAGS.items():
        for summary in (summaries[tag] for tag in tags if tag in summaries):
            value = _by_key(summary.get("data", summary), "name")["value"]["value"]
            figures[figure] = None if value is None else float(value)
    if state.get("is_skipped"):
        entry = QuotedEntry("skipped", state.get("skip_reason", ""))
    else:
        entry = _summary(**figures)
    if "nv/cpu_only/time/cpu/mean" in summaries:
        entry.notes.append(ON_CPU)
    return entry


def from_json(data: dict[str, Any]) -> Contents:
    """Read the parsed JSON. Each benchmark is a contender, and the device is one more axis."""
    devices = {device["id"]: device for device in data["devices"]}
    quotes = []
    for benchmark in data["benchmarks"]:
        for state in _by_key(benchmark["states"], "name").values():
            axes = _by_key(state.get("axis_values"), "name")
            values = {name: axis_value(axis["value"]) for name, axis in axes.items()}
            entry = _state_entry(state)
            device = state["device"]
            peak = devices.get(device, {}).get("global_memory_bus_bandwidth", 0) / 1e9
            quotes.append(Quote(benchmark["name"], {"device": device} | values, entry, peak_gbs=peak))
    version = data.get("meta", {}).get("version", {}).get("nvbench", {}).get("string")
    names = [device["name"] for device in devices.values()]
    return Contents(quotes, Machine(" and ".join(names), {"nvbench": version} if version else {}))


def _noise(header: Sequence[str], row: Sequence[str], time: str) -> str:
    """Return the cell with the noise of the column `time`. Two columns are "Noise", each after its time."""
    after = header.index(time) + 1
    return row[after] if header[after : after + 1] == ["Noise"] and after < len(row) else ""


def _csv_axes(table: Table) -> list[str]:
    """Return the names of the columns that are axes.

    A benchmark's axes come before its results, but a later benchmark adds both at the end.
    """
    rows = list(table.records())
    skipped_at = table.header.index("Skipped")
    first = [row for row in rows if row["Benchmark"] == rows[0]["Benchmark"]]

    def is_summary(name: str) -> bool:
        is_computed = any(COMPUTED.search(row[name]) for row in rows)
        return table.header.index(name) > skipped_at and (is_computed or any(row[name] for row in first))

    names = [name for name in table.header if not re.fullmatch(MEASURED, name) and name not in SUMMARIES]
    return [name for name in names if not is_summary(name)]


def _is_csv_row(header: list[str], row: list[str]) -> bool:
    skipped_at = header.index("Skipped")
    if skipped_at < len(row) and row[skipped_at] in ("Yes", "No"):
        return True
    if {"Yes", "No"} & set(row):
        raise UsageError(f"a row of {row[0]} does not fit the header, as after a stray comma")
    return False


def _csv_entry(table: Table, cells: list[str], row: dict[str, str]) -> QuotedEntry:
    time = "GPU Time (sec)" if row.get("GPU Time (sec)") else "CPU Time (sec)"
    noise = _noise(table.header, cells, time) if time in row else ""
    rate = next((cell for name, cell in row.items() if name.startswith("GlobalMem BW")), "")
    texts = row.get(time), noise, row.get("Samples"), rate
    figures = [table.number(cell) if cell and cell != "inf" else None for cell in texts]
    entry = QuotedEntry("skipped") if row["Skipped"] == "Yes" else _summary(*figures)
    if entry.time_ns and time.startswith("CPU"):
        entry.notes.append(ON_CPU)
    return entry


def from_csv(text: Text) -> Contents | None:
    """Read nvbench's CSV, or return None if the text is not that."""
    quotes = []
    device_names = {}
    for table in tables.find(text, "Device Name", "Benchmark", "Skipped", is_row=_is_csv_row):
        axes = _csv_axes(table)
        for cells, row in zip(table.rows, table.records(), strict=True):
            entry = _csv_entry(table, cells, row)
            values = {name: axis_value(table.number.value(row[name])) for name in axes if row[name]}
            device = {"device": axis_value(row["Device"])} if row["Device"] else {}
            quotes.append(Quote(row["Benchmark"], device | values, entry))
            device_names[row["Device"]] = row["Device Name"]
    if not quotes:
        return None
    return Contents(quotes, Machine(" and ".join(filter(None, device_names.values())), {}))


def _markdown_entry(table: Table, cells: list[str], row: dict[str, str], time: str) -> QuotedEntry:
    amount, _, unit = row[time].partition(" ")
    noise = _noise(table.header, cells, time).removesuffix("%")
    rate = re.fullmatch(r"([\d.]+) ([KMGT]?)B/s", row.get("GlobalMem BW", ""))
    return timed(
        microseconds(float(amount), unit),
        noise=float(noise) / 100 if tables.is_number(noise) else None,
        samples=int(row["Samples"].removesuffix("x")),
        gbs=float(rate[1]) * PREFIXES[rate[2]] if rate else None,
        notes=list(MARKDOWN_TIMES[time]),
    )


def from_markdown(text: Text) -> Contents | None:
    """Read the tables that nvbench prints, or return None if the text has none.

    The headings above a table name its benchmark and its device.
    """
    quotes = []
    device_names = {}
    benchmark = "benchmark"
    device = 0
    read_to = 0
    for table in tables.find(text, "Samples", "(Min )?[CG]PU Time", delimiters=["|"]):
        for line in map(str.strip, text.lines[read_to : table.line]):
            if heading := re.fullmatch(r"#{3} \[(\d{1,4})\] (.*)", line):
                device = int(heading[1])
                device_names[device] = heading[2]
            elif line.startswith("## "):
                benchmark = line.removeprefix("## ")
        read_to = table.line
        time = next(filter(table.column, MARKDOWN_TIMES))
        axes = [name for name in table.header[: table.header.index("Samples")] if name not in SUMMARIES]
        for cells, row in zip(table.rows, table.records(), strict=True):
            entry = _markdown_entry(table, cells, row, time)
            values = {"device": device} if "GPU" in time else {}
            quotes.append(Quote(benchmark, values | {name: axis_value(row[name]) for name in axes}, entry))
    if not quotes:
        return None
    return Contents(quotes, Machine(" and ".join(device_names.values()), {}) if device_names else None)
