"""Turn an expression and its operands' forms into a plan."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from slowcase_kernels.common.calls import Call
from slowcase_kernels.common.maps import strides
from slowcase_kernels.common.maps.mapping import LINE, Array, Element, Map, best_shape
from slowcase_kernels.common.overlap import overlaps_itself
from slowcase_kernels.common.plans import Form, Part, Plan, Scalar
from slowcase_kernels.common.runtime import sticky_stretch
from slowcase_kernels.elementwise import expression as expressions
from slowcase_kernels.elementwise import formula as formulas
from slowcase_kernels.elementwise.formula import C_TYPES

# For each operand: its name, then its dtype and whether it has dimensions, or its Python type.
Signature = tuple[tuple[str, Any, bool], ...]


def signature_of(operands: Mapping[str, Any]) -> Signature:
    """Return all that the expression's types depend on, of these operands."""
    return tuple(
        (name, value.dtype, value.ndim > 0) if isinstance(value, torch.Tensor) else (name, type(value), False)
        for name, value in operands.items()
    )


def element(name: str, dtype: torch.dtype) -> Element:
    """Return a dtype's element, or raise a TypeError that names the operand."""
    if dtype not in C_TYPES:
        raise TypeError(
            f"{name} is {dtype}; transform takes bool, uint8, int8 to int64, and 16- to 64-bit floats."
        )
    return Element(C_TYPES[dtype][0], dtype.itemsize)


def broadcast_shape(tensors: Sequence[torch.Tensor]) -> tuple[int, ...] | None:
    """Return the shape that the tensors broadcast to, or None if there is none."""
    shape = [1] * max(tensor.ndim for tensor in tensors)
    for tensor in tensors:
        for axis, size in enumerate(tensor.shape, len(shape) - tensor.ndim):
            if size != 1 and shape[axis] not in (1, size):
                return None
            if size != 1:
                shape[axis] = size
    return tuple(shape)


def result_form(tensors: Sequence[torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Form:
    """Return a dense form, with its axes in the order of the first operand that is not broadcast."""
    model = next((t for t in tensors if t.shape == shape and not overlaps_itself(t)), None)
    if model is None:
        return Form.of(torch.empty(shape, dtype=dtype, device="meta"))
    return Form.of(torch.empty_like(model, dtype=dtype, device="meta"))


def _check_names(tree: expressions.Node, signature: Signature) -> None:
    """Raise ValueError unless the operands are just those that the expression uses."""
    used = expressions.names_in(tree)
    given = {name for name, _, _ in signature}
    if "out" in used:
        raise ValueError("'out' cannot be a name in the expression: pass that tensor under another name too.")
    if used - given:
        raise ValueError(f"The expression uses {', '.join(sorted(used - given))}, which was not passed.")
    if given - used:
        raise ValueError(f"{', '.join(sorted(given - used))} was passed, but the expression does not use it.")


class Compiled:
    """All that follows from the expression and the types."""

    def __init__(self, expression: str, signature: Signature, out_dtype: torch.dtype | None) -> None:
        self.tree = expressions.parse(expression)
        _check_names(self.tree, signature)
        typed = [(name, kind, ranked) for name, kind, ranked in signature if isinstance(kind, torch.dtype)]
        typed.sort(key=lambda entry: not entry[2])  # the kernel takes those with dimensions first
        if not typed:
            raise ValueError("The expression needs at least one tensor.")
        elements = [element(name, dtype) for name, dtype, _ in typed]
        stand_ins = {
            name: torch.ones((1,) if ranked else (), dtype=dtype, device="cpu")
            for name, dtype, ranked in typed
        }
        try:
            formula = formulas.to_cuda(self.tree, stand_ins, {name: kind for name, kind, _ in signature})
        except RuntimeError as error:
            raise TypeError(f"torch refuses {expression!r} on these types: {error}") from None
        self.dtype = out_dtype or formula.dtype
        if not torch.can_cast(formula.dtype, self.dtype):
            raise TypeError(
                f"The result is {formula.dtype}, which cannot be written to an out of {self.dtype}."
            )
        self.order = tuple(stand_ins)  # the tensors' names, as the kernel takes them
        self.scalars = formula.scalars
        streams = sum(ranked for _, _, ranked in typed) or len(typed)
        out = element("out", self.dtype)
        inputs, uniforms = elements[:streams], elements[streams:]
        types = [scalar.c_type for scalar in self.scalars]
        self.map = Map("transform", formula.code or "", out, inputs, best_shape(out, inputs), uniforms, types)

    def _plan(self, call: Call, slots: Sequence[int], scalars: Sequence[Part]) -> Plan | None:
        """Plan a call whose tensors are in `slots`, in the kernel's order. None leaves it to torch."""
        tensors = [call.operands[slot] for slot in slots]
        out = call.out
        shape = broadcast_shape(tensors)
        if shape is None or not self.map.code:
            return None
        if out is not None and (out.shape != shape or overlaps_itself(out)):
            return None
        result = result_form(tensors, shape, self.dtype) if out is None else Form.of(out)
        arrays = [Array(len(call.operands), result.strides, 0 if out is None else out.data_ptr() % LINE)]
        arrays += [
            strides.array_of(slot, tensor, len(shape)) for slot, tensor in zip(slots, tensors, strict=True)
        ]
        stretch = sticky_stretch(tensors[0].get_device())
        launches = [] if 0 in shape else [strides.launch(self.map, shape, arrays, scalars, stretch)]
        return Plan(tensors[0].device, result, launches, in_place=True)

    def as_named(self, call: Call, names: Sequence[str]) -> Plan | None:
        """Plan a call of the operands as the user gave them.

        Return None if Python must first do arithmetic on the numbers.
        """
        scalars: list[Part] = []
        for node, c_type, inverted in self.scalars:
            if isinstance(node, str):
                scalars.append(Scalar(names.index(node), c_type, inverted))
                continue
            if expressions.names_in(node):
                return None
            value = expressions.evaluate(node, {})
            if not fits(value):
                return None
            scalars.append(Scalar(0, c_type, inverted).pack([value]))
        return self._plan(call, [names.index(name) for name in self.order], scalars)

    def with_values(self, call: Call) -> Plan | None:
        """Plan a call whose operands are the tensors in `order`, and then the value of each scalar."""
        first = len(self.order)
        scalars = [
            Scalar(slot, scalar.c_type, scalar.inverted) for slot, scalar in enumerate(self.scalars, first)
        ]
        return self._plan(call, range(first), scalars)


def fits(number: float) -> bool:
    """Say whether a number is a float, or an integer of at most 64 bits."""
    return not isinstance(number, int) or -(2**63) <= number < 2**64


@lru_cache(maxsize=1024)
def compiled(
    expression: str, signature: Signature, out_dtype: torch.dtype | None, default: torch.dtype
) -> Compiled:
    """Return the cached Compiled. The default dtype is in the key because `/` reads it."""
    return Compiled(expression, signature, out_dtype)


def plan(expression: str, names: Sequence[str], call: Call) -> Plan | None:
    """Plan one call of an expression, whose operands have these names."""
    signature = signature_of(dict(zip(names, call.operands, strict=True)))
    out_dtype = None if call.out is None else call.out.dtype
    return compiled(expression, signature, out_dtype, torch.get_default_dtype()).as_named(call, names)
