"""The passes that watch a step, and the Step that comes of them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType

import torch

from slowcase import timing
from slowcase.errors import TraceLost, UsageError, first_line
from slowcase.gpu import ceilings, contention, devices, machine, torch_internals, tracer
from slowcase.model.step import TRANSFER, Step
from slowcase.model.trace import Trace, busiest_device, busy_time
from slowcase.racing.sampling import collector_paused
from slowcase.racing.staging.keeper import Keeper
from slowcase.tracing import lines
from slowcase.tracing.host import waits_for_workers
from slowcase.tracing.pace import LoaderClock, Pace
from slowcase.tracing.places import Places
from slowcase.tracing.summary import summarize

EDGE = "slowcase edge"
REPEATED = "A profile calls it for about two seconds, so its data and its schedule must not run out."
WARM_UP_CALLS, WARM_UP_SECONDS = 2, 0.3
LEAST_CALLS, MOST_CALLS, SECONDS = 5, 1000, 1.0
TRACES, SHORT_NS = 3, 3e8
MOST_NAMED = 5
MOST_TRACES = 10  # on a busy machine


class Watch:
    """One step is `timed`, with shapes and the GPU's record, and another `followed`, line by line."""

    def __init__(self) -> None:
        self._timed, self._followed, self._follower = Trace(), Trace(), lines.Follower()
        self._span = 0, 0
        self.pauses = contention.Pauses()  # during the timed step

    @contextmanager
    def timed(self, warm_up: Callable[[], object] = lambda: None) -> Iterator[None]:
        gpu = bool(devices.in_use())
        with tracer.recording(gpu=gpu, operators=True, shapes=True) as trace:
            warm_up()
            if gpu:
                with devices.made_current(devices.fullest()):
                    torch_internals.spin(0)  # the first launch pays for the profiler's buffers
                tracer.synchronize()
            with contention.counting_pauses() as self.pauses:
                torch_internals.mark(EDGE)
                yield
                torch_internals.mark(EDGE)
        if gpu and not trace.activities:  # or it would pass for a CPU's step
            raise TraceLost("torch's profiler sees no kernels on this GPU; see `slowcase doctor`")
        first, last = (operator for operator in trace.operators if operator.name == EDGE)
        earlier = {call.number for call in trace.calls if call.start < first.end}
        self._span = first.end, last.start
        self._timed = replace(
            trace,
            activities=[activity for activity in trace.activities if activity.launch not in earlier],
            calls=[call for call in trace.calls if call.number not in earlier],
            operators=[
                operator for operator in trace.operators if first.start <= operator.start <= last.start
            ],
            ranges=[span for span in trace.ranges if span.end > first.end],
        )

    @contextmanager
    def followed(self, running: FrameType | None = None) -> Iterator[None]:
        self._follower = lines.Follower()
        # With the GPU, if there is one: only then is CUPTI detached afterwards, and the host as fast again.
        with tracer.recording(gpu=bool(devices.in_use()), operators=True) as trace:
            torch_internals.mark(EDGE)
            with self._follower.following(running):
                yield
            torch_internals.mark(EDGE)
        self._followed = trace

    @property
    def has_work(self) -> bool:
        return len(self._timed.operators) > 2 or bool(self._timed.activities)

    @property
    def was_followed(self) -> bool:
        return bool(self._followed.operators)

    @property
    def device(self) -> int | None:
        """The GPU that the timed step kept busiest."""
        busiest = busiest_device(self._timed.activities)
        # ROCm's traces number the GPUs otherwise than torch does.
        return busiest if busiest in devices.in_use() and not torch.version.hip else devices.fullest()

    @property
    def busy_ns(self) -> int:
        return busy_time(self._timed.activities)

    @property
    def length_ns(self) -> int:
        """Of the timed step, less its waits for a DataLoader's workers."""
        end = max([self._span[1], *(activity.end for activity in self._timed.activities)])
        return end - self._span[0] - sum(wait.end - wait.start for wait in waits_for_workers(self._timed))

    def step(self, pace: Pace) -> Step:
        places = Places()
        if self.was_followed:
            places = lines.places_in(self._timed, self._followed, self._follower)
        trace = replace(self._timed, operators=[op for op in self._timed.operators if op.name != EDGE])
        step = summarize(
            trace, places, self._span, pace.wall_ns, pace.loading_ns if any(pace.waits) else None
        )
        step.mean_wall_us = pace.mean_ns / 1e3
        if self.pauses.is_busy:
            step.paused_us = step.wall_us * self.pauses.waited_ns / self.pauses.elapsed_ns
        precisions = {operation.precision for operation in step.operations}
        with_link = any(operation.family == TRANSFER for operation in step.operations)
        with devices.made_current(self.device):
            step.device = (machine.this_machine() if step.on_gpu else machine.this_cpu()).name
            try:
                step.ceilings = ceilings.measure(step.on_gpu, precisions, with_link)
            except torch.OutOfMemoryError:
                step.notes.append("No memory was left to measure the ceilings, so no operator has a floor.")
        return step


