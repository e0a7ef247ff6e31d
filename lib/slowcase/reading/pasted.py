"""Find tables whose columns' names are not known beforehand: a line of names above lines of figures."""

import re
from collections.abc import Sequence
from itertools import pairwise, product

from slowcase.errors import UsageError
from slowcase.reading import tables, units
from slowcase.reading.tables import ALIGNED, SPACES, Table, Text

MAX_LINES = 100_000
MAX_CHARACTERS = 4_000_000
MISSING = re.compile(
    r"|[-–—/?x✗❌]+|[+-]?(nan|inf)|n/?a|none|null|oom|out of memory|skip(ped)?|(un|not )supported",
    re.IGNORECASE,
)
FAILED = re.compile(r"fail(ed|s|ure)?|err(or)?|crash(ed)?|time(d )?out|\w+Error", re.IGNORECASE)
EMPHASIS = re.compile(r"\*\*|`|</?(b|strong|code)>")
# A unit, a spread or anything in brackets belongs to the word before it.
BETWEEN_WORDS = re.compile(
    rf"(?<![±\s])\s+(?![\s(\[±]|[^()]{{0,60}}\)|(?<=\d )(?:{units.KNOWN})(?!\S))", re.IGNORECASE
)


def is_absent(cell: str) -> bool:
    """Say whether a cell stands for a result that is missing or has failed, as "n/a" and "error" do."""
    return bool(MISSING.fullmatch(cell) or FAILED.fullmatch(cell))


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        line = re.sub(r"<br ?/?>", " ", EMPHASIS.sub("", line))
    if delimiter == SPACES:
        return [" ".join(word.split()) for word in BETWEEN_WORDS.split(line.strip())]
    return tables.split(line, delimiter)


def _count_figures(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if units.in_cell(cell))


def _is_mostly_figures(cells: Sequence[str], delimiter: str) -> bool:
    """Say whether at least half the cells are figures or absent results, and one is a figure."""
    if len(cells) <= 1:
        return False
    figures = _count_figures(cells)
    if not figures:
        return False
    if delimiter == SPACES and not (units.in_cell(cells[-1]) or is_absent(cells[-1])):
        return False  # it is prose
    return 2 * (figures + sum(map(is_absent, cells))) >= len(cells)


def _are_names(cells: Sequence[str]) -> bool:
    """Say whether the cells could be a header: several, no more than half empty, and none a figure."""
    return len(cells) > 1 and 2 * cells.count("") <= len(cells) and not _count_figures(cells)


def _is_index(cell: str, line: str, header: str) -> bool:
    """Say whether a row's first cell is pandas's index.

    The index ends before the first name begins, unless pasting has cost the header its indent.
    """
    return cell == "0" or line.find(cell) + len(cell) < len(header) - len(header.lstrip())


def _delimited_table(header: str, line: str, number: int, is_ruled: bool) -> Table | None:
    for delimiter in (";", "\t", "|", ","):
        if delimiter not in line or delimiter not in header:
            continue
        names = _cells(header, delimiter)
        row = _cells(line, delimiter)
        has_units = any(units.IN_BRACKETS.search(name) for name in names)
        is_as_wide = len(row) == len(names) or line.count(delimiter) == header.count(delimiter)
        is_plainly_a_row = is_as_wide and (has_units or is_ruled or _count_figures(row) > 0)
        fits = is_plainly_a_row or _is_mostly_figures(row, delimiter)
        if fits and len(row) <= len(names) and _are_names(names):
            return Table(names, [], delimiter, number)
    return None


def _spaced_table(header: str, line: str, number: int) -> Table | None:
    if "|" in header:
        return None
    for header_gap, row_gap in product((ALIGNED, SPACES), repeat=2):
        names = _cells(header, header_gap)
        row = _cells(line, row_gap)
        are_both_aligned = header_gap == row_gap == ALIGNED
        fits = _is_mostly_figures(row, SPACES) or (are_both_aligned and _count_figures(row) > 0)
        if not (fits and _are_names(names)):
            continue
        has_index = len(row) == len(names) + 1 and _is_index(row[0], line, header)
        if len(row) == len(names) or has_index:
            if names[-1].endswith("\\"):
                raise UsageError(
                    "pandas has wrapped its columns: print the table with to_string() or to_csv()"
                )
            if has_index:
                names.insert(0, "")  # pandas prints no name over its index
            return Table(names, [], SPACES, number)
    return None


