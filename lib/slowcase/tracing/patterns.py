"""Find runs of operators that one kernel could do. A trace has no data flow, so order and sizes must tell."""

from collections.abc import Iterator, Sequence

from slowcase.tracing import work
from slowcase.tracing.launched import OperatorCall

ATTENTION = "attention"
PASSES = (work.ELEMENTWISE, work.REDUCTION, work.NORM)
REACH = 14  # operators between a softmax and the matmuls on either side
SMALL = 16  # an operand this many times smaller than a chain's rides along with it
MAX_NAMES = 8  # of operators, in a chain's name


def _elements(call: OperatorCall) -> int:
    return call.work.elements if call.work else 0


def _nearest_matmul(calls: Sequence[OperatorCall], indexes: range) -> int | None:
    """Return the first of these indexes at which there is a matmul, or None."""
    return next((i for i in indexes if 0 <= i < len(calls) and calls[i].family == work.MATMUL), None)


def _mark_attention(calls: Sequence[OperatorCall]) -> None:
    """Mark each batched matmul that makes scores, their softmax, and the matmul that uses them.

    Their calls in the backward pass are marked too.
    """
    forward = set()
    for index, softmax in enumerate(calls):
        if softmax.name != "aten::_softmax" or not softmax.work:
            continue
        first = _nearest_matmul(calls, range(index, index - REACH, -1))
        last = _nearest_matmul(calls, range(index, index + REACH))
        if first is None or last is None or not all("bmm" in calls[i].name for i in (first, last)):
            continue
        if _elements(calls[first]) == _elements(softmax):
            for call in calls[first : last + 1]:
                call.pattern = ATTENTION
                forward.add(call.forward)
    for call in calls:
        if call.backward and call.forward in forward:
            call.pattern = ATTENTION


def _is_pass(call: OperatorCall) -> bool:
    """Say whether the call is a pass over memory that could be fused with its neighbours."""
    if call.name == "aten::copy_" and call.family == work.MOVEMENT and call.arguments:
        return len(set(call.arguments.types[:2])) > 1  # a cast
    return call.family in PASSES


def _runs(calls: Sequence[OperatorCall]) -> Iterator[list[OperatorCall]]:
    """Yield the runs of passes over tensors of one size, with what rides along. A run may be empty."""
    run: list[OperatorCall] = []
    for call in calls:
        is_pass = _is_pass(call) and not call.pattern
        if not run:
            continues_the_run = False
        elif is_pass:
            size = _elements(run[0])
            continues_the_run = _elements(call) == size or SMALL * _elements(call) <= size
        else:  # on a CPU, views and wrappers lie between the passes
            continues_the_run = not call.work and not call.activities
        if continues_the_run:
            run.append(call)
        else:
            yield run
            run = [call] if is_pass else []
    yield run


def _mark_chains(calls: Sequence[OperatorCall]) -> None:
    """Name each chain of passes, and give each pass its share of the time that one fused pass would take."""
    for run in _runs(calls):
        passes = [
            (call, call.work)
            for call in run
            if call.work and _elements(call) == _elements(run[0]) and call.ns
        ]
        if len(passes) < 2:
            continue
        best_rate = max(needed.bytes / call.ns for call, needed in passes)
        if not best_rate:
            continue
        names = [call.name.removeprefix("aten::") for call, _ in passes]
        if len(names) > MAX_NAMES:
            names = [*names[:MAX_NAMES], "and more"]
        pattern = ", ".join(names)
        fused_ns = max(needed.bytes for _, needed in passes) / best_rate
        total_ns = sum(call.ns for call, _ in passes)
        for call, _ in passes:
            call.pattern = pattern
            call.fused_ns = call.ns * fused_ns / total_ns


def mark(calls: Sequence[OperatorCall]) -> None:
    """Set the `pattern` of each call that is part of an unfused attention, or of a chain of passes."""
    _mark_attention(calls)
    _mark_chains(calls)
