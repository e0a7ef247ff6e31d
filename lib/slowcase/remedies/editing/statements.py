"""What a statement of the user's did in the step that was watched, and whether a CUDA graph can hold it."""

import ast
from collections.abc import Sequence
from pathlib import Path

from slowcase.hosting.inventory import Inventory, Kind, Line
from slowcase.remedies.editing.calls import called_names
from slowcase.remedies.editing.draft import SourceFile

JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Raise, ast.Yield, ast.YieldFrom, ast.Await)
DECLARATIONS = (
    ast.Global,
    ast.Nonlocal,
    ast.Delete,
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.ClassDef,
)
LOGGING = ("print", "append", "extend", "write")
WITHOUT_EFFECTS = (
    "zero_grad",
    "size",
    "numel",
    "dim",
    "len",
    "requires_grad_",
    "view",
    "range",
    "to",
    "float",
)


class Statements:
    """The evidence about the statements of one file."""

    def __init__(self, path: str, source: SourceFile, inventory: Inventory) -> None:
        self.path = path
        self.source = source
        self._lines = {line.number: line for line in inventory.lines if line.path == path}
        self._stepping = {number for file, number in inventory.stepping_lines if file == path}

    def place(self, statement: ast.stmt) -> str:
        """Return how a message names its place."""
        return f"{Path(self.path).name}:{statement.lineno}"

    def lines_of(self, *statements: ast.stmt) -> list[Line]:
        """Return the evidence for those of their lines that ran operators."""
        numbers = (number for each in statements for number in range(each.lineno, (each.end_lineno or 0) + 1))
        return [self._lines[number] for number in numbers if number in self._lines]

    def holds_the_steps(self, statement: ast.stmt) -> bool:
        """Say whether it is running when one step ends and the next begins."""
        return any(statement.lineno <= number <= (statement.end_lineno or 0) for number in self._stepping)

    def operators(self, *statements: ast.stmt) -> int:
        """Return how many operators they ran, in the whole step."""
        return sum(line.operators for line in self.lines_of(*statements))

    def kind_at(self, name: str, number: int, scope_lines: Sequence[Line]) -> Kind | None:
        """Say what a variable held at the first line with evidence from that one on, going round the loop."""
        ordered = sorted(scope_lines, key=lambda line: (line.number < number, line.number))
        return next((line.variables[name] for line in ordered if name in line.variables), None)

    def uploaded_by(self, *statements: ast.stmt) -> set[str]:
        """Return the variables whose tensors they move to the GPU."""
        lines = self.lines_of(*statements)
        return {name for line in lines for names in line.uploaded.values() for name in names if name}

    def obstacles(self, statement: ast.stmt) -> list[str]:
        """Say why a graph cannot hold it, whatever its variables. A batch can be uploaded before it."""
        lines, place = self.lines_of(statement), self.place(statement)
        does_more = any(line.calls_a_model or line.builds_gradients for line in lines)
        obstacles = [
            obstacle
            for line in lines
            for obstacle in line.obstacles
            if not (does_more and all(line.uploaded.get(obstacle, [""])))
        ]
        nodes = list(ast.walk(statement))
        stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        if obstacles:
            return obstacles
        if any(isinstance(node, JUMPS) for node in nodes):
            return [f"{place} can leave the step early"]
        if any(isinstance(node, DECLARATIONS) for node in nodes) or not self.source.has_own_lines(statement):
            return [f"{place} cannot be moved into a function"]
        is_bookkeeping = not lines and (
            not called_names(statement) <= set(WITHOUT_EFFECTS)
            or any(isinstance(n, ast.Subscript) for n in stores)
        )
        sets_an_attribute = any(isinstance(node, ast.Attribute) and node.attr != "grad" for node in stores)
        if is_bookkeeping or sets_an_attribute or not called_names(statement).isdisjoint(LOGGING):
            return [f"{place} has an effect on the host, which a graph would not repeat"]
        return []