def _started(header: str, line: str, number: int, is_ruled: bool) -> Table | None:
    """Return a table with no rows yet, if `header` names the columns of `line`.

    `number` is the header's line, and `is_ruled` says whether a rule lies between the two.
    """
    return _delimited_table(header, line, number, is_ruled) or _spaced_table(header, line, number)


def _row(table: Table, line: str) -> list[str] | None:
    """Return the line's cells if it belongs to the table, however odd some of them are, or else None."""
    width = len(table.header)
    delimiter = table.delimiter
    if delimiter == SPACES:
        cells = _cells(line, ALIGNED)
        if len(cells) == width:
            return cells
    cells = _cells(line, delimiter)
    if _is_mostly_figures(cells, delimiter):
        return cells
    if not cells or delimiter not in line:
        return None
    starts_with_figure = units.in_cell(cells[0]) is not None
    if delimiter == SPACES:
        return cells if len(cells) == width and starts_with_figure else None
    has_results = _count_figures(cells) or any(map(is_absent, cells[1:]))
    is_prose = delimiter == "," and ", " in line and not starts_with_figure and len(cells) != width
    return cells if has_results and not is_prose else None


def _ends_in_figure(line: str, delimiter: str) -> bool:
    return delimiter in line and _count_figures(_cells(line, delimiter)[-1:]) > 0


def find(text: Text) -> list[tuple[str, Table]]:
    """Return each table, with the line above it as its title. Lines amid a table go to `text.left_out`."""
    if len(text.lines) - text.lines.count("") > MAX_LINES or len(text.whole) > MAX_CHARACTERS:
        raise UsageError(
            f"it is from no tool that we know, and has more than {MAX_LINES:,} lines or "
            f"{MAX_CHARACTERS:,} characters: keep only its table"
        )
    titled: list[tuple[str, Table]] = []
    lines = [(number, line) for number, line in enumerate(text.lines) if not tables.is_filler(line)]
    between: list[int] = []  # the lines since the last row
    read_to = 0
    for (number, line), (next_number, next_line) in pairwise([*lines, (len(text.lines), "")]):
        last = titled[-1][1] if titled else None
        row = _row(last, line) if last else None
        is_ruled = any("--" in rule for rule in text.lines[number + 1 : next_number])
        new = None if row and _count_figures(row) else _started(line, next_line, number, is_ruled)
        above = _title(text.lines[read_to:number]) if new else ""
        if new and last and new.header == last.header and not above:  # the header is only repeated
            read_to = number + 1
        elif new and not (last and _is_interruption(last, new, above, next_line, is_ruled)):
            titled.append((above.strip(':"'), new))
            between = []
            read_to = number + 1
        elif last and row:
            last.rows.append(row)
            text.left_out += between
            between = []
            read_to = number + 1
        elif last and not between and _ends_in_figure(line, last.delimiter):
            text.left_out.append(number)
        else:
            between.append(number)
    return titled


def _title(lines: Sequence[str]) -> str:
    """Return the last of the lines that says anything, without its markup."""
    headings = (EMPHASIS.sub("", line).strip("#|,; \t") for line in reversed(lines))
    return next((heading for heading in headings if not tables.is_filler(heading)), "")


def _is_interruption(table: Table, new: Table, title: str, next_line: str, is_ruled: bool) -> bool:
    """Say whether the header of a `new` table is only a log line amid `table`, with as many words."""
    is_plainly_new = is_ruled or title.endswith(":") or new.header[:2] == table.header[:2]
    has_units = any(units.IN_BRACKETS.search(name) for name in new.header)
    row = _row(table, next_line)
    return bool(row and len(row) <= len(table.header)) and not (is_plainly_new or has_units)
