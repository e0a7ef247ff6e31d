"""Whether a recording still speaks for the code and the parameters. docs/recordings.md gives the rule."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from slowcase.casebook import fingerprints, parameters, protocols
from slowcase.casebook.recording import Recording, StoredRace, frozen, through_json

MOST_NAMED = 4  # of the edited files
# A call of a lab's methods that measure, or of a plain function other than the commonest built-in ones.
MAY_MEASURE = re.compile(
    r"[._](race|probe)\(|(?<![.\w])(?!(print|display|len|range|str|repr|min|max|sum|round)\()\w+\("
)


def code(cells: Iterable[NotebookNode]) -> list[ast.AST]:
    """Return the cells' statements, but for those that give a parameter a plain value."""
    statements = []
    for cell in cells:
        tags = cell.metadata.get("tags", ())
        if cell.cell_type == "code" and "injected-parameters" not in tags:
            for statement in fingerprints.statements(cell.source):
                if not ("parameters" in tags and parameters.plain_values(statement)):
                    statements.append(statement)
    return statements


def measured_code(recording: Recording, notebook: NotebookNode) -> list[ast.AST]:
    """Return the notebook's statements up to the last measurement, or all if those have been edited."""
    everything = code(notebook.cells)
    if not recording.code:
        ends = [end for end, node in enumerate(everything, 1) if MAY_MEASURE.search(ast.unparse(node))]
        return everything[: max(ends, default=None)]
    start = everything[: recording.code.statements]
    return start if fingerprints.of_statements(start) == recording.code.fingerprint else everything


def edits(recording: Recording, folder: Path, notebook: NotebookNode | None) -> list[str]:
    """Name what has been edited since the recording was made."""
    if not recording.code:  # so no edit can be ruled out
        return ["the format of recordings"]
    edited = [
        name
        for name, then in recording.sources.items()
        if fingerprints.of_path(fingerprints.locate(name, folder)) != then
    ]
    measured = measured_code(recording, notebook) if notebook else []
    return (
        edited
        if fingerprints.of_statements(measured) == recording.code.fingerprint
        else ["notebook", *edited]
    )


def in_words(recording: Recording, edited: list[str]) -> str:
    """Say what makes the recording stale. Returns an empty string if nothing does."""
    if len(edited) > MOST_NAMED:
        edited = [*edited[: MOST_NAMED - 1], f"{len(edited) - MOST_NAMED + 1} more files"]
    return ", ".join([*edited, *protocols.changed_since(recording)])


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that the code may read. Code that reaches names through text may read any word."""
    names: set[str] = set()
    for node in nodes:
        own = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        by_text = own & {"get_ipython", "globals", "eval", "exec"}
        names |= set(re.findall(r"\w+", ast.unparse(node))) if by_text else own
    return names


def _offers(recording: Recording) -> list[set[Any]]:
    """List the choices: each race's cases and contenders, and the values of each axis or argument."""
    offers: dict[Any, set[Any]] = {}
    for stored in recording.measurements:
        if isinstance(stored, StoredRace):
            cases = [(case.values, list(case.entries)) for case in stored.cases]
        else:
            cases = [(stored.arguments, [])]
        for values, contenders in cases:
            offers.setdefault(stored.name, set()).update([frozen(values), *contenders])
            for axis, value in values.items():
                offers.setdefault((stored.name, axis), set()).add(frozen(value))
    return list(offers.values())


def has_measured(recording: Recording, value: Any) -> bool:
    """Say whether a parameter's value, or each item of a list, is among the recorded cases or arguments."""
    value = through_json(value)
    items = set(frozen(value)) if isinstance(value, list) else {frozen(value)}
    return any(items <= offered for offered in _offers(recording))


def _is_a_choice(recording: Recording, then: Any, now: Any) -> bool:
    """Say whether `then` lists recorded cases, contenders or arguments, and `now` some of them."""
    if not (isinstance(then, list) and isinstance(now, list) and set(frozen(now)) < set(frozen(then))):
        return False
    return has_measured(recording, then)


def read_parameters(
    recording: Recording, notebook: NotebookNode, values: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the recorded values of the parameters that differ and are read before the last measurement."""
    read = _names(measured_code(recording, notebook))
    return {name: then for name, then in recording.changed_parameters(values).items() if name in read}


def unrecorded_parameters(
    recording: Recording, notebook: NotebookNode, values: Mapping[str, Any], free: Collection[str]
) -> dict[str, Any]:
    """Return those of `read_parameters` that are not free, and do not just pick among what was recorded."""
    measured = measured_code(recording, notebook)
    nodes = (node for statement in measured for node in ast.walk(statement))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda))
    read_by_functions = _names(functions)
    return {
        name: then
        for name, then in read_parameters(recording, notebook, values).items()
        if name not in free
        and (name in read_by_functions or not _is_a_choice(recording, then, through_json(values[name])))
    }


def is_same_work(
    recording: Recording, notebook: NotebookNode, values: Mapping[str, Any], free: Collection[str]
) -> bool:
    """Say whether a run with these values measures the same in the cases that it shares with a recording."""
    differing = unrecorded_parameters(recording, notebook, values, free)
    emptied: dict[str, Any] = {name: [] for name, then in differing.items() if isinstance(then, list)}
    return not unrecorded_parameters(recording, notebook, {**values, **emptied}, free)
