"""What several consecutive steps return and change, small enough to keep for many runs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from slowcase.racing.checking import accuracy, precision
from slowcase.racing.staging import answers, arrays, state, trees
from slowcase.racing.staging.uses import Uses
from slowcase.remedies.remedy import Function

OUTPUT, UPDATE, STATE, SETTING = "output", "update", "state", "setting"  # the kinds of part
# Primes, so that no row of a tensor lines up with them.
OUTPUT_SUMS, OTHER_SUMS = 65_521, 2039
LEAST_CARRIED = 0.01  # of a change of 1, that is left after a step


class Part(NamedTuple):
    """One tensor or number. A large tensor is cut down to `sums` that keep the distances between tensors."""

    kind: str
    shape: tuple[int, ...]
    sums: torch.Tensor
    not_finite: int  # elements
    epsilon: float  # of its type
    start: float = 0  # for an update, the norm of what was updated


Parts = dict[str, Part]  # by name


@dataclass
class Trajectory:
    """The parts after some of the steps, by the step's number, from 1, and by name."""

    after: dict[int, Parts] = field(default_factory=dict)
    is_random: bool = False


@lru_cache(maxsize=256)
def _signs(rows: int, chunk: int, device: torch.device) -> torch.Tensor:
    """Return a column of 1 and -1 that looks random, and is the same in every run."""
    generator = torch.Generator().manual_seed(chunk)
    return (2 * torch.randint(2, (rows, 1), generator=generator, device="cpu") - 1).to(device, torch.float64)


def _summed(flat: torch.Tensor, places: int) -> torch.Tensor:
    """Sum the finite elements into that many places, with signs. One more place counts the others."""
    sums = torch.zeros(places + 1, dtype=torch.float64, device=flat.device)
    for number, chunk in enumerate(flat.split(accuracy.CHUNK // places * places)):
        rows = torch.nn.functional.pad(chunk.double(), (0, -len(chunk) % places)).view(-1, places)
        finite = rows.nan_to_num(0, 0, 0)
        sums[-1] += (finite != rows).sum()
        sums[:-1] += finite.mul_(_signs(len(rows), number, flat.device)).sum(0)
    return sums


def part_of(kind: str, value: Any, places: int | None = None) -> Part:
    """Return the part for an array or a number. `places` is how many sums a large one is cut down to."""
    tensor = arrays.values_of(value)
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    places = places or (OUTPUT_SUMS if kind == OUTPUT else OTHER_SUMS)
    if len(flat) <= places:
        values = flat.detach().to("cpu", torch.float64)
        sums = values.nan_to_num(0, 0, 0)
        not_finite = (sums != values).sum()
    else:
        sums, not_finite = _summed(flat, places).cpu().split([places, 1])
    return Part(kind, tuple(tensor.shape), sums, int(not_finite), precision.epsilon(tensor))


def update_of(value: Any, start: Part | None) -> Part:
    """Return the part for how far an array has moved since its part was `start`."""
    now = part_of(UPDATE, value)
    if not start or start.shape != now.shape:
        return now
    return now._replace(sums=now.sums - start.sums, start=float(start.sums.norm()))


def _numbers(owner: str, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        for path, leaf, _, _ in trees.walk(value):
            if isinstance(leaf, int | float | torch.Tensor) and not isinstance(leaf, bool):
                yield f"the {trees.label(str(key), path)} of {owner}", leaf


def of_trainers(uses: Uses, names: Mapping[int, str]) -> dict[str, Any]:
    """Return the numbers and tensors in optimizers, schedulers and scalers. `names` are of the weights."""
    parts: dict[str, Any] = {}
    for trainer in uses.optimizers:
        if not isinstance(trainer, torch.optim.Optimizer):
            parts |= _numbers(f"the {type(trainer).__name__}", trainer.state_dict())
            continue
        for number, group in enumerate(trainer.param_groups):
            first = names.get(id(group["params"][0])) if group["params"] else None
            owner = f"the optimizer's group with {first}" if first else f"the optimizer's group {number}"
            parts |= _numbers(owner, {key: value for key, value in group.items() if key != "params"})
        for weight, own in trainer.state.items():
            parts |= _numbers(names.get(id(weight), "a weight"), own)
    return parts


def carried_over(step: Function, named: Mapping[str, Any], restore: Callable[[], None]) -> dict[str, Any]:
    """Return the arrays that the step changes by their old values: an EMA, but no output buffer."""

    def sums() -> dict[str, torch.Tensor]:
        return {name: part_of(STATE, value).sums for name, value in named.items() if arrays.is_dense(value)}

    restore()
    before = sums()
    step()
    after = sums()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    restore()
    # To move an integer could send an index out of range.
    moved = [name for name in changed if arrays.memory_of(named[name]).is_floating_point()]
    for name in moved:
        arrays.memory_of(named[name]).add_(1)
    if moved:
        step()
    again = sums()
    restore()
    return {name: named[name] for name in moved if (again[name] - after[name]).abs().max() > LEAST_CARRIED}


class Recorder:
    """Records the steps of a function that `uses` these objects, from the state that they are in now."""

    def __init__(self, uses: Uses, other_arrays: Mapping[str, Any]) -> None:
        self._uses = uses
        self._other_arrays = other_arrays
        self._start = {name: part_of(UPDATE, value) for name, value in self._arrays().items()}

    def _arrays(self) -> dict[str, Any]:
        named = {**self._other_arrays, **state.named_tensors(self._uses)}
        return {name: value for name, value in named.items() if arrays.is_dense(value)}

    def _parts(self, result: Any) -> Parts:
        parts = {name: part_of(OUTPUT, value) for name, value in answers.of_result(result).parts.items()}
        named = self._arrays()
        for name, value in named.items():
            parts[f"the update of {name}"] = update_of(value, self._start.get(name))
            # After an optimizer's step, the gradients are the program's own affair.
            if not self._uses.optimizers and getattr(value, "requires_grad", False) and value.is_leaf:
                gradient = torch.zeros_like(value) if value.grad is None else value.grad
                parts[answers.GRADIENT + name] = part_of(STATE, gradient)
        for name, value in of_trainers(
            self._uses, {id(value): name for name, value in named.items()}
        ).items():
            is_state = isinstance(value, torch.Tensor) and value.numel() > 1
            parts[name] = part_of(STATE if is_state else SETTING, value)
        return parts

    def record(self, step: Function, taken: int, checked: tuple[int, ...]) -> Trajectory:
        """Go on from `taken` steps to the last of the `checked` ones, and record each of those."""
        trajectory = Trajectory()
        for number in range(taken + 1, checked[-1] + 1):
            result = step()
            if number in checked:
                with torch.no_grad():
                    trajectory.after[number] = self._parts(result)
            del result
        return trajectory
