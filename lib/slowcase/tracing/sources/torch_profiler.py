"""A trace that torch's profiler has exported, plain or gzipped."""

import re
from pathlib import Path

from slowcase.errors import UsageError, counted
from slowcase.markup import plain
from slowcase.model import chrome, datasheets
from slowcase.model.step import Step
from slowcase.model.trace import Trace
from slowcase.tracing import places
from slowcase.tracing.sources.source import TraceSource, decoded, whole_text
from slowcase.tracing.summary import summarize

MARKS = r'"(traceEvents|schemaVersion|deviceProperties)"\s*:|"ph"\s*:\s*"'


def _detects(head: bytes) -> bool:
    return bool(re.search(MARKS, decoded(head)))


def _limits(trace: Trace, step: Step) -> list[str]:
    """Return notes on what this trace cannot show."""
    notes = ["The profiler slowed the host, so the wall time and the idle time are upper bounds."]
    if step.steps > 1:
        notes.append(f"The times are totals over the trace's {counted(step.steps, 'step')}.")
    if not trace.operators:
        notes.append("It has none of torch's operators: record CPU activity too.")
    elif not any(operator.arguments for operator in trace.operators):
        notes.append("It has no shapes, so no operator has a floor: record with record_shapes=True.")
    if trace.frames:
        notes.append("A place in it is the line of a function's def, not that of the call.")
    else:
        notes.append("It has no stacks, so no lines or modules: record with with_stack=True.")
    if not step.on_gpu:
        notes.append(
            "It has no work on a GPU, so this is of the CPU's operators, whose ceilings are unknown."
        )
    elif not step.ceilings:
        notes.append(f"The ceilings of {step.device} are unknown, so no operator has a floor.")
    if lost := step.lost_launches:
        notes.append(f"{lost:,} launches have no record of their work, so the GPU was busier than it seems.")
    return notes


def _launches_without_work(trace: Trace) -> int:
    done = {activity.launch for activity in trace.activities}
    return sum(
        "Launch" in call.name and "HostFunc" not in call.name and call.number not in done
        for call in trace.calls
    )


def _read(path: Path) -> Step:
    text = whole_text(path)
    if not text.strip():
        raise UsageError("it is empty")
    trace = chrome.loads(text)
    if not (trace.activities or trace.operators):
        raise UsageError("it has no kernels and none of torch's operators")
    step = summarize(trace, places.of_trace(trace))
    if not step.wall_us:
        raise UsageError("nothing in it took any time")
    step.device = plain(step.device)
    step.host_is_traced = True
    step.steps = len({span.name for span in trace.ranges if span.name.startswith("ProfilerStep#")})
    step.lost_launches = _launches_without_work(trace)
    step.ceilings = datasheets.ceilings(step.device)
    step.notes += _limits(trace, step)
    return step


SOURCE = TraceSource(_detects, _read)
