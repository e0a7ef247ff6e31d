"""Time a step against its remedy, though a remedy's lines change the models and settings that both use."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from slowcase import timing
from slowcase.gpu import tracer
from slowcase.gpu.flags import Flags
from slowcase.model.measurements import Entry
from slowcase.racing.contender import Contender
from slowcase.racing.race import FIRST_WARM_UP, no_inputs
from slowcase.racing.sampling import Sampler
from slowcase.racing.staging.stage import Player, Stage
from slowcase.racing.staging.state import State
from slowcase.racing.staging.uses import Uses
from slowcase.remedies.families.convolutions import AUTOTUNE
from slowcase.remedies.families.graphs import GRAPH
from slowcase.remedies.remedy import Function, Remedy, apply

Returned = TypeVar("Returned")


class OwnThread:
    """Runs calls in one other thread. torch keeps cuDNN's choices for each thread, tuned or not."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)

    def run(self, call: Callable[[], Returned]) -> Returned:
        """Make the call there, backward pass and all, with this thread's stream and gradient mode."""
        has_gradients, stream = torch.is_grad_enabled(), torch.cuda.current_stream()

        def there() -> Returned:
            torch.cuda.set_stream(stream)
            with torch.set_grad_enabled(has_gradients), torch.autograd.set_multithreading_enabled(False):
                return call()

        return self._executor.submit(there).result()


class TimedStep:
    """A remedied step that adds up its own time, the making of it included, for the one-time cost."""

    def __init__(self, parts: Sequence[Remedy], step: Function, models: dict[str, torch.nn.Module]) -> None:
        self.seconds = self.last_seconds = 0.0
        self.function = step  # without the timing
        self._parts = parts
        self._models = models
        self._has_graph = GRAPH in parts
        self._thread = OwnThread() if AUTOTUNE in parts else None

    def _timed(self, call: Function) -> Any:
        tracer.synchronize()
        start = time.perf_counter()
        result = call()
        tracer.synchronize()
        self.last_seconds = time.perf_counter() - start
        self.seconds += self.last_seconds
        return result

    def made(self) -> Function:
        """Run the remedies' lines, and return the step that they make, timed."""
        applying = partial(apply, self._parts, self.function, self._models)
        if not self._thread:
            self.function = self._timed(applying)
            return partial(self._timed, self.function)
        tuned = self._timed(partial(self._thread.run, applying))
        in_the_thread = partial(self._thread.run, tuned)
        self.function = (
            tuned if self._has_graph else in_the_thread
        )  # a graph keeps the choices that it captured
        return partial(self._timed, in_the_thread)


class _AllMemory:
    def __contains__(self, address: object) -> bool:
        return True


class Side:
    """A step, with the settings and the tensors that its objects hold when this is made.

    Those are what a remedy changes: a weight's layout, say, or where a compiled optimizer keeps its count.
    The values in the tensors go on training, since they do not change the time.
    """

    def __init__(self, step: Function, uses: Uses) -> None:
        self.step = step
        self._uses = uses
        self._flags = Flags()
        self._state = State([uses], [], saved_elsewhere=_AllMemory())

    def enter(self) -> None:
        """Put this side's settings and tensors in place."""
        self._flags.restore()
        self._state.reset()

    def leave(self) -> None:
        """Let its schedule go on from here, since a changing rate can make a step compile again."""
        if any(
            isinstance(trainer, torch.optim.lr_scheduler.LRScheduler) for trainer in self._uses.optimizers
        ):
            self._state = State([self._uses], [], saved_elsewhere=_AllMemory())


class _SwitchingClock(timing.WallClock):
    def __init__(self, sides: dict[Any, Side]) -> None:
        self._sides = sides  # by contender

    def wall(self, call: timing.Call, reset: timing.Call) -> timing.Wall:
        wall = super().wall(call, self._sides[call].enter)
        self._sides[call].leave()
        return wall


def race(sides: dict[str, Side], budget: float) -> dict[str, Entry]:
    """Time the sides in turn by the wall clock. Switching between them is not timed."""
    stage = Stage(no_inputs, [])
    contenders = {Contender(name, Player(side.step, side.step), stage): side for name, side in sides.items()}
    sampler = Sampler(list(contenders), _SwitchingClock(contenders), reset=lambda: None)
    least = min(FIRST_WARM_UP, budget)
    sampler.warm_up(least, most=least + budget)
    sampler.sample(budget)
    return {contender.name: contender.entry for contender in contenders}
