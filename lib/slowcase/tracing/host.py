"""Cut the host's traced time into pieces, each with the reason that it would give the GPU to idle."""

import re
import statistics
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from slowcase.model.step import (
    ALLOCATING,
    COMPILING,
    HOST_CODE,
    LAUNCH_BOUND,
    SYNCHRONIZATION,
    UPLOAD,
    WORKERS,
)
from slowcase.model.trace import Activity, ApiCall, Frame, Operator, Trace, merged
from slowcase.tracing.nesting import Nesting
from slowcase.tracing.places import Places

ALLOCATES = re.compile(r"Malloc|Free|Alloc|HostRegister|cuMem(Create|Map|Unmap|Release|SetAccess)")
LOADS = re.compile(r"(Module|Library)Load")
COMPILES = re.compile(r"compile_inner|entire_frame_compile|backend_compile")
LONG_STRETCH_NS, LONG_STRETCH_LAUNCHES = 250_000, 10  # with no launch in it, and so the program's own code
MOST_IN_TORCH_NS = 2_000_000  # of such a stretch, that an operator, autograd or an optimizer could take
LARGE_COPY = 1 << 16


class Piece(NamedTuple):
    """Of the host's time. It may first wait for the GPU, and at its end it may give the GPU work."""

    reason: str
    ns: float
    where: str = ""
    what: str = ""
    waits: bool = False
    gpu_ns: float = 0


@cache
def _reason(call: str) -> str:
    return ALLOCATING if ALLOCATES.search(call) else COMPILING if LOADS.search(call) else ""


def _blocks_the_host(call: ApiCall, copy: Activity) -> bool:
    """Say whether the host waits for this copy. Unless it is Async it does, even from pinned memory."""
    is_synchronous = "Memcpy" in call.name and "Async" not in call.name
    if call.waits or (is_synchronous and re.search("Hto|toH", copy.name)):
        return True
    return copy.start < call.end and bool(re.search("Pageable|DtoH", copy.name))


def _calls_that_feed_the_gpu(trace: Trace) -> list[ApiCall]:
    """Return the calls of the threads that launch the trace's work. Others wait for something else."""
    launches = {activity.launch for activity in trace.activities}
    threads = {call.thread for call in trace.calls if call.number in launches}
    return [call for call in trace.calls if call.thread in threads or not threads]


class Spans:
    def __init__(self, spans: Iterable[Frame | Operator]) -> None:
        self._spans = merged((span.start, span.end) for span in spans)

    def within(self, start: int, end: int) -> int:
        """How much of that time they cover."""
        first = bisect_right(self._spans, start, key=lambda span: span[1])
        last = bisect_right(self._spans, end, key=lambda span: span[0])
        return sum(min(end, until) - max(start, since) for since, until in self._spans[first:last])


def waits_for_workers(trace: Trace) -> list[Frame]:
    return [span for span in trace.ranges if span.name.startswith("enumerate(DataLoader)#_MultiProcessing")]


