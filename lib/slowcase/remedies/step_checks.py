"""Whether a remedy's consecutive steps are the step's own, but for rounding. The step is a function."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from slowcase.errors import UsageError, first_line
from slowcase.racing.checking import precision
from slowcase.racing.staging.keeper import Keeper
from slowcase.racing.staging.randomness import RandomState
from slowcase.remedies.nudging import Nudger
from slowcase.remedies.remedy import Function
from slowcase.remedies.tolerance import MOST_UNSTEADY, Tolerance, distance, joint_norm, norm, outputs
from slowcase.remedies.trajectories import OUTPUT, SETTING, Parts, Recorder, Trajectory

NUDGED_RUNS, RESEEDED_RUNS = 3, 5
OWNER = "the step"
OTHER_RANDOM_NUMBERS = "it draws other random numbers, so it was held only to the spread between seeds"


class Unchecked(UsageError):
    """The step cannot serve as a standard."""


class Judgement(NamedTuple):
    """What is wrong with a remedy's steps, if anything, and what limits that verdict."""

    fault: str | None
    notes: list[str]


def _renamed(parts: Parts, wanted: Parts) -> Parts:
    """Give a remedy's outputs the names of the step's, in order, if there are as many."""
    theirs, ours = outputs(parts), outputs(wanted)
    names = dict(zip(theirs, ours, strict=True)) if len(theirs) == len(ours) else {}
    return {names.get(name, name): part for name, part in parts.items()}


class Standard:
    """The step's own trajectory, from the state that `keeper` restores. Making one may raise Unchecked."""

    def __init__(
        self, step: Function, keeper: Keeper, new_recorder: Callable[[], Recorder], checked: tuple[int, ...]
    ) -> None:
        self.checked = checked
        self._step = step
        self._keeper = keeper
        self._new_recorder = new_recorder
        self._largest_nudge = 0.0
        try:
            self._wanted, self._repeated = self._run(step), self._run(step)
        except Exception as error:
            raise Unchecked(f"it raised {first_line(error)}") from error
        first = self._wanted.after[checked[0]]
        if not any(part.kind == OUTPUT or (part.kind != SETTING and norm(part)) for part in first.values()):
            raise Unchecked("it returns nothing, and changes no model or tensor")
        results = [first[name] for name in outputs(first)]
        if results and all(0 < part.not_finite == math.prod(part.shape) for part in results):
            raise Unchecked("its result is NaN or infinite")
        self._refuse_if_unsteady()

    @property
    def has_effects(self) -> bool:
        """Whether the step changes anything, besides returning its result."""
        return any(
            part.kind != OUTPUT and norm(part) for part in self._wanted.after[self.checked[0]].values()
        )

    def _refuse_if_unsteady(self) -> None:
        """Raise if the step's first answer varies by more than the order of atomic sums explains."""
        error = self.error_of(self._repeated)
        if error and error > min(MOST_UNSTEADY, 8 * math.sqrt(self._rounding)):
            raise Unchecked(f"it gives another answer each time, by {error:.1e} of its size")

    def _run(self, step: Function, seed: int | None = None) -> Trajectory:
        self._keeper.restore()
        if seed is not None:
            RandomState(self._keeper.uses.generators).seed(seed)
        return self.record(self._new_recorder(), lambda: step, taken=0)

    def record(self, recorder: Recorder, make_step: Callable[[], Function], taken: int) -> Trajectory:
        """Record the steps of what `make_step` returns. That may take some steps itself."""
        random_state = RandomState(self._keeper.uses.generators)
        trajectory = recorder.record(make_step(), taken, self.checked)
        trajectory.is_random = random_state.has_moved()
        return trajectory

    def _nudged_step(self, nudger: Nudger) -> Any:
        with nudger.watching():
            return self._step()

    @cached_property
    def _nudged(self) -> list[Trajectory]:
        runs = [self._repeated]
        for seed in range(NUDGED_RUNS):
            nudger = Nudger(seed)
            with suppress(Exception):  # some steps cannot be watched, and then the least tolerance must do
                runs.append(self._run(partial(self._nudged_step, nudger)))
            self._largest_nudge = max(self._largest_nudge, nudger.largest)
        return runs

    @cached_property
    def _reseeded(self) -> list[Trajectory]:
        return [self._run(self._step, seed + 1) for seed in range(RESEEDED_RUNS)]

    @property
    def _rounding(self) -> float:
        """The relative error of the coarsest arithmetic in the step."""
        return max(self._largest_nudge if self._nudged else 0, precision.FP32)

    def _faults(self, got: Trajectory, tolerance: Tolerance) -> Iterator[str]:
        for number, parts in got.after.items():
            wanted = self._wanted.after[number]
            parts = _renamed(parts, wanted)
            if outputs(wanted) and outputs(parts) != outputs(wanted):
                yield f"it gives {len(outputs(parts))} outputs, and the step {len(outputs(wanted))}"
            if not any(part.kind == OUTPUT or norm(part) for name, part in wanted.items() if name in parts):
                yield "it shares no output and no weight's name with the step, so nothing can be compared"
            yield from map(str, tolerance.faults(number, parts))

    def judge(self, got: Trajectory) -> Judgement:
        """Compare a remedy's steps with the step's own."""
        if not any(self._faults(got, Tolerance(self._wanted, OWNER, [self._repeated]))):
            return Judgement(None, [])  # it needs no more evidence
        by_rounding = partial(Tolerance, self._wanted, OWNER, self._nudged, self._largest_nudge)
        fault = next(self._faults(got, by_rounding()), None)
        if not fault or not self._wanted.is_random:
            return Judgement(fault, [])
        if not got.is_random:
            return Judgement(f"it draws none of the step's random numbers: {fault}", [])
        return Judgement(next(self._faults(got, by_rounding(self._reseeded)), None), [OTHER_RANDOM_NUMBERS])

    def error_of(self, got: Trajectory) -> float | None:
        """Return the largest relative difference in the first results, or with none, in all that changes."""
        number = min(got.after)
        wanted = self._wanted.after[number]
        parts = _renamed(got.after[number], wanted)
        errors = [
            distance(parts[name], wanted[name]) / norm(wanted[name])
            for name in outputs(wanted)
            if name in parts and norm(wanted[name])
        ]
        changed = [
            name for name, part in wanted.items() if part.kind not in (OUTPUT, SETTING) and name in parts
        ]
        if not errors and (size := joint_norm(wanted, changed)):
            errors = [math.hypot(*(distance(parts[name], wanted[name]) for name in changed)) / size]
        return max(errors, default=None)
