"""What one call of a contender does, as plain data: the evidence that the rules read."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NotRequired, TypedDict

from slowcase.model import kernels as launches
from slowcase.model.kernels import Launches
from slowcase.model.trace import Activity, Trace
from slowcase.tracing.host import ALLOCATES
from slowcase.tracing.places import Places
from slowcase.tracing.summary import summarize

Inspect = Callable[[Sequence[tuple[Activity, Launches]]], None]  # fills in what it can of the kernels


class Facts(TypedDict):
    kernels: list[Launches]  # longest first
    copies: dict[str, dict[str, float]]  # by direction: count, bytes and us
    waits: list[str]
    placement: str | None
    bytes: int  # of its inputs and outputs
    error: float | None  # the root mean square of its difference from the reference, relative
    epsilon: float | None  # of its coarsest output
    rounding: float | None  # what rounding allows, where there is no reference and `error` is from a rival
    operations: NotRequired[list[dict[str, Any]]]  # torch's operators and the transfers, as in a Step
    allocations: NotRequired[list[tuple[str, float]]]  # the calls for memory, with their microseconds
    compiler: NotRequired[str]  # that runs in each call
    duplicates: NotRequired[dict[str, Any] | None]  # the operator with the most alike among its indices
    has_fp64_inputs: NotRequired[bool]


NOTHING = Facts(
    kernels=[], copies={}, waits=[], placement=None, bytes=0, error=None, epsilon=None, rounding=None
)


def from_trace(trace: Trace, inspect: Inspect = lambda kernels: None) -> Facts:
    """With only what a trace holds filled in."""
    inspect(kernels := launches.of_trace(trace))
    copies: dict[str, dict[str, float]] = {}
    for work in (activity for activity in trace.activities if activity.kind == "copy"):
        direction = work.name.removeprefix("Memcpy ").split()[0]
        totals = copies.setdefault(direction, {"count": 0, "bytes": 0, "us": 0})
        for key, amount in (("count", 1), ("bytes", work.bytes), ("us", (work.end - work.start) / 1e3)):
            totals[key] += amount
    allocations = [call for call in trace.calls if ALLOCATES.search(call.name)]
    operations = summarize(trace, Places()).operations if trace.activities or trace.operators else []
    return NOTHING | {
        "kernels": [kernel for _, kernel in kernels],
        "copies": copies,
        "waits": [call.name for call in trace.calls if call.waits and not ALLOCATES.search(call.name)],
        "allocations": [(call.name, (call.end - call.start) / 1e3) for call in allocations],
        "operations": [
            asdict(operation) for operation in operations if operation.arguments or operation.family
        ],
    }
