"""A recording, held against the notebook as it is running now."""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from slowcase.casebook import catalog, fingerprints, notebooks, parameters, recording, staleness
from slowcase.casebook.recording import REPEAT, frozen
from slowcase.errors import NotRecorded, UsageError, unknown
from slowcase.lab import protocol
from slowcase.lab.history import History
from slowcase.model.measurements import describe

Json = dict[str, Any]
_taken_by_all_labs: set[Any] = set()  # under the command, which recorded them as one


def cells_run() -> list[str]:
    """In this process, so far. The last is the one that is running."""
    return shell.user_ns["_ih"][1:] if (shell := get_ipython()) else []


class Replay:
    def __init__(self, name: str, label: str, path: Path, free: Collection[str]) -> None:
        self.label, self.recording, self._free = label, recording.read(path), free
        self._request, self._began, self._checked = protocol.request(), len(cells_run()), -1
        nearby = [folder / f"{name}.ipynb" for folder in (Path.cwd(), catalog.HOME / "notebooks")]
        self._file = (
            Path(self._request.notebook) if self._request else next(filter(Path.exists, nearby), None)
        )
        self._taken = _taken_by_all_labs if self._request else set()
        self._turns: Counter[Any] = Counter()
        self._cell, self._given = "", dict[str, list[tuple[Any, set[Any]]]]()
        self.check()

    def check(self) -> bool:
        """Look again, and say so, if a cell has run since: by hand, any may bring an edit, saved or not."""
        cells = [] if self._request else cells_run()
        if self._checked == len(cells):
            return False
        self._checked, notebook = len(cells), notebooks.read(self._file) if self._file else None
        self._cell = cells[-1] if cells else ""
        if notebook and [cell.source.strip() for cell in notebook.cells].count(self._cell.strip()) == 1:
            for asked, marks in self._given.pop(self._cell, ()):  # run again, it gets the same again
                self._turns[asked] -= 1
                self._taken -= marks
        self.edits = staleness.edits(self.recording, Path.cwd(), notebook)
        values = self._request.parameters if self._request else {}
        if notebook and cells:
            values, edited = self._typed(cells, notebook)
            if edited and "notebook" not in self.edits:
                self.edits.insert(0, "notebook")
        self.other_parameters = self.recording.changed_parameters(values)
        self._values = values
        self.unrecorded, self._read = {}, {}
        if notebook and self.other_parameters:
            self._read = staleness.read_parameters(self.recording, notebook, values)
            self.unrecorded = staleness.unrecorded_parameters(self.recording, notebook, values, self._free)
        return True

    def _typed(self, cells: list[str], notebook: Any) -> tuple[dict[str, Any], bool]:
        """Return the parameters' values, and whether the code that has run differs from the recorded code."""
        defaults, values, edited = parameters.defaults(notebook), dict[str, Any](), False
        saved, measured = staleness.code(notebook.cells), staleness.measured_code(self.recording, notebook)
        places = {
            fingerprints.of_statements([node]): place for place, node in reversed(list(enumerate(saved)))
        }
        ran = [fingerprints.statements(cell) for cell in cells]
        history = History(saved, [statement for cell in ran for statement in cell])
        for number, cell in enumerate(ran):
            for statement in cell:
                place = places.get(fingerprints.of_statements([statement]))
                if place is not None:
                    is_from_further_on = place >= len(measured) and self._began <= number < len(ran) - 1
                    edited |= is_from_further_on and history.alters_what_is_measured(statement, len(measured))
                elif not history.only_shows(statement):
                    given = parameters.plain_values(statement)
                    edited |= not given or not given.keys() <= defaults.keys()
                    values |= {name: value for name, value in given.items() if name in defaults}
        edited |= history.has_left_out_a_change(ran[-1])
        for name, value in values.items():
            if isinstance(value, str) and isinstance(defaults[name], list):  # as plain papermill passes it
                values[name] = parameters.convert(name, value, defaults[name])
        return defaults | values, edited

    def _lacks(self, changed: Json) -> str:
        """Word a refusal. Of the `changed` parameters it blames those whose new values were not recorded."""
        recorded = {
            name: then
            for name, then in changed.items()
            if not staleness.has_measured(self.recording, self._values[name])
        } or changed
        wanted = describe({name: self._values[name] for name in recorded})
        return (
            f"The recording {self.label!r} was made with {describe(recorded)}, and does not cover {wanted}."
        )

    def insist_on_parameters(self) -> None:
        if self.unrecorded:
            advice = f"If no measurement depends on that, pass free={list(self.unrecorded)} to the Lab."
            raise NotRecorded(self._lacks(self.unrecorded) + ("" if self._free else f" {advice}"))

    def take(
        self, kind: str, name: str, arguments: Json, cases: Sequence[Json], names: Sequence[str]
    ) -> Json:
        """The first such race or probe not given out yet, since only their order tells them apart."""
        try:
            entry = self._next(kind, name, arguments, cases)
            if kind == "race":
                recording.cases_of(entry, cases, names)  # raises if one is missing
        except NotRecorded:
            if self._read:  # the user set a parameter, and need not know what the notebook made of it
                raise NotRecorded(self._lacks(self._read)) from None
            raise
        return entry

    def _next(self, kind: str, name: str, arguments: Json, cases: Sequence[Json]) -> Json:
        found, wanted = self.recording.find(kind, name, arguments), set(map(frozen, cases))
        if kind == "race":
            found = [
                race for race in found if wanted <= {frozen(c["values"]) for c in race["cases"]}
            ] or found
        if self._read and len({frozenset(e["arguments"]) - {REPEAT} for e in found}) < len(found):
            raise NotRecorded(
                f"The {kind} {name!r} comes several times, so it needs the recorded parameters."
            )
        asked = kind, name, frozen(arguments), frozenset(wanted)
        self._turns[asked] += 1
        for entry in found[self._turns[asked] - 1 :]:
            marks = {(self.label, kind, name, frozen(entry["arguments"]), case) for case in wanted}
            if self._taken.isdisjoint(marks):
                self._taken |= marks
                self._given.setdefault(self._cell, []).append((asked, marks))
                return entry
        if len(found) > 1 or self._request:  # by hand, a cell may be edited and run again
            raise NotRecorded(f"The {kind} {name!r} was not recorded this often.")
        return found[0]

    def evidence(self, name: str, arguments: Json) -> Any:
        """None if there is none: with fewer cases, the widest gap can be in another."""
        with suppress(NotRecorded):
            return min(self.recording.find("probe", name, arguments), key=lambda p: len(p["arguments"]))[
                "value"
            ]
        return None


def choose(name: str, source: str, free: Collection[str]) -> Replay:
    """For "auto", the newest of those that fit best. One that cannot be read is passed over."""
    available = catalog.recordings(name, Path.cwd())
    if source != "auto" and source not in available:
        raise unknown("source", source, ["auto", "live", *available])
    replays, errors = [], []
    for label in available if source == "auto" else [source]:
        try:
            replays.append(Replay(name, label, available[label], free))
        except UsageError as error:
            errors.append(error)
    if not replays:
        raise errors[0]
    for problem in errors:
        print(problem, file=sys.stderr)
    return max(
        replays, key=lambda r: (not r.unrecorded, not r.edits, -len(r.other_parameters), r.recording.date)
    )
