"""`patch`: let an unchanged program's operators run our kernels, where torch's leave speed unused."""

import threading
import warnings
from functools import cache
from typing import Any, Self

import torch

from slowcase_kernels.common import native
from slowcase_kernels.common.calls import LATER, Answer, Call, Planner
from slowcase_kernels.common.dispatch import is_ampere_or_newer
from slowcase_kernels.common.maps import strides
from slowcase_kernels.common.maps.mapping import LINE
from slowcase_kernels.common.operators import OPERATORS, Operator
from slowcase_kernels.common.overlap import overlaps_itself
from slowcase_kernels.common.plans import Form, Plan
from slowcase_kernels.concat import plans as joins
from slowcase_kernels.elementwise import planning
from slowcase_kernels.gemm import plans as matmuls

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
LEAST_BYTES = 4 << 20  # below which the launch is all that counts
LEAST_SIDE = 16  # of a matmul's second operand
SHORT_DEPTHS = range(192, 1025)  # the K at which adding the bias is a good part of a matmul

_switching = threading.Lock()
_active: list["patch"] = []


def _elementwise(operator: Operator, call: Call, out: torch.Tensor) -> Answer:
    """Plan a copy or some arithmetic whose strides or types keep torch below the memory's speed."""
    tensors = [value for value in call.operands if isinstance(value, torch.Tensor)]
    dtypes = {tensor.dtype for tensor in (*tensors, out)}
    if not out.numel() or overlaps_itself(out) or any(tensor.ndim > out.ndim for tensor in tensors):
        return None
    arrays = [strides.array_of(len(call.operands), out, out.ndim, LINE)]
    arrays += [strides.array_of(slot, tensor, out.ndim) for slot, tensor in enumerate(tensors)]
    if len(dtypes) == 1 and strides.is_flat(strides.merged(out.shape, arrays), len(tensors)):
        return None  # torch's own kernel is at the memory's speed there
    # A copy of bools is no copy of bits: torch makes their bytes 0 or 1.
    if operator.name == "copy" and len(dtypes) == 1 and out.dtype is not torch.bool:
        return Plan(out.device, Form.of(out), [strides.copy("copy", out.shape, out.itemsize, *arrays)])
    if not dtypes <= set(FLOATS):
        return None
    assert operator.expression is not None
    names = ("a", "b")[: len(call.operands)]
    return planning.plan(operator.expression, names, call)


def _matmul(call: Call) -> Answer:
    """Plan a matmul if an odd size keeps cuBLAS from its fast kernels, or its bias is a good part of it.

    Elsewhere the two are level. Operands that do not fit together get no plan, so torch raises its error.
    """
    a, b, *bias = call.operands
    if b.ndim != 2 or min(b.shape) < LEAST_SIDE:
        return None
    is_odd = b.shape[1] % 8 or not (matmuls.as_operand(a) and matmuls.as_operand(b.T))
    is_short = bias and len(b) in SHORT_DEPTHS
    return matmuls.plan(call) if is_odd or is_short else None


def _plan(call: Call) -> Answer:
    """Plan a new kind of call. Unless it is a matmul, torch has just made it, and `out` is its result."""
    if call.can_wait:
        return LATER
    dim, number = divmod(call.option, len(OPERATORS))
    operator = OPERATORS[number]
    call = call._replace(option=dim)
    if not is_ampere_or_newer(call.operands[0].get_device()):
        return None
    if operator.is_matmul:
        return _matmul(call)
    assert call.out is not None
    return joins.plan(call) if operator.name == "cat" else _elementwise(operator, call, call.out)


@cache
def _installed(launcher: Any) -> Any:
    """Override torch's operators, once for each launcher, and return the launcher."""
    planner = Planner(_plan)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def plan_or_warn(*arguments: Any) -> Any:
        try:
            return planner.for_native(*arguments)
        except Exception as error:  # the program did not ask for this call to be ours
            warnings.warn(f"patch() leaves a call to torch: {error}", stacklevel=1)
            return None

    launcher.install(plan_or_warn)
    return launcher


def _follow_the_latest(launcher: Any) -> None:
    """Switch the overrides to what the latest active patch asks for, or off if there is none."""
    is_on = bool(_active)
    takes_matmuls = is_on and bool(_active[-1]._takes_matmuls)
    launcher.switch(is_on, takes_matmuls, LEAST_BYTES)


class patch:
    """A switch that gives torch's operators our kernels, in every thread, until `undo()` or its block's end.

    All but the matmuls are bit for bit torch's. `products=False` leaves those alone.
    The first use on a machine builds the native launcher, and waits for it.
    """

    def __init__(self, *, products: bool = True) -> None:
        self._takes_matmuls = products
        self._launcher = None
        try:
            if native.is_wanted():
                with _switching:
                    self._launcher = _installed(native.launcher())
                    self._at_start = self._at_end = self._launcher.taken()
                    _active.append(self)
                    _follow_the_latest(self._launcher)
        except NotImplementedError as error:
            warnings.warn(f"patch() changes nothing. {error}", stacklevel=2)

    def undo(self) -> None:
        """Give the operators back to torch, or to an earlier patch. A second call does nothing."""
        with _switching:
            if self._launcher and self in _active:
                self._at_end = self._launcher.taken()
                _active.remove(self)
                _follow_the_latest(self._launcher)

    @property
    def taken(self) -> dict[str, int]:
        """The calls that ran our kernels while it was on, by operator."""
        if not self._launcher:
            return {}
        latest = self._launcher.taken() if self in _active else self._at_end
        counts = zip(OPERATORS, self._at_start, latest, strict=True)
        return {operator.name: after - before for operator, before, after in counts if after > before}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
