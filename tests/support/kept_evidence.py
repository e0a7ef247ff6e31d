"""The trials in tests/data/causes, from benchmarks/causes.py on a GPU. Those with no format are older."""

import msgspec

from slowcase.casebook import migrations
from slowcase.model.measurements import Case
from slowcase.model.outcomes import Evidence
from slowcase.results.explanation import explain

SIDES = ("slow", "fast")


def evidence_of(trial, names=SIDES):
    stored = trial["evidence"]
    if "format" not in trial:
        entries = [trial["case"]["entries"][side] for side in SIDES]
        stored = migrations.evidence_of_format_2(stored, entries)
    steps = msgspec.convert(stored, Evidence).steps
    return Evidence([steps[SIDES.index(name)] for name in names])


def case_of(trial):
    return msgspec.convert(trial["case"], Case)


def explained(trial, names=SIDES):
    for entry in trial["case"]["entries"].values():
        entry["held"] = entry.get("held", True) and migrations.NOT_HELD_NOTE not in entry["notes"]
    return explain(case_of(trial), names, evidence_of(trial, names))
