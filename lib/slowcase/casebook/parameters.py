"""A notebook's parameters: their defaults, and command-line text read as each default's type."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from nbformat import NotebookNode

from slowcase.casebook import notebooks
from slowcase.errors import UsageError
from slowcase.parameters import items, literal

TRUTHS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
KINDS = {bool: "true or false", int: "a whole number", float: "a number", dict: 'a dict, such as {"a": 1}'}
MAX_DIGITS = 100  # of a whole number


def defaults(notebook: NotebookNode) -> dict[str, Any]:
    """Return the value of each name that the parameters cell assigns. One that needs code to run is None."""
    values: dict[str, Any] = {}
    for cell in notebooks.tagged(notebook, "parameters")[:1]:
        try:
            statements = notebooks.statements(cell)
        except SyntaxError as error:
            raise UsageError(
                f"The parameters cell does not parse: {error.msg}, line {error.lineno}."
            ) from None
        for statement in statements:
            values |= _values(statement)
    return values


def _values(statement: ast.AST) -> dict[str, Any]:
    """Return what the statement assigns, by name. It is empty unless that is an assignment."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or not statement.value:
        return {}
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    values: dict[str, Any] = {}
    for target in targets:
        values |= _assigned(target, _constant(statement.value))
    return values


def plain_values(statement: ast.AST) -> dict[str, Any]:
    """Return what the statement assigns, if that takes no code to run and a recording can hold it."""
    values = _values(statement)
    is_none = ast.unparse(statement).endswith("= None")
    return values if is_none or None not in values.values() else {}


def _assigned(target: ast.expr, value: Any) -> dict[str, Any]:
    """Return what each name in the target gets from the value, unpacking as Python does."""
    if isinstance(target, ast.Name):
        return {target.id: value}
    assigned: dict[str, Any] = {}
    if isinstance(target, ast.Tuple | ast.List):
        values = value if isinstance(value, tuple | list) else [None] * len(target.elts)
        for part, item in zip(target.elts, values, strict=False):
            assigned |= _assigned(part, item)
    return assigned


def _constant(node: ast.expr) -> Any:
    """Return the value of a literal, or of arithmetic on literals such as `1 << 20`.

    It is None for anything else, and for a value that a recording cannot hold.
    """
    if not any(isinstance(part, ast.Name | ast.Attribute | ast.Call | ast.Lambda) for part in ast.walk(node)):
        with suppress(ArithmeticError, TypeError):
            value = eval(compile(ast.Expression(node), "<parameters>", "eval"), {"__builtins__": {}})
            json.dumps(value, sort_keys=True)
            return value
    return None


def item_default(default: Sequence[Any]) -> Any:
    """Return a value of the type that a list's items have, or None if they differ."""
    types = set(map(type, default))
    if types == {int, float}:
        return 0.0
    return default[0] if len(types) == 1 else None


def convert(name: str, text: str, default: Any) -> Any:
    """Read the text as a value of the default's type, or raise a UsageError about the parameter `name`."""
    if isinstance(default, str):
        return text
    if default is None:
        return literal(text)
    if isinstance(default, list | tuple):
        return type(default)(convert(name, item, item_default(default)) for item in items(text))
    with suppress(KeyError, ValueError, ArithmeticError):
        if isinstance(default, bool):
            return TRUTHS[text.strip().lower()]
        if isinstance(default, float):
            return float(text)
        if isinstance(default, int):
            number = Decimal(text)
            if number.adjusted() < MAX_DIGITS and number == int(number):
                return int(number)
        if isinstance(default, dict):
            parsed = literal(text)
            if isinstance(parsed, dict):
                return parsed
    kind = KINDS.get(type(default), "a type that cannot be given as text")
    raise UsageError(f"The parameter {name} takes {kind}, not {text!r}.")


def restore(name: str, recorded: Any, default: Any) -> Any:
    """Return a recorded value in its default's type, since JSON has turned its tuples into lists."""
    return convert(name, repr(recorded), default) if isinstance(default, list | tuple) else recorded


def check_passable(values: dict[str, Any]) -> None:
    """Raise unless JSON can hold each value, since papermill keeps the parameters in the notebook's JSON."""
    for name, value in values.items():
        try:
            json.dumps(value, sort_keys=True)
        except TypeError:
            raise UsageError(
                f"The parameter {name} cannot be {value!r}: "
                "use numbers, text, lists, and dicts with one type of key."
            ) from None
