"""Which variables a statement reads and writes, and which are still needed after it."""

import ast
from collections.abc import Iterator, Sequence

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _union(sets: Iterator[set[str]]) -> set[str]:
    return set[str]().union(*sets)


def writes(*nodes: ast.AST) -> set[str]:
    """Return the variables of their own scope that the nodes may assign."""

    def of(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set() if isinstance(node.ctx, ast.Load) else {node.id}
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return {node.name}
        if isinstance(node, ast.alias):
            return {node.asname or node.name.partition(".")[0]}
        if isinstance(node, ast.Lambda):
            return set()
        if isinstance(node, ast.comprehension):
            return writes(node.iter, *node.ifs)
        return writes(*ast.iter_child_nodes(node))

    return _union(map(of, nodes))


def own_variables(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    """Return a function's parameters and local variables."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    body = function.body if isinstance(function.body, list) else []
    declarations = (node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal))
    return (parameters | writes(*body)) - _union(set(node.names) for node in declarations)


def reads(*nodes: ast.AST) -> set[str]:
    """Return the variables that the nodes may read, other than those of functions inside them."""

    def of(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set() if isinstance(node.ctx, ast.Store) else {node.id}
        inside = reads(*ast.iter_child_nodes(node))
        if isinstance(node, ast.AugAssign):
            return inside | writes(node.target)
        if isinstance(node, FUNCTIONS):
            return inside - own_variables(node)
        if isinstance(node, COMPREHENSIONS):
            bound = writes(*(generator.target for generator in node.generators))
            return (inside - bound) | reads(node.generators[0].iter)
        return inside

    return _union(map(of, nodes))


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """Return the lists of statements that a compound statement holds directly."""
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    blocks = (getattr(part, name, None) for part in parts for name in ("body", "orelse", "finalbody"))
    return [block for block in blocks if isinstance(block, list) and block]


def path_to(line: int, node: ast.AST) -> list[ast.stmt]:
    """Return the statements under the node that hold that line, outermost first."""
    for block in blocks_of(node):
        for statement in block:
            if statement.lineno <= line <= (statement.end_lineno or 0):
                return [statement, *path_to(line, statement)]
    return []


def scope_of(module: ast.Module, path: Sequence[ast.stmt]) -> Scope:
    """Return the innermost function among those statements, or else the module."""
    functions = [node for node in path if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return functions[-1] if functions else module


class Liveness:
    """The variables of one function or module that may still be read, after each of its statements."""

    def __init__(self, scope: Scope) -> None:
        inner = [node for node in ast.walk(scope) if isinstance(node, FUNCTIONS) and node is not scope]
        self.shared = reads(*inner)  # with functions, which may read them at any time
        if not isinstance(scope, ast.Module):
            self.shared |= writes(*scope.body) - own_variables(scope)
        self.after: dict[ast.stmt, set[str]] = {}
        self._walk(scope.body, set(), set(), self.after)

    def before(self, statements: Sequence[ast.stmt], live: set[str]) -> set[str]:
        """Return what must have a value before the statements, for `live` to have theirs afterwards."""
        return self._walk(statements, live, set(), {})

    def _walk(
        self,
        statements: Sequence[ast.stmt],
        live: set[str],
        at_jump: set[str],
        after: dict[ast.stmt, set[str]],
    ) -> set[str]:
        """Go backwards through a block. `at_jump` is what is live where a break or a continue leads."""
        for statement in reversed(statements):
            after[statement] = live
            if isinstance(statement, ast.For | ast.While):
                live = self._walk_loop(statement, live, at_jump, after)
            elif isinstance(statement, ast.If):
                branches = (statement.body, statement.orelse)
                live = reads(statement.test) | _union(
                    self._walk(each, live, at_jump, after) for each in branches
                )
            elif isinstance(statement, ast.With):
                inside = self._walk(statement.body, live, at_jump, after)
                live = (inside - writes(*statement.items)) | reads(*statement.items)
            elif isinstance(statement, ast.Break | ast.Continue):
                live = at_jump
            elif isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr):
                live = (live - writes(statement)) | reads(statement)
            elif isinstance(statement, ast.Try):  # any of its statements may be the last to run
                live = live | reads(*statement.handlers, *statement.orelse, *statement.finalbody)
                live = live | _union(self._walk(each, live, at_jump, after) for each in blocks_of(statement))
            else:
                live = live | reads(statement)
                after.update({node: live for node in ast.walk(statement) if isinstance(node, ast.stmt)})
        return live

    def _walk_loop(
        self, loop: Loop, live: set[str], at_jump: set[str], after: dict[ast.stmt, set[str]]
    ) -> set[str]:
        at_head = live | self._walk(loop.orelse, live, at_jump, after)
        at_head |= reads(loop.test) if isinstance(loop, ast.While) else set()
        targets = writes(loop.target) if isinstance(loop, ast.For) else set()
        for _ in range(2):  # the second pass knows what the next turn reads
            at_head = at_head | (self._walk(loop.body, at_head, at_head, after) - targets)
        return at_head | (reads(loop.iter) if isinstance(loop, ast.For) else set())
