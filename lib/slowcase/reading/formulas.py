"""Evaluate arithmetic over a table's columns. It is parsed, and never run as Python."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from slowcase.errors import UsageError, unknown

MAX_LENGTH = 200
OPERATORS: dict[type[ast.AST], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


class Formula:
    """A formula from the user, such as 2*M*N*K, that gives the work of each row."""

    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > MAX_LENGTH:
            raise UsageError(f"the formula is longer than {MAX_LENGTH} characters")
        try:
            self._tree = ast.parse(text.strip().replace("^", "**"), mode="eval").body
        except (SyntaxError, ValueError):
            raise UsageError(f"the formula {text!r} does not parse; write it as in 2*M*N*K") from None

    def __call__(self, values: Mapping[str, Any]) -> float:
        """Return the formula's value for one row, or raise a UsageError unless it is positive and finite."""
        try:
            result = self._evaluate(self._tree, values)
        except UsageError:
            raise
        except (ArithmeticError, ValueError):
            result = math.nan
        if not 0 < result < math.inf:
            raise UsageError(f"the formula {self.text!r} gives no positive number for {dict(values)}")
        return result

    def _evaluate(self, node: ast.expr, values: Mapping[str, Any]) -> float:
        match node:
            case ast.Constant(value=int() | float() as number):
                return float(number)
            case ast.Name(id=name) if name not in values:
                raise unknown("column", name, values)
            case ast.Name(id=name):
                return float(values[name])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._evaluate(operand, values)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](self._evaluate(left, values), self._evaluate(right, values))
        raise UsageError(
            f"a formula holds columns, numbers, + - * / ** and brackets, not {ast.unparse(node)!r}"
        )
