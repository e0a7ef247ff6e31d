"""Type an expression as torch would, and write it as CUDA that rounds where torch's GPU kernels do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from slowcase_kernels.elementwise.expression import Node, Number, Operation, evaluate, names_in

# dtype: the type in memory, and the type that arithmetic is done in. Unsigned, because it wraps.
C_TYPES = {
    torch.bool: ("bool", "u32"),
    torch.uint8: ("u8", "u32"),
    torch.int8: ("signed char", "u32"),
    torch.int16: ("short", "u32"),
    torch.int32: ("int", "u32"),
    torch.int64: ("i64", "u64"),
    torch.float16: ("Half", "float"),
    torch.bfloat16: ("BFloat16", "float"),
    torch.float32: ("float", "float"),
    torch.float64: ("double", "double"),
}
IN_CUDA = {"abs": "fabs", "max": "larger", "min": "smaller"}  # where the name differs
POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt"}


class Constant(NamedTuple):
    """A part of the expression that has no tensor in it."""

    node: Node
    c_type: str
    inverted: bool


@dataclass(frozen=True)
class Formula:
    """CUDA text over the elements `x0, x1, ...` and the launch's scalars `s0, s1, ...`."""

    code: str | None  # None for a function of integers, which is left to torch
    dtype: torch.dtype
    scalars: tuple[Constant, ...]


class _Writer:
    """A walk over a tree that writes its CUDA text, and collects the scalars that the text needs."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], numbers: Mapping[str, type]) -> None:
        self._tensors = tensors
        self._numbers = numbers
        self.scalars: list[Constant] = []
        self.is_ours = True

    def _number_like(self, node: Node) -> Number:
        """Return 1, in the type that a tree without tensors has."""
        if not names_in(node):
            return type(evaluate(node, {}))(1)  # type: ignore[no-any-return]
        if not isinstance(node, Operation):
            return self._numbers[str(node)](1)  # type: ignore[no-any-return]
        kind = type(node.apply(*map(self._number_like, node.operands)))
        if node.symbol == "pow" and kind is not float:
            self.is_ours = False  # an integer's power may be an integer or a float
        return kind(1)  # type: ignore[no-any-return]

    def visit(self, node: Node) -> tuple[str, Any]:
        """Return a tree's code, which is empty for a number, and a stand-in for its value."""
        if isinstance(node, str) and node in self._tensors:
            return f"x{list(self._tensors).index(node)}", self._tensors[node]
        if not isinstance(node, Operation) or not names_in(node) & self._tensors.keys():
            return "", self._number_like(node)
        codes, stand_ins = zip(*map(self.visit, node.operands), strict=True)
        result = node.apply(*stand_ins)
        stored, arithmetic = C_TYPES[result.dtype]

        def term(position: int, inverted: bool = False) -> str:
            if codes[position]:
                return f"({arithmetic})({stored}){codes[position]}"
            self.scalars.append(Constant(node.operands[position], arithmetic, inverted))
            rounding = f"({arithmetic})({stored})" if node.symbol == "pow" else ""
            return f"{rounding}s{len(self.scalars) - 1}"

        last = node.operands[-1]
        power = POWERS.get(evaluate(last, {})) if node.symbol == "pow" and not names_in(last) else None
        if node.symbol == "/" and not codes[1]:
            text = f"{term(0)} * {term(1, inverted=True)}"
        elif node.symbol == "/" and not codes[0]:
            text = f"({arithmetic})({stored})(1 / {term(1)}) * {term(0)}"
        elif not node.symbol.isidentifier():
            text = f"{term(0)} {node.symbol} {term(1)}"
        elif node.symbol == "neg":
            text = f"-{term(0)}"
        elif power:
            text = f"{power}({term(0)})"
        else:
            if not result.is_floating_point():
                self.is_ours = False
            text = f"{IN_CUDA.get(node.symbol, node.symbol)}({', '.join(map(term, range(len(codes))))})"
        return f"({stored})({text})", result


def to_cuda(root: Node, tensors: Mapping[str, torch.Tensor], numbers: Mapping[str, type]) -> Formula:
    """Write a tree as CUDA. `tensors` are stand-ins, whose dtype and rank decide the promotion."""
    writer = _Writer(tensors, numbers)
    code, result = writer.visit(root)
    return Formula(code if writer.is_ours else None, result.dtype, tuple(writer.scalars))
