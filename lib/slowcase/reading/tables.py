"""Find tables of known columns in text as people save and paste it, and read their numbers."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from slowcase.errors import UsageError, counted

MAX_COLUMNS = 4096
MAX_LINE = 100_000  # characters
MAX_LINES = 2_000_000
SPACES = " "
ALIGNED = "  "  # between aligned cells there are two or more, so a cell may hold one
DELIMITERS = (",", ";", "\t", "|")
NUMBER = re.compile(r"[+-]?(\d{1,40}([.,' ]\d{3}){0,12}([.,]\d{0,40})?|[.,]\d{1,40})([eE][+-]?\d{1,3})?")
# What can only be a decimal mark: after another kind, or where a thousands mark could not stand.
DECIMAL = (
    r"^[+-]?(0?{0}\d|\d{{4,}}{0}\d|[\d' {1}]*[' {1}]\d+{0}\d)"
    r"|{0}(\d{{1,2}}|\d{{4,}})($|[eE])|{0}\d+[eE]|{1}\d{{3}}{1}"
)
ONLY_POINT = re.compile(DECIMAL.format(r"\.", ","))
ONLY_COMMA = re.compile(DECIMAL.format(",", r"\."))
FILLER = re.compile(r"[-=:+|.,;\s]*|\s*(```|~~~).*|\s*#+( .*)?")
TOTALS = (["Total"], ["TOTAL"], ["Totals"], ["Grand Total"], ["Sum"])
RULE = re.compile(r"\s*-+( +-+)+\s*")
MOST_POINTS_IN_A_PROOF = 2  # a cell with more is no evidence of the decimal mark
LEAST_NUMBERS_AMONG_WORDS = 2  # for a line that is split at every space to count as a row that was left out
LEAST_CELLS_IN_ANOTHER_HEADER = 4  # fewer do not end the table above them


@dataclass
class Text:
    """A file's lines, and a record of those that its reader has left out."""

    lines: list[str]
    decimal: str | None = None  # the mark, if the user has named it
    left_out: list[int] = field(default_factory=list)  # lines that stand in a table, and do not fit it

    @cached_property
    def whole(self) -> str:
        """All the lines as one string."""
        return "\n".join(self.lines)

    def notes(self) -> list[str]:
        """Return a note on the lines that were left out, if there are any."""
        if not self.left_out:
            return []
        first = self.left_out[0]
        return [
            f"Left out, as not fitting the table: {counted(len(self.left_out), 'line')}. "
            f"The first is line {first + 1}: {self.lines[first].strip()[:60]}"
        ]


def is_number(cell: str) -> bool:
    """Say whether the cell is a number, with any locale's decimal and thousands marks."""
    return bool(NUMBER.fullmatch(cell))


def is_filler(line: str) -> bool:
    """Say whether the line is a blank row, a rule, a code fence or a comment."""
    return bool(FILLER.fullmatch(line))


def split(line: str, delimiter: str) -> list[str]:
    """Return a line's cells, without the empty ones at its end."""
    if delimiter == SPACES:
        cells = line.split()
    elif delimiter == ALIGNED:
        cells = re.split(r" {2,}|\t", line.strip())
    elif delimiter == "|":
        cells = line.strip().removeprefix("|").split("|")
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass
class Numbers:
    """A reader of numbers, which takes the decimal mark from what the `cells` around them prove."""

    cells: Sequence[str]
    delimiter: str
    decimal: str | None = None

    @cached_property
    def _mark(self) -> str | None:
        """The decimal mark that the user has named or a cell proves, or None if it is open."""
        if self.decimal:
            return self.decimal
        numbers = [
            cell for cell in self.cells if is_number(cell) and cell.count(".") <= MOST_POINTS_IN_A_PROOF
        ]
        proofs = {
            mark: next(filter(only.search, numbers), None)
            for mark, only in ((".", ONLY_POINT), (",", ONLY_COMMA))
        }
        if all(proofs.values()):
            raise UsageError(f"it mixes decimal points and commas, as in {proofs['.']} and {proofs[',']}")
        return next((mark for mark, proof in proofs.items() if proof), None)

    def __call__(self, cell: str) -> float:
        """Return the cell's number. Raise a UsageError if it has none, or one that could be read two ways."""
        if not is_number(cell):
            raise UsageError(f"{cell[:40]!r} should be a number")
        if cell.isdigit():
            return float(cell)
        # Only a file of commas quotes thousands, and only a locale of decimal commas writes semicolons.
        doubtful = ("," in cell and self.delimiter != ",") or ("." in cell and self.delimiter == ";")
        if doubtful and not self._mark:
            raise UsageError(
                f"{cell} could have a decimal or a thousands mark: name the decimal one, as in --decimal '.'"
            )
        whole, _, fraction = cell.partition(self._mark or ".")
        groups = re.split(r"[.,' ]", whole)
        if any(len(group) != 3 for group in groups[1:]) or re.search(r"[.,' ]", fraction):
            raise UsageError(f"{cell!r} should be a number")
        return float("".join(groups) + ("." + fraction if fraction else ""))

    def value(self, cell: str) -> str | float:
        """Return an axis's value: a number where the way of writing them matters, and otherwise the text."""
        return self(cell) if is_number(cell) and not cell.isdigit() else cell


