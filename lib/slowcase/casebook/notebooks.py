"""Reading a notebook file, and finding its parts."""

import ast
import json
import re
import warnings
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from slowcase.errors import UsageError

MAX_BYTES = 256 << 20


def read(path: Path) -> NotebookNode:
    """Return the notebook in this file, or raise a UsageError that says what is wrong with it."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        data = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
        if not isinstance(data, dict) or "nbformat" not in data:
            raise ValueError("it is JSON, but not a Jupyter notebook")
        with warnings.catch_warnings(action="ignore"):  # about cells without ids, which get them
            notebook: NotebookNode = nbformat.reads(json.dumps(data), 4, capture_validation_error={})
            nbformat.validate(notebook, relax_add_props=True)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"Cannot read the notebook {path}: it is not JSON, as a notebook is ({error})."
        ) from None
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
        nbformat.ValidationError,
    ) as error:
        raise UsageError(f"Cannot read the notebook {path}: {str(error).splitlines()[0]}.") from None
    return notebook


def tagged(notebook: NotebookNode, tag: str) -> list[NotebookNode]:
    """Return the cells that have this tag."""
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def statements(cell: NotebookNode) -> list[ast.stmt]:
    """Parse a code cell's Python, without IPython's own lines."""
    lines = ("" if line.startswith(("%", "!")) else line for line in cell.source.splitlines())
    return ast.parse("\n".join(lines)).body


def headings(cell: NotebookNode) -> list[str]:
    """Return the text of each heading in a Markdown cell. Other cells have none."""
    prose = re.sub(r"(?ms)^```.*?^```", "", cell.source) if cell.cell_type == "markdown" else ""
    return [line.lstrip("#").strip().replace("`", "") for line in prose.splitlines() if line.startswith("#")]


def title(notebook: NotebookNode) -> str | None:
    """Return the notebook's first heading, if it has one."""
    return next((heading for cell in notebook.cells for heading in headings(cell) if heading), None)
