"""Time a script's steps in blocks, so that nothing of it gets ahead or falls behind while it is stopped."""

import time
from functools import cache
from typing import Any

import torch

from slowcase.gpu import devices, torch_internals, tracer
from slowcase.remedies.scripts.workers import Workers

CALIBRATING_TICKS = 2_000_000
LEAST_BACKLOG_NS = 100_000  # a wait shorter than this is the cost of waiting


def _event(device: int) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


@cache
def _ticks_per_ns(device: int) -> float:
    times = []
    for _ in range(3):  # the first loads the kernel, and another process may interrupt any
        start = _event(device)
        torch_internals.spin(CALIBRATING_TICKS)
        end = _event(device)
        end.synchronize()
        times.append(1e6 * start.elapsed_time(end))
    return float(CALIBRATING_TICKS / min(times))


class Stopwatch:
    """Adds up the time from each `start` to the next `stop`.

    A stop freezes the workers of DataLoaders, which would fill their queues. It also lets the GPU finish what
    the host had queued, so a start keeps the GPU busy for as long again: the host gets its lead back.
    """

    def __init__(self, workers: Workers) -> None:
        self.ns = 0.0
        self._began_ns = time.perf_counter_ns()
        self._device: int | None = None
        self._began_event: Any = None
        self._backlog_ns = 0
        self._workers = workers

    def stop(self) -> None:
        """Stop at the moment at which the work that has been queued so far ends."""
        now = time.perf_counter_ns()
        end = _event(self._device) if self._device is not None else None
        self._workers.freeze()
        waiting_since = time.perf_counter_ns()
        tracer.synchronize()
        waited_ns = time.perf_counter_ns() - waiting_since
        self._backlog_ns = waiting_since + waited_ns - now if waited_ns > LEAST_BACKLOG_NS else 0
        self.ns += 1e6 * self._began_event.elapsed_time(end) if end else now - self._began_ns

    def start(self) -> None:
        """Go on from where the last stop was."""
        self._device = devices.fullest()
        with devices.made_current(self._device):
            rate = 0 if self._device is None else _ticks_per_ns(self._device)
            self._workers.thaw()
            if self._device is not None:
                if self._backlog_ns:
                    torch_internals.spin(int(rate * self._backlog_ns))
                self._began_event = _event(self._device)
        self._began_ns = time.perf_counter_ns()
