"""A notebook's one door to the GPU: it measures and stores, or looks up."""

import json
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from IPython.core.getipython import get_ipython

from slowcase.casebook import catalog, recording
from slowcase.casebook.recording import REPEAT, frozen, through_json
from slowcase.errors import Crashed, UsageError
from slowcase.lab import checkpoints, display, protocol, replay
from slowcase.lab.origin import Origin
from slowcase.lab.replay import Json
from slowcase.model.cases import Cases, expand
from slowcase.model.measurements import Case, Entry, Machine, describe
from slowcase.model.step import Step
from slowcase.profiling.entry import step_of
from slowcase.profiling.result import Profile
from slowcase.racing import versus
from slowcase.racing.progress import with_progress
from slowcase.racing.race import Race, no_inputs
from slowcase.results.result import Result
from slowcase.results.versus import Versus
from slowcase.tracing import files as traces

_turns_of_all_labs: dict[Any, int] = {}  # under the command, they make one recording
_latest_labs: "WeakValueDictionary[str, Lab]" = WeakValueDictionary()  # by name
RUN_ALL_SECONDS = 0.5


def _stop_run_all_at_errors() -> None:
    """Make Jupyter drop the cells that come just after an error, since an instant one beats them."""
    if kernel := getattr(get_ipython(), "kernel", None):
        kernel.stop_on_error_timeout = max(kernel.stop_on_error_timeout, RUN_ALL_SECONDS)


