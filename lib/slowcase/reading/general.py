"""Tables of any columns, such as Triton's perf_report: a row for each case, a column for each contender."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, Literal

from slowcase.errors import UsageError, unknown
from slowcase.model.measurements import Beside, QuotedEntry
from slowcase.reading import pasted, tables, units
from slowcase.reading.columns import LAUNCHES, Column
from slowcase.reading.formulas import Formula
from slowcase.reading.hints import Hints
from slowcase.reading.quotes import MAX_RESULTS, TOO_MANY, Contents, Quote, axis_value, numbered, timed
from slowcase.reading.roles import Roles, assign
from slowcase.reading.tables import SPACES, Numbers, Table, Text

MAX_COLUMNS = 256
NO_TIMES = {
    "value": "The table gives no unit of time or rate: pass --unit, such as TFLOPS, GB/s or ms.",
    "tflops": "The table does not give the work, so there are no times: pass --flops.",
    "gbs": "The table does not give the work, so there are no times: pass --bytes.",
}
TOTAL = re.compile(
    r"((grand |sub)?totals?|overall|average|avg\.?|geo(metric)?[ .]*mean)( \(.*\))?:?", re.IGNORECASE
)
TOTAL_OF_NUMBERS = re.compile(
    r"sum|mean|median|min|max|all", re.IGNORECASE
)  # among words, these are operations
BATCH = r"b|bs|batch|batch_?(size|count)"


def _columns(table: Table) -> list[Column]:
    """Without pandas's index."""
    if len(table.header) > MAX_COLUMNS:
        raise UsageError(f"the table at line {table.line + 1} has more than {MAX_COLUMNS} columns")
    for row in table.rows:
        if len(row) > len(table.header) or (table.delimiter == SPACES and len(row) < len(table.header)):
            raise UsageError(f"the row {' '.join(row)[:60]!r} does not have the header's columns")
    columns = [
        Column("" if name == "Unnamed: 0" else name, cells)
        for name, *cells in zip_longest(table.header, *table.rows, fillvalue="")
    ]
    first, second = columns[:2]
    is_index = first.is_whole and (first.cells[0] == "0" or second.is_text or second.is_parameter)
    kept = columns[1:] if is_index and not first.header else columns
    return [column for column in kept if column.header or any(column.cells)]


def _without_totals(table: Table, notes: list[str]) -> None:
    def label(row: Sequence[str]) -> str:
        return next((cell for cell in row if cell), "")

    among_numbers = 2 * sum(tables.is_number(label(row)) for row in table.rows) >= len(table.rows)

    def is_total(row: Sequence[str]) -> bool:
        return bool(TOTAL.fullmatch(label(row)) or (among_numbers and TOTAL_OF_NUMBERS.fullmatch(label(row))))

    if (totals := [label(row) for row in table.rows if is_total(row)]) and len(totals) < len(table.rows):
        notes.append(f"Rows left out, as they sum up others: {', '.join(dict.fromkeys(totals))}.")
        table.rows = [row for row in table.rows if not is_total(row)]


def _entry(
    cell: str,
    column: Column,
    number: Numbers,
    unit: units.Unit | None,
    flops: float | None,
    moved: float | None,
) -> QuotedEntry:
    if pasted.is_absent(cell):
        reason = f"the table says {cell}" if any(map(str.isalpha, cell)) else "it has no figure"
        return QuotedEntry("failed" if pasted.FAILED.fullmatch(cell) else "skipped", reason)
    if not (figure := units.in_cell(cell)):
        raise UsageError(f"{cell[:40]!r}, in the column {column.header!r}, should be a number")
    amount, unit = number(figure[0]), figure[1] or column.unit or unit
    if figure[1] in (units.OTHER, units.COUNTED) and column.is_measured:
        raise UsageError(f"{cell!r} does not have the unit of its column, {column.header!r}")
    if not figure[1] and column.unit and not column.has_unit_in_header and amount:
        raise UsageError(f"{cell!r}, in the column {column.header!r}, lacks the unit that other cells have")
    if not unit or unit in (units.OTHER, units.COUNTED):
        return QuotedEntry(value=amount, is_rate=unit == units.COUNTED)
    if not amount:
        return QuotedEntry("skipped", "its figure is 0")
    if unit.kind == "time":
        return timed(amount * unit.size)
    if amount < 0:
        raise UsageError(f"{amount} cannot be a rate")
    rate, work = (
        amount * unit.size,
        (flops and flops / 1e6) if unit.kind == "tflops" else (moved and moved / 1e3),
    )
    return timed(*[work / rate] if work else [], **{unit.kind: rate})


def _product(axes: Sequence[Column]) -> Formula | None:
    sides = [axis.header for axis in axes if axis.header.upper() in ("M", "N", "K")]
    batch = [axis.header for axis in axes if re.fullmatch(BATCH, axis.header.lower())]
    return Formula("*".join(["2", *batch, *sides])) if len(sides) == 3 else None


def _filled_down(rows: Sequence[Sequence[str]], everywhere: bool) -> list[tuple[str, ...]]:
    filled = [tuple(rows[0])]
    for row in rows[1:]:
        end = len(row) if everywhere else next((at for at, cell in enumerate(row) if cell), 0)
        filled.append(tuple(cell or (filled[-1][at] if at < end else "") for at, cell in enumerate(row)))
    return filled


