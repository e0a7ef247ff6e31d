"""The one table of the torch operators that `patch()` overrides, for Python and for the native launcher.

To add an operator, give it a row here, register its overloads in `install` in native/overrides.h, and see
that `_plan` in patching.py can plan it. A row with an expression needs no planner of its own.
"""

from typing import NamedTuple


class Operator(NamedTuple):
    """An operator that `patch()` overrides."""

    name: str  # in capitals, it is the operator's enumerator in overrides.h
    is_matmul: bool = False  # our matmuls round otherwise than torch's, so they can be left out
    expression: str | None = None  # for an elementwise operator, over the operands a and b


OPERATORS = (
    Operator("cat"),
    Operator("copy", expression="a"),
    Operator("add", expression="a + b"),
    Operator("sub", expression="a - b"),
    Operator("mul", expression="a * b"),
    Operator("div", expression="a / b"),
    Operator("neg", expression="-a"),
    Operator("mm", is_matmul=True),
    Operator("addmm", is_matmul=True),
)


def compiler_flag() -> str:
    """Return the flag that gives the table to C++, as the macro PATCHED_OPERATORS(X)."""
    rows = [f"X({operator.name.upper()}, {int(operator.is_matmul)})" for operator in OPERATORS]
    return f"-DPATCHED_OPERATORS(X)={' '.join(rows)}"
