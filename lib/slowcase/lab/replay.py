"""A recording, held against the notebook as it is running now."""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from slowcase.casebook import catalog, fingerprints, lookup, notebooks, parameters, recording, staleness
from slowcase.casebook.recording import REPEAT, Json, Section, Stored, frozen
from slowcase.errors import NotRecorded, UsageError, unknown
from slowcase.lab import protocol
from slowcase.lab.history import History
from slowcase.model.measurements import describe
from slowcase.model.outcomes import Evidence

_taken_by_all_labs: set[Any] = set()  # under the command, which recorded them as one


def cells_run() -> list[str]:
    """Return the cells that this process has run so far. The last is the one that is running."""
    return shell.user_ns["_ih"][1:] if (shell := get_ipython()) else []


class Replay:
    """Hands out a recording's measurements, and knows how the running notebook differs from the recorded."""

    def __init__(self, name: str, label: str, path: Path, free: Collection[str]) -> None:
        self.label = label
        self.recording = recording.read(path)
        self._index = lookup.Index(self.recording)
        self._free = free
        self._request = protocol.request()
        self._began = len(cells_run())
        self._checked = -1  # how many cells had run at the last check
        nearby = [folder / f"{name}.ipynb" for folder in (Path.cwd(), catalog.HOME / "notebooks")]
        self._file = (
            Path(self._request.notebook) if self._request else next(filter(Path.exists, nearby), None)
        )
        self._taken = _taken_by_all_labs if self._request else set()
        self._turns: Counter[Any] = Counter()
        self._cell = ""
        self._given: dict[str, list[tuple[Any, set[Any]]]] = {}  # by the cell that asked
        self.check()

    def check(self) -> bool:
        """Look again, and say so, if a cell has run since: by hand, any may bring an edit, saved or not."""
        cells = [] if self._request else cells_run()
        if self._checked == len(cells):
            return False
        self._checked = len(cells)
        notebook = notebooks.read(self._file) if self._file else None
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
        defaults = parameters.defaults(notebook)
        values: dict[str, Any] = {}
        edited = False
        saved = staleness.code(notebook.cells)
        measured = staleness.measured_code(self.recording, notebook)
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
        """Raise if the recording does not cover the parameters' values."""
        if self.unrecorded:
            advice = f"If no measurement depends on that, pass free={list(self.unrecorded)} to the Lab."
            raise NotRecorded(self._lacks(self.unrecorded) + ("" if self._free else f" {advice}"))

    def take(
        self, section: Section, name: str, arguments: Json, cases: Sequence[Json], names: Sequence[str]
    ) -> Any:
        """Return the first such measurement that is not given out yet, since only order tells them apart."""
        try:
            stored = self._next(section, name, arguments, cases)
            if section == "races":
                lookup.cases_of(stored, cases, names)  # raises if one is missing
        except NotRecorded:
            if self._read:  # the user set a parameter, and need not know what the notebook made of it
                raise NotRecorded(self._lacks(self._read)) from None
            raise
        return stored

    def _next(self, section: Section, name: str, arguments: Json, cases: Sequence[Json]) -> Any:
        matches = self._index.find(section, name, arguments)
        wanted = set(map(frozen, cases))
        subject = f"The {lookup.NOUNS[section]} {name!r}"
        if section == "races":
            covering = [race for race in matches if wanted <= {frozen(case.values) for case in race.cases}]
            matches = covering or matches
        if self._read and len({frozenset(stored.arguments) - {REPEAT} for stored in matches}) < len(matches):
            raise NotRecorded(f"{subject} comes several times, so it needs the recorded parameters.")
        asked = section, name, frozen(arguments), frozenset(wanted)
        self._turns[asked] += 1
        for stored in matches[self._turns[asked] - 1 :]:
            marks = {(self.label, section, name, frozen(stored.arguments), case) for case in wanted}
            if self._taken.isdisjoint(marks):
                self._taken |= marks
                self._given.setdefault(self._cell, []).append((asked, marks))
                return stored
        if len(matches) > 1 or self._request:  # by hand, a cell may be edited and run again
            raise NotRecorded(f"{subject} was not recorded this often.")
        return matches[0]

    def evidence(self, name: str, arguments: Json) -> Evidence | None:
        """Return an explanation's evidence, if any: with fewer cases, another can have the widest gap."""
        with suppress(NotRecorded):
            matches: list[Stored[Evidence]] = self._index.find("evidence", name, arguments)
            return min(matches, key=lambda stored: len(stored.arguments)).value
        return None


def choose(name: str, source: str, free: Collection[str]) -> Replay:
    """Return the recording that `source` names, or for "auto" the newest readable one that fits best."""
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
    return max(replays, key=_fitness)


def _fitness(replay: Replay) -> tuple[bool, bool, int, str]:
    return not replay.unrecorded, not replay.edits, -len(replay.other_parameters), replay.recording.date
