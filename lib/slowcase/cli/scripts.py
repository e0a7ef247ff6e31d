"""What `slowcase verify` and `slowcase speedup` do."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from slowcase.casebook import recording
from slowcase.cli import saved_pages
from slowcase.cli.file_commands import EXIT_REGRESSION, print_report
from slowcase.hosting.script import Script
from slowcase.model.measurements import Machine
from slowcase.process import runner
from slowcase.profiling import speeding_up
from slowcase.remedies.progress import Progress
from slowcase.results import scripts as reports
from slowcase.running import signals

NOTEBOOKS = Path(reports.__file__).parent


def _save_with_its_page(
    saved: recording.Recording, kind: str, page: str, out: Path, **parameters: object
) -> None:
    path = out / f"{page}.json"
    saved_pages.save(saved, path)
    with redirect_stdout(sys.stderr):  # so that the answer is all that standard output has
        saved_pages.write(NOTEBOOKS / f"{kind}.ipynb", {"saved": path.name, **parameters}, page, out)


def verify(args: argparse.Namespace, arguments: Sequence[str]) -> int:
    """Race a new script against an old one, print the verdict, and write its page."""
    progress = Progress()
    old, new = (Script(path, arguments, timeout=args.timeout, is_quiet=True) for path in (args.old, args.new))
    for script in (old, new):
        script.refuse_unless_python()
    from slowcase.remedies.scripts import verifying  # which imports torch

    page = saved_pages.page_for(Path(args.new), "verify", args.out, recording.SAVED_VERIFY)
    with signals.as_interrupts(), runner.needing_protection("verify"):
        race = verifying.verify(old, new, progress)
    verification = reports.ScriptVerification(race, args.threshold)
    print_report(verification, args.json)
    saved = recording.Recording(recording.SAVED_VERIFY, recording.now(), Machine(race.device, {}))
    saved.script_races = [recording.Stored("", {}, race)]
    _save_with_its_page(saved, "verify", page, args.out, threshold=args.threshold)
    return 0 if verification.passes else EXIT_REGRESSION


def speedup(args: argparse.Namespace, arguments: Sequence[str]) -> int:
    """Search for a faster script, print the diff, and write it and its page."""
    script = Script(args.module or args.target, arguments, is_a_module=bool(args.module), is_quiet=True)
    script.refuse_unless_python()
    page = saved_pages.page_for(Path(script.target), "speedup", args.out, recording.SAVED_SPEEDUP)
    with signals.as_interrupts():
        step, search = speeding_up.speed_up(script, args.minutes, args.lower_precision, loop=args.loop)
    diff_file = args.out / f"{page}.diff"
    saved_pages.set_aside(diff_file)  # or an earlier diff would pass for this run's
    shown = ""
    if search.diff:
        diff_file.write_bytes(search.diff.encode(errors="surrogateescape"))
        shown = os.path.relpath(diff_file, search.folder)
    print_report(reports.Speedup(search, shown), args.json)
    saved = recording.Recording(recording.SAVED_SPEEDUP, recording.now(), Machine(search.device, {}))
    saved.profiles, saved.searches = [recording.Stored("", {}, step)], [recording.Stored("", {}, search)]
    _save_with_its_page(saved, "speedup", page, args.out, diff_file=shown)
    return 0
