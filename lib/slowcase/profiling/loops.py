"""Make the loops in a user's source report each turn. Only the code in memory changes, never the file.

A loop gets `if MARK: pass` at the top of its body, and again after its end. A Mark is the integer 0, whose
truth test reports the turn. So whatever else reads the function, such as Numba, or cloudpickle for joblib,
finds a constant that does nothing, where a call of ours would have stopped it.
"""

import ast
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, Self

WITHIN_A_STEP = ("forward", "__init__", "__getitem__")  # methods whose loops get no marks


class Place(NamedTuple):
    """Where a loop stands in the source."""

    path: str
    first_line: int
    last_line: int

    def __str__(self) -> str:
        return f"{Path(self.path).name}:{self.first_line}"


class Listener:
    """The object that hears of each turn. This idle one is in place until the script imports torch."""

    def is_compiling(self) -> bool:
        """Say whether torch.compile is reading the code, and not running it."""
        return False

    def tick(self, place: Place, is_last: bool = False) -> bool:
        """Take note that a turn begins, or that the loop has ended, and say whether to go on reporting."""
        return True


listener = Listener()


class Mark(int):
    """The integer 0, which tells the listener whenever it is tested."""

    _report: Callable[[], None]

    def __new__(cls, report: Callable[[], None]) -> Self:
        mark = super().__new__(cls, 0)
        mark._report = report
        return mark

    def __bool__(self) -> bool:
        if not listener.is_compiling():
            self._report()
        return False

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (0,)


class _Marking(ast.NodeTransformer):
    """A transformer that adds the tests to a module's loops, and their marks to its `variables`."""

    def __init__(self, path: str, variables: dict[str, Any]) -> None:
        self._path = path
        self._variables = variables

    def _test_of_a_mark(self, loop: ast.stmt, is_last: bool) -> ast.stmt:
        """Make the mark for a loop's turns or for its end, and return the statement that tests it."""
        name = f"_slowcase_{'end' if is_last else 'turn'}_{loop.lineno}"
        place = Place(self._path, loop.lineno, loop.end_lineno or loop.lineno)

        def report() -> None:
            if not listener.tick(place, is_last):
                self._variables[name] = 0  # so that a hot loop within a step runs at its own speed

        self._variables[name] = Mark(report)
        statement = ast.parse(f"if {name}: pass").body[0]
        for node in ast.walk(statement):
            if isinstance(node, ast.stmt | ast.expr):
                node.lineno = node.end_lineno = loop.lineno
        return statement

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Mark the function's loops, unless it runs within a step."""
        return node if node.name in WITHIN_A_STEP else self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.While) -> list[ast.stmt]:
        """Return the loop with a test at the top of its body, and the test that follows it."""
        self.generic_visit(node)
        node.body.insert(0, self._test_of_a_mark(node, is_last=False))
        return [node, self._test_of_a_mark(node, is_last=True)]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        """Mark a `while` loop in the same way as a `for` loop."""
        return self.visit_For(node)


def compile_with_marks(source: bytes, path: str, variables: dict[str, Any]) -> CodeType:
    """Compile a module so that its loops report. The code must run with these global `variables`."""
    tree = _Marking(path, variables).visit(ast.parse(source, path))
    return compile(tree, path, "exec", dont_inherit=True)
