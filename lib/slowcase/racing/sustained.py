"""Time calls back to back, at the clock and the power that a long job would see."""

import math
import random
import threading
import time
from collections.abc import Callable, Sequence

from slowcase.gpu.device import Device
from slowcase.racing.contender import Contender
from slowcase.racing.sampling import MAX_ROUNDS, MIN_ROUNDS, collector_paused
from slowcase.timing import Call, Clock, GpuClock, Wall

# These are in seconds.
LEAD_IN = 0.15  # the power limit's controller follows a change of load within this
TURN = 0.35
POWER_STRETCH = 1.0
LEAST_SETTLING = 1.0
MOST_SETTLING = 5.0
ENERGY_POLL = 0.002

SETTLED_WITHIN = 0.02  # the share by which two turns in a row may differ
LEAST_ENERGY_CHANGES = 3  # the first is not used, and a rate needs two
UNSETTLED = "its speed or the GPU's clock had not settled when timing began"
WITH_RESETS = "the state is put back between calls: that is in the power, and not in the time"


class SustainedSampler:
    """A timer of contenders that gives each a long turn of calls. `reset` is None if they change nothing."""

    def __init__(self, contenders: Sequence[Contender], clock: Clock, reset: Call | None) -> None:
        self.contenders = contenders
        self.clock = clock
        self.reset = reset
        self.device = clock.device if isinstance(clock, GpuClock) else None
        self._seconds_a_call: dict[Contender, float] = {}

    def _calls(self, contender: Contender, seconds: float) -> int:
        """Return how many calls fill that time, or 1 if the contender's speed is not yet known."""
        return math.ceil(seconds / self._seconds_a_call.get(contender, seconds))

    def _turn(self, contender: Contender, seconds: float) -> Wall:
        """Call the contender for about that long, and return the times of the mean call."""
        count = self._calls(contender, seconds)
        self.clock.synchronize()
        start = time.perf_counter_ns()
        with collector_paused():
            total = (
                self._with_resets(contender, count, self.reset)
                if self.reset
                else self._plain(contender, count)
            )
        self._seconds_a_call[contender] = (time.perf_counter_ns() - start) / count / 1e9
        return Wall(max(1, total.host // count), max(1, total.end_to_end // count))

    def _plain(self, contender: Contender, count: int) -> Wall:
        """Return the total time of that many calls, with no wait for the GPU between them."""
        start = time.perf_counter_ns()
        for _ in range(count):
            contender()
        queued = time.perf_counter_ns()
        self.clock.synchronize()
        return Wall(queued - start, time.perf_counter_ns() - start)

    def _with_resets(self, contender: Contender, count: int, reset: Call) -> Wall:
        """Return the total time of that many calls, each after a reset.

        Each call is timed alone, or a reset's work on the GPU would hide the host's.
        """
        walls = [self.clock.wall(contender, reset) for _ in range(count)]
        return Wall(sum(wall.host for wall in walls), sum(wall.end_to_end for wall in walls))

    def _settle(self, contender: Contender) -> None:
        """Run until two turns in a row agree: in the GPU's clock if it can be read, or else in time."""
        before = math.inf
        start = time.perf_counter()
        while contender.ok:
            wall = self._turn(contender, TURN)
            now = (self.device and self.device.megahertz()) or wall.end_to_end
            elapsed = time.perf_counter() - start
            if elapsed >= LEAST_SETTLING and abs(now - before) <= SETTLED_WITHIN * now:
                return
            if elapsed >= MOST_SETTLING and before < math.inf:
                contender.note(UNSETTLED)
                return
            before = now

    def sample(self, budget: float) -> None:
        """Fill in the contenders' entries: their power, and then about `budget` seconds of turns."""
        for contender in self.contenders:
            self._settle(contender)
            if contender.ok and self.device:
                contender.entry.watts = watts(self.device, lambda c=contender: self._turn(c, POWER_STRETCH))  # type: ignore[misc]
                if self.reset:
                    contender.note(WITH_RESETS)
        start = time.perf_counter()
        order = random.Random()
        for number in range(MAX_ROUNDS):
            running = [contender for contender in self.contenders if contender.ok]
            if not running or (number >= MIN_ROUNDS and time.perf_counter() - start > budget):
                return
            for contender in order.sample(running, len(running)):
                self._turn(contender, LEAD_IN)
                wall = self._turn(contender, TURN)
                entry = contender.entry
                if contender.ok:
                    entry.timer = "sustained"
                    entry.host_ns.append(wall.host)
                    entry.time_ns.append(wall.end_to_end)
                    entry.end_to_end_ns.append(wall.end_to_end)


def watts(device: Device, run: Callable[[], object]) -> float | None:
    """Return the GPU's mean power during `run`, or None if its energy counter changed too seldom.

    The mean is taken from one change of the counter to another. Reading it is slow, so `run` is not timed.
    """
    changes: list[tuple[float, int]] = []
    done = threading.Event()

    def watch() -> None:
        last = device.millijoules()
        while last is not None and not done.wait(ENERGY_POLL):
            now = device.millijoules()
            if now is not None and now != last:
                changes.append((time.perf_counter(), now))
            last = now

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        run()
    finally:
        done.set()
        watcher.join()
    if len(changes) < LEAST_ENERGY_CHANGES:
        return None
    began, before = changes[1]
    ended, after = changes[-1]
    return (after - before) / 1e3 / (ended - began)
