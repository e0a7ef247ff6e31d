"""What `slowcase versus` does."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from slowcase.casebook import recording
from slowcase.cli import saved_pages
from slowcase.cli.file_commands import EXIT_REGRESSION
from slowcase.files import write_atomically
from slowcase.racing import versus as racing
from slowcase.results import versus as judging
from slowcase.results.result import Result
from slowcase.running import batch, signals
from slowcase.site import ownership

NOTEBOOK = Path(judging.__file__).with_name("versus.ipynb")
PAGE, SAVED = "versus", "(versus)"


def _save(path: Path, result: Result, probes: list[dict[str, Any]]) -> None:
    assert result.machine
    race = {"name": "", "arguments": {}, "cases": list(map(recording.case_as_json, result.cases))}
    saved = recording.Recording(SAVED, recording.now(), asdict(result.machine), races=[race], probes=probes)
    write_atomically(path, saved.to_text())


def versus(args: argparse.Namespace) -> int:
    batch.prepare(args.out)
    ownership.check(args.out, PAGE)
    both, *sides = files = [args.out / f"{PAGE}{ending}.json" for ending in ("", "-a", "-b")]
    for path in files:
        saved_pages.check_is_ours(path, SAVED)
    with signals.as_interrupts():
        data = racing.measure([args.a, args.b], args.runs, args.timeout, args.same_output)
    found = judging.Versus(data, args.threshold)
    print(saved_pages.printable(repr(found)), flush=True)
    _save(both, found.both(), [{"name": PAGE, "arguments": {}, "value": data}])
    for side, path in enumerate(sides):
        _save(path, found.side(side), [])
    with redirect_stdout(sys.stderr):  # so that the verdict stays the last line
        saved_pages.write(NOTEBOOK, {"saved": both.name, "threshold": args.threshold}, PAGE, args.out)
    return EXIT_REGRESSION if found.comparison.regressions or found.comparison.lost else 0
