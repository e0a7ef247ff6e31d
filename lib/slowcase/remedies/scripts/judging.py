"""Say whether a new script's answers are the old one's, from what the two recorded and from evidence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from slowcase.errors import counted
from slowcase.hosting.script import Script
from slowcase.model.scripts import Check
from slowcase.remedies.scripts.arena import Arena, Run
from slowcase.remedies.scripts.messages import Orders
from slowcase.remedies.scripts.moments import FIRST_VALUE, LOSS, UPDATE_OF, Moment
from slowcase.remedies.scripts.variables import Role
from slowcase.remedies.step_checks import NUDGED_RUNS
from slowcase.remedies.tolerance import MARGIN, MOST_UNSTEADY, Fault, Tolerance, distance, joint_norm, norm
from slowcase.remedies.trajectories import OUTPUT, STATE, UPDATE, Part, Parts, Trajectory

RESEEDED_RUNS = 4
SIZE_BY_CHANCE = 0.1  # by which all the parts of one kind together may differ, beyond the seeds' spread
MOST_ERROR = 0.25  # relative, that a lower precision may bring
OWNER = "the old script"
TIE = "In step {step}, generate() picks another token, from scores that are the same within rounding."


class Evidence:
    """Further runs of the old script, which show how far rounding and chance move its answers."""

    def __init__(self, arena: Arena, old: Script, orders: Orders, deadline: float) -> None:
        self._arena = arena
        self._script = old
        self._orders = replace(orders, first_stop=orders.checked[-1])
        self._deadline = deadline
        self._runs: dict[Orders, Run] = {}
        self._repeated: set[Orders] = set()  # alone, after they had failed for want of room

    def _started(self, all_orders: Sequence[Orders]) -> list[Run]:
        for orders in all_orders:
            if orders not in self._runs:
                self._runs[orders] = self._arena.add(self._script, orders)
        return [self._runs[orders] for orders in all_orders]

    def start_nudged(self) -> list[Run]:
        """Start the runs whose arithmetic is moved by rounding errors, unless they have been."""
        return self._started([replace(self._orders, nudge_seed=seed) for seed in range(NUDGED_RUNS)])

    def start_reseeded(self, with_the_models: bool = False) -> list[Run]:
        """Start the runs that draw other random numbers, unless they have been."""
        orders = replace(self._orders, reseeds_its_models=with_the_models)
        return self._started([replace(orders, other_seed=seed + 1) for seed in range(RESEEDED_RUNS)])

    def finished(self, runs: Sequence[Run]) -> list[Run]:
        """Wait for the runs, and return those that have recorded their steps."""
        self._arena.wait_for(runs, lambda: self._deadline)
        for run in runs:
            if run.lacked_room and run.orders not in self._repeated:
                self._repeated.add(run.orders)
                self._runs[run.orders] = self._arena.add(self._script, run.orders)
                self._arena.wait_for([self._runs[run.orders]], lambda: self._deadline)
        return [self._runs[run.orders] for run in runs if self._runs[run.orders].moments]


def _is_same(one: Part, other: Part) -> bool:
    return distance(one, other) == 0


def _relative(got: Parts, want: Parts) -> float | None:
    """Return the relative distance of the floating-point parts that both have, all together."""
    names = [name for name, part in want.items() if part.epsilon and name in got]
    size = joint_norm(want, names)
    return math.hypot(*(distance(got[name], want[name]) for name in names)) / size if size else None


def draws_random_numbers(run: Run) -> bool:
    """Say whether any generator moved during the steps that the run recorded."""
    return len({tuple(moment.random_states) for moment in run.moments.values()}) > 1


def _have_the_same_random_numbers(old: Moment, new: Moment) -> bool:
    """Compare the generators' states. Each worker has its own seed, so their number counts too."""
    fewer = min(old.workers, new.workers)
    has_other_workers = old.workers != new.workers and 0 < fewer < max(old.batches, new.batches)
    return old.random_states == new.random_states and not has_other_workers


