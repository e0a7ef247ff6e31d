"""`transform`: one pass over memory for a whole arithmetic expression."""

import numbers
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch.compiler import is_compiling

from slowcase_kernels.common.calls import NUMBERS, Operation
from slowcase_kernels.common.dispatch import is_plain
from slowcase_kernels.common.overlap import is_same_view, may_overlap
from slowcase_kernels.common.torch_internals import constant_when_compiled
from slowcase_kernels.elementwise import derivatives, planning
from slowcase_kernels.elementwise import expression as expressions
from slowcase_kernels.elementwise.expression import Node, Number


def transform(
    expression: str, /, out: torch.Tensor | None = None, **operands: torch.Tensor | Number
) -> torch.Tensor:
    """Evaluate `expression` element by element, as in `transform("silu(g) * u + s", g=g, u=u, s=3)`.

    Tensors broadcast, types are promoted and every step is rounded, as in torch. `out` may be one of
    the operands. docs/kernels.md lists the functions, and the cases that go to torch.
    """
    if is_compiling():  # which fuses it by itself
        return _by_torch(_tree(expression), operands, out)
    result = _as_named(expression, *operands).run(operands, 0, out, False)
    return _checked(expression, operands, out) if result is None else result


@constant_when_compiled
def _tree(expression: str) -> Node:
    return expressions.parse(expression)


@lru_cache(maxsize=1024)
def _as_named(expression: str, *names: str) -> Operation:
    """Return the operation that takes this expression's operands as the user names them."""
    plan = partial(planning.plan, expression, names)
    slopes = derivatives.of(expression)
    if slopes.keys() != set(names):
        return Operation(plan)
    reads = [[slot for slot, read in enumerate(names) if read in slopes[name][1]] for name in names]
    return Operation(plan, f"{' '.join(names)}:{expression}", reads, gradients)


def gradients(
    call: str, values: Sequence[Any], gradient: torch.Tensor, slots: Sequence[int]
) -> list[torch.Tensor]:
    """Compute the gradients of the operands in `slots`, for the native launcher's backward pass.

    `call` is the operands' names, a colon and the expression. torch sums what was broadcast.
    """
    names, _, expression = call.partition(":")
    known = dict(zip(names.split(), values, strict=True)) | {derivatives.GRADIENT: gradient}
    slopes = (derivatives.of(expression)[names.split()[slot]] for slot in slots)
    return [
        gradient if text == derivatives.GRADIENT else transform(text, **{name: known[name] for name in reads})
        for text, reads in slopes
    ]


@lru_cache(maxsize=1024)
def _with_values(compiled: planning.Compiled) -> Operation:
    """Return the operation that takes the tensors, and then the scalars that Python has worked out."""
    return Operation(compiled.with_values)


def _checked(expression: str, operands: dict[str, Any], out: torch.Tensor | None) -> torch.Tensor:
    """Check the arguments and run the call. Every call that is not of the commonest kind comes here."""
    operands = {name: _operand(name, value) for name, value in operands.items()}
    if out is not None and not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a tensor, not a {type(out).__name__}.")
    signature = planning.signature_of(operands)
    out_dtype = None if out is None else out.dtype
    compiled = planning.compiled(expression, signature, out_dtype, torch.get_default_dtype())
    tensors = {name: operands[name] for name in compiled.order}
    if is_plain([*tensors.values(), *([] if out is None else [out])]):
        _check_tensors(tensors, out)
        values = [expressions.evaluate(scalar.node, operands) for scalar in compiled.scalars]
        if not all(map(planning.fits, values)):
            raise OverflowError("An integer in the expression does not fit in 64 bits.")
        result = _with_values(compiled).run([*tensors.values(), *values], 0, out, True)
        if result is not None:
            return result
    return _by_torch(compiled.tree, operands, out)


def _by_torch(tree: Node, operands: Mapping[str, Any], out: torch.Tensor | None) -> torch.Tensor:
    """Evaluate a tree through torch, one operator at a time."""
    is_autocast = torch.is_autocast_enabled("cuda")  # which would widen some functions, where we do not
    with torch.autocast("cuda", enabled=False) if is_autocast else nullcontext():
        result: torch.Tensor = expressions.evaluate(tree, operands)
    if out is not None:
        return out.copy_(result)
    return result if isinstance(tree, expressions.Operation) else result.clone()


def _operand(name: str, value: Any) -> Any:
    """Return an operand as a tensor or one of Python's numbers, which NumPy's scalars become."""
    if isinstance(value, torch.Tensor) or type(value) in NUMBERS:
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a torch tensor or a real number, not a {type(value).__name__}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _check_tensors(tensors: Mapping[str, torch.Tensor], out: torch.Tensor | None) -> None:
    """Raise ValueError unless the shapes broadcast, the devices match and `out` is safe to write."""
    shape = planning.broadcast_shape(list(tensors.values()))
    if shape is None:
        listed = ", ".join(f"{name} is {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"Shapes must match or broadcast: {listed}.")
    if out is not None and out.shape != shape:
        raise ValueError(f"Shapes must match: the result is {shape} but out is {tuple(out.shape)}.")
    # As in torch, a CPU tensor with no dimensions may stand beside any other.
    placed = {name: tensor.device for name, tensor in tensors.items() if tensor.ndim or not tensor.is_cpu}
    if out is not None:
        placed["out"] = out.device
    for name, device in placed.items():
        first = next(iter(placed))
        if device != placed[first]:
            raise ValueError(f"Devices must match: {first} is on {placed[first]} but {name} is on {device}.")
    for name, tensor in tensors.items():
        if out is not None and may_overlap(out, tensor) and not is_same_view(out, tensor):
            raise ValueError(
                f"out overlaps {name} without being the same elements, so the result is undefined."
            )
