"""A contender's times and facts beside its rival's, as the rules see them."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from slowcase.explaining.facts import Facts
from slowcase.model import step as reasons
from slowcase.model.kernels import Launches
from slowcase.model.step import Ceilings, Operation, Stall, Step
from slowcase.tracing.host import LARGE_COPY, LONG_STRETCH_NS

LAUNCHES_A_WAIT = 20  # with more, the waits are only part of why the GPU idles
MOST_PAIRS = 3


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str  # the evidence
    us: float  # of the gap, that it could account for
    remedy: str
    where: str = ""
    weight: float = 0  # that time's share of the gap


def _scaled(facts: Facts, factor: float) -> Facts:
    facts = copy.deepcopy(facts)
    timed: list[Any] = [*facts["kernels"], *facts["copies"].values(), *facts.get("operations", ())]
    for item in timed:
        item["us"] *= factor
    for operation in facts.get("operations", ()):
        operation["fused_us"] *= factor
        operation["kernels"] = {name: factor * us for name, us in operation["kernels"].items()}
    return facts


@dataclass
class Side:
    name: str
    us: float
    host_us: float
    end_to_end_us: float
    profile: Facts
    ceilings: Ceilings | None = None

    def __post_init__(self) -> None:
        """The facts are from one traced call, which may have been slower than the race's."""
        operators = sum(operation["us"] for operation in self.profile.get("operations", ()))
        if (traced := self.kernel_us + self.copy_us or operators) > self.us:
            self.profile = _scaled(self.profile, self.us / traced)

    @property
    def launches(self) -> int:
        return sum(kernel["count"] for kernel in self.profile["kernels"])

    @property
    def kernel_us(self) -> float:
        return sum(kernel["us"] for kernel in self.profile["kernels"])

    @property
    def copy_us(self) -> float:
        return sum(totals["us"] for totals in self.profile["copies"].values())

    @property
    def operations(self) -> list[Operation]:
        return list(map(Operation.from_json, self.profile.get("operations", ())))

    def _stalls(self, idle: float) -> Iterator[Stall]:
        """Each reason takes its part of the idle time in turn."""
        waits, allocations = self.profile["waits"], self.profile.get("allocations")
        if compiler := self.profile.get("compiler"):
            yield Stall(reasons.COMPILING, "", compiler, 1, idle)
            return
        if allocations:
            lost = min(idle, sum(us for _, us in allocations))
            yield from (
                Stall(reasons.ALLOCATING, "", name, 1, lost / len(allocations)) for name, _ in allocations
            )
            idle -= lost
        pageable = [
            o for o in self.operations if "Pageable" in "".join(o.kernels) and o.bytes >= LARGE_COPY * o.calls
        ]
        if lost := min(idle, sum(operation.us for operation in pageable)):  # the host copies them once more
            yield Stall(reasons.UPLOAD, "", "", 1, lost)
            idle -= lost
        if waits:
            lost = idle * min(1, LAUNCHES_A_WAIT * len(waits) / max(self.launches, 1))
            yield Stall(reasons.SYNCHRONIZATION, "", waits[0], len(waits), lost)
            idle -= lost
        if self.host_us > self.kernel_us:
            is_long = idle > (self.launches + 1) * LONG_STRETCH_NS / 1e3
            yield Stall(reasons.HOST_CODE if is_long else reasons.LAUNCH_BOUND, "", "", 1, idle)

    @property
    def step(self) -> Step:
        """From its race's times, which have no time line."""
        busy = self.kernel_us + self.copy_us
        stalls = list(self._stalls(max(0.0, self.end_to_end_us - busy))) if busy else []
        step = Step("", bool(busy), self.end_to_end_us, busy, self.launches, stalls, self.operations)
        return replace(
            step, ceilings=self.ceilings, launches=self.launches or sum(o.calls for o in step.operations)
        )


@dataclass(frozen=True)
class Pair:
    """A kernel, and the one that does its job in the rival, if there is one."""

    kernel: Launches
    rival: Launches | None
    us: float  # that it takes beyond the rival
    limits: dict[str, int]
    rival_name: str = ""
    is_alone: bool = False  # with no rival at all
    of_peak: tuple[float, float] = (math.nan, math.nan)  # the shares of the bus that the two sides reach
    wants_fp64: bool = False
    duplicates: list[dict[str, Any] | None] = field(default_factory=lambda: [None, None])


@dataclass(frozen=True)
class Gap:
    """With one contender, `fast` stands for its ceiling, and has no kernels."""

    slow: Side
    fast: Side
    on_gpu: bool  # whether kernel time differs
    on_host: bool  # whether end-to-end time differs
    bytes: float
    peak_gbs: float | None
    cache: str
    limits: dict[str, int]
    is_alone: bool = False

    @property
    def kernel_us(self) -> float:
        return max(0.0, self.slow.us - self.fast.us) if self.on_gpu else 0.0

    @property
    def whole_us(self) -> float:
        return max(self.kernel_us, self.slow.end_to_end_us - self.fast.end_to_end_us if self.on_host else 0)

    @property
    def mostly_in_kernels(self) -> bool:
        """Whether the ratio of kernel times is over half of the end-to-end ratio, on a log scale."""
        if self.is_alone:
            return self.slow.us > self.slow.end_to_end_us / 2
        whole = self.slow.end_to_end_us / self.fast.end_to_end_us
        return self.on_gpu and self.slow.us > math.sqrt(whole) * self.fast.us

    def of_peak(self, side: Side) -> float:
        return self.bytes / (side.us or math.nan) / 1e3 / (self.peak_gbs or math.nan)

    @property
    def pairs(self) -> list[Pair]:
        """The slower side's longest kernels, the one with the most of the gap first."""
        ours, theirs, found = self.slow.profile["kernels"], list(self.fast.profile["kernels"]), []
        names = {kernel["name"] for kernel in ours}
        for kernel in ours[:MOST_PAIRS]:
            twin = next((other for other in theirs if other["name"] == kernel["name"]), None)
            rival = twin or next((other for other in theirs if other["name"] not in names), None)
            theirs = [other for other in theirs if other is not rival]
            allowed = rival["us"] if rival else 0.0
            if (
                twin and twin["blocks"] == kernel["blocks"]
            ):  # more of the same launches is no fault of the kernel
                allowed *= kernel["count"] / twin["count"]
            facts = {
                "of_peak": (self.of_peak(self.slow), math.nan if self.is_alone else self.of_peak(self.fast)),
                # Only a rival's code can show that fp64 inputs need no fp64 arithmetic.
                "wants_fp64": self.slow.profile.get("has_fp64_inputs", False)
                and not (rival and rival["code"]),
                "duplicates": [side.profile.get("duplicates") for side in (self.slow, self.fast)],
            }
            beyond = min(self.kernel_us, max(0.0, kernel["us"] - allowed))
            found.append(Pair(kernel, rival, beyond, self.limits, self.fast.name, self.is_alone, **facts))  # type: ignore[arg-type]
        return sorted(found, key=lambda pair: -pair.us)
