"""Read cutlass_profiler, hipblaslt-bench and rocblas-bench: a problem's arguments, and then its time."""

import re
from collections.abc import Sequence
from typing import Any

from slowcase.model.measurements import Status
from slowcase.reading import tables
from slowcase.reading.columns import telling_apart
from slowcase.reading.quotes import Contents, Quote, axis_value, timed
from slowcase.reading.tables import Table, Text

ALWAYS_AXES = r"[mnkMNK]|[hwcrs]|trans[AB]|batch_count|a_type"
FAULTS: dict[str, Status] = {
    "incorrect": "wrong",
    "failed": "failed",
    "not_run": "skipped",
    "not_supported": "skipped",
    "invalid_problem": "skipped",
}
RATE = r"(hipblaslt|rocblas)-Gflops"
FIRST_RESULT = rf"{RATE}|total_gran|.*(freq|MCLK)\d*"
CUTLASS_FIELDS = ("Provider", "Operation", "Disposition", "Runtime", "FLOPs", "Bytes")
NO_ARGUMENT = r"Problem|Provider|Operation(Kind)?|Disposition|Status|Bytes|Flops|Runtime.*|.*/.*|GFLOPs"


def _with_axes(quotes: Sequence[Quote]) -> Contents:
    """Keep as axes only the sizes, and the arguments that tell two rows apart.

    Other arguments that never change become settings.
    """
    names = dict.fromkeys(name for quote in quotes for name in quote.values)
    cells = {name: [quote.values.get(name) for quote in quotes] for name in names}
    axes = [name for name in names if re.fullmatch(ALWAYS_AXES, name)]
    known: list[list[Any]] = [[quote.contender for quote in quotes], *(cells[name] for name in axes)]
    axes += telling_apart(known, cells)
    settings = {
        name: str(column[0]) for name, column in cells.items() if name not in axes and len(set(column)) == 1
    }
    for quote in quotes:
        quote.values = {name: value for name, value in quote.values.items() if name in axes}
    return Contents(list(quotes), settings=settings)


def _cutlass_quote(row: dict[str, str], arguments: Sequence[str], number: tables.Numbers) -> Quote:
    runtime, flops, moved = (number(row.get(name) or "0") for name in ("Runtime", "Flops", "Bytes"))
    verdict = row.get("Disposition", "").lower().replace(" ", "_")
    entry = timed(1e3 * runtime, status=FAULTS.get(verdict, "ok" if runtime else "skipped"))
    if entry.status != "ok":
        entry.reason = f"cutlass_profiler says {verdict}" if verdict in FAULTS else "it has no time"
    provider = row.get("Provider", "CUTLASS")
    name = row["Operation"] if provider == "CUTLASS" else f"{provider} {row['Operation']}"
    values = {argument: axis_value(number.value(row[argument])) for argument in arguments}
    return Quote(name, values, entry, flops or None, moved or None)


def _cutlass_report(text: Text) -> list[Quote]:
    """Read what cutlass_profiler prints, which is a block of "name: value" lines for each result."""
    blocks: list[tuple[dict[str, str], dict[str, str]]] = []  # each has its fields and its arguments
    for line in text.lines:
        name, _, value = line.strip().partition(": ")
        if name == "Provider" or (name == "Operation" and not blocks):  # an excerpt may start late
            blocks.append(({}, {}))
        if not blocks:
            continue
        fields, arguments = blocks[-1]
        if name in CUTLASS_FIELDS:
            fields[name.capitalize()] = re.sub(r" +(ms|flops|bytes)$", "", value.strip())
        elif name == "Arguments" or name.startswith("--"):
            arguments.update(re.findall(r"--(\w+)=(\S+)", line))
    number = tables.Numbers([], ",")
    return [
        _cutlass_quote(arguments | fields, list(arguments), number)
        for fields, arguments in blocks
        if "Operation" in fields
    ]


def from_cutlass(text: Text) -> Contents | None:
    """Read cutlass_profiler's CSV or its printed report, or return None if the text is neither."""
    quotes = []
    for table in tables.find(text, "Problem", "Operation", "Disposition", "Runtime"):
        arguments = [name for name in table.header if not re.fullmatch(NO_ARGUMENT, name)]
        quotes += [_cutlass_quote(row, arguments, table.number) for row in table.records()]
    quotes = quotes or _cutlass_report(text)
    return _with_axes(quotes) if quotes else None


def _solution(text: Text, table: Table) -> str:
    """Return the number of a table's solution, such as "[3]", or an empty string.

    hipblaslt-bench numbers each solution that it tries, and repeats the best under "Winner:".
    """
    numbered = re.match(r"\[\d+\]", table.header[0])
    is_winner = any("Winner" in line for line in text.lines[max(0, table.line - 2) : table.line + 1])
    return numbered[0] if numbered and not is_winner else ""


def from_rocm(text: Text) -> Contents | None:
    """Read the tables of hipblaslt-bench or rocblas-bench, or return None if the text has none."""
    bench_tables = tables.find(text, RATE, "us")
    solutions = [_solution(text, table) for table in bench_tables]
    are_several = bool(set(solutions) - {"", "[0]"})
    quotes = []
    for table, solution in zip(bench_tables, solutions, strict=True):
        table.header[0] = table.header[0].rpartition(":")[2].strip()
        rate = table.column(RATE)
        arguments = table.header[: table.header.index(table.column(FIRST_RESULT))]
        library = rate.partition("-")[0]
        name = f"{library} {solution}" if are_several and solution else library
        for row in table.records():
            entry = timed(table.number(row["us"]), tflops=table.number(row[rate]) / 1e3)
            if "failed" in (row.get("atol"), row.get("rtol")):
                entry.status = "wrong"
                entry.reason = "it failed hipblaslt-bench's check"
            values = {argument: axis_value(table.number.value(row[argument])) for argument in arguments}
            quotes.append(Quote(name, values, entry))
    return _with_axes(quotes) if quotes else None
