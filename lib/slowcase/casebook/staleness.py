"""Whether a recording still speaks for the code and the parameters. docs/recordings.md gives the rule."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from slowcase.casebook import fingerprints, format1, parameters
from slowcase.casebook.recording import Recording, frozen, through_json
from slowcase.files import digest

# After a change of these files, enter their new fingerprint. Raise the number too if times could differ.
STOPWATCH = (
    "timing.py",
    "gpu/device.py",
    "gpu/tracer.py",
    "racing/contender.py",
    "racing/sampling.py",
    "racing/sustained.py",
)
PROTOCOL, STOPWATCH_FINGERPRINT = "2", "0b07f3f8ff0d2e8122c9b3fa"


@cache
def protocol() -> str:
    """The version of the way that calls are timed. An edited stopwatch has none of ours."""
    found = digest([fingerprints.of_path(Path(__file__).parents[1] / name) for name in STOPWATCH])
    return PROTOCOL if found == STOPWATCH_FINGERPRINT else f"{PROTOCOL}+{found}"


def code(cells: Iterable[NotebookNode]) -> list[ast.AST]:
    """The cells' statements, but for those that give a parameter a plain value."""
    found = []
    for cell in cells:
        tags = cell.metadata.get("tags", ())
        if cell.cell_type == "code" and "injected-parameters" not in tags:
            for statement in fingerprints.statements(cell.source):
                if not ("parameters" in tags and parameters.plain_values(statement)):
                    found.append(statement)
    return found


def measured_code(recording: Recording, notebook: NotebookNode) -> list[ast.AST]:
    """The notebook's statements up to the last measurement. All of them, if those have been edited."""
    everything = code(notebook.cells)
    if not recording.code:
        return format1.measured_code(everything)
    start = everything[: recording.code["statements"]]
    return start if fingerprints.of_statements(start) == recording.code["fingerprint"] else everything


def edits(recording: Recording, folder: Path, notebook: NotebookNode | None) -> list[str]:
    """The names of what has been edited since."""
    if recording.format == 1:
        return format1.edits(recording.sources, folder, notebook)
    edited = [
        name
        for name, then in recording.sources.items()
        if fingerprints.of_path(fingerprints.locate(name, folder)) != then
    ]
    if recording.code:
        found = notebook and fingerprints.of_statements(measured_code(recording, notebook))
        if found != recording.code["fingerprint"]:
            edited.insert(0, "notebook")
    return edited


def in_words(recording: Recording, edited: list[str]) -> str:
    """What makes it stale. Empty if nothing does."""
    names = edited if len(edited) < 5 else [*edited[:3], f"{len(edited) - 3} more files"]
    then = recording.protocol or format1.protocol(recording.sources)
    return ", ".join(names if then == protocol() else [*names, "the stopwatch"])


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        own = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        by_text = own & {"get_ipython", "globals", "eval", "exec"}
        names |= set(re.findall(r"\w+", ast.unparse(node))) if by_text else own
    return names


def _offers(recording: Recording) -> list[set[Any]]:
    """List the choices: each race's cases and contenders, and the values of each axis or argument."""
    offers: dict[Any, set[Any]] = {}
    for entry in (*recording.races, *recording.probes):
        for case in entry.get("cases", [{"values": entry["arguments"], "entries": {}}]):
            offers.setdefault(entry["name"], set()).update([frozen(case["values"]), *case["entries"]])
            for axis, value in case["values"].items():
                offers.setdefault((entry["name"], axis), set()).add(frozen(value))
    return list(offers.values())


def has_measured(recording: Recording, value: Any) -> bool:
    """Say whether a parameter's value, or each item of a list, is among the recorded cases or arguments."""
    value = through_json(value)
    items = set(frozen(value)) if isinstance(value, list) else {frozen(value)}
    return any(items <= offered for offered in _offers(recording))


def _is_a_choice(recording: Recording, then: Any, now: Any) -> bool:
    """Whether `then` lists cases or contenders of a race, or a probe's arguments, and `now` some of them."""
    if not (isinstance(then, list) and isinstance(now, list) and set(frozen(now)) < set(frozen(then))):
        return False
    return has_measured(recording, then)


def read_parameters(
    recording: Recording, notebook: NotebookNode, values: Mapping[str, Any]
) -> dict[str, Any]:
    """The recorded values of those that differ, and that the code reads before its last measurement."""
    read = _names(measured_code(recording, notebook))
    return {name: then for name, then in recording.changed_parameters(values).items() if name in read}


def unrecorded_parameters(
    recording: Recording, notebook: NotebookNode, values: Mapping[str, Any], free: Collection[str]
) -> dict[str, Any]:
    """The same, less those that are free or only pick among what was recorded."""
    measured = measured_code(recording, notebook)
    functions = (n for s in measured for n in ast.walk(s) if isinstance(n, ast.FunctionDef | ast.Lambda))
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
    """Whether a run with these values measures the same in the cases that it shares with the recording."""
    differing = unrecorded_parameters(recording, notebook, values, free)
    emptied: dict[str, Any] = {name: [] for name, then in differing.items() if isinstance(then, list)}
    return not unrecorded_parameters(recording, notebook, {**values, **emptied}, free)
