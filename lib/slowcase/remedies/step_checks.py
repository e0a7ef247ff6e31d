"""Whether a remedy's consecutive steps are the step's own, but for rounding.

The tolerance comes from evidence: the step is run again with the result of each arithmetic operator moved by
a rounding error, and a remedy may differ by a few times what that changes.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from slowcase.errors import UsageError, first_line
from slowcase.gpu.torch_internals import OperatorWatcher, pytree
from slowcase.racing.checking import accuracy, precision, sensitivity
from slowcase.racing.staging import arrays
from slowcase.racing.staging.keeper import Keeper
from slowcase.racing.staging.randomness import RandomState
from slowcase.remedies.remedy import Function
from slowcase.remedies.trajectories import OUTPUT, SETTING, STATE, UPDATE, Part, Recorder, Trajectory

NUDGED_RUNS, RESEEDED_RUNS = 3, 5
MARGIN = 3  # times the largest difference in those runs
SUM_ERROR = 32  # epsilons, by which a long sum in fp32 or fp64 moves with its order
LEAST_SHARE = 1e-3  # of a change of state, since one ReLU that flips moves it by about that
MOST_ROUNDED_AWAY = 0.5  # of an update, that rounding the weights may excuse
MOST_OTHER_SIZE = 0.25  # by which all the updates together may be larger or smaller, whatever their direction
MOST_UNSTEADY = 0.1  # of the first step's answer, from run to run
ARITHMETIC = re.compile(
    r"mm|mv|dot|conv|attention|linear|rnn|lstm|gru|norm|softmax|loss|sum|mean|var|std|add|sub|mul|div"
    r"|exp|log|pow|sqrt|sin|cos|tan|erf|sigmoid|elu|silu|softplus"
)
OTHER_RANDOM_NUMBERS = "it draws other random numbers, so it was held only to the spread between seeds"


class Unchecked(UsageError):
    """The step cannot serve as a standard."""


class Judgement(NamedTuple):
    """What is wrong with a remedy's steps, if anything, and what limits that verdict."""

    fault: str | None
    notes: list[str]


class Nudger(OperatorWatcher):
    """Moves the results of the arithmetic that runs inside it, as another order of operations would."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.largest = 0.0  # of its nudges, relative
        self._seed = seed << 32

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        if not ARITHMETIC.search(str(operator)):
            return
        given = {
            arrays.address(value) for value in pytree.tree_leaves(arguments) if arrays.is_dense_tensor(value)
        }
        for tensor in filter(arrays.is_dense_tensor, pytree.tree_leaves(result)):
            is_new = arrays.address(tensor) not in given  # so that no weight is nudged
            if is_new and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
                self._nudge(tensor, str(operator))

    def _nudge(self, tensor: torch.Tensor, operator: str) -> None:
        size = precision.epsilon(tensor) * (SUM_ERROR if tensor.itemsize > 2 else 0.5)
        if tensor.is_cuda and tensor.dtype == torch.float32 and precision.uses_tf32(operator):
            size = precision.TF32 / 2
        self.largest = max(self.largest, size)
        self._seed += 1
        nudged = tensor.clone()
        sensitivity.change_within_range(nudged, partial(sensitivity.nudge, size), self._seed)
        tensor.copy_(tensor.where(tensor == tensor.round(), nudged))  # a mask or an index is exact


def _distance(one: Part, other: Part) -> float:
    return float((one.sums - other.sums).norm()) if one.shape == other.shape else math.inf


def _norm(part: Part) -> float:
    return float(part.sums.norm())


def _size_of_updates(parts: dict[str, Part], names: Sequence[str]) -> float:
    return math.hypot(*(_norm(parts[name]) for name in names))


def _outputs(parts: dict[str, Part]) -> list[str]:
    return [name for name, part in parts.items() if part.kind == OUTPUT]


def _fault_in(part: Part, want: Part, allowed: float) -> str | None:
    """Say how a part differs from the step's, in words that go on from its name."""
    if part.shape != want.shape:
        return f"has shape {part.shape}, and the step's {want.shape}"
    if part.not_finite != want.not_finite:
        return f"has {part.not_finite} NaNs or infinities, and the step's {want.not_finite}"
    distance, size = _distance(part, want), _norm(want) or _norm(part)
    if distance > allowed:
        return f"is off by {distance / size:.2g} of its size, where {allowed / size:.2g} is allowed"
    return None


