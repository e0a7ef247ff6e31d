"""What `slowcase versus` does."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from slowcase.casebook import protocols, recording
from slowcase.cli import saved_pages
from slowcase.cli.file_commands import EXIT_REGRESSION, print_report
from slowcase.errors import UsageError
from slowcase.racing import command_races
from slowcase.results import versus as judging
from slowcase.running import batch, signals
from slowcase.site import index, ownership
from slowcase.site.summaries import Summary

NOTEBOOK = Path(judging.__file__).with_name("versus.ipynb")
PAGE = "versus"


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
    files = [args.out / f"{PAGE}{ending}.json" for ending in ("", "-a", "-b")]
    for path in files:
        saved_pages.check_is_ours(path, recording.SAVED_VERSUS)
    lines = [args.a, args.b]
    titles = lines if args.show_arguments else args.labels
    try:
        with signals.as_interrupts():
            race = command_races.measure(lines, args.runs, args.timeout, args.same_output, titles)
    except (UsageError, KeyboardInterrupt):
        _withdraw(args.out, files)
        raise
    verdict = judging.Versus(race, args.threshold)
    print_report(verdict, args.json)
    results = verdict.both(), verdict.side(0), verdict.side(1)
    saved = [result.as_recording(recording.SAVED_VERSUS) for result in results]
    saved[0].command_races = [recording.Stored("", {}, race)]
    for path, each in zip(files, saved, strict=True):
        each.protocols = protocols.used_by(saved[0])
        saved_pages.set_aside(path)
        recording.write(path, each)
    with redirect_stdout(sys.stderr):  # so that the verdict stays the last line
        saved_pages.write(NOTEBOOK, {"saved": files[0].name, "threshold": args.threshold}, PAGE, args.out)
    return EXIT_REGRESSION if verdict.comparison.fails else 0
