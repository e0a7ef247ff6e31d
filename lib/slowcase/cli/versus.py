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
from slowcase.errors import UsageError
from slowcase.files import write_atomically
from slowcase.racing import versus as racing
from slowcase.results import versus as judging
from slowcase.results.result import Result
from slowcase.running import batch, signals
from slowcase.site import index, ownership
from slowcase.site.summaries import Summary

NOTEBOOK = Path(judging.__file__).with_name("versus.ipynb")
PAGE, SAVED = "versus", "(versus)"


def _save(path: Path, result: Result, date: str, probes: list[dict[str, Any]]) -> None:
    assert result.machine
    race = {"name": "", "arguments": {}, "cases": list(map(recording.case_as_json, result.cases))}
    saved = recording.Recording(SAVED, date, asdict(result.machine), races=[race], probes=probes)
    saved_pages.set_aside(path)
    write_atomically(path, saved.to_text())


def _withdraw(out: Path, files: list[Path]) -> None:
    """Set the last pair's page and files aside, or they would pass for those of this pair."""
    moved = [
        saved_pages.set_aside(path) for path in (*files, out / f"{PAGE}.html", out / f"{PAGE}.executed.ipynb")
    ]
    if any(moved):
        index.add(
            out, Summary(PAGE, "slowcase versus", problem="The latest race gave no result.", has_page=False)
        )


def versus(args: argparse.Namespace) -> int:
    """Race two commands, print the verdict, and write the page and the result files."""
    batch.prepare(args.out)
    ownership.check(args.out, PAGE)
    both, *sides = files = [args.out / f"{PAGE}{ending}.json" for ending in ("", "-a", "-b")]
    for path in files:
        saved_pages.check_is_ours(path, SAVED)
    lines = [args.a, args.b]
    titles = lines if args.show_arguments else args.labels
    try:
        with signals.as_interrupts():
            data = racing.measure(lines, args.runs, args.timeout, args.same_output, titles)
    except (UsageError, KeyboardInterrupt):
        _withdraw(args.out, files)
        raise
    found, date = judging.Versus(data, args.threshold), recording.now()
    print(saved_pages.printable(repr(found)), flush=True)
    _save(both, found.both(), date, [{"name": PAGE, "arguments": {}, "value": data}])
    for side, path in enumerate(sides):
        _save(path, found.side(side), date, [])
    with redirect_stdout(sys.stderr):  # so that the verdict stays the last line
        saved_pages.write(NOTEBOOK, {"saved": both.name, "threshold": args.threshold}, PAGE, args.out)
    return EXIT_REGRESSION if found.comparison.regressions or found.comparison.lost else 0
