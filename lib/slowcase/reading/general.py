"""Read any table, such as Triton's perf_report, with a row for each case and a column for each contender."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Literal

from slowcase.errors import UsageError, unknown
from slowcase.model.measurements import Beside, QuotedEntry
from slowcase.reading import pasted, tables, units
from slowcase.reading.columns import (
    A_RATIO,
    A_STATISTIC,
    CHECK,
    COUNT,
    LAUNCHES,
    NOT_ASKED_FOR,
    SHARE_OF_PEAK,
    Column,
)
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
# These label a total only among numbers. Among words, they are the names of operations.
TOTAL_OF_NUMBERS = re.compile(r"sum|mean|median|min|max|all", re.IGNORECASE)
FAILS_A_CHECK = re.compile(r"fail(ed)?|false|no|wrong|incorrect|mismatch|error|[✗✘❌]", re.IGNORECASE)
MATMUL_SIDES = ("M", "N", "K")
BATCH = r"b|bs|batch|batch_?(size|count)"


def _columns(table: Table) -> list[Column]:
    """Return the table's columns, without pandas's index and without those that are wholly empty."""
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


def _label(row: Sequence[str]) -> str:
    return next((cell for cell in row if cell), "")


def _drop_totals(table: Table, notes: list[str]) -> list[Sequence[str]]:
    """Remove the rows that sum up others, add a note that names them, and return them."""
    among_numbers = 2 * sum(tables.is_number(_label(row)) for row in table.rows) >= len(table.rows)

    def is_total(row: Sequence[str]) -> bool:
        return bool(
            TOTAL.fullmatch(_label(row)) or (among_numbers and TOTAL_OF_NUMBERS.fullmatch(_label(row)))
        )

    totals: list[Sequence[str]] = list(filter(is_total, table.rows))
    if not 0 < len(totals) < len(table.rows):
        return []
    notes.append(f"Rows left out, as they sum up others: {', '.join(dict.fromkeys(map(_label, totals)))}.")
    table.rows = [row for row in table.rows if not is_total(row)]
    return totals


def _entry(
    cell: str,
    column: Column,
    number: Numbers,
    row_unit: units.Unit | None,
    flops: float | None,
    moved: float | None,
) -> QuotedEntry:
    """Read one cell of a contender. A rate gives a time too, if the row's `flops` or bytes `moved` are known.

    `row_unit` applies where neither the cell nor its column has a unit.
    """
    if pasted.is_absent(cell):
        reason = f"the table says {cell}" if any(map(str.isalpha, cell)) else "it has no figure"
        return QuotedEntry("failed" if pasted.FAILED.fullmatch(cell) else "skipped", reason)
    figure = units.in_cell(cell)
    if not figure:
        raise UsageError(f"{cell[:40]!r}, in the column {column.header!r}, should be a number")
    digits, cell_unit = figure
    amount = number(digits)
    unit = cell_unit or column.unit or row_unit
    if cell_unit in (units.OTHER, units.COUNTED) and column.is_measured:
        raise UsageError(f"{cell!r} does not have the unit of its column, {column.header!r}")
    if not cell_unit and column.unit and not column.has_unit_in_header and amount:
        raise UsageError(f"{cell!r}, in the column {column.header!r}, lacks the unit that other cells have")
    if unit and unit != units.OTHER and not amount:
        return QuotedEntry("skipped", "its figure is 0", is_zero=True)
    if not unit or unit in (units.OTHER, units.COUNTED):
        return QuotedEntry(value=amount, is_rate=unit == units.COUNTED)
    if unit.kind == "time":
        return timed(amount * unit.size)
    if amount < 0:
        raise UsageError(f"{amount} cannot be a rate")
    rate = amount * unit.size
    # The work is scaled so that, over the rate, it gives microseconds.
    work = (flops or 0) / 1e6 if unit.kind == "tflops" else (moved or 0) / 1e3
    times_us = [work / rate] if work else []
    return timed(*times_us, **{unit.kind: rate})


def _matmul_flops(axes: Sequence[Column]) -> Formula | None:
    """Return the formula for a matmul's work, if the axes are named as a matmul's sides."""
    sides = [axis.header for axis in axes if axis.header.upper() in MATMUL_SIDES]
    batch = [axis.header for axis in axes if re.fullmatch(BATCH, axis.header.lower())]
    return Formula("*".join(["2", *batch, *sides])) if len(sides) == len(MATMUL_SIDES) else None


def _filled_down(rows: Sequence[Sequence[str]], everywhere: bool) -> list[tuple[str, ...]]:
    """Fill blank cells from the row above: all of them if `everywhere`, else those that start a row."""
    filled = [tuple(rows[0])]
    for row in rows[1:]:
        end = len(row) if everywhere else next((at for at, cell in enumerate(row) if cell), 0)
        filled.append(tuple(cell or (filled[-1][at] if at < end else "") for at, cell in enumerate(row)))
    return filled


def _cases(axes: Sequence[Column], number: Numbers, count: int) -> Iterator[dict[str, Any]]:
    """Yield the values of the axes for each of `count` rows.

    A blank repeats the cell above it if it starts its row, or if that tells more rows apart.
    """
    names = numbered([axis.header or "row" for axis in axes])
    rows = [[axis.cells[index] for axis in axes] for index in range(count)]
    fillings = _filled_down(rows, everywhere=False), _filled_down(rows, everywhere=True)
    for row in max(fillings, key=lambda filled: len(set(filled))):
        values = (cell if axis.is_text else number.value(cell) for axis, cell in zip(axes, row, strict=True))
        yield dict(zip(names, map(axis_value, values), strict=True))


def _watched(roles: Roles) -> dict[Column, Beside]:
    """Return the columns that are left out and yet may measure speed, each with how to judge it."""
    watched = {}
    counts = [column for column in roles.left_out if column.reads(COUNT) and not column.reads(LAUNCHES)]
    if any(column.subject[1] == "total" for column in roles.contenders):  # of so many runs
        watched = dict.fromkeys(counts, Beside(0, "higher", is_decisive=False))
    for column, reason in roles.left_out.items():
        if reason == NOT_ASKED_FOR or column.is_text:
            continue
        if column.reads(SHARE_OF_PEAK):
            watched[column] = Beside(0, "higher", is_decisive=False)
        elif column.reads("(.* )?cycles"):
            watched[column] = Beside(0, "lower", is_decisive=False)
        elif column.why_no_result(set()) or reason == A_RATIO:
            continue
        elif reason == A_STATISTIC or not column.unit:  # a maximum is too noisy to fail a gate
            watched[column] = Beside(0, "unknown")
        elif column.unit != units.OTHER:
            is_over_runs = bool(counts) and column.subject[1] == "total"
            watched[column] = Beside(0, _is_better(column.unit), is_decisive=not is_over_runs)
    return watched


def _is_better(unit: units.Unit) -> Literal["higher", "lower"]:
    return "lower" if unit.kind == "time" else "higher"


def _totals_beside(
    table: Table, roles: Roles, totals: Sequence[Sequence[str]], number: Numbers
) -> dict[str, Beside]:
    """Return the figures of the rows that sum up others. They may take in time that no other row has."""
    beside = {}
    for row in totals:
        cells = dict(zip(table.header, row, strict=False))
        for column in roles.contenders:
            with suppress(UsageError):  # it may be written in a way of its own
                if column.unit and (figure := _figure_in(cells.get(column.header, ""), number, column.unit)):
                    beside[f"{_label(row)} of {column.header}"] = Beside(
                        figure, _is_better(column.unit), False
                    )
    return beside


def _figure_in(cell: str, number: Numbers, unit: units.Unit | None = None) -> float | None:
    """Return a cell's figure, scaled by its own unit or else by `unit`, or None if it has no figure."""
    figure = units.in_cell(cell)
    if not figure:
        return None
    digits, cell_unit = figure
    return number(digits) * (cell_unit or unit or units.OTHER).size


