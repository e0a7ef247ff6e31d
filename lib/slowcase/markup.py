"""Turn text into HTML and CSV, such that it stays text."""

import csv
import io
import re
from collections.abc import Iterable

import mistune
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

_MARKDOWN = mistune.create_markdown(escape=True, plugins=["table"])
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+|inf)(e[+-]?\d+)?", re.IGNORECASE)


def plain(text: object) -> str:
    """Return the text with spaces for its control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def verdict(holds: bool | None) -> str:
    """Return what a page says of a claim."""
    if holds is None:
        return "Does not apply"
    return "Holds" if holds else "Does not hold"


def markdown(text: str) -> str:
    """Return markdown as HTML. Any HTML in the text is escaped."""
    return str(_MARKDOWN(text))


def code(text: str, language: str) -> str:
    """Return highlighted code as HTML.

    It is on a ground of its own, since its colours cannot follow JupyterLab's theme.
    """
    look = HtmlFormatter(noclasses=True, nobackground=True, prestyles="background: #f6f8fa; color: #1c2128")
    return str(highlight(text, get_lexer_by_name(language), look))


def slug(text: str) -> str:
    """Return the text's words in lower case, joined by hyphens."""
    return "-".join(re.findall(r"[^\W_]+", text.lower()))


def claim_anchor(text: str) -> str:
    """Return the id by which a link reaches a claim on its page."""
    return f"claim_{slug(text)}"


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return the rows as CSV. A cell that a spreadsheet would run as a formula gets an apostrophe first."""

    def inert(cell: object) -> str:
        is_missing = cell is None or cell != cell  # only NaN differs from itself
        text = "" if is_missing else str(cell)
        risky = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
        return f"'{text}" if risky else text

    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(inert, row) for row in rows)
    return buffer.getvalue()
