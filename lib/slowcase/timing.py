"""The one stopwatch: how a single call is timed. docs/measuring.md gives the reasons."""

import re
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from slowcase import machine
from slowcase.driver import libcuda

Call = Callable[[], object]
HOLD_MARGIN_NS = 150_000
HOLD_ATTEMPTS = 3
CLOCK_SLACK_NS = 1000
TRACING_SLOWDOWN = 1.003
ROCM_FLUSH_BYTES = 512 << 20  # the reported L2 size leaves out the Infinity Cache
UNHELD = "it synchronizes or uses a stream that does not wait, so gaps between its launches count"


class Wall(NamedTuple):
    host: int
    end_to_end: int


class Reading(NamedTuple):
    time: int  # nanoseconds, like every time in this module
    timer: str
    kernels: dict[str, int]


class Activity(NamedTuple):
    """A kernel, copy or fill in the GPU's own record."""

    launch: int
    start: int
    end: int
    name: str
    stream: int


class TraceLost(RuntimeError):
    """The profiler did not deliver a complete record."""


class Clock:
    """Times calls on the CPU, and is the base of the GPU's clocks."""

    cache = "warm"

    def synchronize(self) -> None:
        pass

    def flush(self) -> None:
        pass

    def is_throttled(self) -> bool:
        return False

    def wall(self, call: Call, reset: Call) -> Wall:
        reset()
        self.flush()
        self.synchronize()
        start = time.perf_counter_ns()
        result = call()
        returned = time.perf_counter_ns()
        self.synchronize()
        finished = time.perf_counter_ns()
        del result  # only now: freeing it is not part of the call
        return Wall(returned - start, finished - start)


class GpuClock(Clock):
    def __init__(self, cache: str) -> None:
        self.cache = cache
        self.device = torch.cuda.current_device()
        self.unheld: set[Call] = set()
        size = 4 * torch.cuda.get_device_properties(self.device).L2_cache_size
        size = max(size, ROCM_FLUSH_BYTES) if torch.version.hip else size
        self._filler = torch.zeros(size // 4 if cache == "cold" else 0, device="cuda")
        self._side = torch.cuda.Stream(priority=-1)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def flush(self) -> None:
        if self.cache == "cold":
            _demote_persisting_lines()
            self._filler.sum()  # by reading: a write would leave dirty lines for the call to evict

    def is_throttled(self) -> bool:
        return machine.is_throttled(self.device)

    def read(self, calls: Sequence[Call], host_ns: dict[Call, float], reset: Call) -> list[Reading]:
        """Time each call on the GPU, in order. `host_ns` says how long each needs to queue its work."""
        raise NotImplementedError

    def _spin(self, nanoseconds: float) -> torch.cuda.Event:
        with torch.cuda.stream(self._side):
            torch.cuda._sleep(int(nanoseconds * _spin_ticks_per_ns(self.device)))
            return self._side.record_event()  # type: ignore[no-any-return]

    def _hold(self, call: Call, host_ns: float, reset: Call, run: Call) -> int:
        """Do `run` behind a held stream, again if the hold ran out; return the number of tries."""
        for attempt in range(HOLD_ATTEMPTS):
            reset()
            self.flush()
            self.synchronize()
            unheld = call in self.unheld
            released = self._spin(0 if unheld else (2 * host_ns + HOLD_MARGIN_NS) * 3**attempt)
            torch.cuda.current_stream().wait_event(released)
            result = run()
            held = not released.query()
            self.synchronize()
            del result
            self._spin(0)  # closes the call in the trace
            if held or unheld:
                return attempt + 1
        self.unheld.add(call)
        return HOLD_ATTEMPTS + self._hold(call, host_ns, reset, run)

    def _between_events(self, call: Call, host_ns: float, reset: Call) -> int:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def bracketed() -> object:
            start.record()
            result = call()
            stop.record()
            return result

        for _ in range(HOLD_ATTEMPTS):
            self._hold(call, host_ns, reset, bracketed)
            if (elapsed := round(start.elapsed_time(stop) * 1e6)) > 0:  # ROCm can give a negative one
                return int(elapsed)
        return 0


class EventClock(GpuClock):
    """Two events round the call. It reads a few microseconds high, and sees only the current stream."""

    def read(self, calls: Sequence[Call], host_ns: dict[Call, float], reset: Call) -> list[Reading]:
        return [Reading(self._between_events(call, host_ns[call], reset), "events", {}) for call in calls]


class TraceClock(GpuClock):
    """First to last activity of the call, in the record that CUPTI or roctracer keeps.

    CUPTI adds instructions to every block, which slows kernels with very many short ones. Events can
    only read high, so a call that reads lower by events was slowed, and takes their time instead.
    """

    def __init__(self, cache: str) -> None:
        super().__init__(cache)
        self._slowed: dict[Call, bool] = {}

    def read(self, calls: Sequence[Call], host_ns: dict[Call, float], reset: Call) -> list[Reading]:
        stream, works = self._trace_calls(calls, host_ns, reset)
        for call, work in zip(calls, works, strict=True):
            if any(activity.stream != stream for activity in work):
                self._slowed.setdefault(call, False)  # events would miss some of it
        readings = [summarize(work) for work in works]
        untraced = {
            index: self._between_events(call, host_ns[call], reset)
            for index, call in enumerate(calls)
            if self._slowed.get(call, True)
        }
        for call in set(calls) - self._slowed.keys():
            pairs = [(readings[index].time, time) for index, time in untraced.items() if calls[index] is call]
            self._slowed[call] = is_slowed_by_tracing(pairs)
        return [
            reading._replace(time=untraced[index], timer="events") if self._slowed[call] else reading
            for index, (call, reading) in enumerate(zip(calls, readings, strict=True))
        ]

    def _trace_calls(
        self, calls: Sequence[Call], host_ns: dict[Call, float], reset: Call
    ) -> tuple[int, list[list[Activity]]]:
        """The current stream's number in the trace, and each call's activities."""
        tries: list[int] = []

        def run_all() -> None:
            self._spin(0)  # the first activity shows what a marker looks like
            torch.cuda._sleep(0)  # and the second, which stream is the current one
            tries.extend(self._hold(call, host_ns[call], reset, call) for call in calls)

        _spin_ticks_per_ns(self.device)
        activities = sorted(trace(run_all))
        groups = iter(split_trace(activities, sum(tries)))
        works, escaped = [], set()
        for call, count in zip(calls, tries, strict=True):
            hold, work = [next(groups) for _ in range(count)][-1]
            if call not in self.unheld and any(a.start < hold.end - CLOCK_SLACK_NS for a in work):
                escaped.add(call)
            works.append(work)
        if escaped:  # their spans could include the rest of the hold
            self.unheld |= escaped
            return self._trace_calls(calls, host_ns, reset)
        return activities[1].stream, works


def is_slowed_by_tracing(pairs: Sequence[tuple[int, int]]) -> bool:
    """From one call's times with the trace and with events: lower by events every time, and not by a hair."""
    traced, untraced = zip(*pairs, strict=True)
    clearly = statistics.median(traced) > TRACING_SLOWDOWN * statistics.median(untraced)
    return clearly and all(0 < second < first for first, second in pairs)


def split_trace(activities: Sequence[Activity], calls: int) -> list[tuple[Activity, list[Activity]]]:
    """Each call's hold and work. Launch order, not time, assigns the work, so any stream counts."""
    ordered = sorted(activities)
    markers = [i for i, a in enumerate(ordered) if (a.name, a.stream) == (ordered[0].name, ordered[0].stream)]
    if len(markers) != 1 + 2 * calls:
        raise TraceLost(f"the trace has {len(markers)} of {1 + 2 * calls} markers")
    return [(ordered[a], ordered[a + 1 : b]) for a, b in zip(markers[1::2], markers[2::2], strict=True)]


def summarize(work: Sequence[Activity]) -> Reading:
    span = max(a.end for a in work) - min(a.start for a in work) if work else 0
    return Reading(span, "trace", dict(Counter(short_name(activity.name) for activity in work)))


@cache
def short_name(name: str) -> str:
    """A kernel's name without its namespaces, cut to a length that a table can show."""
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name)[:96]