class Comparison:
    """Compares two runs. With `is_strict`, the variables that a training loop only logs count too."""

    def __init__(self, old: Run, new: Run, evidence: Evidence, is_strict: bool) -> None:
        self._old, self._new = old, new
        self._evidence = evidence
        self._steps = sorted(old.moments.keys() & new.moments.keys())
        self._trains = not old.orders.stepping.loop
        self._is_strict = is_strict

    def _changes(self, name: str) -> bool:
        values = [
            moment.variables[name].part for moment in self._old.moments.values() if name in moment.variables
        ]
        return not all(_is_same(value, values[0]) for value in values)

    @cached_property
    def _variables(self) -> dict[str, str]:
        """The old script's variables that are compared, each with its name in the new one."""
        last = self._steps[-1]
        olds, news = self._old.moments[last].variables, self._new.moments[last].variables
        roles = {name: variable.role for name, variable in olds.items()}
        changed = [name for name in olds if roles[name] is Role.READ and name in news and self._changes(name)]
        if self._trains and not self._is_strict:  # such as an average of the weights, kept in a dict
            return {name: name for name in changed if olds[name].has_arrays}
        results = [name for name in olds if roles[name] is Role.RESULT]
        names = {name: name for name in (*changed, *results) if name in news}
        if not self._trains and not any(olds[name].has_arrays for name in names):
            # A count or a class hides small changes, so the tensors that led to it are compared too.
            working = (name for name in olds if roles[name] is Role.WORKING and name in news)
            names |= {name: name for name in working if olds[name].part.shape == news[name].part.shape}
        lost = [name for name in results if name not in news]
        fresh = [name for name, variable in news.items() if variable.role is Role.RESULT and name not in olds]
        if not names and len(lost) == len(fresh):
            return dict(zip(lost, fresh, strict=True))
        return names

    @cached_property
    def _weight_names(self) -> dict[str, str]:
        """The old names of the new script's weights, if it has the same ones under other names."""
        old, new = self._old.moments[1].weights, self._new.moments[1].weights
        is_renamed = old.keys() != new.keys() and list(old.values()) == list(new.values())
        return dict(zip(new, old, strict=True)) if is_renamed else {}

    def _renamed(self, name: str) -> str:
        what, joint, weight = name.partition(" of ")
        return what + joint + self._weight_names.get(weight, weight)

    @cached_property
    def _tie(self) -> int | None:
        """The first step in which `generate` goes another way. From there on its tokens are not compared."""
        for step in self._steps:
            old, new = self._old.moments[step].scores, self._new.moments[step].scores
            has_other_best = any(old[digest][1] != new[digest][1] for digest in old.keys() & new.keys())
            is_sampled = draws_random_numbers(self._old)
            if has_other_best or (is_sampled and old.keys() & new.keys() and new.keys() - old.keys()):
                return step
        return None

    def _trajectory(self, run: Run) -> Trajectory:
        is_new = run is self._new
        trajectory = Trajectory()
        for step in set(self._steps) & run.moments.keys():
            moment = run.moments[step]
            parts = {self._renamed(name) if is_new else name: part for name, part in moment.parts.items()}
            for old_name, new_name in self._variables.items() if step < (self._tie or math.inf) else ():
                if variable := moment.variables.get(new_name if is_new else old_name):
                    parts[old_name if " " in old_name else f"the variable {old_name}"] = variable.part
            trajectory.after[step] = parts
        return trajectory

    @cached_property
    def _wanted(self) -> Trajectory:
        return self._trajectory(self._old)

    @cached_property
    def _got(self) -> Trajectory:
        return self._trajectory(self._new)

    def _score_error(self, run: Run) -> float:
        """Return the largest relative error in the scores that follow the old script's own tokens."""
        errors = [
            distance(part, wanted[0]) / (norm(wanted[0]) or 1)
            if part.not_finite == wanted[0].not_finite
            else 1
            for step in set(self._steps) & run.moments.keys()
            for digest, (part, _) in run.moments[step].scores.items()
            if (wanted := self._old.moments[step].scores.get(digest))
        ]
        return max(errors, default=0)

    def _faults(self, tolerance: Tolerance, nudged: Sequence[Run]) -> Iterator[Fault]:
        error, allowed = self._score_error(self._new), MARGIN * max(map(self._score_error, nudged), default=0)
        if error > allowed:
            yield Fault(1, "a score in generate()", f"is off by {error:.2g}, where {allowed:.2g} is allowed")
        for step in self._steps:
            yield from tolerance.faults(step, self._got.after[step])

    def _late_setting(self) -> Fault | None:
        """Compare the optimizers' settings after each timed block too, where a slow schedule shows."""
        for old, new in zip(self._old.stops, self._new.stops, strict=False):
            if old.steps == new.steps > self._steps[-1]:
                tolerance = Tolerance(Trajectory({old.steps: old.settings}), OWNER)
                if fault := next(tolerance.faults(old.steps, new.settings), None):
                    return fault
        return None

    def _other_length(self) -> str | None:
        old, new = self._old.stops[-1].steps, self._new.stops[-1].steps
        is_shorter, is_longer = self._new.has_ended and new < old, self._old.has_ended and new > old
        if not (is_shorter or is_longer):
            return None
        made = counted(new, "step") if self._new.has_ended else "more steps"
        return f"it makes {made}, and {OWNER} {old if self._old.has_ended else 'more'}"

    def _what_is_compared(self) -> list[str]:
        wanted, got = self._wanted.after[1], self._got.after[1]
        shared = [name for name in wanted if name in got]
        last = self._wanted.after[self._steps[-1]]
        moves = any(name.startswith(UPDATE_OF) and norm(last[name]) for name in shared if name in last)
        kinds = {
            "the loss": LOSS in shared,
            "the weights": moves,
            "the optimizer's state and settings": any(name.startswith("the optimizer's") for name in shared),
            "generate()'s scores": bool(
                self._old.moments[1].scores.keys() & self._new.moments[1].scores.keys()
            ),
        }
        variables = [name if " " in name else f"the variable {name}" for name in self._variables]
        return [*(kind for kind, is_there in kinds.items() if is_there), *variables]

    def _rebased(self, nudged: Sequence[Run]) -> list[Trajectory]:
        """Return the nudged runs as if they had drawn the old script's random numbers.

        They run uncompiled, so where it compiles its dropout, only their differences from each other count.
        """
        trajectories = list(map(self._trajectory, nudged))
        step = max(nudged[0].moments.keys() & self._old.moments.keys())
        if _have_the_same_random_numbers(self._old.moments[step], nudged[0].moments[step]):
            return trajectories
        base, *others = trajectories
        for other in others:
            for step, parts in other.after.items():
                wanted, bases = self._wanted.after[step], base.after.get(step, {})
                other.after[step] = {
                    name: part._replace(sums=wanted[name].sums + (part.sums - bases[name].sums))
                    for name, part in parts.items()
                    if name in wanted
                    and name in bases
                    and part.shape == wanted[name].shape == bases[name].shape
                }
        return others

    def _first_outputs(self, trajectory: Trajectory) -> Parts:
        parts = trajectory.after.get(1, {})
        return {LOSS: parts[LOSS]} if LOSS in parts else {n: p for n, p in parts.items() if p.kind == OUTPUT}

    def _by_chance(self, fault: Fault, nudged: Sequence[Run], by_rounding: Sequence[Trajectory]) -> Check:
        """Judge a difference that other random numbers could explain."""
        olds, news = ([run.moments[step] for step in self._steps] for run in (self._old, self._new))
        if (
            draws_random_numbers(self._old) != draws_random_numbers(self._new)
            and olds[0].workers == news[0].workers
        ):
            return Check("different", f"only one of the two draws random numbers in its steps, and {fault}")
        for name, chance in olds[-1].chances.items():
            if news[-1].chances.get(name, chance) != chance:
                return Check("different", f"{name} is {news[-1].chances[name]:g}, and {OWNER}'s {chance:g}")
        wanted, got = self._wanted.after[1], self._got.after[1]
        firsts = [name for name in wanted if name.startswith(FIRST_VALUE) and name in got]
        has_other_models = not all(_is_same(got[name], wanted[name]) for name in firsts)
        reseeded = self._evidence.finished(self._evidence.start_reseeded(has_other_models))
        if len(reseeded) < RESEEDED_RUNS - 1:
            return Check(
                "unchecked", f"it draws other random numbers, and {OWNER} did not run with other seeds"
            )
        largest = max(run.stops[-1].largest_nudge for run in nudged)
        tolerance = Tolerance(
            self._wanted, OWNER, by_rounding, largest, list(map(self._trajectory, reseeded))
        )
        last = self._steps[-1]
        sizes = (
            tolerance.size_fault(last, self._got.after[last], kind, SIZE_BY_CHANCE)
            for kind in (UPDATE, STATE, OUTPUT)
        )
        if beyond := next(self._faults(tolerance, nudged), None) or next(filter(None, sizes), None):
            return Check("different", f"{beyond}, which other seeds do not explain")
        return Check("other random numbers")

    def _by_evidence(self, first_fault: Fault) -> Check:
        nudged = self._evidence.finished(self._evidence.start_nudged())
        if len(nudged) < NUDGED_RUNS - 1:
            return Check("unchecked", f"{first_fault}, and no tolerance could be measured on {OWNER}")
        by_rounding = self._rebased(nudged)
        wanted = self._first_outputs(self._wanted)
        unsteady = max(_relative(self._first_outputs(each), wanted) or 0 for each in by_rounding)
        if unsteady > MOST_UNSTEADY:
            return Check(
                "unchecked", f"{OWNER} gives another answer in each run, by {unsteady:.0%} of its size"
            )
        largest = max(run.stops[-1].largest_nudge for run in nudged)
        fault = next(self._faults(Tolerance(self._wanted, OWNER, by_rounding, largest), nudged), None)
        if not fault:
            return Check("same")
        so_far = [step for step in self._steps if step <= fault.step]
        if all(_have_the_same_random_numbers(self._old.moments[n], self._new.moments[n]) for n in so_far):
            return Check("different", str(fault))
        return self._by_chance(fault, nudged, by_rounding)

    def _refusal(self) -> Check | None:
        """Return the outcome, if it needs no look at the answers."""
        if reason := self._other_length():
            return Check("different", reason)
        if 1 not in self._steps or not self._what_is_compared():
            return Check(
                "unchecked", "the two have no loss, weight or result in common that could be compared"
            )
        first = self._first_outputs(self._wanted).values()
        if first and all(part.not_finite == math.prod(part.shape) for part in first):
            return Check("unchecked", f"the result of {OWNER} is NaN or infinite")
        return None

    def check(self) -> Check:
        """Return the outcome. Further runs of the old script are made only if it needs them."""
        if refusal := self._refusal():
            return refusal
        fault = next(self._faults(Tolerance(self._wanted, OWNER), []), None)
        check = self._by_evidence(fault) if fault else Check("same")
        # With other random numbers, a rate that follows the loss may rightly differ.
        if check.outcome == "same" and (late := self._late_setting()):
            check = Check("different", str(late))
        check.steps, check.compared = self._steps[-1], ", ".join(self._what_is_compared())
        if self._tie and check.passes:
            check.notes.append(TIE.format(step=self._tie))
        unmatched = [
            name
            for name in self._wanted.after[1]
            if name.startswith(UPDATE_OF) and name not in self._got.after[1]
        ]
        if unmatched:
            check.notes.append(
                f"{counted(len(unmatched), 'weight')} of {OWNER} could not be found in the new one."
            )
        return check

    def error(self, known: float | None) -> Check:
        """Return the outcome for a script that lowers the precision: its error, unless that is `known`."""
        if refusal := self._refusal():
            return refusal
        old, new = self._old.moments[1], self._new.moments[1]
        if old.gradients:
            what, error = "gradients", _relative(new.gradients, old.gradients)
        elif old.scores:
            what, error = "scores", self._score_error(self._new)
        else:
            what, error = (
                "outputs",
                _relative(self._first_outputs(self._got), self._first_outputs(self._wanted)),
            )
        last = self._steps[-1]
        wanted, got = self._wanted.after[last], self._got.after[last]
        if any(part.not_finite > wanted[name].not_finite for name, part in got.items() if name in wanted):
            return Check("different", f"after step {last}, it has NaNs or infinities")
        error = error if known is None else known
        if error is None:
            return Check("unchecked", f"it has no {what} whose error could be measured")
        if not error <= MOST_ERROR:
            return Check("different", f"its first {what} are off by {error:.2g} of their size")
        return Check("lower precision", steps=1, compared=f"the first {what}", error=error)
