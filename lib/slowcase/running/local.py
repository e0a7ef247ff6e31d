"""Run jobs on this machine: one at a time on each GPU."""

import os
import queue
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from slowcase.gpu import cards
from slowcase.gpu.cards import Card
from slowcase.running import one_job
from slowcase.running.jobs import Job
from slowcase.running.resume import Saved
from slowcase.site.summaries import Summary

# Not TMPDIR, which differs between users and between a scheduler's jobs.
LOCKS = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())


class _Queue:
    """The jobs that wait, in order. One that was begun on a kind of card that is here waits for that kind."""

    def __init__(self, jobs: Sequence[Job], kinds: set[str]) -> None:
        # The finished ones first: they take no time, and an interrupt then leaves them on the index.
        ordered = sorted(jobs, key=lambda job: not Saved(job).finished_hint())
        begun = ((job, Saved(job).card_hint()) for job in ordered)
        self._waiting = [(job, kind if kind in kinds else None) for job, kind in begun]
        self._lock = threading.Lock()

    def next_for(self, card: Card | None, take: bool) -> Job | None:
        """Return the first job that may run on this card. With `take`, it also leaves the queue."""
        with self._lock:
            for index, (job, kind) in enumerate(self._waiting):
                if kind is None or (card and card.kind == kind):
                    return self._waiting.pop(index)[0] if take else job
        return None


def _serve(card: Card | None, jobs: _Queue, stop: threading.Event) -> Iterator[Summary]:
    """Run jobs on one card until none is left for it, and yield the summary of each."""
    told = False
    while not stop.is_set() and jobs.next_for(card, take=False):
        with ExitStack() as held:
            try:
                if card:  # the lock keeps other commands off it too
                    with suppress(PermissionError):  # another user's file: then only the warning is left
                        lock = FileLock(LOCKS / f"slowcase-{card.identity}.lock", mode=0o666)
                        held.enter_context(lock.acquire(timeout=one_job.WAIT_SECONDS))
            except Timeout:
                if card and not told:
                    print(f"Waiting for another slowcase command to leave the {card.kind}", file=sys.stderr)
                told = True
                continue
            if job := jobs.next_for(card, take=True):
                yield one_job.run(job, card, stop)


def run(jobs: Sequence[Job], stop: threading.Event) -> Generator[Summary]:
    """Run the jobs, with a thread for each card, and yield the summary of each as it ends."""
    visible = [] if all(job.replays for job in jobs) else cards.visible()
    if len(visible) > 1 and len(jobs) > 1:
        jobs = [replace(job, quiet=True) for job in jobs]
    waiting = _Queue(jobs, {card.kind for card in visible})
    ended: queue.SimpleQueue[Summary | BaseException | None] = queue.SimpleQueue()

    def serve(card: Card | None) -> None:
        try:
            for summary in _serve(card, waiting, stop):
                ended.put(summary)
        except BaseException as error:
            ended.put(error)
        ended.put(None)  # this card has no more

    places: Sequence[Card | None] = visible or [None]
    with ThreadPoolExecutor(len(places)) as pool:
        try:
            for card in places:
                pool.submit(serve, card)
            for _ in places:
                for item in iter(ended.get, None):
                    if isinstance(item, BaseException):
                        raise item
                    yield item
        except BaseException:
            stop.set()
            raise