@dataclass
class Table:
    """A header and the rows under it, as text."""

    header: list[str]
    rows: list[list[str]]
    delimiter: str
    line: int  # the header's, from zero
    decimal: str | None = None

    def columns(self, pattern: str) -> list[str]:
        """Return the names in the header that match the pattern."""
        return [name for name in self.header if re.fullmatch(pattern, name)]

    def column(self, pattern: str) -> str:
        """Return the first name in the header that matches the pattern, or an empty string."""
        return next(iter(self.columns(pattern)), "")

    def records(self) -> Iterator[dict[str, str]]:
        """Yield each row as a dict by column.

        Short rows get empty cells. Of two columns with one name, the first that is filled counts.
        """
        for row in self.rows:
            record = dict.fromkeys(self.header, "")
            for name, cell in zip(self.header, row, strict=False):
                record[name] = record[name] or cell
            yield record

    @cached_property
    def number(self) -> Numbers:
        """The reader of this table's numbers, which is called with a cell."""
        return Numbers([cell for row in self.rows for cell in row], self.delimiter, self.decimal)


def _aligned(line: str, header: str, rule: str) -> list[str] | None:
    """Cut a row into cells under a rule's dashes, or at its gaps, or where the names end, as pandas aligns.

    A rule also shows the empty cells. Return None if no way gives a cell for each name, since a shifted row
    would be misread.
    """
    starts = [dashes.start() for dashes in re.finditer("-+", rule)]
    if starts and not any(line[start - 1 : start].strip() for start in starts[1:]):
        return [line[start:end].strip() for start, end in pairwise([0, *starts[1:], len(line)])]
    ends = [name.end() for name in re.finditer(r"\S+( \S+)*", header)]
    cells = split(line, ALIGNED)
    if len(cells) == len(ends):
        return cells
    if all(line[end - 1 : end].strip() and not line[end : end + 1].strip() for end in ends):
        return [line[start:end].strip() for start, end in pairwise([0, *ends])]
    return None


def _has_figures(row: Sequence[str], delimiter: str) -> bool:
    """Say whether a line that does not fit its table has enough numbers to be reported as left out."""
    least = LEAST_NUMBERS_AMONG_WORDS if delimiter == SPACES else 1
    return len(row) > 1 and sum(map(is_number, row)) >= least


def find(
    text: Text,
    *columns: str,
    is_row: Callable[[list[str], list[str]], bool] | None = None,
    delimiters: Sequence[str] = DELIMITERS,
) -> list[Table]:
    """Return every table that has a column for each of the patterns in `columns`.

    `is_row` takes the header and a line's cells, and says whether they are a row. By default, a row has a
    figure in the first pattern's column. Other lines of figures amid a table go to `text.left_out`.
    """
    patterns = [re.compile(column) for column in columns]
    if not patterns[0].search(text.whole):  # far quicker than line by line
        return []
    tables = []
    table = None  # the one whose rows are being read
    figure_at = 0
    rule = ""

    def has_figure(header: list[str], row: list[str]) -> bool:
        return figure_at < len(row) <= len(header) and row[figure_at][:1].isdigit()

    def header_delimiter(line: str) -> str | None:
        """Return the delimiter by which the line is a header with all the columns, if there is one."""
        for delimiter in delimiters:
            if delimiter in line:
                cells = split(line, delimiter)
                if all(any(map(pattern.fullmatch, cells)) for pattern in patterns):
                    return delimiter
        return None

    is_row = is_row or has_figure
    for number, line in enumerate(text.lines):
        delimiter = header_delimiter(line) if patterns[0].search(line) else None
        if delimiter:
            table = Table(split(line, delimiter), [], delimiter, number, text.decimal)
            tables.append(table)
            if len(table.header) > MAX_COLUMNS:
                raise UsageError(f"it has more than {MAX_COLUMNS} columns")
            figure_at = table.header.index(table.column(columns[0]))
            rule = ""
        elif table and is_filler(line):
            if RULE.fullmatch(line) and len(line.split()) == len(table.header):
                rule = line
        elif table:
            is_aligned = table.delimiter == ALIGNED
            cells = _aligned(line, text.lines[table.line], rule) if is_aligned else None
            row = cells or split(line, table.delimiter)
            if row[:1] in TOTALS:  # which a spreadsheet has added
                text.left_out.append(number)
            elif (cells or not is_aligned) and is_row(table.header, row):
                table.rows.append(row)
            elif _has_figures(row, table.delimiter):
                text.left_out.append(number)
            elif len(row) >= LEAST_CELLS_IN_ANOTHER_HEADER and len(row) > len(table.header) // 2:
                table = None  # this is the header of a table of another kind
    return tables
