"""Parse an expression, and evaluate it through torch. It is never run as Python."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

Number = bool | int | float
MAX_LENGTH = 1000
MAX_DEPTH = 100
BINARY: dict[type[ast.AST], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "pow"}
UNARY = ("abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "relu", "silu", "gelu")
FUNCTIONS = dict.fromkeys(UNARY, 1) | {"max": 2, "min": 2}  # with their numbers of arguments


def _power(base: Any, exponent: Any) -> Any:
    if torch.is_tensor(base) or torch.is_tensor(exponent):
        return base**exponent
    # Python's own power could be complex, or take hours.
    power = torch.tensor(base, dtype=torch.float64, device="cpu").pow(exponent).item()
    is_whole = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0 and abs(power) < 2**63
    return base**exponent if is_whole else power


def _unary(function: Callable[..., torch.Tensor], value: Any) -> Any:
    """Apply one of torch's functions to a tensor, or to a number, which stays a number."""
    if torch.is_tensor(value):
        return function(value)
    result = function(torch.tensor(value, dtype=torch.float64, device="cpu")).item()
    return int(result) if isinstance(value, int) and function in (torch.abs, torch.relu) else result


def _extreme(name: str, a: Any, b: Any) -> Any:
    """Return the "max" or "min" of two values, each a tensor or a number."""
    if torch.is_tensor(a) and torch.is_tensor(b):
        return torch.maximum(a, b) if name == "max" else torch.minimum(a, b)
    tensor, number = (a, b) if torch.is_tensor(a) else (b, a)
    if not torch.is_tensor(tensor):
        return type(a + b)(max(a, b) if name == "max" else min(a, b))  # of the promoted type, whichever wins
    return tensor.clamp(min=number) if name == "max" else tensor.clamp(max=number)


# Only derivatives.py writes these. They take the result's gradient, and the operand x or the result y.
BACKWARD: dict[str, Callable[..., Any]] = {
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "relu_backward": lambda g, x: torch.where(x <= 0, 0, g),
    "silu_backward": lambda g, x: g * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
    "gelu_backward": lambda g, x: g * ((1 + (x / 2**0.5).erf()) / 2 + x * (-x * x / 2).exp() / math.tau**0.5),
}
BY_SYMBOL: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "pow": _power,
    **{name: partial(_unary, getattr(torch, name, None) or getattr(functional, name)) for name in UNARY},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **BACKWARD,
}


class Operation(NamedTuple):
    """An inner node of an expression's tree."""

    symbol: str
    operands: tuple["Node", ...]

    def apply(self, *values: Any) -> Any:
        """Compute the operation on its operands' values."""
        return BY_SYMBOL[self.symbol](*values)


Node = Operation | str | Number  # a str is a name


@lru_cache(maxsize=1024)
def parse(expression: str) -> Node:
    """Return an expression's tree, or raise an error that says what it may not hold."""
    if not isinstance(expression, str):
        raise TypeError(
            f"The expression must be a string such as 'b + s * c', not a {type(expression).__name__}."
        )
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"The expression has {len(expression)} characters; the limit is {MAX_LENGTH}.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(
            f"Cannot parse the expression {expression!r}: {getattr(error, 'msg', error)}."
        ) from None
    return _convert(tree.body, 0)


def _convert(node: ast.expr, depth: int) -> Node:
    """Turn Python's syntax tree into ours, refusing all that an expression may not hold."""
    if depth > MAX_DEPTH:
        raise ValueError(f"The expression is more than {MAX_DEPTH} operations deep.")
    match node:
        case ast.Name(id=name):
            return name
        case ast.Constant(value=bool() | int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _convert(operand, depth + 1)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return Operation("neg", (_convert(operand, depth + 1),))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in BINARY:
            return Operation(BINARY[type(op)], (_convert(left, depth + 1), _convert(right, depth + 1)))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS | BACKWARD:
            count = FUNCTIONS.get(name, 2)
            if len(arguments) != count:
                wanted = "one argument" if count == 1 else "two arguments"
                raise ValueError(f"{name} takes {wanted}.")
            return Operation(name, tuple(_convert(argument, depth + 1) for argument in arguments))
    raise ValueError(
        "An expression may hold names, numbers, + - * / **, brackets and the functions "
        f"{', '.join(FUNCTIONS)}; not {ast.unparse(node)!r}."
    )


def names_in(node: Node) -> set[str]:
    """Return the names of the operands that a tree reads."""
    if isinstance(node, Operation):
        return {name for operand in node.operands for name in names_in(operand)}
    return {node} if isinstance(node, str) else set()


def evaluate(node: Node, values: Mapping[str, Any]) -> Any:
    """Compute a tree with Python's own operators: on numbers, or on tensors through torch."""
    if isinstance(node, Operation):
        return node.apply(*[evaluate(operand, values) for operand in node.operands])
    return values[node] if isinstance(node, str) else node
