"""Where a lab's numbers come from: the choice between measuring and replaying, and saying so."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from slowcase.casebook import catalog, fingerprints, recording, staleness
from slowcase.casebook.recording import Json, Section
from slowcase.errors import NotRecorded, UsageError
from slowcase.gpu.machine import this_machine
from slowcase.lab import abilities, checkpoints, display, protocol, replay, used_files
from slowcase.model.measurements import BUSY_CARD, Machine, describe


class Origin:
    """Decides, from a Lab's arguments, whether it measures or replays. `replay` is None while it is live."""

    def __init__(
        self, name: str, source: str, measures: Sequence[str], needs: Sequence[str], free: Collection[str]
    ) -> None:
        self._name = name
        self._measures = measures
        self._request = protocol.request()
        self.provenance = ""
        self.stale = False
        self.replay: replay.Replay | None = None
        self._successors_error: UsageError | None = None
        if self._request and self._request.needs_gpu:
            needs = [*needs, "gpu"]
        told_to_measure = self._request and (self._request.needs_gpu or self._request.records)
        if source == "auto" and (told_to_measure or not catalog.recordings(name, Path.cwd())):
            source = "live"
        self._unmet = abilities.first_unmet([*needs, "gpu"]) if source == "auto" else None
        if source == "live" and (unmet := abilities.first_unmet(needs)):
            raise UsageError(f"{name} needs {unmet}.")
        if self._unmet or source not in ("auto", "live"):
            self.replay = replay.choose(name, source, free)
        on_a_cpu = self.replay and not needs and not self.replay.recording.machine.arch
        self._may_go_live = source == "auto" and on_a_cpu
        protocol.tell(free=list(free))
        self._decide()

    def withdraw(self, error: UsageError) -> None:
        """Refuse all further use, since the lab that was to replace this one raised that error."""
        self._successors_error = error

    def insist_on_being_current(self) -> None:
        """Raise if this lab has been withdrawn."""
        if self._successors_error:
            raise UsageError(
                f"This lab is from an earlier run. Making a new one failed: {self._successors_error}"
            )

    def look_up(
        self, section: Section, name: str, arguments: Json, cases: list[Json], names: list[str]
    ) -> Any:
        """Return the recorded measurement, or None if it must be made now."""
        self.insist_on_being_current()
        if self.replay and self.replay.check():
            self._decide()
        try:
            return self.replay.take(section, name, arguments, cases, names) if self.replay else None
        except NotRecorded as error:
            if not self._may_go_live:
                raise self._with_reason(error) from None
        self._go_live()
        return None

    def _with_reason(self, error: NotRecorded) -> NotRecorded:
        if self._unmet:
            return NotRecorded(
                f"{error} Only a live run can measure that, and the notebook needs {self._unmet}."
            )
        how = "--source live" if self._request else 'source = "live"'
        return NotRecorded(f"{error} Only a live run can measure that: {how}.")

    def _decide(self) -> None:
        if not self.replay or (self._may_go_live and (self.replay.edits or self.replay.unrecorded)):
            self._go_live()
            return
        try:
            self.replay.insist_on_parameters()
        except NotRecorded as error:
            raise self._with_reason(error) from None
        made = self.replay.recording
        remarks = []
        if self.replay.other_parameters:
            remarks.append(f"It was recorded with {describe(self.replay.other_parameters)}.")
        if stale := staleness.in_words(made, self.replay.edits):
            remarks.append(f"The recording is stale: {stale} changed since, so it times the earlier code.")
        if made.card_was_busy:
            remarks.append(f"In it, {BUSY_CARD}.")
        if self._unmet and not self._may_go_live:
            remarks.append(f"The notebook needs {self._unmet}.")
            protocol.tell(lacks=True)
        self.stale = bool(stale)
        self._announce(made.machine, made.date, remarks, made.sources)

    def _go_live(self) -> None:
        sources = {}
        for name in self._measures:
            if Path(name).is_absolute() or not (path := fingerprints.locate(name, Path.cwd())):
                raise UsageError(f"measures= names {name!r}, which is not in a package or under this folder.")
            sources[name] = fingerprints.of_path(path)
        remarks = ["The recording does not cover this code and these parameters."] if self.replay else []
        if self.provenance:
            remarks.append("What came before this was replayed.")
        if kept := checkpoints.count():
            remarks.append(f"Resumed: an earlier process took {kept} of the measurements.")
        self.replay, self.stale = None, False
        began = self._request.began if self._request else recording.now()
        self._announce(this_machine(), began, remarks, sources)
        protocol.tell(labs=[{"name": self._name, "machine": asdict(self.machine), "sources": sources}])

    def _announce(self, machine: Machine, date: str, remarks: list[str], sources: Iterable[str]) -> None:
        verb = "Replayed from a recording made on" if self.replay else "Measured live on"
        provenance = " ".join([f"{verb} {machine.name}, {date[:10]}.", *remarks])
        if provenance == self.provenance:
            return
        day = f"{date[:10]} (stale)" if self.stale else date[:10]
        self.machine = machine
        self.provenance = provenance
        self.caption = f"{verb} {machine.name}, {day}"
        used_files.update(filter(None, (fingerprints.locate(source, Path.cwd()) for source in sources)))
        is_doubtful = self.stale or bool(self.replay and self.replay.recording.card_was_busy)
        display.provenance(provenance, machine.versions, warn=is_doubtful)
        protocol.tell(provenance=provenance, stale=self.stale, label=self.replay and self.replay.label)
        protocol.tell(facts={"machine": machine.name, "date": day} | machine.versions)
