"""Whether a step may be replayed as a CUDA graph, which repeats its GPU work and none of its Python."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from slowcase.errors import UsageError
from slowcase.model.step import COMPILING, HOST_CODE, Step
from slowcase.racing.staging.keeper import Keeper
from slowcase.racing.staging.randomness import RandomState
from slowcase.remedies import trajectories
from slowcase.remedies.remedy import Function

MOST_SKIPPED = 0.25  # of the step, in host code that a graph would not run
WARM_UP, WATCHED = 2, 2  # steps


@contextmanager
def _waits_refused() -> Iterator[None]:
    """Make torch raise where the host would wait for the GPU, which would spoil a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _settings_on_the_host(keeper: Keeper) -> dict[str, float]:
    parts = trajectories.of_trainers(keeper.uses, {})
    return {name: float(value) for name, value in parts.items() if not isinstance(value, torch.Tensor)}


def what_would_freeze(step: Function, keeper: Keeper) -> str | None:
    """Run a few steps, and say what they change on the host. A graph would hold that still."""
    for optimizer in keeper.uses.optimizers:
        for group in getattr(optimizer, "param_groups", ()):
            # A scheduler leaves this key, and may be stepped outside the step.
            if "initial_lr" in group and not getattr(group["lr"], "is_cuda", False):
                return "the learning rate, which has a schedule"
    for _ in range(WARM_UP):
        step()
    variables, settings = keeper.variables_now(), _settings_on_the_host(keeper)
    random_state = RandomState(keeper.uses.generators, with_gpus=False)
    for _ in range(WATCHED):
        step()
    changed = [name for name, value in _settings_on_the_host(keeper).items() if value != settings.get(name)]
    changed += keeper.variables_changed_since(variables)
    if changed:
        return f"{', '.join(changed[:3])}, which the step changes"
    if random_state.has_moved():
        return "the random numbers that the step draws on the host"
    return (
        "a tensor or an array that the step changes on the host" if keeper.has_changed_host_memory() else None
    )


def refuse_unless_safe(step: Function, keeper: Keeper, summary: Step, gpus: int) -> None:
    """Raise a UsageError that says why a graph would not do what the step does."""
    if gpus > 1:
        raise UsageError("a graph holds the work of one GPU, and the step uses several")
    skipped = summary.idle_us(HOST_CODE, COMPILING) / summary.wall_us
    if skipped > MOST_SKIPPED:
        raise UsageError(f"a graph would skip the step's host code, which is {skipped:.0%} of it")
    for optimizer in keeper.uses.optimizers:
        if any(group.get("capturable") is False for group in getattr(optimizer, "param_groups", ())):
            raise UsageError(f"a graph needs the {type(optimizer).__name__} to be made with capturable=True")
    if frozen := what_would_freeze(step, keeper):
        raise UsageError(f"a graph would freeze {frozen}")


def refusing_waits_in_a_capture(step: Function) -> Function:
    """Wrap the step so that a wait raises before CUDA sees it. Libraries leave some out while capturing."""

    def guarded() -> Any:
        with _waits_refused() if torch.cuda.is_current_stream_capturing() else nullcontext():
            return step()

    return guarded


@contextmanager
def recovering() -> Iterator[None]:
    """Leave the GPU usable if a capture in the block fails, and raise that failure's first cause."""
    stream = torch.cuda.current_stream()
    try:
        yield
    except Exception as error:
        torch.cuda.set_stream(stream)
        with (
            suppress(RuntimeError),
            warnings.catch_warnings(action="ignore"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            pass  # a capture that ends well takes the generator out of its capturing state
        raise error.__context__ or error from None