def _pace(step: Callable[[], object], least: int, seconds: float) -> Pace:
    clock, loaders, end, pace = timing.WallClock(), LoaderClock(), time.perf_counter() + seconds, Pace()
    with loaders.running():
        while len(pace.walls) < least or (time.perf_counter() < end and len(pace.walls) < MOST_CALLS):
            loaders.waited_ns = 0
            pace.add(clock.wall(step, reset=lambda: None).end_to_end, loaders.waited_ns)
    return pace


def _timed(step: Callable[[], object]) -> Watch:
    with collector_paused(), (watch := Watch()).timed(warm_up=step):
        kept = step()  # as in the wall time, freeing it is no part of the step
    del kept
    return watch


def _watched(step: Callable[[], object], pace: Pace) -> Watch:
    watches = [_timed(step) for _ in range(1 if pace.wall_ns > SHORT_NS else TRACES)]
    while pace.wall_ns <= SHORT_NS and len(watches) < MOST_TRACES and all(w.pauses.is_busy for w in watches):
        watches.append(_timed(step))
    undisturbed = [watch for watch in watches if not watch.pauses.is_busy]
    if undisturbed and watches[0].busy_ns:
        watch = sorted(undisturbed, key=lambda watch: watch.busy_ns)[len(undisturbed) // 2]
    else:  # an operator takes in each time that its thread is put aside
        watch = min(undisturbed or watches, key=lambda watch: watch.length_ns)
    with watch.followed():
        step()
    return watch


def _not_put_back(names: list[str]) -> list[str]:
    """Return a note on what the step's calls have left changed, if anything."""
    listed = ", ".join(names[:MOST_NAMED]) + (" and more" if len(names) > MOST_NAMED else "")
    return (
        [f"The profile's calls of the step have also changed these, which were not put back: {listed}."]
        if names
        else []
    )


def of_function(step: Callable[[], object]) -> Step:
    """Call the step many times, and return its profile. What it changes is put back."""
    with (keeper := Keeper(keeps_variables=True)).restoring():
        first = keeper.watch(step, lambda _: step())
        if first.error:
            raise first.error
        try:
            _pace(step, WARM_UP_CALLS, WARM_UP_SECONDS)
            pace = _pace(step, LEAST_CALLS, SECONDS)
            watch = _watched(step, pace)
        except TraceLost as error:
            raise UsageError(f"The step cannot be profiled: {error}.") from None
        except Exception as error:
            raise UsageError(f"The step ran once, and then raised {first_line(error)}. {REPEATED}") from error
    summary = watch.step(pace)
    summary.startup_us = first.nanoseconds / 1e3
    summary.notes += _not_put_back([*first.one_way, *keeper.left_changed()])
    return summary
