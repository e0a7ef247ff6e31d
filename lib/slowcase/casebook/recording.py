"""The recording format: reading, writing and looking up. docs/recordings.md describes it."""

import json
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import fastjsonschema

from slowcase.errors import NotRecorded, UsageError, unknown
from slowcase.model.measurements import Case, describe

FORMAT = 2
MAX_BYTES = 64 << 20
REPEAT = "(repeat)"  # an argument that numbers, from 2, measurements that have the same name and arguments


def through_json(value: Any) -> Any:
    """`value` as it will read back, so that a live run shows what a replay will."""

    def plain(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return item.tolist()
        if isinstance(item, range):
            return list(item)
        if type(item).__module__.startswith(("torch", "numpy")):  # dtypes, devices, memory formats
            return str(item)
        raise UsageError(f"A {type(item).__name__} cannot be recorded: use numbers, text, lists and dicts.")

    return json.loads(json.dumps(value, default=plain))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def without_paths(text: str) -> str:
    """An error message with each absolute path cut to its last part."""
    return re.sub(r"(?<![\w.:/])(/[^\s/'\":]+)+/", "", text)


def case_as_json(case: Case) -> Any:
    found = through_json(asdict(case))
    for entry in found["entries"].values():
        entry["reason"] = without_paths(entry["reason"])
    return found


def frozen(value: Any) -> Any:
    """JSON, made fit for a key."""
    if isinstance(value, dict):
        return frozenset((key, frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(frozen, value))
    return value if value == value else "NaN"


@dataclass
class Recording:
    name: str
    date: str
    machine: dict[str, Any]
    parameters: dict[str, Any] = field(default_factory=dict)
    protocol: str | None = None  # the stopwatch's; not in format 1
    code: dict[str, Any] | None = None  # the notebook's; not in format 1
    sources: dict[str, str] = field(default_factory=dict)
    races: list[dict[str, Any]] = field(default_factory=list)
    probes: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT

    @cached_property
    def _indexes(self) -> dict[Any, dict[Any, list[dict[str, Any]]]]:
        return {}

    def has_note(self, note: str) -> bool:
        cases = (case for race in self.races for case in race["cases"])
        return any(note in entry["notes"] for case in cases for entry in case["entries"].values())

    def changed_parameters(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Those that were not the defaults. A default that is code is None on both sides."""
        return {
            name: value
            for name, value in self.parameters.items()
            if name in defaults and frozen(value) != frozen(through_json(defaults[name]))
        }

    def find(self, kind: str, name: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """The races or probes with this name and these arguments, in the order that they were asked for."""
        entries = self.races if kind == "race" else self.probes
        if (shape := (kind, name, frozenset(arguments))) not in self._indexes:
            index = self._indexes[shape] = {}
            for entry in (entry for entry in entries if entry["name"] == name):
                # Format 1 has, among the arguments, the notebook's values that the callbacks read.
                extra = entry["arguments"].keys() if self.format == 1 else {REPEAT}
                own = {k: v for k, v in entry["arguments"].items() if k in arguments or k not in extra}
                index.setdefault(frozen(own), []).append(entry)
        if found := self._indexes[shape].get(frozen(arguments)):
            return found
        if not (named := [_briefly(entry["arguments"]) for entry in entries if entry["name"] == name]):
            known = dict.fromkeys(entry["name"] for entry in entries)
            raise NotRecorded(str(unknown(f"recorded {kind}", name, known)))
        recorded = " or ".join(named[:10])
        raise NotRecorded(f"The {kind} {name!r} was recorded with {recorded}, not {_briefly(arguments)}.")

    def to_text(self) -> str:
        """Compact, with a line for each case and probe, so that git can show what changed."""
        parts = {part.name: getattr(self, part.name) for part in fields(self)}
        present = {key: value for key, value in parts.items() if value is not None}
        text = json.dumps({"format": self.format} | present, separators=(",", ":"))
        return re.sub(r'(?<=[,\[])(?=\{"(values|name)":)', "\n", text) + "\n"


def cases_of(race: dict[str, Any], wanted: Sequence[dict[str, Any]], contenders: Sequence[str]) -> list[Case]:
    recorded, name, cases = {frozen(case["values"]): case for case in race["cases"]}, race["name"], []
    for values in wanted:
        if frozen(values) not in recorded:
            missing = f"The race {name!r} has no recording of {describe(values)}."
            raise NotRecorded(f"{missing} It has {_axes(race['cases'])}.")
        case = Case.from_json(recorded[frozen(values)])
        if absent := [contender for contender in contenders if contender not in case.entries]:
            kind = f"recording in the race {name!r} of the contender"
            raise NotRecorded(str(unknown(kind, absent[0], case.entries)))
        case.entries = {contender: case.entries[contender] for contender in contenders}
        cases.append(case)
    return cases


def _axes(cases: Sequence[dict[str, Any]]) -> str:
    axes = {
        axis: dict.fromkeys(str(case["values"].get(axis)) for case in cases) for axis in cases[0]["values"]
    }
    return "; ".join(f"{axis}: {', '.join(values)}" for axis, values in axes.items())


def _briefly(arguments: dict[str, Any]) -> str:
    shown = {key: textwrap.shorten(str(value), 60, placeholder=" ...") for key, value in arguments.items()}
    return describe(shown) if shown else "no arguments"


@cache
def _validator() -> Callable[[Any], Any]:
    schema = json.loads(Path(__file__).with_name("recording.schema.json").read_text())
    return fastjsonschema.compile(schema)  # type: ignore[no-any-return]


def from_json(data: Any) -> Recording:
    if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise ValueError(f"it has format {data['format']}, and this slowcase reads up to {FORMAT}: upgrade")
    _validator()(data)
    for race in data["races"]:
        for case in race["cases"]:
            timed = [entry for entry in case["entries"].values() if entry["status"] == "ok"]
            rounds = {len(entry[key]) for entry in timed for key in ("time_ns", "host_ns", "end_to_end_ns")}
            if len(rounds) > 1 or 0 in rounds:
                raise ValueError(
                    f"samples are missing in the race {race['name']!r}, {describe(case['values'])}"
                )
    return Recording(**data)


def parse(data: bytes) -> Recording:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return from_json(json.loads(data))  # from bytes, json detects a BOM and UTF-16


def read(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the recording {path}: {error}.") from None
