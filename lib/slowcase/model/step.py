"""One step of a program, summed up from its trace: what the rules read. It passes through JSON unchanged."""

import re
from dataclasses import dataclass, field
from typing import Any

from slowcase.model.kernels import Launches
from slowcase.model.trace import Arguments

LAUNCH_BOUND, SYNCHRONIZATION, HOST_CODE = "launch-bound", "synchronization", "host code"
COMPILING, ALLOCATING, UPLOAD, NOT_SHOWN = "compiling", "allocating", "pageable upload", "not in the trace"
WORKERS = "DataLoader's workers"  # what a stall of host code may wait for
COMMUNICATION, TRANSFER = "communication", "transfer"
SHORTEST_KERNEL_US = 2.0


@dataclass
class Ceilings:
    origin: str
    gbs: float
    tflops: dict[str, float]  # of products, by precision
    link_gbs: float | None = None  # from pinned host memory


@dataclass
class Operation:
    """All the calls of one operator with the same arguments, from the same place."""

    name: str
    arguments: Arguments | None
    module: str
    where: str
    backward: bool
    pattern: str = (
        ""  # "attention" if it is part of an unfused one, or else the chain of passes that it is in
    )
    family: str = ""  # empty if there is no model of it
    precision: str = ""
    flops: float = 0  # like the rest, of all its calls
    bytes: float = 0
    calls: int = 0
    us: float = 0
    fused_us: float = 0  # its part of the time that its pattern would take as one kernel
    kernels: dict[str, float] = field(default_factory=dict)  # microseconds by short name

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Operation":
        operation = cls(**data)
        operation.arguments = data["arguments"] and Arguments(*data["arguments"])
        return operation


@dataclass
class Stall:
    """The idle time that one place in the program causes, for one reason."""

    reason: str
    where: str
    what: str  # an operator or a call
    count: int
    us: float


@dataclass
class Step:
    device: str
    on_gpu: bool
    wall_us: float
    busy_us: float
    launches: int = 0
    stalls: list[Stall] = field(default_factory=list)  # longest first; they add up to the idle time
    operations: list[Operation] = field(default_factory=list)  # longest first
    kernels: list[tuple[str, int, float]] = field(default_factory=list)  # name, count and microseconds
    timeline: list[tuple[float, float, str]] = field(default_factory=list)  # start, end and family, as traced
    ceilings: Ceilings | None = None
    host_is_traced: bool = False  # so that the profiler's own cost is in the wall time
    startup_us: float | None = None
    mean_wall_us: float | None = None  # with the steps that do more than the usual one
    paused_us: float = 0  # for which other programs kept the traced step off its core, on a busy machine
    lost_launches: int = 0  # whose work the trace has no record of
    steps: int = 0  # that a trace marks, and that the times are totals of
    notes: list[str] = field(default_factory=list)
    inspected: list[Launches] = field(default_factory=list)  # its longest kernels, if they were looked into
    limits: dict[str, int] = field(default_factory=dict)  # of the card's SMs, for those

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Step":
        step = cls(**data)
        step.stalls = [Stall(**stall) for stall in data["stalls"]]
        step.operations = list(map(Operation.from_json, data["operations"]))
        if "lost_launches" not in data:  # format 2 has the count only in a note
            counts = re.findall(r"([\d,]+) launches have no record of their work", " ".join(step.notes))
            step.lost_launches = int(counts[0].replace(",", "")) if counts else 0
        step.ceilings = data["ceilings"] and Ceilings(**data["ceilings"])
        return step

    def idle_us(self, *reasons: str) -> float:
        return sum(stall.us for stall in self.stalls if stall.reason in reasons)

    def floor_us(self, operation: Operation, precision: str | None = None) -> float | None:
        """Its time at the ceilings, and never more than it took: a cache can beat the memory's rate."""
        if not self.ceilings or operation.family in ("", COMMUNICATION):
            return None
        gbs = self.ceilings.link_gbs if operation.family == TRANSFER else self.ceilings.gbs
        tflops = self.ceilings.tflops.get(precision or operation.precision) if operation.flops else 1.0
        if not gbs or not tflops:
            return None
        least = max(
            operation.bytes / gbs / 1e3, operation.flops / tflops / 1e6, SHORTEST_KERNEL_US * operation.calls
        )
        return min(operation.us, least)
