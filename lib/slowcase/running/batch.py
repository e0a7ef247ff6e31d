"""What `slowcase run` and `slowcase record` do: start the jobs, report each, and keep the index."""

import os
import secrets
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from slowcase.errors import UsageError
from slowcase.running import local, signals, slurm
from slowcase.running.jobs import Job
from slowcase.running.resume import Saved
from slowcase.site import index, ownership, pages
from slowcase.site.summaries import Summary
from slowcase.site.sweep import Sweep

EXIT_FAILED = 1
EXIT_INTERRUPTED = 130
REDRAW_SECONDS = 30  # for a sweep's figure; redrawing after every run would cost the square of their number


def _report(summary: Summary, out: Path) -> None:
    """Print how a run ended, and each of its claims that does not hold."""
    if summary.failure:
        page = f"\n  How far it got: {out / summary.name}.html" if summary.has_page else ""
        print(f"{summary.name}: FAILED: {summary.failure}{page}", file=sys.stderr)
        return
    how = "finished earlier" if summary.kept else f"done in {summary.seconds:.0f} s"
    print(f"{summary.name}: {how}. {summary.provenance}".strip(), flush=True)
    if summary.recorded:
        print(f"  Recorded in {summary.recorded}")
    for text, holds in summary.claims.items():
        if holds is False:
            print(f"  Does not hold: {text}")


def _afresh(jobs: Sequence[Job]) -> list[Job]:
    """Drop what the jobs have saved, and return them marked as this command's.

    It is dropped at once, so that resuming this command cannot pick up an older one's results.
    """
    for job in jobs:
        lock = pages.lock(job.out, job.page)
        with suppress(Timeout), lock.acquire(timeout=0):
            Saved(job).clear()
    mark = secrets.token_hex(8)  # for the jobs that another command is at work on now
    return [replace(job, restart_mark=mark) for job in jobs]


def _overview(jobs: Sequence[Job], file: Path) -> Sweep:
    first = jobs[0]
    fixed = {name: value for name, value in first.parameters.items() if name not in first.swept}
    return Sweep(first.name + first.suffix, file.name, fixed, {job.page: job.swept for job in jobs})


def _stopping_signals() -> list[int]:
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def prepare(out: Path) -> None:
    """Make the output folder, and raise unless slowcase may write its index there."""
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):
        raise UsageError(f"The folder {out} cannot be written to.")
    ownership.check(out, "index")


def run(
    jobs: Sequence[Job], out: Path, resume: bool, sweep: Path | None, cluster: slurm.Options | None
) -> int:
    """Run the jobs, and return the command's exit status. `prepare` must have checked `out` first."""
    for job in jobs:
        ownership.check(out, job.page)
    jobs = jobs if resume else _afresh(jobs)
    overview = _overview(jobs, sweep) if sweep else None
    failures = 0
    drawn_at = time.monotonic()
    with signals.stop_on(*_stopping_signals()) as stop:
        with closing(slurm.run(jobs, stop, cluster) if cluster else local.run(jobs, stop)) as ended:
            for summary in ended:
                _report(summary, out)
                if summary.failure:
                    failures += 1
                if not overview:
                    index.add(out, summary)
                    continue
                overview.add(summary)
                if time.monotonic() - drawn_at > REDRAW_SECONDS:
                    index.add(out, overview.summary())
                    drawn_at = time.monotonic()
        if overview:
            index.add(out, overview.summary())
    if stop.is_set():
        print("Interrupted. The same command with --resume goes on from here.", file=sys.stderr)
        return EXIT_INTERRUPTED
    if failures and len(jobs) > 1:
        print(f"{failures} of {len(jobs)} runs failed. --resume tries only those again.", file=sys.stderr)
    print(f"Open {out / 'index.html'}")
    return EXIT_FAILED if failures else 0
