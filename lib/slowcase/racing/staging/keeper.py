"""Save each of the user's objects as it is first used, so that all can be put back afterwards."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slowcase.gpu import torch_internals, tracer
from slowcase.racing.staging import arrays
from slowcase.racing.staging.first_uses import FirstUses
from slowcase.racing.staging.randomness import RandomState
from slowcase.racing.staging.sightings import Sighting
from slowcase.racing.staging.snapshot import Snapshot
from slowcase.racing.staging.state import State
from slowcase.racing.staging.uses import Uses
from slowcase.racing.staging.variables import Holder, Values

MOST_ARRAY_BYTES = 1 << 30  # of arrays that are no weights; beyond that they are a data set, and only watched


@dataclass
class FirstCall:
    """What the watched call of a function used and took. `error` is what it raised, if anything."""

    uses: Uses = field(default_factory=Uses)
    nanoseconds: int = 0
    error: BaseException | None = None
    one_way: list[str] = field(default_factory=list)  # what it advances that cannot be put back


class Keeper:
    """Keeps modules, optimizers, schedulers, scalers and random states as they were at their first use.

    It keeps the user's own arrays too, and with `keeps_variables`, all the user's variables and objects.
    """

    def __init__(self, keeps_variables: bool) -> None:
        self.uses = Uses()  # of all the functions
        self.arrays: dict[str, Any] = {}  # that are kept, and are no weights, by name
        self._keeps_variables = keeps_variables
        self._known: dict[int, object] = {}  # what has been saved, by id
        self._saved_memory: set[int] = set()
        self._states: list[State] = []
        self._random_states = [RandomState(())]
        self._holders: list[Holder] = []
        self._holders_of_arrays: list[Holder] = []  # whose other values are left as the calls leave them
        self._written: set[int] = set()  # the addresses of the arrays that have had to be put back
        self._unmade: list[torch.Tensor] = []  # lazy modules' weights
        self._snapshots: list[Snapshot] = []
        self._array_bytes = 0
        self._too_large: dict[str, tuple[torch.Tensor, int]] = {}  # with their versions

    def _unknown(self, values: list[Any]) -> list[Any]:
        unknown = [value for value in values if id(value) not in self._known]
        self._known |= {id(value): value for value in unknown}
        return unknown

    def _save(self, sighting: Sighting) -> None:
        seen = sighting.uses
        tensors = {name: tensor for name, tensor in seen.tensors.items() if self._unknown([tensor])}
        modules, optimizers = self._unknown(seen.modules), self._unknown(seen.optimizers)
        new = Uses(modules, optimizers, self._unknown(seen.generators), tensors)
        self.uses.extend(new)
        self._holders += sighting.in_modules
        (self._holders if self._keeps_variables else self._holders_of_arrays).extend(sighting.holders)
        self._unmade += [weight for module in modules for weight in module.parameters() if is_lazy(weight)]
        if new.generators:
            self._random_states.append(RandomState(new.generators))
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return  # a copy would become part of the user's graph, and nothing is running to change them
        if new.modules or new.optimizers or new.tensors:
            with torch.inference_mode(False):  # or the copies could be used only within that mode
                self._states.append(State([new], [], saved_elsewhere=self._saved_memory))
            self._saved_memory |= self._states[-1].snapshot.live.keys()
        if sighting.arrays:
            with torch.inference_mode(False), suppress(torch.OutOfMemoryError):
                self._save_arrays(sighting.arrays)

    def _save_arrays(self, named: dict[str, Any]) -> None:
        kept = []
        for name, array in named.items():
            if not self._unknown([array]):
                continue
            try:
                size = sum(len(arrays.span(part)) for part in arrays.parts(array))
            except (TypeError, ValueError, RuntimeError):  # torch cannot see its memory
                continue
            if self._array_bytes + size <= MOST_ARRAY_BYTES:
                self._array_bytes += size
                kept.append(array)
                self.arrays.setdefault(name, array)
            elif isinstance(array, torch.Tensor):
                self._too_large[name] = array, torch_internals.version(array)
        self._snapshots.append(Snapshot(kept, saved_elsewhere=self._saved_memory))
        self._saved_memory |= self._snapshots[-1].live.keys()

    def watch(self, function: object, call: Callable[[Uses], object]) -> FirstCall:
        """Make one call of the function, through `call`, which is given what has been used so far."""
        first = FirstCall()
        iterators: list[str] = []

        def on_new(sighting: Sighting) -> None:
            first.uses.extend(sighting.uses)
            iterators.extend(sighting.iterators)
            self._save(sighting)

        watcher = FirstUses(on_new)
        watcher.show("self", function)
        tracer.synchronize()
        start = time.perf_counter_ns()
        try:
            with self.saving_late_optimizers(), watcher.watching():
                call(first.uses)
            tracer.synchronize()
        except (Exception, SystemExit) as error:
            first.error = error
        first.nanoseconds = time.perf_counter_ns() - start - watcher.own_ns
        first.one_way = iterators if watcher.advances_iterators else []
        if watcher.has_system_randomness:
            first.one_way.append("a random generator with no seed")
        return first

    def restore_tensors(self) -> None:
        """Put back the weights, optimizers, arrays and random states, the earliest saved last."""
        for state in reversed(self._states):
            state.close()
        for snapshot in self._snapshots:
            snapshot.rebind()
            changed = snapshot.changed()
            snapshot.restore(changed)
            self._written |= changed
        for random_state in reversed(self._random_states):
            random_state.restore()

    def restore(self) -> None:
        """Put back everything that can be. It may be done any number of times."""
        for holder in reversed(self._holders):
            holder.restore()
        for holder in reversed(self._holders_of_arrays):
            holder.restore_arrays()
        self.restore_tensors()

    def hand_over(self) -> None:
        """Put the tensors back. Drop the copies of the weights, which the caller keeps from here on."""
        self.restore_tensors()
        for snapshot in self._snapshots:
            snapshot.keep_only(self._written)
        self._states, self._random_states = [], []

    def variables_now(self) -> list[tuple[Holder, Values]]:
        """Read the variables, for `variables_changed_since`."""
        return [(holder, holder.read()) for holder in self._holders]

    @staticmethod
    def variables_changed_since(earlier: list[tuple[Holder, Values]]) -> list[str]:
        """Name the variables that have changed since they were read."""
        return list(dict.fromkeys(name for holder, values in earlier for name in holder.changes(values)))

    def has_changed_host_memory(self) -> bool:
        """Say whether a tensor or an array that is not on a GPU differs from how it was saved."""
        snapshots = [*self._snapshots, *(state.snapshot for state in self._states)]
        return any(
            snapshot.changed([address for address, live in snapshot.live.items() if live.is_cpu])
            for snapshot in snapshots
        )

    def left_changed(self) -> list[str]:
        """Name what `restore` has not put back."""
        left = [(holder, holder.original) for holder in self._holders if holder.may_grow or not holder.write]
        moved = [
            name for name, (array, then) in self._too_large.items() if torch_internals.version(array) != then
        ]
        return [*self.variables_changed_since(left), *moved]

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if id(optimizer) not in self._known:
            self._save(Sighting(Uses(optimizers=[optimizer])))
        if made := [weight for weight in self._unmade if not is_lazy(weight)]:
            self._unmade = list(filter(is_lazy, self._unmade))
            self._snapshots.append(Snapshot(made))

    def saving_late_optimizers(self) -> AbstractContextManager[object]:
        """Return a context that saves an optimizer, with its weights, if it first steps in a later call."""
        return register_optimizer_step_pre_hook(self._before_optimizer)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Put everything back when the block ends, however it does."""
        try:
            with self.saving_late_optimizers():
                yield
        except BaseException:
            with suppress(RuntimeError):  # after a fault on the GPU, nothing can be
                self.restore()
            raise
        self.restore()
