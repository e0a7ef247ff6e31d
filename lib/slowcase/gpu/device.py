"""The GPU as the stopwatch uses it. Tests put a simulated one in its place."""

import statistics
from collections.abc import Callable
from functools import cache

import torch

from slowcase.gpu import machine, torch_internals, tracer
from slowcase.model.trace import Trace

FLUSH_L2_SIZES = 4  # a flush reads this many times the size of the L2 cache
ROCM_FLUSH_BYTES = 512 << 20  # the reported L2 size leaves out the Infinity Cache
CALIBRATION_CALLS = 3
CALIBRATION_TICKS = 2_000_000
CALIBRATION_MATMUL_SIZE = 4096


class Device:
    """The current GPU. With a "cold" cache, `flush` empties its L2."""

    def __init__(self, cache: str) -> None:
        self.cache = cache
        self._index = torch.cuda.current_device()
        size = FLUSH_L2_SIZES * torch.cuda.get_device_properties(self._index).L2_cache_size
        if torch.version.hip:
            size = max(size, ROCM_FLUSH_BYTES)
        self._filler = torch.zeros(size // 4 if cache == "cold" else 0, device="cuda")
        self._side = torch.cuda.Stream(priority=-1)
        self._ticks_per_ns = _spin_ticks_per_ns(self._index)

    def synchronize(self) -> None:
        """Wait until the GPU has finished its work."""
        tracer.synchronize()

    def flush(self) -> None:
        """Empty the L2 cache, if it is to be cold."""
        if self.cache == "cold" and not torch.version.hip:
            from cuda.bindings import driver

            driver.cuCtxResetPersistingL2Cache()  # such lines would survive the flush
        if self.cache == "cold":
            self._filler.sum()  # by reading: a write would leave dirty lines for the call to evict

    def is_throttled(self) -> bool:
        """Say whether the GPU is being slowed down just now."""
        return machine.is_throttled(self._index)

    def megahertz(self) -> int | None:
        """Return the clock rate of the SMs, or None if it cannot be read."""
        return machine.sm_megahertz(self._index)

    def millijoules(self) -> int | None:
        """Return the card's energy counter, or None if it cannot be read."""
        return machine.millijoules(self._index)

    def hold(self, nanoseconds: float) -> Callable[[], bool]:
        """Keep the current stream waiting, by a kernel on another stream.

        Return a function that says whether the wait is over.
        """
        with torch.cuda.stream(self._side):
            torch_internals.spin(int(nanoseconds * self._ticks_per_ns))
        released = self._side.record_event()
        torch.cuda.current_stream().wait_event(released)
        return released.query  # type: ignore[no-any-return]

    def mark(self, on_current_stream: bool = False) -> None:
        """Queue an empty kernel, by default like that of `hold`, for a trace to be cut at."""
        with torch.cuda.stream(None if on_current_stream else self._side):
            torch_internals.spin(0)

    def event(self) -> torch.cuda.Event:
        """Return a new event that can be timed."""
        return torch.cuda.Event(enable_timing=True)

    def trace(self, run: Callable[[], object]) -> Trace:
        """Call `run`, and return the trace of what it did."""
        return tracer.record(run)


def _event_ns(call: Callable[[], object]) -> float:
    """Return a rough time for a call. Calibrations are long enough not to need more."""
    times = []
    for _ in range(1 + CALIBRATION_CALLS):  # the first warms up
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e6)
    return float(statistics.median(times[1:]))


@cache
def _spin_ticks_per_ns(device: int) -> float:
    """Measure the spinning kernel's tick: the shader clock on some cards, and a fixed 100 MHz on others."""
    ticks = CALIBRATION_TICKS
    return ticks / _event_ns(lambda: torch_internals.spin(ticks))


@cache
def matmul_tflops(device: int) -> float:
    """Measure the card's dense half-precision rate at its most flattering, on zeros."""
    size = CALIBRATION_MATMUL_SIZE
    zeros = torch.zeros(size, size, dtype=torch.float16, device=device)
    return 2 * size**3 / _event_ns(lambda: zeros @ zeros) / 1e3
