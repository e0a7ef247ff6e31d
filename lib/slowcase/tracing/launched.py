"""Each operator call that did work, with that work, in order."""

import re
from dataclasses import dataclass, field
from functools import cache

from slowcase.model.step import COMMUNICATION, TRANSFER
from slowcase.model.trace import Activity, Arguments, Trace, short_name
from slowcase.tracing import work
from slowcase.tracing.nesting import Nesting
from slowcase.tracing.places import Place, Places
from slowcase.tracing.work import Work

NO_LAUNCH, GRAPH = "(no launch record)", "(CUDA graph)"
OVERHEAD_NS, NEARBY = 20_000, 12
COLLECTIVES = re.compile(r"[nr]ccl|^c10d::|^gloo:|^_c10d_functional::|^record_param_comms", re.IGNORECASE)
OVER_THE_LINK = re.compile(r"HtoD|DtoH|PtoP|Host")
ELEMENT_SIZES = {
    r"OpaqueType<(\d+)": 0,
    "c10::(?:Half|BFloat16)": 2,
    "<(?:float|int)": 4,
    "<(?:double|long)": 8,
}


@dataclass(slots=True)
class Launched:
    name: str
    start: int
    index: int | None = None  # of its operator
    arguments: Arguments | None = None
    place: Place = Place()  # noqa: RUF009
    backward: bool = False
    forward: int | None = None  # the outermost operator of the forward pass that it is credited to
    ns: int = 0
    activities: list[Activity] = field(default_factory=list)
    work: Work | None = None
    pattern: str = ""
    fused_ns: float = 0
    signature: str = ""  # its arguments, fit for a key

    @property
    def family(self) -> str:
        return self.work.family if self.work else ""


def _of_operator(index: int, nesting: Nesting, places: Places) -> Launched:
    operator, forward = nesting.operators[index], nesting.forward(index)
    origin = index if forward is None else forward
    place = places.at(nesting.operators[origin].start)
    backward = nesting.is_backward(index)
    return Launched(
        operator.name, operator.start, index, operator.arguments, place, backward, nesting.outermost(origin)
    )


def on_gpu(trace: Trace, nesting: Nesting, places: Places) -> list[Launched]:
    calls = {call.number: call for call in trace.calls}
    found: dict[object, Launched] = {}
    for number, activity in enumerate(trace.activities):
        call = calls.get(activity.launch)
        index = nesting.caller(call) if call else None
        if not call or "Graph" in call.name or index is None:
            name = NO_LAUNCH if not call else GRAPH if "Graph" in call.name else short_name(activity.name)
            one = found["alone", number] = Launched(
                name, activity.start, place=places.at(call.start) if call else Place()
            )
        elif not (one := found.get(index := nesting.worker(index))):  # type: ignore[assignment]
            one = found[index] = _of_operator(index, nesting, places)
        one.activities.append(activity)
        one.ns += activity.end - activity.start
    return _modelled(list(found.values()), nesting)


def on_cpu(nesting: Nesting, places: Places) -> list[Launched]:
    """Each operator has the time that none inside it has. A view's, or a wrapper's, goes to the outermost.

    One with a model has all its time, since the model is of all its work.
    """
    own = [operator.end - operator.start for operator in nesting.operators]
    for operator, parent in zip(nesting.operators, nesting.parents, strict=True):
        if parent is not None:
            own[parent] -= operator.end - operator.start
    found: dict[int, Launched] = {}
    for index, operator in enumerate(nesting.operators):
        if _is_work(operator.name) and not places.at(operator.start).is_compiling:
            if (worker := nesting.worker(index)) not in found:
                found[worker] = _of_operator(worker, nesting, places)
            found[worker].ns += max(0, own[index])
    _modelled(list(found.values()), nesting)
    owners: dict[int | None, int] = {}  # the outermost operator with a model that each lies in
    for index, parent in enumerate(nesting.parents):
        if parent in owners:
            owners[index] = owners[parent]
        elif index in found and found[index].work:
            owners[index] = index
    for index in sorted(found, reverse=True):
        parent = nesting.parents[index]
        if parent in owners:
            found[owners[parent]].ns += found.pop(index).ns
        elif parent in found and not found[index].work and found[index].ns < OVERHEAD_NS:
            found[parent].ns += found.pop(index).ns
    return list(found.values())


@cache
def _is_work(name: str) -> bool:
    """On a CPU. The rest are the autograd engine's and the compiler's own ranges."""
    return bool(re.match(r"(?!autograd::|torch::|profiler::)\w+::|## Call CompiledFxGraph", name))


def _itemsize(one: Launched, nesting: Nesting) -> int:
    """Of a list of tensors: from its kernel's name, or from an operator that takes the result."""
    for activity in one.activities:
        for pattern, size in ELEMENT_SIZES.items():
            if found := re.search(pattern, activity.name):
                return size or int(found[1])
    assert one.arguments and one.index is not None
    joined = work.of(one.name, one.arguments, itemsize=1)
    for operator in nesting.operators[one.index + 1 : one.index + NEARBY] if joined else ():
        for tensor in work.tensors(operator.arguments):
            if joined and tensor.numel == joined.elements:
                return tensor.itemsize
    return 0


@cache
def _is_collective(name: str) -> bool:
    return bool(COLLECTIVES.search(name[:40]))


def _modelled(launched: list[Launched], nesting: Nesting) -> list[Launched]:
    known: dict[tuple[str, str, int], work.Work | None] = {}
    for one in launched:
        first = one.activities[0].name if one.activities else ""
        one.signature = str(tuple(one.arguments or ()))
        if _is_collective(one.name) or _is_collective(first):
            one.work = work.Work(COMMUNICATION, 0)
        elif first.startswith("Memcpy") and OVER_THE_LINK.search(first):
            one.work = work.Work(TRANSFER, sum(activity.bytes for activity in one.activities))
        elif one.arguments:
            itemsize = _itemsize(one, nesting) if one.name == "aten::cat" else 0
            if (key := (one.name, one.signature, itemsize)) not in known:
                known[key] = work.of(one.name, one.arguments, itemsize)
            one.work = known[key]
    return launched
