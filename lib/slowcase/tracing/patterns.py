"""Runs of operators that one kernel could do. A trace has no data flow, so order and sizes must tell."""

from collections.abc import Iterator, Sequence

from slowcase.tracing import work
from slowcase.tracing.launched import Launched

ATTENTION = "attention"
PASSES = (work.ELEMENTWISE, work.REDUCTION, work.NORM)
REACH = 14  # operators between a softmax and the products on either side
SMALL = 16  # an operand this many times smaller than a chain's rides along with it
MAX_NAMES = 8


def _elements(one: Launched) -> int:
    return one.work.elements if one.work else 0


def _nearest_product(launched: Sequence[Launched], indexes: range) -> int | None:
    return next((i for i in indexes if 0 <= i < len(launched) and launched[i].family == work.MATMUL), None)


def _mark_attention(launched: Sequence[Launched]) -> None:
    """A batched product that makes scores, their softmax, and one that uses them."""
    forward = set()
    for index, softmax in enumerate(launched):
        if softmax.name != "aten::_softmax" or not softmax.work:
            continue
        first = _nearest_product(launched, range(index, index - REACH, -1))
        last = _nearest_product(launched, range(index, index + REACH))
        if first is None or last is None or not all("bmm" in launched[i].name for i in (first, last)):
            continue
        if _elements(launched[first]) == _elements(softmax):
            for one in launched[first : last + 1]:
                one.pattern = ATTENTION
                forward.add(one.forward)
    for one in launched:
        if one.backward and one.forward in forward:
            one.pattern = ATTENTION


def _is_pass(one: Launched) -> bool:
    if one.name == "aten::copy_" and one.family == work.MOVEMENT and one.arguments:
        return len(set(one.arguments.types[:2])) > 1  # a cast
    return one.family in PASSES


def _runs(launched: Sequence[Launched]) -> Iterator[list[Launched]]:
    run: list[Launched] = []
    for one in launched:
        size, is_pass = _elements(run[0]) if run else 0, _is_pass(one) and not one.pattern
        if run and (SMALL * _elements(one) <= size if is_pass else not one.work and not one.activities):
            run.append(one)  # on a CPU, views and wrappers lie between the passes
        elif run and is_pass and _elements(one) == size:
            run.append(one)
        else:
            yield run
            run = [one] if is_pass else []
    yield run


def _mark_chains(launched: Sequence[Launched]) -> None:
    for run in _runs(launched):
        passes = [
            (one, one.work) for one in run if one.work and _elements(one) == _elements(run[0]) and one.ns
        ]
        if len(passes) < 2 or not (best_rate := max(found.bytes / one.ns for one, found in passes)):
            continue
        names = [one.name.removeprefix("aten::") for one, _ in passes]
        pattern = ", ".join(names if len(names) <= MAX_NAMES else [*names[:MAX_NAMES], "and more"])
        fused, total = max(found.bytes for _, found in passes) / best_rate, sum(one.ns for one, _ in passes)
        for one, _ in passes:
            one.pattern, one.fused_ns = pattern, one.ns * fused / total


def mark(launched: Sequence[Launched]) -> None:
    _mark_attention(launched)
    _mark_chains(launched)
