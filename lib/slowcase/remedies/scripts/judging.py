"""Say whether a new script's answers are the old one's, from what the two recorded and from evidence."""

import math
from collections.abc import Sequence
from itertools import chain

from slowcase.errors import counted
from slowcase.model.scripts import Check
from slowcase.remedies.scripts.arena import Run
from slowcase.remedies.scripts.evidence import RESEEDED_RUNS, Evidence
from slowcase.remedies.scripts.matching import Matching
from slowcase.remedies.scripts.moments import LOSS, Moment
from slowcase.remedies.step_checks import NUDGED_RUNS
from slowcase.remedies.tolerance import MARGIN, MOST_UNSTEADY, Fault, Tolerance, distance, joint_norm
from slowcase.remedies.trajectories import OUTPUT, SETTING, STATE, UPDATE, Parts, Trajectory

SIZE_BY_CHANCE = 0.1  # by which all the parts of one kind together may differ, beyond the seeds' spread
MOST_ERROR = 0.25  # relative, that a lower precision may bring
OWNER = "the old script"


def _relative(got: Parts, want: Parts) -> float | None:
    """Return the relative distance of the floating-point parts that both have, all together."""
    names = [name for name, part in want.items() if part.epsilon and name in got]
    size = joint_norm(want, names)
    return math.hypot(*(distance(got[name], want[name]) for name in names)) / size if size else None


def _first_outputs(trajectory: Trajectory) -> Parts:
    parts = trajectory.after.get(1, {})
    if LOSS in parts:
        return {LOSS: parts[LOSS]}
    return {name: part for name, part in parts.items() if part.kind == OUTPUT}


def _have_the_same_random_numbers(old: Moment, new: Moment) -> bool:
    """Compare the generators' states. Each worker has its own seed, so their number counts too."""
    fewer = min(old.workers, new.workers)
    has_other_workers = old.workers != new.workers and 0 < fewer < max(old.batches, new.batches)
    return old.random_states == new.random_states and not has_other_workers


def _moved_onto(wanted: Trajectory, base: Trajectory, other: Trajectory) -> Trajectory:
    """Return a trajectory that differs from `wanted` as `other` does from `base`."""
    moved = Trajectory()
    for step in other.after.keys() & base.after.keys():
        all_three = wanted.after[step], base.after[step], other.after[step]
        moved.after[step] = {}
        for name in set(all_three[0]).intersection(*all_three[1:]):
            want, start, end = (parts[name] for parts in all_three)
            if want.shape == start.shape == end.shape:
                moved.after[step][name] = end._replace(sums=want.sums + (end.sums - start.sums))
    return moved


