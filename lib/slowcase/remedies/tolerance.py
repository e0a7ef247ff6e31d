"""How far one run's steps may be from another's, and still be the same but for rounding.

The tolerance comes from evidence: the original is run again with the result of each arithmetic operator moved
by a rounding error, and a run may differ by a few times what that changes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slowcase.racing.checking import accuracy, precision
from slowcase.remedies.nudging import SUM_ERROR
from slowcase.remedies.trajectories import OUTPUT, SETTING, STATE, UPDATE, Part, Parts, Trajectory

MARGIN = 3  # times the largest difference in the runs that are the evidence
LEAST_SHARE = 1e-3  # of a change of state, since one ReLU that flips moves it by about that
MOST_ROUNDED_AWAY = 0.5  # of an update, that rounding the weights may excuse
MOST_OTHER_SIZE = 0.25  # by which all the updates together may be larger or smaller, whatever their direction
MOST_UNSTEADY = 0.1  # of the first step's answer, from run to run

STEPS_THAT_COUNT = 4  # of the checked ones, as evidence for a part with few elements
IN_ALL = {UPDATE: "all the updates", STATE: "the optimizers' state", OUTPUT: "the outputs"}


class Fault(NamedTuple):
    """A part that differs by more than is allowed."""

    step: int
    name: str
    how: str  # in words that go on from the name
    kind: str = OUTPUT

    def __str__(self) -> str:
        return f"after step {self.step}, {self.name} {self.how}"


def _are_labels(part: Part) -> bool:
    """Say whether it holds integers such as classes or tokens, of which one is no nearer than another."""
    return part.kind == OUTPUT and not part.epsilon and len(part.sums) > 1


def distance(one: Part, other: Part) -> float:
    """Return the norm of the difference, or for labels, how many differ."""
    if one.shape != other.shape:
        return math.inf
    return float((one.sums != other.sums).sum() if _are_labels(other) else (one.sums - other.sums).norm())


def norm(part: Part) -> float:
    """Return the norm of the tensor that the part stands for."""
    return float(part.sums.norm())


def joint_norm(parts: Parts, names: Sequence[str]) -> float:
    """Return the norm of those of the named parts that are there, all together."""
    return math.hypot(*(norm(parts[name]) for name in names if name in parts))


def outputs(parts: Parts) -> list[str]:
    """Name the parts that are outputs."""
    return [name for name, part in parts.items() if part.kind == OUTPUT]


class Tolerance:
    """What is allowed, given the original's trajectory and the evidence.

    Args:
        wanted: The original's trajectory.
        owner: What a sentence calls the original.
        nudged: Runs of the original that differ by rounding alone.
        largest_nudge: The relative error that was put into those.
        reseeded: Runs with other random numbers, if those are to be allowed for too.
    """

    def __init__(
        self,
        wanted: Trajectory,
        owner: str,
        nudged: Sequence[Trajectory] = (),
        largest_nudge: float = 0,
        reseeded: Sequence[Trajectory] = (),
    ) -> None:
        self._wanted = wanted
        self._owner = owner
        self._nudged = nudged
        self._largest_nudge = largest_nudge
        self._runs = [*nudged, *reseeded]

    def _spread(self, runs: Sequence[Trajectory], step: int, name: str) -> float:
        """Return how far these runs are from the original in one part, at most."""
        want = self._wanted.after[step][name]
        parts = (run.after.get(step, {}).get(name) for run in runs)
        distances = (distance(part, want) for part in parts if part and part.not_finite == want.not_finite)
        return max(filter(math.isfinite, distances), default=0.0)

    def _least_share(self, want: Part, usual: float) -> float:
        """Return the share of its size by which a part may differ, whatever its own evidence says."""
        if not want.epsilon:
            return 0
        if want.kind == SETTING:
            return SUM_ERROR * precision.FP32
        if want.kind == OUTPUT:
            return max(self._largest_nudge, 2 * want.epsilon, SUM_ERROR * min(want.epsilon, precision.FP32))
        return max(LEAST_SHARE, 2 * want.epsilon, MARGIN * usual)

    def _allowances(self, step: int) -> dict[str, float]:
        wanted = self._wanted.after[step]
        spreads = {name: self._spread(self._runs, step, name) for name in wanted}
        # A small tensor's own evidence can miss the rare element whose update changes its sign.
        usual = {}
        for kind in (UPDATE, STATE):
            names = [name for name, part in wanted.items() if part.kind == kind and part.epsilon]
            usual[kind] = math.hypot(*(spreads[name] for name in names)) / (joint_norm(wanted, names) or 1)
        allowances = {}
        for name, want in wanted.items():
            size, spread = norm(want), spreads[name]
            steps = [other for other, parts in self._wanted.after.items() if name in parts]
            if _are_labels(want):  # a tie falls in one step and not in the next
                spread = max(self._spread(self._runs, other, name) for other in steps)
            elif len(want.sums) < accuracy.FEW:  # a few runs say little of it, so the next steps count too
                later = [other for other in steps if other >= step][:STEPS_THAT_COUNT]
                spread = 2 * max(self._spread(self._runs, other, name) for other in later)
            rounded = min(want.epsilon * want.start * math.sqrt(step), MOST_ROUNDED_AWAY * size)
            allowances[name] = (
                MARGIN * spread + self._least_share(want, usual.get(want.kind, 0)) * size + rounded
            )
            # A bias before a norm has a gradient of zero, so rounding alone decides all that follows from it.
            is_rounding_alone = 0 < size <= self._spread(self._nudged, step, name)
            if len(self._nudged) > 1 and want.kind in (UPDATE, STATE) and is_rounding_alone:
                allowances[name] = math.inf
        return allowances

    def _how_it_differs(self, part: Part, want: Part, allowed: float) -> str | None:
        if part.shape != want.shape:
            return f"has shape {part.shape}, and {self._owner}'s {want.shape}"
        if part.not_finite != want.not_finite:
            return f"has {part.not_finite} NaNs or infinities, and {self._owner}'s {want.not_finite}"
        apart, size = distance(part, want), norm(want) or norm(part)
        if apart <= allowed:
            return None
        if _are_labels(want):
            return f"differs in {apart:,.0f} of {len(want.sums):,} places, where {allowed:,.0f} may"
        if want.kind == SETTING or len(want.sums) == 1:
            worst = (part.sums - want.sums).abs().argmax()
            return f"is {float(part.sums[worst]):.7g}, and {self._owner}'s {float(want.sums[worst]):.7g}"
        return f"is off by {apart / size:.2g} of its size, where {allowed / size:.2g} is allowed"

    def size_fault(self, step: int, parts: Parts, kind: str, share: float) -> Fault | None:
        """Compare the size of all the parts of one kind together, which chance moves less than each does."""
        wanted = self._wanted.after[step]
        names = [
            name for name, part in wanted.items() if part.kind == kind and part.epsilon and name in parts
        ]
        size, other = joint_norm(wanted, names), joint_norm(parts, names)
        sizes = (joint_norm(run.after[step], names) for run in self._runs if step in run.after)
        spread = max((abs(each - size) for each in sizes), default=0)
        if abs(other - size) <= share * size + MARGIN * spread:
            return None
        return Fault(step, f"the size of {IN_ALL[kind]}", f"is {other:.3g}, and {self._owner}'s {size:.3g}")

    def faults(self, step: int, parts: Parts) -> Iterator[Fault]:
        """Yield what is wrong with a run's parts after that step. One that only one run has is left out."""
        wanted, allowances = self._wanted.after[step], self._allowances(step)
        # A setting that differs is the likeliest cause of all else that does.
        for name in sorted(wanted, key=lambda name: wanted[name].kind != SETTING):
            if name in parts and (how := self._how_it_differs(parts[name], wanted[name], allowances[name])):
                yield Fault(step, name, how, wanted[name].kind)
        if fault := self.size_fault(step, parts, UPDATE, MOST_OTHER_SIZE):
            yield fault
