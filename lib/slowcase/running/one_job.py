"""Take one job to its page, from wherever an earlier process left it. Here, or on a Slurm node."""

import sys
import threading
import time
from dataclasses import replace
from typing import Any

from filelock import Timeout

from slowcase.casebook import catalog, notebooks, parameters, recording, staleness
from slowcase.errors import UsageError
from slowcase.gpu.cards import Card
from slowcase.model.measurements import BUSY_CARD
from slowcase.running import recorder
from slowcase.running.execution import execute
from slowcase.running.jobs import Job
from slowcase.running.jupyter import INTERRUPTED
from slowcase.running.resume import Saved
from slowcase.site import across, ownership, pages
from slowcase.site.summaries import Run, Summary

WAIT_SECONDS = 0.2


def run(job: Job, card: Card | None, stop: threading.Event) -> Summary:
    """Run the job on this card, once no other command is writing its page, and return its summary."""
    told = False
    while not stop.is_set():
        try:
            with pages.lock(job.out, job.page).acquire(timeout=WAIT_SECONDS):
                return _work(job, card, stop)
        except Timeout:
            if not told:
                print(f"{job.page}: waiting for another command that writes this page", file=sys.stderr)
            told = True
    return unstarted(job, INTERRUPTED)


def unstarted(job: Job, problem: str) -> Summary:
    """Return the summary of a job that left no page."""
    title = notebooks.title(notebooks.read(job.notebook)) or job.name
    return Summary(job.page, title, problem, has_page=False)


def _work(job: Job, card: Card | None, stop: threading.Event) -> Summary:
    """Run the job and write its page, unless an earlier command finished it. The page's lock is held."""
    saved = Saved(job)
    started = time.monotonic()
    card = None if job.replays else card
    request, changed = saved.open(card)
    if summary := saved.finished():
        return replace(summary, kept=True)
    inputs = saved.page_inputs()
    if changed:
        print(f"{job.page}: starting afresh, since {', '.join(changed)} changed", file=sys.stderr)
    print(f"{job.page}: running", file=sys.stderr)
    request.card_is_busy = bool(card and card.other_processes())
    warnings = [f"As this run began, {BUSY_CARD}."] if saved.was_busy(request.card_is_busy) else []
    for warning in warnings:
        print(f"{job.page}: warning: {warning}", file=sys.stderr)
    done = execute(job, request, card.variables if card else {}, stop)
    recorded = recorder.record(job, done, request) if job.record and not done.problem else None
    summary = pages.summarize(job.page, done, time.monotonic() - started, warnings)
    summary.facts |= {
        f"parameter {name}": repr(value) for name, value in request.parameters.items() if name != "source"
    }
    summary.recorded = str(recorded) if recorded else None
    others = [] if job.secondary or done.problem else _other_recordings(job, done, request.parameters, stop)
    summary.others = {str(other.label): other.name for other in others if other.has_page}
    page = pages.write(job.out, summary, done, across.section([summary, *others]))
    may_be_mended = card and done.journal.lacks  # and then --resume should run it live
    if not (summary.failure or stop.is_set() or may_be_mended):
        saved.finish(summary, inputs, [page, recorded] if recorded else [page])
    return summary


def _other_recordings(
    job: Job, main_run: Run, main_values: dict[str, Any], stop: threading.Event
) -> list[Summary]:
    """Replay each of the notebook's other recordings into a page, and return their summaries.

    They are replayed so that today's notebook judges their claims. A lone recording is left out.
    """
    available = catalog.recordings(job.name, job.folder)
    defaults = parameters.defaults(notebooks.read(job.notebook))
    if len(available) < 2 or "source" not in defaults:
        return []
    summaries = []
    for label, path in available.items():
        if label == main_run.journal.label or stop.is_set():
            continue
        page = f"{job.page}--{label}"
        try:
            ownership.check(job.out, page)
            recorded = recording.read(path)
            changed = recorded.changed_parameters(defaults)
            values = {
                name: parameters.restore(name, value, defaults[name]) for name, value in changed.items()
            }
        except UsageError as error:
            summaries.append(Summary(page, label, str(error), label=label, has_page=False))
            continue
        other = Job(
            job.notebook, job.folder, values | {"source": label}, page, job.out, job.limits, secondary=True
        )
        summary = replace(run(other, None, stop), label=label)
        if not staleness.is_same_work(recorded, main_run.notebook, main_values, main_run.journal.free):
            summary.races = []
        summaries.append(summary)
    return summaries
