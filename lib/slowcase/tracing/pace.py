"""Measure how long steps take while nothing watches them."""

import statistics
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from slowcase.gpu import torch_internals


class LoaderClock:
    """The sum of this thread's waits for DataLoaders' workers.

    A trace misses those waits, as the workers catch up with a slowed host.
    """

    def __init__(self) -> None:
        self.waited_ns = 0
        self._thread = threading.get_ident()

    def _timed(self, fetch: Callable[[], Any]) -> Any:
        start = time.perf_counter_ns()
        try:
            return fetch()
        finally:
            if threading.get_ident() == self._thread:
                self.waited_ns += time.perf_counter_ns() - start

    def running(self) -> AbstractContextManager[None]:
        """Return a context in which the waits are counted."""
        return torch_internals.fetching_batches_through(self._timed)


@dataclass
class Pace:
    """The wall times of steps that were not traced."""

    walls: list[float] = field(default_factory=list)  # in nanoseconds
    waits: list[float] = field(default_factory=list)  # the part of each that a LoaderClock counted

    def add(self, wall: float, wait: float) -> None:
        """Record one step's wall time, and how much of it was a wait for workers."""
        self.walls.append(wall)
        self.waits.append(wait)

    @property
    def loading_ns(self) -> float:
        """The mean wait. N workers deliver together, so that only every Nth step waits."""
        return statistics.fmean(self.waits)

    @property
    def mean_ns(self) -> float:
        """The mean wall time of a step."""
        return statistics.fmean(self.walls)

    @property
    def wall_ns(self) -> float:
        """The wall time of a typical step: the median without the waits, plus the mean wait."""
        rest = statistics.median(wall - wait for wall, wait in zip(self.walls, self.waits, strict=True))
        if not self.loading_ns:
            return rest
        return min(rest + self.loading_ns, self.mean_ns)  # a GPU may work through a wait