class Comparison:
    """Judges a new script's run against the old one's. `is_strict` is as for a `Matching`."""

    def __init__(self, old: Run, new: Run, evidence: Evidence, is_strict: bool) -> None:
        self._old, self._new = old, new
        self._evidence = evidence
        self._matching = Matching(old, new, is_strict)

    def _by_rounding(self, nudged: Sequence[Run]) -> list[Trajectory]:
        """Return the nudged runs as if they had drawn the old script's random numbers.

        They run uncompiled, so where it compiles its dropout, only their differences from each other count.
        """
        trajectories = list(map(self._matching.trajectory, nudged))
        step = max(nudged[0].moments.keys() & self._old.moments.keys())
        if _have_the_same_random_numbers(self._old.moments[step], nudged[0].moments[step]):
            return trajectories
        return [_moved_onto(self._matching.wanted, trajectories[0], other) for other in trajectories[1:]]

    def _first_fault(self, nudged: Sequence[Run] = (), reseeded: Sequence[Run] = ()) -> Fault | None:
        """Return the earliest difference that these runs do not explain."""
        matching = self._matching
        error, allowed = (
            matching.score_error(self._new),
            MARGIN * max(map(matching.score_error, nudged), default=0),
        )
        if error > allowed:
            return Fault(1, "a score in generate()", f"is off by {error:.2g}, where {allowed:.2g} is allowed")
        tolerance = Tolerance(
            matching.wanted,
            OWNER,
            self._by_rounding(nudged) if nudged else (),
            max((run.stops[-1].largest_nudge for run in nudged), default=0),
            list(map(matching.trajectory, reseeded)),
        )
        faults = chain.from_iterable(
            tolerance.faults(step, matching.got.after[step]) for step in matching.steps
        )
        last = matching.steps[-1]
        kinds = (UPDATE, STATE, OUTPUT) if reseeded else ()
        sizes = (tolerance.size_fault(last, matching.got.after[last], kind, SIZE_BY_CHANCE) for kind in kinds)
        return next(chain(faults, filter(None, sizes)), None)

    def _by_chance(self, fault: Fault, nudged: Sequence[Run]) -> Check:
        """Judge a difference that other random numbers could explain."""
        old, new = (run.moments[self._matching.steps[-1]] for run in (self._old, self._new))
        if self._old.draws_random_numbers != self._new.draws_random_numbers and old.workers == new.workers:
            return Check("different", f"only one of the two draws random numbers in its steps, and {fault}")
        for name, chance in old.chances.items():
            if new.chances.get(name, chance) != chance:
                return Check("different", f"{name} is {new.chances[name]:g}, and {OWNER}'s {chance:g}")
        reseeded = self._evidence.finished(self._evidence.start_reseeded(self._matching.has_other_models))
        if len(reseeded) < RESEEDED_RUNS - 1:
            return Check(
                "unchecked", f"it draws other random numbers, and {OWNER} did not run with other seeds"
            )
        if beyond := self._first_fault(nudged, reseeded):
            return Check("different", f"{beyond}, which other seeds do not explain")
        return Check("other random numbers")

    def _has_other_random_numbers_by(self, step: int) -> bool:
        so_far = [each for each in self._matching.steps if each <= step]
        return not all(
            _have_the_same_random_numbers(self._old.moments[n], self._new.moments[n]) for n in so_far
        )

    def _by_evidence(self, first_fault: Fault) -> Check:
        nudged = self._evidence.finished(self._evidence.start_nudged())
        if len(nudged) < NUDGED_RUNS - 1:
            return Check("unchecked", f"{first_fault}, and no tolerance could be measured on {OWNER}")
        wanted = _first_outputs(self._matching.wanted)
        unsteady = max(_relative(_first_outputs(each), wanted) or 0 for each in self._by_rounding(nudged))
        if unsteady > MOST_UNSTEADY:
            return Check(
                "unchecked", f"{OWNER} gives another answer in each run, by {unsteady:.0%} of its size"
            )
        fault = self._first_fault(nudged)
        if fault and self._has_other_random_numbers_by(fault.step):
            return self._by_chance(fault, nudged)
        if fault and fault.step > 1 and fault.kind != SETTING:
            # It began as the same. Three runs can miss the rare ReLU or tie that falls the other way.
            fault = self._first_fault([*nudged, *self._evidence.finished(self._evidence.start_nudged(True))])
        return Check("different", str(fault)) if fault else Check("same")

    def _late_setting(self) -> Fault | None:
        """Compare the optimizers' settings after each timed block too, where a slow schedule shows."""
        for old, new in zip(self._old.stops, self._new.stops, strict=False):
            if old.steps == new.steps > self._matching.steps[-1]:
                tolerance = Tolerance(Trajectory({old.steps: old.settings}), OWNER)
                if fault := next(tolerance.faults(old.steps, new.settings), None):
                    return fault
        return None

    def _refusal(self) -> Check | None:
        """Return the outcome, if it needs no look at the answers."""
        old, new = self._old.stops[-1].steps, self._new.stops[-1].steps
        if (self._new.has_ended and new < old) or (self._old.has_ended and new > old):
            made = counted(new, "step") if self._new.has_ended else "more steps"
            return Check(
                "different", f"it makes {made}, and {OWNER} {old if self._old.has_ended else 'more'}"
            )
        if 1 not in self._matching.steps or not self._matching.in_words():
            return Check(
                "unchecked", "the two have no loss, weight or result in common that could be compared"
            )
        first = _first_outputs(self._matching.wanted).values()
        if first and all(0 < part.not_finite == math.prod(part.shape) for part in first):
            return Check("unchecked", f"the result of {OWNER} is NaN or infinite")
        return None

    def check(self) -> Check:
        """Return the outcome. Further runs of the old script are made only if it needs them."""
        if refusal := self._refusal():
            return refusal
        fault = self._first_fault()
        check = self._by_evidence(fault) if fault else Check("same")
        # With other random numbers, a rate that follows the loss may rightly differ.
        if check.outcome == "same" and (late := self._late_setting()):
            check = Check("different", str(late))
        check.steps, check.compared = self._matching.steps[-1], ", ".join(self._matching.in_words())
        check.notes = self._matching.notes() if check.passes else []
        return check

    def error(self, known: float | None) -> Check:
        """Return the outcome for a script that lowers the precision: its error, unless that is `known`."""
        if refusal := self._refusal():
            return refusal
        matching, old, new = self._matching, self._old.moments[1], self._new.moments[1]
        what, error = "outputs", _relative(_first_outputs(matching.got), _first_outputs(matching.wanted))
        if old.gradients:
            what, error = "gradients", _relative(new.gradients, old.gradients)
        elif old.scores:
            what, error = "scores", matching.score_error(self._new)
        last = matching.steps[-1]
        wanted, got = matching.wanted.after[last], matching.got.after[last]
        if any(got[name].not_finite > wanted[name].not_finite for name in got.keys() & wanted.keys()):
            return Check("different", f"after step {last}, it has NaNs or infinities")
        error = error if known is None else known
        if error is None:
            return Check("unchecked", f"it has no {what} whose error could be measured")
        if not error <= MOST_ERROR:
            return Check("different", f"its first {what} are off by {error:.2g} of their size")
        return Check("lower precision", steps=1, compared=f"the first {what}", error=error)