class Host:
    """`loading_ns` is what a step that is not traced waits for workers, in place of this one's waits."""

    def __init__(self, trace: Trace, nesting: Nesting, places: Places, loading_ns: float | None) -> None:
        self._trace, self._nesting, self._places = trace, nesting, places
        named: list[Frame | Operator] = [*trace.ranges, *trace.operators]
        compiles = set(filter(COMPILES.search, {span.name for span in named}))
        self._compiling = Spans(span for span in named if span.name in compiles)
        self._backward = Spans(operator for operator in trace.operators if operator.is_backward)
        self._optimizing = Spans(span for span in trace.ranges if span.name.startswith("Optimizer."))
        self._waits = waits_for_workers(trace)
        self._loading = Spans(self._waits)
        traced = sum(wait.end - wait.start for wait in self._waits)
        self.untraced_ns = loading_ns - traced if traced and loading_ns is not None else 0
        self._wait_scale = 1 + self.untraced_ns / (traced or 1)

    def _for_workers(self, start: int, end: int) -> Iterator[Piece]:
        first, last = (bisect_left(self._waits, time, key=lambda wait: wait.start) for time in (start, end))
        for wait in self._waits[first:last]:
            where = self._places.during(wait.start, wait.end).most_common(1)[0][0].where
            yield Piece(HOST_CODE, self._wait_scale * (wait.end - wait.start), where, WORKERS)

    def _between(self, start: int, end: int, long_ns: float, call: ApiCall | None = None) -> Iterator[Piece]:
        """A stretch with no launch in it. Past the usual length, it is more than the cost of launching."""
        launching: float = max(0, end - start)
        if self._waits and launching:
            yield from self._for_workers(start, end)
            launching -= self._loading.within(start, end)
        if launching > long_ns:
            spent = self._places.during(start, end)
            in_compilers = sum(ns for place, ns in spent.items() if place.is_compiling)
            is_compiling = max(in_compilers, self._compiling.within(start, end)) > launching / 4
            in_torch = launching if self._backward.within(start, end) else self._optimizing.within(start, end)
            if call and (index := self._nesting.caller(call)) is not None:
                in_torch += end - max(start, self._nesting.operators[self._nesting.outermost(index)].start)
            own = launching - min(in_torch, MOST_IN_TORCH_NS) - long_ns / LONG_STRETCH_LAUNCHES
            if own > long_ns / 2:
                yield Piece(COMPILING if is_compiling else HOST_CODE, own, spent.most_common(1)[0][0].where)
                launching -= own
        yield Piece(LAUNCH_BOUND, launching)

    def _of_call(self, call: ApiCall, reason: str, ns: float, gpu_ns: float = 0) -> Piece:
        index = None if reason == ALLOCATING else self._nesting.caller(call)
        what = call.name if index is None else self._nesting.operators[self._nesting.outermost(index)].name
        return Piece(reason, ns, self._places.at(call.start).where, what, call.waits or gpu_ns > 0, gpu_ns)

    def on_gpu(self, added: Counter[int], start: int, end: int) -> Iterator[Piece]:
        """`added` is the GPU's time that each launch adds."""
        copies = {activity.launch: activity for activity in self._trace.activities if activity.kind == "copy"}
        ends = {activity.launch: activity.end for activity in self._trace.activities}
        calls = _calls_that_feed_the_gpu(self._trace)
        calls = [call for call in calls if call.number in added or call.waits or _reason(call.name)]
        calls = sorted((call for call in calls if call.start <= end), key=lambda call: call.start)
        usual = statistics.median([after.start - before.end for before, after in pairwise(calls)] or [0])
        long_ns = min(4 * LONG_STRETCH_NS, max(LONG_STRETCH_NS, LONG_STRETCH_LAUNCHES * usual))
        now, gpu_end, wait_reason = start, start, SYNCHRONIZATION
        yield Piece(LAUNCH_BOUND, 0, gpu_ns=added.total() - sum(added[call.number] for call in calls))
        for call in calls:
            yield from self._between(now, call.start, long_ns, call)
            copy, whole = copies.get(call.number), max(0, call.end - max(now, call.start))
            after_the_gpu = min(whole, max(0, call.end - gpu_end))
            if reason := _reason(call.name):
                yield self._of_call(call, reason, after_the_gpu if call.waits else whole)
            elif copy and _blocks_the_host(call, copy):
                is_staged = "HtoD" in copy.name and "Pinned" not in copy.name and copy.bytes >= LARGE_COPY
                wait_reason = UPLOAD if is_staged else SYNCHRONIZATION
                own = max(0, after_the_gpu - (copy.end - copy.start))
                yield self._of_call(call, wait_reason, own, added[call.number])
            elif call.waits:
                yield self._of_call(call, wait_reason, after_the_gpu)
            else:
                yield Piece(LAUNCH_BOUND, whole, gpu_ns=added[call.number])
            if not copy:
                wait_reason = SYNCHRONIZATION
            now, gpu_end = max(now, call.end), max(gpu_end, ends.get(call.number, 0))
        yield from self._between(now, end, long_ns)

    def on_cpu(self, busy: Sequence[tuple[int, int]], start: int, end: int) -> Iterator[Piece]:
        """The stretches between operators."""
        for (_, since), (until, _) in pairwise([(start, start), *busy, (end, end)]):
            yield from self._between(since, until, LONG_STRETCH_NS)
