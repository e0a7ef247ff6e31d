"""Hashes of the code behind a recording, and whether that code has changed since."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from nbformat import NotebookNode

from slowcase import notebooks
from slowcase.files import files_under

STOPWATCH = ("slowcase/timing.py", "slowcase/sampling.py")


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def locate(source: str, folder: Path) -> Path | None:
    """A file or folder, named from an importable package down, or else from `folder`."""
    package, _, rest = source.partition("/")
    spec = find_spec(package) if package.isidentifier() else None
    inside = spec.submodule_search_locations if spec else None
    path = Path(next(iter(inside))) / rest if inside else folder / source
    return path if path.exists() else None


def hash_source(source: str, folder: Path) -> str | None:
    if (path := locate(source, folder)) is None:
        return None
    return _digest(file.read_text(encoding="utf-8", errors="replace") for file in files_under(path))


def _measures(source: str) -> bool:
    """Through lab.race, lab.probe, or a helper such as my_race."""
    return bool(re.search(r"[._](race|probe)\(", source))


def hash_cells(notebook: NotebookNode) -> str:
    return _digest(c.source for c in notebook.cells if c.cell_type == "code" and _measures(c.source))


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in statement.names}
    return _names(statement, ast.Store)


def _statements(notebook: NotebookNode) -> Iterator[tuple[str, ast.stmt]]:
    for cell in notebook.cells:
        tags = set(cell.metadata.get("tags", ()))
        if cell.cell_type == "code" and not tags & {"parameters", "injected-parameters"}:
            lines = cell.source.splitlines()
            with suppress(SyntaxError):  # a cell in another language
                for statement in notebooks.statements(cell):
                    first = min(
                        node.lineno for node in [statement, *getattr(statement, "decorator_list", ())]
                    )
                    yield "\n".join(lines[first - 1 : statement.end_lineno]), statement


def hash_definitions(notebook: NotebookNode) -> str:
    """Of the statements that define what a measurement uses, however indirectly and in whichever cell."""
    earlier: list[tuple[str, ast.stmt]] = []
    used: dict[int, str] = {}
    for text, statement in _statements(notebook):
        wanted, found = _names(statement, ast.Load) if _measures(text) else set(), set[str]()
        while wanted - found:
            found |= wanted
            for index, (source, other) in enumerate(earlier):
                if _defines(other) & found:
                    used[index] = source
                    wanted |= _names(other, ast.Load)
        earlier.append((text, statement))
    return _digest(used[index] for index in sorted(used))


OF_NOTEBOOK = {"notebook": hash_cells, "notebook's definitions": hash_definitions}


def changed(sources: Mapping[str, str], folder: Path, notebook: Path | None) -> list[str]:
    """The sources whose hash is no longer the recorded one."""
    now = {source: hash_source(source, folder) for source in sources if source not in OF_NOTEBOOK}
    if notebook:
        cells = notebooks.read(notebook)
        now |= {part: hash_part(cells) for part, hash_part in OF_NOTEBOOK.items() if part in sources}
    return [source for source, digest in now.items() if digest != sources[source]]
