"""What a piece of source calls."""

import ast


def called_name(call: ast.Call) -> str:
    """Return the last name of what is called, such as "generate" for `model.generate(ids)`."""
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def called_names(*nodes: ast.AST) -> set[str]:
    """Return the last name of each thing that the nodes call."""
    return {called_name(each) for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)}