class Lab(display.Display):
    """Runs a notebook's measurements live, or replays them from a recording.

    Args:
        name: The notebook's name, under which it is recorded.
        source: "live", a recording's label, or "auto": live where `needs` is met, else the recording that
            fits best. If that was made on a CPU and the code or a parameter has changed, "auto" is live too.
        measures: More files or folders whose change makes a recording stale, such as data.
        needs: What the notebook cannot run live without, such as "gpu" or ["nvidia", "triton"].
        free: Parameters that a replay may change, as they reach a measurement only as its cases or arguments.
    """

    def __init__(
        self,
        name: str,
        source: str = "auto",
        *,
        measures: Sequence[str] = (),
        needs: str | Sequence[str] | None = None,
        free: Collection[str] = (),
    ) -> None:
        self._name, self._turns = name, _turns_of_all_labs if protocol.request() else {}
        needs, free = ([names] if isinstance(names, str) else list(names or ()) for names in (needs, free))
        earlier = _latest_labs.pop(name, None)
        if not protocol.request():
            _stop_run_all_at_errors()
        try:
            self._origin = Origin(name, str(source), measures, needs, free)
        except UsageError as error:
            if earlier and get_ipython():  # then the notebook's variable still holds it
                earlier._origin.withdraw(error)
            raise
        _latest_labs[name] = self

    @property
    def machine(self) -> Machine:
        return self._origin.machine

    @property
    def is_live(self) -> bool:
        return self._origin.replay is None

    @property
    def _caption(self) -> str:
        self._origin.insist_on_being_current()
        return self._origin.caption

    def _new_entry(self, kind: str, name: str, arguments: Json, cases: Sequence[Json]) -> Json:
        """Measurements that have one name, and the same arguments and case, are numbered."""
        keys = [(kind, name, frozen(arguments), frozen(case)) for case in cases]
        turn = max(self._turns.get(key, 0) for key in keys)
        self._turns.update(dict.fromkeys(keys, turn + 1))
        return {"name": name, "arguments": arguments | {REPEAT: turn + 1} if turn else arguments}

    def race(
        self,
        name: str,
        contenders: Mapping[str, Callable[..., Any]],
        inputs: Callable[..., Any] = no_inputs,
        cases: Cases = None,
        **options: Any,
    ) -> Result:
        """`sc.race`, stored under `name`."""
        wanted = expand(cases)
        arguments = through_json({key: value for key, value in options.items() if not callable(value)})
        plain_cases, live = through_json(wanted), None
        if not (entry := self._origin.look_up("race", name, arguments, plain_cases, list(contenders))):
            live = Race(contenders, inputs, **options)
            entry = self._new_entry("race", name, arguments, plain_cases)
            entry["cases"] = [_run_case(entry, live, values) for values in with_progress(wanted)]
            entry["settings"] = live.settings()
            _store(entry)
        replayed = self._origin.replay

        def investigate(values: Json, names: Sequence[str], counters: bool) -> Any:
            key = entry["arguments"] | through_json(
                {"case": values, "contenders": names, "counters": counters}
            )
            if live:
                case = wanted[plain_cases.index(key["case"])]  # since `values` has been through JSON
                probe = {"name": f"explain {name}", "arguments": key}
                return _run_probe(probe, lambda: live.investigate(case, names, counters))
            return replayed and replayed.evidence(f"explain {name}", key)

        found = recording.cases_of(entry, plain_cases, list(contenders))
        times = {describe(case.values): _medians(case) for case in found}
        protocol.tell(races=[{"name": name, "arguments": entry["arguments"], "times": times}])
        notes = [self._origin.provenance] if self._origin.stale else []
        return Result(found, self._caption, self.machine, investigate, notes, entry.get("settings"))

    def probe(self, name: str, function: Callable[..., Any], /, **args: Any) -> Any:
        """`function(**args)`, for any result that fits in JSON, stored under `name` and the arguments."""
        if not callable(function):
            raise UsageError(f"The probe {name!r} needs a function to call, not a {type(function).__name__}.")
        arguments = through_json(args)
        if entry := self._origin.look_up("probe", name, arguments, [{}], []):
            return through_json(entry["value"])
        return _run_probe(self._new_entry("probe", name, arguments, [{}]), lambda: function(**args))

    def profile(self, name: str, step: Callable[[], Any] | str | Path) -> Profile:
        """`sc.profile`, stored under `name`. So is what its `verify` measures."""

        def stored(what: str, measure: Callable[..., Any], **arguments: Any) -> Any:
            return self.probe(f"{what} {name}", measure, **arguments)

        found = Step.from_json(stored(traces.PROBE, lambda: asdict(step_of(step))))
        return Profile(
            found, step if callable(step) and not self._origin.replay else None, stored, self._caption
        )

    def versus(self, name: str, commands: Callable[[], Sequence[str]]) -> Versus | None:
        """`slowcase versus` on the two lines that `commands` gives. None from a recording that lacks it."""
        name = f"versus {name}"
        if self._origin.replay and not self._origin.replay.evidence(name, {}):
            return None

        return Versus(self.probe(name, lambda: versus.measure(commands())))

    def reported(self) -> Any:
        """The reporter's own figures, from data/reports/NAME.json."""
        if path := catalog.reported(self._name, Path.cwd()):
            return json.loads(path.read_bytes())
        raise UsageError(f"There is no data/reports/{self._name}.json.")


def _store(entry: Json) -> None:
    protocol.tell(measurements=[{"entry": entry, "cell": len(replay.cells_run())}])


def _run_probe(entry: Json, measure: Callable[[], Any]) -> Any:
    value = checkpoints.measure_once(f"the probe {entry['name']!r}", entry, lambda: through_json(measure()))
    _store(entry | {"value": value})
    return value


def _run_case(key: Json, race: Race, values: Json) -> Any:
    def as_json(case: Case) -> Any:
        for entry in case.entries.values():
            if (request := protocol.request()) and request.card_is_busy:
                entry.notes.append(protocol.BUSY)
        return recording.case_as_json(case)

    plain = through_json(values)
    what = f"the race {key['name']!r}, {describe(plain)}"
    try:
        return checkpoints.measure_once(
            what, [key, plain, list(race.contenders)], lambda: as_json(race.run(values))
        )
    except Crashed as crash:
        entries = {contender: Entry("failed", str(crash)) for contender in race.contenders}
        return as_json(Case(values, entries, cache=""))


def _medians(case: Case) -> dict[str, float | None]:
    return {
        name: statistics.median(entry.time_ns) / 1e3 if entry.time_ns else None
        for name, entry in case.entries.items()
    }