def _renamed(parts: dict[str, Part], wanted: dict[str, Part]) -> dict[str, Part]:
    """Give a remedy's outputs the names of the step's, in order, if there are as many."""
    theirs, ours = _outputs(parts), _outputs(wanted)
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
        if not any(part.kind == OUTPUT or (part.kind != SETTING and _norm(part)) for part in first.values()):
            raise Unchecked("it returns nothing, and changes no model or tensor")
        outputs = [first[name] for name in _outputs(first)]
        if outputs and all(0 < part.not_finite == math.prod(part.shape) for part in outputs):
            raise Unchecked("its result is NaN or infinite")
        self._refuse_if_unsteady()

    @property
    def has_effects(self) -> bool:
        """Whether the step changes anything, besides returning its result."""
        return any(
            part.kind != OUTPUT and _norm(part) for part in self._wanted.after[self.checked[0]].values()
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
        return [*self._nudged, *(self._run(self._step, seed + 1) for seed in range(RESEEDED_RUNS))]

    @property
    def _rounding(self) -> float:
        """The relative error of the coarsest arithmetic in the step."""
        return max(self._largest_nudge if self._nudged else 0, precision.FP32)

    def _spread(self, runs: list[Trajectory], number: int, name: str) -> float:
        """Return how far these runs are from the step in one part, at most."""
        want = self._wanted.after[number][name]
        parts = (run.after[number].get(name) for run in runs)
        distances = (_distance(part, want) for part in parts if part and part.not_finite == want.not_finite)
        return max(filter(math.isfinite, distances), default=0.0)

    def _allowances(self, runs: list[Trajectory], number: int) -> dict[str, float]:
        wanted = self._wanted.after[number]
        spreads = {name: self._spread(runs, number, name) for name in wanted}
        updates = [name for name, part in wanted.items() if part.kind == UPDATE and part.epsilon]
        # A small tensor's own evidence can miss the rare element whose update changes its sign.
        usual = math.hypot(*(spreads[name] for name in updates)) / (_size_of_updates(wanted, updates) or 1)
        allowances = {}
        for name, want in wanted.items():
            size, spread = _norm(want), spreads[name]
            if len(want.sums) < accuracy.FEW:  # then a few runs say little, so its other steps count too
                others = (
                    other for other in self.checked if other >= number and name in self._wanted.after[other]
                )
                spread = 2 * max(self._spread(runs, other, name) for other in others)
            if want.kind == SETTING:
                share = SUM_ERROR * precision.FP32
            elif want.kind == OUTPUT:
                share = max(
                    self._largest_nudge, 2 * want.epsilon, SUM_ERROR * min(want.epsilon, precision.FP32)
                )
            else:
                share = max(LEAST_SHARE, 2 * want.epsilon, MARGIN * usual if want.kind == UPDATE else 0)
            rounded = min(want.epsilon * want.start * math.sqrt(number), MOST_ROUNDED_AWAY * size)
            allowances[name] = MARGIN * spread + (share * size if want.epsilon else 0) + rounded
            # A bias before a norm has a gradient of zero, so rounding alone decides all that follows from it.
            if (
                len(runs) > 1
                and want.kind in (UPDATE, STATE)
                and 0 < size <= self._spread(self._nudged, number, name)
            ):
                allowances[name] = math.inf
        return allowances

    def _faults(self, got: Trajectory, runs: list[Trajectory]) -> Iterator[str]:
        for number, parts in got.after.items():
            wanted, allowances = self._wanted.after[number], self._allowances(runs, number)
            parts, when = _renamed(parts, wanted), f"after step {number}"
            if _outputs(wanted) and _outputs(parts) != _outputs(wanted):
                yield f"it gives {len(_outputs(parts))} outputs, and the step {len(_outputs(wanted))}"
            shared = [name for name in wanted if name in parts]
            if not any(wanted[name].kind == OUTPUT or _norm(wanted[name]) for name in shared):
                yield "it shares no output and no weight's name with the step, so nothing can be compared"
            for name in shared:
                if fault := _fault_in(parts[name], wanted[name], allowances[name]):
                    yield f"{when}, {name} {fault}"
            updates = [name for name in shared if wanted[name].kind == UPDATE and wanted[name].epsilon]
            size, other = _size_of_updates(wanted, updates), _size_of_updates(parts, updates)
            spread = max(abs(_size_of_updates(run.after[number], updates) - size) for run in runs)
            if abs(other - size) > MOST_OTHER_SIZE * size + MARGIN * spread:
                yield f"{when}, the weights have moved by {other:.2g}, and the step's by {size:.2g}"

    def judge(self, got: Trajectory) -> Judgement:
        """Compare a remedy's steps with the step's own."""
        if not any(self._faults(got, [self._repeated])):  # then it needs no more evidence
            return Judgement(None, [])
        fault = next(self._faults(got, self._nudged), None)
        if not fault or not self._wanted.is_random:
            return Judgement(fault, [])
        if not got.is_random:
            return Judgement(f"it draws none of the step's random numbers: {fault}", [])
        return Judgement(next(self._faults(got, self._reseeded), None), [OTHER_RANDOM_NUMBERS])

    def error_of(self, got: Trajectory) -> float | None:
        """Return the largest relative difference in the first results, or with none, in all that changes."""
        number = min(got.after)
        wanted = self._wanted.after[number]
        parts = _renamed(got.after[number], wanted)
        errors = [
            _distance(parts[name], wanted[name]) / _norm(wanted[name])
            for name in _outputs(wanted)
            if name in parts and _norm(wanted[name])
        ]
        changed = [
            name for name, part in wanted.items() if part.kind not in (OUTPUT, SETTING) and name in parts
        ]
        if not errors and (size := _size_of_updates(wanted, changed)):
            errors = [math.hypot(*(_distance(parts[name], wanted[name]) for name in changed)) / size]
        return max(errors, default=None)
