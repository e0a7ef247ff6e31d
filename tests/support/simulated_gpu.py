"""A stand-in for gpu.device.Device, with a host clock, streams and a tracer. Times are in nanoseconds."""

from collections import defaultdict

from slowcase.model.trace import Activity, ApiCall, Trace

# The streams.
CURRENT = 7
SIDE = 9
LOOSE = 11
LAUNCH = 5000  # what a launch costs the host
EVENT = 1500  # what an event costs the GPU
QUEUE = 1000  # launches that can wait


class Event:
    """A stand-in for a CUDA event."""

    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        """Note when the current stream reaches this point."""
        self.time = self.gpu.free[CURRENT] = max(self.gpu.now, self.gpu.free[CURRENT]) + EVENT

    def elapsed_time(self, other):
        """Return the milliseconds to a later event, or a planted wrong answer."""
        return self.gpu.event_errors.pop() if self.gpu.event_errors else (other.time - self.time) / 1e6


class SimulatedGpu:
    """A device whose kernels take the times that they are told to."""

    cache = "cold"

    def __init__(self):
        self.now = 0
        self.free = defaultdict(int)  # when each stream's work ends
        self.record = None
        self.queued = []
        self.holds = []
        self.flushes = 0
        self.number = 0
        self.event_errors = []
        self.drops_records = False

    def launch(self, duration, name="work", stream=CURRENT, traced_duration=None):
        """Queue a kernel, which takes `traced_duration` instead while it is traced."""
        self.queued = [start for start in self.queued[-QUEUE:] if start > self.now]
        self.now = (self.queued[0] if len(self.queued) >= QUEUE else self.now) + LAUNCH
        self.number += 1
        start = max(self.now, self.free[stream])
        self.free[stream] = start + ((self.record and traced_duration) or duration)
        self.queued.append(start)
        if self.record:
            self.record.activities.append(Activity(self.number, start, self.free[stream], name, stream))

    def synchronize(self):
        """Move the host's clock on to when every stream is idle."""
        self.number += 1
        before = self.now
        self.now = max([self.now, *self.free.values()])
        if self.record:
            self.record.calls.append(ApiCall(self.number, before, self.now, "cudaDeviceSynchronize"))

    def flush(self):
        """Queue the kernel that empties the cache."""
        self.flushes += 1
        self.launch(50_000, "flush")

    def is_throttled(self):
        """Say that the clocks have not dropped."""
        return False

    def hold(self, nanoseconds):
        """Block the current stream for a time, and return a test of whether that time is over."""
        self.holds.append(nanoseconds)
        self.launch(round(nanoseconds), "spin", SIDE)
        end = self.free[CURRENT] = max(self.free[CURRENT], self.free[SIDE])
        return lambda: self.now >= end

    def mark(self, on_current_stream=False):
        """Queue a short kernel that marks a place in a trace."""
        self.launch(500, "spin", CURRENT if on_current_stream else SIDE)

    def event(self):
        """Return a new event."""
        return Event(self)

    def trace(self, run):
        """Call `run`, and return the trace of what it launched."""
        self.record = Trace()
        run()
        trace = self.record
        self.record = None
        return Trace(trace.activities[:-1]) if self.drops_records else trace
