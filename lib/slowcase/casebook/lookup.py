"""Find a measurement in a recording, or say what was recorded in its place."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from slowcase.casebook.recording import REPEAT, Json, Recording, Section, StoredRace, frozen
from slowcase.errors import NotRecorded, unknown
from slowcase.model.measurements import Case, describe

NOUNS: dict[Section, str] = {
    "races": "race",
    "probes": "probe",
    "profiles": "profile",
    "verifications": "verification",
    "evidence": "explanation",
    "command_races": "race of commands",
    "script_races": "race of scripts",
    "searches": "search for a speed-up",
}
MOST_LISTED = 10
LONGEST_VALUE = 60


class Index:
    """Finds a recording's measurements by their names and arguments."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._tables: dict[Any, dict[Any, list[Any]]] = {}

    def _table(self, named: list[Any], asked: frozenset[str]) -> dict[Any, list[Any]]:
        """Group measurements by their arguments, leaving out those that no caller passes."""
        table: dict[Any, list[Any]] = {}
        for stored in named:
            if self._recording.arguments_hold_variables:
                passed = {key: value for key, value in stored.arguments.items() if key in asked}
            else:
                passed = {
                    key: value for key, value in stored.arguments.items() if key != REPEAT or key in asked
                }
            table.setdefault(frozen(passed), []).append(stored)
        return table

    def find(self, section: Section, name: str, arguments: Json) -> list[Any]:
        """Return the measurements with this name and these arguments, earliest first."""
        everything = getattr(self._recording, section)
        shape = section, name, frozenset(arguments)
        if shape not in self._tables:
            named = [stored for stored in everything if stored.name == name]
            self._tables[shape] = self._table(named, frozenset(arguments))
        if matches := self._tables[shape].get(frozen(arguments)):
            return matches
        others = [_briefly(stored.arguments) for stored in everything if stored.name == name]
        if not others:
            names = dict.fromkeys(stored.name for stored in everything)
            raise NotRecorded(str(unknown(f"recorded {NOUNS[section]}", name, names)))
        recorded = " or ".join(others[:MOST_LISTED])
        raise NotRecorded(
            f"The {NOUNS[section]} {name!r} was recorded with {recorded}, not {_briefly(arguments)}."
        )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def as_raced(case: Case) -> Case:
    """Return a stored case with tuples for its lists, such as shapes, so that a table can group by them."""
    return replace(case, values={axis: _as_tuples(value) for axis, value in case.values.items()})


def cases_of(race: StoredRace, wanted: Sequence[Json], contenders: Sequence[str]) -> list[Case]:
    """Return the wanted cases of a race, with only these contenders."""
    recorded = {frozen(case.values): case for case in race.cases}
    cases = []
    for values in wanted:
        if frozen(values) not in recorded:
            missing = f"The race {race.name!r} has no recording of {describe(values)}."
            raise NotRecorded(f"{missing} It has {_axes(race.cases)}.")
        case = as_raced(recorded[frozen(values)])
        if absent := [contender for contender in contenders if contender not in case.entries]:
            kind = f"recording in the race {race.name!r} of the contender"
            raise NotRecorded(str(unknown(kind, absent[0], case.entries)))
        cases.append(replace(case, entries={contender: case.entries[contender] for contender in contenders}))
    return cases


def _axes(cases: Sequence[Case]) -> str:
    axes = {axis: dict.fromkeys(str(case.values.get(axis)) for case in cases) for axis in cases[0].values}
    return "; ".join(f"{axis}: {', '.join(values)}" for axis, values in axes.items())


def _briefly(arguments: Json) -> str:
    shown = {
        key: textwrap.shorten(str(value), LONGEST_VALUE, placeholder=" ...")
        for key, value in arguments.items()
    }
    return describe(shown) if shown else "no arguments"
