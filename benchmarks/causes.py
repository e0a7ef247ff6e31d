"""Test explain() on a GPU, and keep its evidence: `python benchmarks/causes.py FOLDER [SET...] [TRIAL...]`.

Each trial races a slow contender against a fast one, and names the cause that must come first. Exits with 1
if one does not. tests/test_explain.py checks the reasoning again from the evidence in tests/data/causes.
"""

import json
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cause_trials import Trial, known, planted, public_kernels, public_libraries

import slowcase as sc
from slowcase.casebook import migrations, recording
from slowcase.files import read_json
from slowcase.results.explanation import explain

Makers = dict[str, Callable[[], Trial]]


def by_name(*makers: Callable[[], Trial]) -> Makers:
    """Return the makers of trials by their names."""
    return {make.__name__.replace("_", " "): make for make in makers}


SETS: dict[str, Callable[[], Makers]] = {
    "planted": lambda: {name: partial(Trial, *fields) for name, fields in planted.trials().items()},
    "known": lambda: by_name(*known.REPORTS, *known.PLANTED),
    "public": lambda: by_name(*public_kernels.TRIALS, *public_libraries.TRIALS),
}


def attempt(trial: Trial) -> dict[str, Any]:
    """Race and explain a trial, and return its evidence."""
    result = sc.race({"slow": trial.slow, "fast": trial.fast}, trial.inputs, budget=0.1, **trial.options)
    result.speedup("fast", over="slow")  # raises if either was wrong
    (case,) = result.cases
    assert result._investigate
    evidence = result._investigate(case, ("slow", "fast"), False)
    kinds = [cause.kind for cause in explain(case, ("slow", "fast"), evidence).causes]
    return {
        "cause": trial.cause,
        "found": kinds,
        "source": trial.source,
        "format": migrations.FORMAT,
        "case": recording.case_as_json(case),
        "evidence": recording.as_json(evidence),
    }


def main(folder: Path, *words: str) -> int:
    """Run the sets and trials that the words name, or all, and return the exit status."""
    warnings.filterwarnings("ignore", "In this race")
    misses = 0
    names = [word for word in words if word not in SETS]
    for chosen in [word for word in words if word in SETS] or SETS:
        path = folder / f"{chosen}.json"
        kept = {trial["name"]: trial for trial in read_json(path) or ()}
        for name, make in SETS[chosen]().items():
            if names and name not in names:
                continue
            try:
                kept[name] = trial = {"name": name} | attempt(make())
            except Exception:
                traceback.print_exc(-4)
                misses += 1
                continue
            print(f"{name}: expected {trial['cause']}, found {trial['found']}", flush=True)
            if next(iter(trial["found"]), None) != trial["cause"]:
                misses += 1
            path.write_text("[\n" + ",\n".join(map(json.dumps, kept.values())) + "\n]\n")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
