"""Make the loops in a user's source report each turn. Only the code in memory changes, never the file.

A loop gets `if MARK: pass` at the top of its body, and again after its end. A Mark is the integer 0, whose
truth test reports the turn. So whatever else reads the function, such as Numba, or cloudpickle for joblib,
finds a constant that does nothing, where a call of ours would have stopped it.
"""

import ast
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self

KEPT_VALUE = "_slowcase_value_"  # begins the name of a variable that holds the result of a bare call
OWN_PATH = "_slowcase_path"  # the variable by which a module is known for one of the user's
WITHIN_A_STEP = ("forward", "__init__", "__getitem__")  # methods whose loops get no marks


class Place(NamedTuple):
    """Where a loop stands in the source."""

    path: str
    first_line: int
    last_line: int

    def __str__(self) -> str:
        return f"{Path(self.path).name}:{self.first_line}"

    def running_frame(self) -> FrameType | None:
        """Return the caller's frame that is inside this loop. A `return` leaves a loop unannounced."""
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code.co_filename == self.path and self.first_line <= frame.f_lineno <= self.last_line:
                return frame
            frame = frame.f_back
        return None


class Listener:
    """The object that hears of each turn. This idle one is in place until the script imports torch."""

    def is_compiling(self) -> bool:
        """Say whether torch.compile is reading the code, and not running it."""
        return False

    def tick(self, place: Place, is_last: bool = False) -> bool:
        """Take note that a turn begins, or that the loop has ended, and say whether to go on reporting.

        Turns that are no longer wanted are reported again once the loop's end has been.
        """
        return True


listener = Listener()
keeps_values_at: tuple[str, int] | None = None  # the loop whose bare calls leave their results in variables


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


def _test_of(mark: str, line: int) -> ast.stmt:
    statement = ast.parse(f"if {mark}: pass").body[0]
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt | ast.expr):
            node.lineno = node.end_lineno = line
    return statement


class _KeepingValues(ast.NodeTransformer):
    """A transformer that turns `model(x)` and `_ = model(x)` into assignments, for a check to read."""

    def _kept(self, statement: ast.Expr | ast.Assign) -> ast.stmt:
        target = ast.Name(f"{KEPT_VALUE}{statement.lineno}", ast.Store())
        targets = [*getattr(statement, "targets", ()), ast.copy_location(target, statement)]
        return ast.copy_location(ast.Assign(targets, statement.value), statement)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        """Keep the result of a bare call."""
        return self._kept(node) if isinstance(node.value, ast.Call) else node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        """Keep a result that is assigned to `_`."""
        return self._kept(node) if ast.unparse(node.targets[0]) == "_" else node


class _Marking(ast.NodeTransformer):
    """A transformer that adds the tests to a module's loops, and their marks to its `variables`."""

    def __init__(self, path: str, variables: dict[str, Any]) -> None:
        self._path = path
        self._variables = variables

    def _marks_for(self, loop: ast.stmt) -> tuple[ast.stmt, ast.stmt]:
        """Make the marks for a loop's turns and for its end, and return the statements that test them."""
        turn, end = f"_slowcase_turn_{loop.lineno}", f"_slowcase_end_{loop.lineno}"
        place = Place(self._path, loop.lineno, loop.end_lineno or loop.lineno)

        def report_turn() -> None:
            if not listener.tick(place):
                self._variables[turn] = 0  # so that a hot loop within a step runs at its own speed

        def report_end() -> None:
            if listener.tick(place, is_last=True):
                self._variables[turn] = turn_mark
            else:
                self._variables.update({turn: 0, end: 0})

        turn_mark = Mark(report_turn)
        self._variables.update({turn: turn_mark, end: Mark(report_end)})
        return _test_of(turn, loop.lineno), _test_of(end, loop.lineno)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Mark the function's loops, unless it runs within a step."""
        return node if node.name in WITHIN_A_STEP else self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.While) -> list[ast.stmt]:
        """Return the loop with a test at the top of its body, and the test that follows it."""
        self.generic_visit(node)
        if (self._path, node.lineno) == keeps_values_at:
            _KeepingValues().generic_visit(node)
        at_each_turn, at_the_end = self._marks_for(node)
        node.body.insert(0, at_each_turn)
        return [node, at_the_end]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        """Mark a `while` loop in the same way as a `for` loop."""
        return self.visit_For(node)


def statements_of_imports(module: ast.Module) -> int:
    """Count the statements up to the last import before any loop, or else up to a docstring."""
    end = int(ast.get_docstring(module) is not None)
    for index, statement in enumerate(module.body):
        if isinstance(statement, ast.For | ast.While):
            break
        if isinstance(statement, ast.Import | ast.ImportFrom):
            end = index + 1
    return end


def compile_with_marks(
    source: bytes, path: str, variables: dict[str, Any], after_imports: Callable[[], None] | None = None
) -> CodeType:
    """Compile a module so that its loops report. The code must run with these global `variables`."""
    variables[OWN_PATH] = path
    tree = _Marking(path, variables).visit(ast.parse(source, path))
    if after_imports and tree.body:
        end = statements_of_imports(tree)
        variables["_slowcase_imported"] = Mark(after_imports)
        tree.body.insert(end, _test_of("_slowcase_imported", tree.body[max(0, end - 1)].lineno))
    return compile(tree, path, "exec", dont_inherit=True)
