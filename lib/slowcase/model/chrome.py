"""Read the events that torch's profiler writes, in Chrome's format, into a Trace."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from slowcase.model.trace import Activity, ApiCall, Arguments, Frame, Operator, Trace

Event = Mapping[str, Any]
WORK: dict[str, Literal["kernel", "copy", "fill"]] = {
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "gpu_memset": "fill",
}
# Most of a trace's operators only describe memory, and do no work. Only autograd's number matters in them.
VIEWS = {
    f"aten::{name}"
    for name in """as_strided view _unsafe_view _reshape_alias t transpose permute expand squeeze unsqueeze
    slice select detach alias result_type resolve_conj""".split()  # noqa: SIM905
}
# The categories that have been renamed since, with their present names.
BEFORE_TORCH_1_13 = {
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
    "Runtime": "cuda_runtime",
}
LONGEST_QUOTED_NAME = 60  # characters, in an error's message


def _activity(facts: Event, start: int, end: int, name: str, category: str) -> Activity:
    """Return the kernel, copy or fill that an event describes. `facts` is the event's "args"."""
    return Activity(
        int(facts.get("correlation", -1)),
        start,
        end,
        name="kernel" if name == "Kernel" else name,  # the profiler renames that one
        stream=int(facts.get("stream", 0)),
        kind=WORK[category],
        blocks=math.prod(map(int, facts.get("grid", [0]))),
        threads=math.prod(map(int, facts.get("block", [0]))),
        registers=int(facts.get("registers per thread", 0)),
        shared_bytes=int(facts.get("shared memory", 0)),
        bytes=int(facts.get("bytes", 0)),
        device=int(facts.get("device", 0)),
    )


def _add(trace: Trace, event: Event) -> None:
    """Add an event to the trace's list for its category, unless it is of no interest."""
    category = event.get("cat", "")
    facts = event.get("args", {})
    if event["name"] in VIEWS and "Sequence number" not in facts:
        return
    category = BEFORE_TORCH_1_13.get(category, category)
    name = sys.intern(event["name"])
    thread = event.get("tid", 0)
    try:
        start = round(1000 * event["ts"])
        end = start + round(1000 * event["dur"]) if event["dur"] > 0 else start
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"the time of {name[:LONGEST_QUOTED_NAME]!r} is not a number") from None
    if category == "cpu_op":
        get = facts.get
        is_backward = bool(get("Fwd thread id"))
        dims = get("Input Dims")
        arguments = None
        if dims and not is_backward and name not in VIEWS:
            arguments = Arguments(
                dims, get("Input Strides", []), get("Input type", []), get("Concrete Inputs", [])
            )
        trace.operators.append(
            Operator(
                start,
                end,
                name,
                thread,
                arguments,
                get("Sequence number"),
                is_backward,
                get("External id", -1),
            )
        )
    elif category in WORK:
        trace.activities.append(_activity(facts, start, end, name, category))
    elif category in ("cuda_runtime", "cuda_driver"):
        trace.calls.append(
            ApiCall(int(facts.get("correlation", -2)), start, end, name, thread, facts.get("External id"))
        )
    elif category == "python_function" and not name.startswith("<built-in"):
        trace.frames.append(Frame(start, end, name, thread))
    elif category == "user_annotation":
        trace.ranges.append(Frame(start, end, name, thread))


def _in_order(trace: Trace) -> Trace:
    """Sort the trace's lists in place, so that a span comes before those inside it, and return it."""
    trace.activities.sort()
    trace.calls.sort(key=lambda call: call[:3])
    for spans in (trace.operators, trace.frames, trace.ranges):
        spans.sort(key=lambda span: (span.start, -span.end))
    return trace


def parse(events: Iterable[Event]) -> Trace:
    """Return the trace of events that are already decoded."""
    trace = Trace()
    for event in events:
        if "dur" in event:
            _add(trace, event)
    return _in_order(trace)


def loads(text: str) -> Trace:
    """Return the trace in the text of a JSON file.

    Of the file's other keys, only the GPUs' names are read: the rest can hold secrets.
    """
    trace = Trace()

    def take(decoded: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in decoded:
            return decoded
        if decoded["ph"] == "X":
            _add(trace, decoded)  # at once: as dicts, a million events would take gigabytes
        return None

    data = json.loads(text, object_hook=take, strict=False)
    if isinstance(data, dict):
        if "traceEvents" not in data:
            raise ValueError("it has no traceEvents")
        trace.cards = {
            int(card["id"]): str(card.get("name", "")) for card in data.get("deviceProperties", ())
        }
    return _in_order(trace)
