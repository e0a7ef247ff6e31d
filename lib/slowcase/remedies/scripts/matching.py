"""Match what a new script recorded with what the old one did: which parts are compared, under which names."""

import math
from functools import cached_property

from slowcase.errors import counted
from slowcase.remedies.scripts.arena import Run
from slowcase.remedies.scripts.moments import LOSS, UPDATE_OF
from slowcase.remedies.scripts.variables import Role
from slowcase.remedies.tolerance import distance, norm
from slowcase.remedies.trajectories import Trajectory


def _label(variable: str) -> str:
    return f"the variable {variable}" if variable.isidentifier() else variable


class Matching:
    """Two runs' common ground. With `is_strict`, that includes what a training loop only logs."""

    def __init__(self, old: Run, new: Run, is_strict: bool) -> None:
        self.steps = sorted(old.moments.keys() & new.moments.keys())
        self._old, self._new = old, new
        self._trains = not old.orders.stepping.loop
        self._is_strict = is_strict

    def _changes(self, name: str) -> bool:
        moments = self._old.moments.values()
        values = [moment.variables[name].part for moment in moments if name in moment.variables]
        return any(distance(value, values[0]) for value in values)

    @cached_property
    def _variables(self) -> dict[str, str]:
        """The old script's variables that are compared, each with its name in the new one."""
        olds, news = (run.moments[self.steps[-1]].variables for run in (self._old, self._new))

        def shared(role: Role) -> list[str]:
            return [name for name, variable in olds.items() if variable.role is role and name in news]

        def alike(role: Role) -> list[str]:
            """Return those of one shape. With another, a passing variable's name has been used anew."""
            return [name for name in shared(role) if olds[name].part.shape == news[name].part.shape]

        changed = list(filter(self._changes, shared(Role.READ)))
        if self._trains and not self._is_strict:  # such as an average of the weights, kept in a dict
            return {name: name for name in changed if olds[name].has_arrays}
        names = [*changed, *shared(Role.KEPT)]
        names += alike(Role.RESULT) if names else shared(Role.RESULT)
        if not self._trains and not any(olds[name].has_arrays for name in names):
            names += alike(Role.WORKING)  # since a count or a class hides small changes
        matches = {name: name for name in names}
        results = (Role.KEPT, Role.RESULT)
        lost = [name for name, variable in olds.items() if variable.role in results and name not in news]
        fresh = [name for name, variable in news.items() if variable.role in results and name not in olds]
        has_no_result = all(olds[name].role is Role.WORKING for name in names)
        if has_no_result and len(lost) == len(fresh):  # they have been renamed
            matches |= zip(lost, fresh, strict=True)
        return matches

    @cached_property
    def _old_names(self) -> dict[str, str]:
        """The old names of the new script's weights, if it has the same ones under other names."""
        old, new = self._old.moments[1].shapes, self._new.moments[1].shapes
        is_renamed = old.keys() != new.keys() and list(old.values()) == list(new.values())
        return dict(zip(new, old, strict=True)) if is_renamed else {}

    def _renamed(self, name: str) -> str:
        what, joint, weight = name.partition(" of ")
        return what + joint + self._old_names.get(weight, weight)

    @cached_property
    def has_other_models(self) -> bool:
        """Whether the new script's parameters begin with other values."""
        old = self._old.moments[1].weights
        new = {self._old_names.get(name, name): part for name, part in self._new.moments[1].weights.items()}
        return any(distance(new[name], old[name]) for name in old.keys() & new.keys())

    @cached_property
    def tie(self) -> int | None:
        """The first step in which `generate` goes another way. From there on its tokens are not compared."""
        for step in self.steps:
            old, new = self._old.moments[step].scores, self._new.moments[step].scores
            shared = old.keys() & new.keys()
            samples_another = self._old.draws_random_numbers and shared and new.keys() - shared
            if samples_another or any(old[digest][1] != new[digest][1] for digest in shared):
                return step
        return None

    @cached_property
    def _fixed_weights(self) -> set[str]:
        """The parts of the weights that neither script changes. A new one may fold or cast those."""
        old, new = (run.moments[self.steps[-1]].parts for run in (self._old, self._new))
        moved = {self._renamed(name) for name, part in new.items() if norm(part)}
        return {name for name, part in old.items() if name.startswith(UPDATE_OF) and not norm(part)} - moved

    def trajectory(self, run: Run) -> Trajectory:
        """Return the parts that are compared, of either script or of another run of the old one."""
        is_new = run is self._new
        trajectory = Trajectory()
        for step in set(self.steps) & run.moments.keys():
            moment = run.moments[step]
            named = ((self._renamed(name) if is_new else name, part) for name, part in moment.parts.items())
            parts = {name: part for name, part in named if name not in self._fixed_weights}
            for old_name, new_name in self._variables.items() if step < (self.tie or math.inf) else ():
                if variable := moment.variables.get(new_name if is_new else old_name):
                    parts[_label(old_name)] = variable.part
            trajectory.after[step] = parts
        return trajectory

    @cached_property
    def wanted(self) -> Trajectory:
        """The old script's."""
        return self.trajectory(self._old)

    @cached_property
    def got(self) -> Trajectory:
        """The new script's."""
        return self.trajectory(self._new)

    def score_error(self, run: Run) -> float:
        """Return the largest relative error in a run's scores that follow the old script's own tokens."""
        errors = [0.0]
        for step in set(self.steps) & run.moments.keys():
            wanted, got = self._old.moments[step].scores, run.moments[step].scores
            for digest in wanted.keys() & got.keys():
                (want, _), (part, _) = wanted[digest], got[digest]
                masks_the_same = part.not_finite == want.not_finite
                errors.append(distance(part, want) / (norm(want) or 1) if masks_the_same else 1)
        return max(errors)

    def in_words(self) -> list[str]:
        """Name all that is compared."""
        shared = self.wanted.after[1].keys() & self.got.after[1].keys()
        kinds = {
            LOSS: LOSS in shared,
            "the weights": any(name.startswith(UPDATE_OF) for name in shared),
            "the optimizer's state and settings": any(name.startswith("the optimizer's") for name in shared),
            "generate()'s scores": self._old.moments[1].scores.keys() & self._new.moments[1].scores.keys(),
        }
        return [*(kind for kind, is_there in kinds.items() if is_there), *map(_label, self._variables)]

    def notes(self) -> list[str]:
        """Say what could not be compared."""
        notes = []
        if self.tie:
            notes.append(
                f"In step {self.tie}, generate() picks another token, from scores that are nearly tied."
            )
        unmatched = self.wanted.after[1].keys() - self.got.after[1].keys()
        if count := sum(name.startswith(UPDATE_OF) for name in unmatched):
            notes.append(
                f"The new script has no match for {counted(count, 'weight')} that the old one trains."
            )
        return notes
