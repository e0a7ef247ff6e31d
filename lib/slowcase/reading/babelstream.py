"""Read BabelStream's text and CSV. The time is the best one, from which it works out its rate."""

import re
from collections.abc import Mapping, Sequence

from slowcase.model.measurements import Machine, QuotedEntry
from slowcase.reading import tables
from slowcase.reading.quotes import Contents, Quote, axis_value, timed

SIZES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
RATE = re.compile(r"(?i)(?:max_)?([kmgt]i?)b(?:ytes)?(?:/s|/sec|_per_sec)")
DELIMITERS = (*tables.DELIMITERS, tables.SPACES)
FACT = re.compile(r"(Version|Implementation|Precision|Array size|Driver): (.+)|Using \w+ (device):? (.+)")
FAILED = re.compile("Validation failed|FAILED validation")
NO_RATES = ("", "nan", "-nan", "inf")
PRECISIONS = {"4": "float", "8": "double"}  # by the bytes of an element
FIGURES_IN_A_ROW = 4  # at least, after the function's name
MAX_FAULT_LENGTH = 100


def _is_row(header: list[str], row: list[str]) -> bool:
    cells = row[1 : 1 + FIGURES_IN_A_ROW]
    figures = [cell for cell in cells if tables.is_number(cell) or cell.lower() in NO_RATES]
    return len(figures) == FIGURES_IN_A_ROW and row[0].isalpha()


def _faults(lines: Sequence[str]) -> list[str]:
    """Return the lines in which BabelStream says that its own check failed."""
    return [line.strip() for line in lines if FAILED.search(line)]


def _rate_column(table: tables.Table) -> tuple[int, float]:
    """Return the position of the rate's column, and the bytes in its unit. The best time follows it."""
    rates = enumerate(map(RATE.fullmatch, table.header))
    return next((position, SIZES[rate[1].lower()]) for position, rate in rates if rate)


def _array(table: tables.Table, row: Mapping[str, str], facts: Mapping[str, str]) -> tuple[str | None, float]:
    """Return an array's precision and bytes. The CSV has them in each row, and the text above its table."""
    if "n_elements" in row:
        return PRECISIONS.get(row["sizeof"]), table.number(row["n_elements"]) * table.number(row["sizeof"])
    size = re.match(r"([\d.]+) ([KMGT]i?)B", facts.get("Array size", ""))
    size_bytes = float(size[1]) * SIZES[size[2].lower()] if size else 0
    return facts.get("Precision"), size_bytes


def _quotes(table: tables.Table, facts: Mapping[str, str], faults: Sequence[str]) -> list[Quote]:
    quotes = []
    rate_at, unit_bytes = _rate_column(table)
    for cells, row in zip(table.rows, table.records(), strict=True):
        function = cells[0]
        precision, size_bytes = _array(table, row, facts)
        values = {
            "function": function,
            "precision": precision,
            "array_mb": axis_value(round(size_bytes / 1e6, 1)) or None,
        }
        if {cells[rate_at].lower(), cells[rate_at + 1].lower()} & set(NO_RATES):
            entry = QuotedEntry("skipped", "it has no figure")
        else:
            seconds = table.number(cells[rate_at + 1])
            rate = table.number(cells[rate_at])
            entry = timed(1e6 * seconds, gbs=rate * unit_bytes / 1e9, is_rounded=True)
        # The sum is Dot's alone, while all the functions write the arrays.
        its_faults = [fault for fault in faults if function == "Dot" or "sum" not in fault]
        if its_faults:
            entry.status = "wrong"
            entry.reason = its_faults[0][:MAX_FAULT_LENGTH]
        quotes.append(Quote("BabelStream", values, entry))
    return quotes


def from_text(text: tables.Text) -> Contents | None:
    """Read BabelStream's tables, or return None if the text has none."""
    quotes = []
    facts = {}
    read_to = 0
    for table in tables.find(text, "[Ff]unction", RATE.pattern, is_row=_is_row, delimiters=DELIMITERS):
        above = text.lines[read_to : table.line]
        read_to = table.line
        for line in above:
            if fact := FACT.fullmatch(line.strip()):
                facts[fact[1] or fact[3]] = fact[2] or fact[4]
        quotes += _quotes(table, facts, _faults(above))
    if not quotes:
        return None
    versions = {
        name.lower(): facts[name] for name in ("Version", "Implementation", "Driver") if name in facts
    }
    notes = []
    if faults := _faults(text.lines):
        notes.append(f"BabelStream's own check failed: {faults[0][:MAX_FAULT_LENGTH]}")
    return Contents(quotes, Machine(facts.get("device", ""), versions), notes)
