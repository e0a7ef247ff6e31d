"""Sum a trace up as a Step."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from slowcase.errors import counted
from slowcase.model.step import LAUNCH_BOUND, Operation, Step
from slowcase.model.trace import Trace, busiest_device, busy_spans, merged, short_name
from slowcase.tracing import idle, launched, patterns
from slowcase.tracing.host import Host
from slowcase.tracing.launched import GRAPH, NO_LAUNCH, Launched
from slowcase.tracing.nesting import Nesting
from slowcase.tracing.places import Places

# Where a kernel's code is out of reach, as in cuBLAS, its name may tell.
NAMED_MATRIX = r"nvjet|tensorop|[hw]g?mma|s1688|s16816|xmma_gemm_(f16|bf16|e4m3|i8)|tf32|_MI\d+x\d+"
NAMED_PLAIN = r"simt|ffma|sgemm"
TIMELINE_STEPS = 1500
Span = tuple[int, int]


def _precision(one: Launched) -> str:
    if one.work and one.work.precision == "float32":
        return "tf32" if any(re.search("tf32|s1688|nvjet", a.name) for a in one.activities) else "float32"
    return one.work.precision if one.work else ""


def _operations(calls: Sequence[Launched], scale: float = 1.0) -> list[Operation]:
    found: dict[object, Operation] = {}
    for one in calls:
        key = (one.name, one.signature, one.place[:2], one.backward, one.pattern, one.family)
        if not (operation := found.get(key)):
            place = one.place.module, one.place.where, one.backward
            operation = found[key] = Operation(
                one.name, one.arguments, *place, one.pattern, one.family, _precision(one)
            )
        operation.calls += 1
        operation.us += scale * one.ns / 1e3
        operation.fused_us += scale * one.fused_ns / 1e3
        if one.work:
            operation.flops += one.work.flops
            operation.bytes += one.work.bytes
        for activity in one.activities:
            name = short_name(activity.name)
            operation.kernels[name] = operation.kernels.get(name, 0) + (activity.end - activity.start) / 1e3
    return sorted(found.values(), key=lambda operation: -operation.us)


def _totals(spans: Sequence[tuple[str, int]], scale: float = 1.0) -> list[tuple[str, int, float]]:
    counts, times = Counter(name for name, _ in spans), Counter[str]()
    for name, ns in spans:
        times[name] += ns
    return [(name, counts[name], scale * ns / 1e3) for name, ns in times.most_common()]


def _timeline(spans: Sequence[tuple[int, int, str]], start: int, end: int) -> list[tuple[float, float, str]]:
    """For drawing: a family's spans are joined across gaps that are too small to see."""
    found: list[tuple[float, float, str]] = []
    least = (end - start) / TIMELINE_STEPS
    for family in dict.fromkeys(span[2] for span in spans):
        own = merged(((since, until) for since, until, kind in spans if kind == family), least)
        found += [
            (round((since - start) / 1e3, 1), round((until - start) / 1e3, 1), family) for since, until in own
        ]
    return found


def _gaps_in(calls: Sequence[Launched]) -> list[str]:
    total, notes = sum(one.ns for one in calls) or 1, []
    for name, why in (
        (NO_LAUNCH, "have no launch record"),
        (GRAPH, "ran in a graph, which hides their operators"),
    ):
        if own := [one for one in calls if one.name == name]:
            share = sum(one.ns for one in own) / total
            kernels = sum(one.activities[0].kind == "kernel" for one in own)
            counts = f"{counted(kernels, 'kernel')} and {len(own) - kernels:,} copies or fills"
            notes.append(f"{counts}, {share:.0%} of the GPU's time, {why}.")
    return notes


def _busiest_device(trace: Trace) -> tuple[Trace, list[str]]:
    count = len({activity.device for activity in trace.activities})
    if count < 2:
        return trace, []
    device = busiest_device(trace.activities)
    note = f"{counted(count, 'GPU')} worked. Only the busiest, number {device}, is shown."
    return replace(trace, activities=[a for a in trace.activities if a.device == device]), [note]


def _card(trace: Trace) -> str:
    names = set(trace.cards.values())  # ROCm's numbers in a trace's events are not those of its list
    return (
        names.pop() if len(names) == 1 else trace.cards.get(trace.activities[0].device)
    ) or "an unnamed GPU"


def _on_gpu(
    trace: Trace, places: Places, span: Span | None, wall_ns: float | None, loading_ns: float | None
) -> Step:
    trace, notes = _busiest_device(trace)
    nesting, spans = Nesting(trace.operators), busy_spans(trace.activities)
    span, busy = span or (spans[0][0], spans[-1][1]), sum(end - start for start, end in spans)
    wall_ns = wall_ns and max(wall_ns, busy)  # they come from different calls
    patterns.mark(calls := launched.on_gpu(trace, nesting, places))
    drawn = [(activity.start, activity.end, one.family) for one in calls for activity in one.activities]
    return Step(
        device=_card(trace),
        on_gpu=True,
        wall_us=(wall_ns or span[1] - span[0]) / 1e3,
        busy_us=busy / 1e3,
        launches=len({activity.launch for activity in trace.activities}),
        stalls=idle.on_gpu(trace, Host(trace, nesting, places, loading_ns), span, busy, wall_ns),
        operations=_operations(calls),
        kernels=_totals([(activity.name, activity.end - activity.start) for activity in trace.activities]),
        timeline=_timeline(drawn, span[0], max(span[1], spans[-1][1])),
        notes=notes + _gaps_in(calls),
    )


def _on_cpu(
    trace: Trace, places: Places, span: Span | None, wall_ns: float | None, loading_ns: float | None
) -> Step:
    nesting = Nesting(trace.operators)
    patterns.mark(calls := launched.on_cpu(nesting, places))
    worked = [
        (operator.start, operator.end) for one in calls for operator in [trace.operators[one.index or 0]]
    ]
    spans = merged(worked)
    span = span or (trace.operators[0].start, max(operator.end for operator in trace.operators))
    busy, wall = sum(end - start for start, end in spans), wall_ns or span[1] - span[0]
    host = Host(trace, nesting, places, loading_ns)
    pieces = list(host.on_cpu(spans, *span))
    # Here the profiler's cost is in the operators' times too, and so is the host's noise.
    traced = busy + sum(piece.ns for piece in pieces if piece.reason != LAUNCH_BOUND)
    scale = wall / (max(traced, min(wall, span[1] - span[0] + host.untraced_ns)) or 1)
    drawn = [(one.start, one.start + one.ns, one.family) for one in calls]
    return Step(
        device="the CPU",
        on_gpu=False,
        wall_us=wall / 1e3,
        busy_us=scale * busy / 1e3,
        launches=len(spans),
        stalls=idle.on_cpu(pieces, scale, wall - scale * busy),
        operations=_operations(calls, scale),
        kernels=_totals([(one.name, one.ns) for one in calls], scale),
        timeline=_timeline(drawn, *span),
    )


def summarize(
    trace: Trace,
    places: Places,
    span: Span | None = None,
    wall_ns: float | None = None,
    loading_ns: float | None = None,
) -> Step:
    """`span` is the step's in the trace, and the times are its length and its waits for workers, untraced."""
    return (_on_gpu if trace.activities else _on_cpu)(trace, places, span, wall_ns, loading_ns)
