"""Keep a call short on the host: plan once for operands of a kind, and recognize that kind quickly."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from slowcase_kernels.common import native
from slowcase_kernels.common.memo import Memo
from slowcase_kernels.common.overlap import is_same_view, spans_meet
from slowcase_kernels.common.plans import Plan
from slowcase_kernels.common.torch_internals import in_forward_ad

LATER: Literal["later"] = "later"
CALM_SECONDS = 0.05  # a new kind of call that follows another this closely may be put off
SIGHTINGS = 3  # the call of a kind from which it is no longer put off
MOST_SEEN = 4096  # kinds whose calls are counted
NUMBERS = (bool, int, float)
Operands = Sequence[Any] | dict[str, Any]  # or a call's keywords, in their order


class Call(NamedTuple):
    """One call of an operation, as its planner sees it."""

    operands: Sequence[Any]  # plain tensors on one device, and Python's numbers
    option: int
    out: torch.Tensor | None
    can_wait: bool = False  # new kinds of call are coming fast, and this one may never come again


Answer = Plan | Literal["later"] | None  # None leaves all such calls to torch, and LATER just this one


class Planner:
    """A planning function, with the clock that tells it when new kinds of call are coming fast."""

    def __init__(self, plan: Callable[[Call], Answer]) -> None:
        self._plan = plan
        self._last_new = -math.inf

    def __call__(
        self, seen: int, operands: Sequence[Any], option: int, out: torch.Tensor | None, insist: bool
    ) -> Answer:
        """Plan a call, and load the plan's kernels.

        `seen` counts the calls of this kind, this one included.
        """
        can_wait = not insist and seen < SIGHTINGS and time.monotonic() < self._last_new + CALM_SECONDS
        answer = self._plan(Call(operands, option, out, can_wait))
        if isinstance(answer, Plan):
            for launch in answer.launches:  # now, or the time that they take to compile would pass for calm
                launch.kernel.loaded(answer.device.index)
        self._last_new = time.monotonic()
        return answer

    def for_native(self, *arguments: Any) -> Any:
        """Plan a call, and return the answer in the form that native/calls.h reads."""
        answer = self(*arguments)
        if answer == LATER:
            return [CALM_SECONDS, SIGHTINGS]  # by which the launcher puts off the next ones itself
        return native.described(answer) if isinstance(answer, Plan) else None


class Operation:
    """A function's plans, and the quickest way to run them.

    `run(operands, option, out, insist)` returns the result, or None for a call that is not to be ours. To
    insist is to have checked that `out` overlaps nothing, and to want a plan now.

    `gradient` names the native launcher's own backward pass: "cat", "matmul", or an expression with its
    operands' names. Without it, tensors that autograd tracks give None. For an expression, `reads` has the
    slots that each operand's gradient needs, and `differentiate` computes the gradients. The launcher keeps
    the first `differentiate` that it is given, so it must be the same function for all operations.
    """

    def __init__(
        self,
        plan: Callable[[Call], Answer],
        gradient: str = "",
        reads: Sequence[list[int]] = (),
        differentiate: Callable[..., list[torch.Tensor]] | None = None,
    ) -> None:
        self._planner = Planner(plan)
        self._gradient = gradient
        self._reads = reads
        self._differentiate = differentiate
        self._memo = Memo[dict[Hashable, Plan | None]](lambda *_: {})
        self._seen: dict[Hashable, int] = {}
        self.run: Callable[[Operands, int, torch.Tensor | None, bool], torch.Tensor | None]
        self.run = self._from_python

    def _is_saved_natively(self, value: Any) -> bool:
        """Say whether the native launcher would save tensors for this operand's gradient."""
        is_tracked = isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()
        saves = is_tracked and (any(self._reads) or (self._gradient == "matmul" and value.itemsize == 2))
        return saves and native.takes(value)

    def _from_python(
        self, operands: Operands, option: int, out: torch.Tensor | None, insist: bool
    ) -> torch.Tensor | None:
        """Serve as `run` until the native launcher is built, and then put that in its place."""
        if isinstance(operands, dict):
            if self._gradient == "cat":
                return None
            operands = list(operands.values())
        if self._gradient != "cat" and any(map(self._is_saved_natively, operands)):
            # The launchers save different tensors, and a checkpoint needs the same in both its passes.
            native.wait()
        if launcher := native.if_built():
            self.run = launcher.runner(
                self._planner.for_native, self._gradient, self._reads, self._differentiate
            )
            return self.run(operands, option, out, insist)  # type: ignore[no-any-return]
        operands = list(operands) if type(operands) is list else operands  # another thread may change it
        plan = self._plan_for(operands, option, out, insist)
        if not plan:
            return None
        if out is not None:
            met = [
                value
                for value in operands
                if not insist and isinstance(value, torch.Tensor) and spans_meet(value, out)
            ]
            if not all(plan.in_place and is_same_view(tensor, out) for tensor in met):
                return None
            torch.autograd.graph.increment_version(out)
        try:
            return plan.run(operands, out)
        except torch.OutOfMemoryError:
            if self._gradient != "matmul":
                raise
            return None  # torch's needs no scratch

    def _count(self, *kind: Hashable) -> int:
        """Count one more call of this kind, and return how many there have been."""
        if len(self._seen) >= MOST_SEEN:
            self._seen.clear()
        seen = self._seen.get(kind, 0) + 1
        self._seen[kind] = seen
        return seen

    def _plan_for(
        self, operands: Sequence[Any], option: int, out: torch.Tensor | None, insist: bool
    ) -> Plan | None:
        """Return the plan for a call, making it if the kind is new. None leaves the call to torch."""
        if not isinstance(operands, list | tuple) or type(option) is not int:
            return None
        numbers = [(slot, type(value)) for slot, value in enumerate(operands) if type(value) in NUMBERS]
        tensors = [value for value in operands if type(value) not in NUMBERS] if numbers else operands
        if not tensors or any(kind is int and abs(operands[slot]) >= 2**63 for slot, kind in numbers):
            return None
        everything = tensors if out is None else [*tensors, out]
        _, plans, tracked = self._memo.look_up(everything, option, out is None, *numbers)
        if plans is None or (tracked and torch.is_grad_enabled()) or in_forward_ad():
            return None
        # A plan depends on how far each input is from a whole word, and the output from a whole line.
        offsets = [tensor.data_ptr() % 16 for tensor in tensors]
        key = (*offsets, out is not None and out.data_ptr() % 128, torch.get_default_dtype())
        if key not in plans:
            is_ours = len({t.device for t in everything}) == 1 and native.takes(tensors[0])
            is_lazy = any(tensor.is_neg() or tensor.is_conj() for tensor in everything)
            if not is_ours or is_lazy:
                plans[key] = None
            else:
                seen = self._count(id(plans), key)
                answer = self._planner(seen, operands, option, out, insist)
                if answer == LATER:
                    return None
                plans[key] = answer
                native.start_building()
        return plans[key]