def _cases(axes: Sequence[Column], number: Numbers, count: int) -> Iterator[dict[str, Any]]:
    """A blank repeats the cell above it if it starts its row, or if that tells more rows apart."""
    names = numbered([axis.header or "row" for axis in axes])
    rows = [[axis.cells[index] for axis in axes] for index in range(count)]
    for row in max(_filled_down(rows, False), _filled_down(rows, True), key=lambda each: len(set(each))):
        values = (cell if axis.is_text else number.value(cell) for axis, cell in zip(axes, row, strict=True))
        yield dict(zip(names, map(axis_value, values), strict=True))


def _watched(roles: Roles) -> dict[Column, Literal["higher", "lower", "unknown"]]:
    """Return the columns that are left out and yet may measure speed, with the direction that is faster."""
    watched: dict[Column, Literal["higher", "lower", "unknown"]] = {}
    for column, reason in roles.left_out.items():
        if reason == "not asked for" or column.is_text or column.why_no_result(set()) or reason == "a ratio":
            continue
        if reason == "a statistic" or not column.unit:  # a maximum is too noisy to fail a gate
            watched[column] = "unknown"
        elif column.unit != units.OTHER:
            watched[column] = "lower" if column.unit.kind == "time" else "higher"
    return watched


def _figure_in(cell: str, number: Numbers, unit: units.Unit | None = None) -> float | None:
    figure = units.in_cell(cell)
    return number(figure[0]) * (figure[1] or unit or units.OTHER).size if figure else None


def _quotes(
    table: Table, roles: Roles, hints: Hints, labels: dict[str, str], notes: list[str]
) -> list[Quote]:
    for column in roles.contenders:
        if hints.unit and column.has_unit_in_header and column.unit != hints.unit:
            raise UsageError(f"the column {column.header!r} has its own unit, which is not that of --unit")
    numeric = [*roles.contenders, *(other for other in (*roles.axes, *roles.left_out) if not other.is_text)]
    unit_column = next(
        (other for other in (*roles.axes, *roles.left_out) if other.reads("(.* )?units?")), None
    )
    number = Numbers(
        [figure for column in numeric for figure, _ in column.figures], table.delimiter, hints.decimal
    )
    product, quotes = None if hints.flops else _product(roles.axes), []
    if product and any(
        (column.unit or hints.unit or units.OTHER).kind == "tflops" for column in roles.contenders
    ):
        notes.append(f"The work is taken to be {product.text}: pass --flops if it is not.")
    counts, watched = (
        next((column for column in roles.left_out if column.reads(LAUNCHES)), None),
        _watched(roles),
    )
    for index, values in enumerate(_cases(roles.axes, number, len(table.rows))):
        flops, moved = (
            formula(values) if formula else None for formula in (hints.flops or product, hints.bytes)
        )
        unit = units.UNITS.get(unit_column.cells[index].lower(), units.OTHER) if unit_column else hints.unit
        launches = _figure_in(counts.cells[index], number) if counts else None
        for column, name in roles.contenders.items():
            entry = _entry(column.cells[index], column, number, unit, flops, moved)
            entry.launches = None if launches is None else int(launches)
            quotes.append(Quote(name, labels | values, entry, flops, moved))
        entry.beside = {
            column.header: Beside(figure, is_better)
            for column, is_better in watched.items()
            if (figure := _figure_in(column.cells[index], number, column.unit))
        }
    return quotes


def from_text(text: Text, hints: Hints) -> Contents | None:
    notes: list[str] = []
    found = [(title, table) for title, table in pasted.find(text) if table.rows]
    for _, table in found:
        _without_totals(table, notes)
    columns = [_columns(table) for _, table in found]
    for name in (*(hints.axes or ()), *(hints.contenders or ())) if found else ():
        if not any(column.is_among([name]) for each in columns for column in each):
            raise unknown("column", name, {column.header: None for each in columns for column in each})
    # Beside tables with units, one without is of something else, such as the machine.
    needs_units = not (hints.unit or hints.contenders) and any(
        c.is_measured for each in columns for c in each
    )
    kept, reason = [], ""
    for (title, table), each in zip(found, columns, strict=True):
        roles = (
            assign(each, hints) if any(c.is_measured if needs_units else c.figures for c in each) else Roles()
        )
        if roles.contenders:
            kept.append((title, table, roles))
        else:
            reason = reason or (str(roles) if roles.left_out else "")
            notes.append(f"The table at line {table.line + 1} is left out, as it gives no time or rate.")
    if not kept:
        if reason:
            raise UsageError(f"its table has no time or rate. {reason} To take a column, pass --contenders")
        return None
    if sum(len(table.rows) * len(roles.contenders) for _, table, roles in kept) > MAX_RESULTS:
        raise UsageError(TOO_MANY)
    quotes = []
    for label, (_, table, roles) in zip(
        numbered([title or "table" for title, _, _ in kept]), kept, strict=True
    ):
        quotes += _quotes(table, roles, hints, {"table": label} if kept[1:] else {}, notes)
        notes.append(str(roles))
    untimed = [quote.entry for quote in quotes if not quote.entry.time_ns]
    advice = [
        note for figure, note in NO_TIMES.items() if any(getattr(e, figure) is not None for e in untimed)
    ]
    unused = hints.unused("unit", "flops", "bytes", "axes", "contenders")
    return Contents(quotes, notes=[*advice, *dict.fromkeys(notes), *unused])