def _quotes(
    table: Table,
    roles: Roles,
    hints: Hints,
    labels: dict[str, str],
    totals: Sequence[Sequence[str]],
    notes: list[str],
) -> list[Quote]:
    """Return a quote for each row and contender. `labels` are more axes, whose values all rows share."""
    for column in roles.contenders:
        if hints.unit and column.has_unit_in_header and column.unit != hints.unit:
            raise UsageError(f"the column {column.header!r} has its own unit, which is not that of --unit")
    others = [*roles.axes, *roles.left_out]
    numeric = [*roles.contenders, *(column for column in others if not column.is_text)]
    figures = [digits for column in numeric for digits, _ in column.figures]
    number = Numbers(figures, table.delimiter, hints.decimal)
    unit_column = next((column for column in others if column.reads("(.* )?units?")), None)
    launch_column = next((column for column in roles.left_out if column.reads(LAUNCHES)), None)
    watched = _watched(roles)
    # With several contenders, a row's check does not say which of them failed it.
    check_columns = [
        column for column in roles.left_out if column.reads(CHECK) and len(roles.contenders) == 1
    ]
    doubted = [column for column in roles.left_out if column.reads(CHECK) and len(roles.contenders) > 1]

    work = hints.flops or _matmul_flops(roles.axes)
    kinds = {(column.unit or hints.unit or units.OTHER).kind for column in roles.contenders}
    if work and not hints.flops and "tflops" in kinds:
        notes.append(f"The work is taken to be {work.text}: pass --flops if it is not.")

    quotes = []
    for index, values in enumerate(_cases(roles.axes, number, len(table.rows))):
        flops = work(values) if work else None
        moved = hints.bytes(values) if hints.bytes else None
        unit = units.UNITS.get(unit_column.cells[index].lower(), units.OTHER) if unit_column else hints.unit
        launches = _figure_in(launch_column.cells[index], number) if launch_column else None
        checks = [column.cells[index] for column in check_columns]
        for column, name in roles.contenders.items():
            entry = _entry(column.cells[index], column, number, unit, flops, moved)
            if failure := next((cell for cell in checks if FAILS_A_CHECK.fullmatch(cell)), None):
                entry = QuotedEntry("wrong", f"the table says {failure}")
            entry.launches = None if launches is None else int(launches)
            quotes.append(Quote(name, labels | values, entry, flops, moved))
        # The watched columns are kept once for a row, with its last contender.
        entry.beside = {
            column.header: judged._replace(value=figure)
            for column, judged in watched.items()
            if (figure := _figure_in(column.cells[index], number, column.unit))
        }
        for column in doubted:
            has_failed = FAILS_A_CHECK.fullmatch(column.cells[index])
            entry.beside[column.header] = Beside(2 if has_failed else 1, "lower", is_decisive=False)
    entry.beside |= _totals_beside(table, roles, totals, number)
    return quotes


