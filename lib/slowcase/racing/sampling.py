"""Decide which calls are timed, in what order, and when to stop."""

import gc
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from slowcase.model import stats
from slowcase.racing.contender import Contender
from slowcase.timing import Call, Clock, EventClock, GpuClock, GpuTime, Wall

MIN_ROUNDS = 6  # the fewest that give a 95% interval on a median
MAX_ROUNDS = 768
LEAST_ROUNDS_TO_STOP = 2 * MIN_ROUNDS  # before a narrow interval may end the sampling
PRECISION = 0.005  # the half width of a ratio's interval at which sampling stops
WARM_TOLERANCE = 0.03  # a contender that speeds up by more than this share is still warming up
# A wait for the GPU of over this factor times the events' time, plus the slack, is for work that they missed.
UNSEEN_WORK_FACTOR = 1.2
UNSEEN_WORK_SLACK_NS = 30_000
SLOWED = "tracing slowed its kernels, so it was timed with events"
THROTTLED = "the GPU was throttled in all but a few rounds, so none was dropped"


@dataclass
class Round:
    """One sample of every contender: by the host's clock and, on a GPU, by its own `readings`."""

    walls: dict[Contender, Wall]
    throttled: bool
    readings: dict[Contender, GpuTime] = field(default_factory=dict)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep Python's garbage collector from running in the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Sampler:
    """A timer of contenders that calls each once a round, in a new random order every time."""

    def __init__(self, contenders: Sequence[Contender], clock: Clock, reset: Call) -> None:
        self.contenders = contenders
        self.clock = clock
        self.reset = reset
        self._random = random.Random()  # our own, so that the user's seeded stream is left alone

    def _shuffled(self) -> list[Contender]:
        """Return the contenders that are still in the race, in a random order."""
        running = [contender for contender in self.contenders if contender.ok]
        return self._random.sample(running, len(running))

    def _wall_round(self) -> dict[Contender, Wall]:
        return {contender: self.clock.wall(contender, self.reset) for contender in self._shuffled()}

    def warm_up(self, least: float, most: float) -> None:
        """Run rounds until no contender is still getting faster, within these bounds in seconds."""
        start = time.perf_counter()
        history: dict[Contender, list[int]] = {contender: [] for contender in self.contenders}
        while self._shuffled():
            for contender, wall in self._wall_round().items():
                history[contender].append(wall.end_to_end)
            elapsed = time.perf_counter() - start
            if elapsed >= most:
                return
            if elapsed >= least and all(_settled(history[contender]) for contender in self._shuffled()):
                return

    def _batch(self, count: int) -> list[Round]:
        """Measure that many rounds."""
        rounds = [Round(self._wall_round(), self.clock.is_throttled()) for _ in range(count)]
        if not isinstance(self.clock, GpuClock):
            return rounds
        # The profiler slows the host, so the GPU's times come from calls of their own.
        plan = [(round_, contender) for round_ in rounds for contender in self._shuffled()]
        host_ns: dict[Call, float] = {
            contender: statistics.median(round_.walls[contender].host for round_ in rounds)
            for contender in self._shuffled()
        }
        readings = self.clock.read([contender for _, contender in plan], host_ns, self.reset)
        throttled_at_end = self.clock.is_throttled()
        for (round_, contender), reading in zip(plan, readings, strict=True):
            round_.readings[contender] = reading
            round_.throttled |= throttled_at_end
            if not reading.time:
                contender.disqualify(
                    "failed", "it ran nothing on the GPU (pass device='cpu' to time the host)"
                )
        return rounds

    def _not_held(self) -> dict[Contender, str]:
        """Return the running contenders that cannot be timed behind a held stream, with the reasons."""
        reasons = self.clock.not_held if isinstance(self.clock, GpuClock) else {}
        return {
            contender: reasons[contender]
            for contender in self.contenders
            if contender.ok and contender in reasons
        }

    def _times(self, contender: Contender, rounds: Sequence[Round]) -> tuple[str, list[int]]:
        """Return a timer's name, and the contender's time by it in each round.

        If one contender's span takes in the host, nobody's span is used.
        """
        if not isinstance(self.clock, GpuClock) or (self._not_held() and isinstance(self.clock, EventClock)):
            return "wall", [round_.walls[contender].end_to_end for round_ in rounds]
        readings = [round_.readings[contender] for round_ in rounds]
        if self._not_held():
            return "busy", [reading.busy for reading in readings]
        return readings[-1].timer, [reading.time for reading in readings]

    def _is_precise(self, rounds: Sequence[Round]) -> bool:
        """Say whether every contender's ratio to the first, or a lone one's time, is known to PRECISION."""
        if len(rounds) < LEAST_ROUNDS_TO_STOP:
            return False
        running = [contender for contender in self.contenders if contender.ok]
        series = [self._times(contender, rounds)[1] for contender in running]
        if self._not_held():
            series = [[round_.walls[contender].end_to_end for round_ in rounds] for contender in running]
        baseline = series[0] if len(series) > 1 else [1] * len(rounds)
        # Width alone decides: stopping as soon as a gap looks real would invent gaps.
        return all(stats.paired_ratio(baseline, times).half_width <= PRECISION for times in series)

    def sample(self, budget: float) -> int:
        """Fill in the contenders' entries, and return how many rounds were throttled."""
        start = time.perf_counter()
        rounds: list[Round] = []
        count = MIN_ROUNDS
        while count > 0 and self._shuffled():
            with collector_paused():
                rounds += self._batch(count)
            if not self._shuffled() or self._is_precise(
                [round_ for round_ in rounds if not round_.throttled]
            ):
                break
            elapsed = time.perf_counter() - start
            affordable = int((budget - elapsed) / elapsed * len(rounds))
            count = min(len(rounds), MAX_ROUNDS - len(rounds), affordable if affordable > 1 else 0)
        clean = [round_ for round_ in rounds if not round_.throttled]
        usable = len(clean) >= MIN_ROUNDS
        for contender in self._shuffled():
            self._enter(contender, clean if usable else rounds)
            if not usable:
                contender.note(THROTTLED)
        for contender in self._shuffled():
            self._cross_check(contender)
        return len(rounds) - len(clean)

    def _enter(self, contender: Contender, rounds: Sequence[Round]) -> None:
        """Write the contender's times in these rounds into its entry."""
        entry = contender.entry
        entry.timer, entry.time_ns = self._times(contender, rounds)
        entry.host_ns = [round_.walls[contender].host for round_ in rounds]
        entry.end_to_end_ns = [round_.walls[contender].end_to_end for round_ in rounds]
        if reading := rounds[-1].readings.get(contender):
            entry.kernels = reading.kernels
        # The two come from different calls, and tracing can only add: the wall clock is a bound.
        if statistics.median(entry.time_ns) > statistics.median(entry.end_to_end_ns):
            entry.time_ns = list(map(min, entry.time_ns, entry.end_to_end_ns))

    def _cross_check(self, contender: Contender) -> None:
        """Note what limits the contender's times, and disqualify it if events missed some of its work."""
        entry = contender.entry
        if reason := self._not_held().get(contender):
            entry.held = False
            contender.note(f"{reason}, so its ratios go by end-to-end time")
        if entry.timer == "events" and not isinstance(self.clock, EventClock):
            contender.note(SLOWED)
        waited = min(total - host for total, host in zip(entry.end_to_end_ns, entry.host_ns, strict=True))
        longest_wait = UNSEEN_WORK_FACTOR * max(entry.time_ns) + UNSEEN_WORK_SLACK_NS
        if isinstance(self.clock, EventClock) and waited > longest_wait:
            contender.disqualify("failed", "it works on another stream, which events cannot time")


def _settled(times: Sequence[int]) -> bool:
    """Say whether the last quarter of the warm-up was no faster than the one before it."""
    if len(times) < 2:
        return False
    window = max(1, len(times) // 4)
    recent = times[-window:]
    earlier = times[-2 * window : -window]
    return statistics.median(recent) >= (1 - WARM_TOLERANCE) * statistics.median(earlier)
