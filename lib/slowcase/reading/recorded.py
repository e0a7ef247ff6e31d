"""Read the races in slowcase's own recordings."""

from typing import Any

from slowcase.casebook import lookup, recording
from slowcase.casebook.recording import StoredRace
from slowcase.markup import plain
from slowcase.reading import tables
from slowcase.reading.quotes import Contents, Quote


def _title(race: StoredRace, races: list[StoredRace]) -> str:
    """Return a race's name, with the arguments that tell it from other races of that name."""
    twins = [other.arguments for other in races[: tables.MAX_COLUMNS] if other.name == race.name]
    marks = [
        f"{key}={value}"
        for key, value in race.arguments.items()
        if any(twin.get(key) != value for twin in twins)
    ]
    marks += [
        f"without {key}" for key in sorted({key for twin in twins for key in twin} - race.arguments.keys())
    ]
    return plain(", ".join([race.name, *marks]))


def from_json(data: dict[str, Any]) -> Contents:
    """Return the results of a recording's races."""
    recorded = recording.from_json(data)
    quotes = []
    settings: dict[str, dict[str, None]] = {}
    for race in recorded.races:
        title = _title(race, recorded.races)
        for case in map(lookup.as_raced, race.cases):
            values = {"race_" if "race" in case.values else "race": title} if title else {}
            for axis, value in case.values.items():
                values[axis] = plain(value) if isinstance(value, str | dict) else value
            facts = (case.flops, case.bytes, case.peak_gbs, case.peak_tflops, case.cache)
            quotes += [Quote(name, values, entry, *facts) for name, entry in case.entries.items()]
        for name, value in race.settings.items():
            settings.setdefault(plain(name), {})[plain(value)] = None
    # Beside the versions, so that `compare` lists a change in one.
    for name, value in recorded.parameters.items():
        recorded.machine.versions[plain(f"parameter {name}")] = plain(value)
    joined = {name: " or ".join(values) for name, values in settings.items()}
    return Contents(quotes, recorded.machine, settings=joined)