def _check_named_columns(columns: Sequence[Column], hints: Hints) -> None:
    """Raise a UsageError if the user has named a column that no table has."""
    for name in (*(hints.axes or ()), *(hints.contenders or ())):
        if not any(column.is_among([name]) for column in columns):
            raise unknown("column", name, {column.header: None for column in columns})


def _with_results(
    titled: Sequence[tuple[str, Table]], hints: Hints, notes: list[str]
) -> list[tuple[str, Table, Roles]]:
    """Return the tables that have a contender, each with its title and the roles of its columns.

    Each other table gets a note. If none is kept though one had figures, raise a UsageError that says why.
    """
    columns_by_table = [_columns(table) for _, table in titled]
    all_columns = [column for columns in columns_by_table for column in columns]
    _check_named_columns(all_columns, hints)
    # Beside tables with units, one without is of something else, such as the machine.
    needs_units = not (hints.unit or hints.contenders) and any(column.is_measured for column in all_columns)
    kept = []
    reason = ""
    for (title, table), columns in zip(titled, columns_by_table, strict=True):
        may_have_results = any(column.is_measured if needs_units else column.figures for column in columns)
        roles = assign(columns, hints) if may_have_results else Roles()
        if roles.contenders:
            kept.append((title, table, roles))
            continue
        if roles.left_out and not reason:
            reason = str(roles)
        notes.append(f"The table at line {table.line + 1} is left out, as it gives no time or rate.")
    if reason and not kept:
        raise UsageError(f"its table has no time or rate. {reason} To take a column, pass --contenders")
    return kept


def _advice(quotes: Sequence[Quote]) -> list[str]:
    """Return the notes that say which option would give a time to the results that lack one."""
    untimed = [quote.entry for quote in quotes if not quote.entry.time_ns]
    return [
        note
        for figure, note in NO_TIMES.items()
        if any(getattr(entry, figure) is not None for entry in untimed)
    ]


def from_text(text: Text, hints: Hints) -> Contents | None:
    """Read every table of figures in the text, or return None if it has none."""
    titled = [(title, table) for title, table in pasted.find(text) if table.rows]
    if not titled:
        return None
    notes: list[str] = []
    totals = {table.line: _drop_totals(table, notes) for _, table in titled}
    kept = _with_results(titled, hints, notes)
    if not kept:
        return None
    if sum(len(table.rows) * len(roles.contenders) for _, table, roles in kept) > MAX_RESULTS:
        raise UsageError(TOO_MANY)
    quotes = []
    titles = numbered([title or "table" for title, _, _ in kept])
    for title, (_, table, roles) in zip(titles, kept, strict=True):
        labels = {"table": title} if len(kept) > 1 else {}
        quotes += _quotes(table, roles, hints, labels, totals[table.line], notes)
        notes.append(str(roles))
    unused = hints.unused("unit", "flops", "bytes", "axes", "contenders")
    return Contents(quotes, notes=[*_advice(quotes), *dict.fromkeys(notes), *unused])