def profiled(run: Call) -> torch.autograd.profiler.profile:
    if torch._C._autograd._profiler_enabled():
        raise TraceLost("another profiler is running")
    # Not torch.profiler, which takes seconds to import the compiler stack.
    try:
        profile = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)
    except AssertionError as error:
        raise TraceLost("this build of torch cannot trace the GPU") from error
    torch.cuda.synchronize()
    with warnings.catch_warnings(action="ignore"), profile:
        run()
        torch.cuda.synchronize()
    return profile


def trace(run: Call) -> list[Activity]:
    record = profiled(run).kineto_results
    assert record
    return [
        Activity(e.correlation_id(), e.start_ns(), e.end_ns(), e.name(), e.device_resource_id())
        for e in record.events()
        if e.device_type() == torch._C._autograd.DeviceType.CUDA and not e.is_user_annotation()
    ]


def event_ns(call: Call) -> float:
    """A rough time for the workbench's own calibrations, which are long enough not to need more."""
    times = []
    for _ in range(4):  # the first warms up
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e6)
    return float(statistics.median(times[1:]))


@cache
def _spin_ticks_per_ns(device: int) -> float:
    """Measured, since the tick is the shader clock on some cards and a fixed 100 MHz on others."""
    ticks = 2_000_000
    return ticks / event_ns(lambda: torch.cuda._sleep(ticks))


def _demote_persisting_lines() -> None:
    """Lines that a contender marked as persisting would survive the flush."""
    if not torch.version.hip:
        libcuda().cuCtxResetPersistingL2Cache()


@cache
def matmul_tflops(device: int) -> float:
    """The card's dense half-precision rate at its most flattering, on zeros."""
    size = 4096
    zeros = torch.zeros(size, size, dtype=torch.float16, device=device)
    return 2 * size**3 / event_ns(lambda: zeros @ zeros) / 1e3
