"""Whether what has run in this kernel is the saved notebook. By hand, cells may be edited or skipped."""

import ast
from collections import Counter
from collections.abc import Sequence

from slowcase.casebook import fingerprints

SHOWING = ("print", "display")
MEASURING = ("race", "probe", "profile", "versus")  # methods of a lab


def _root_name(node: ast.AST) -> str | None:
    """Return the `a` of `a.b[c](d)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _own_nodes(node: ast.AST) -> list[ast.AST]:
    """List the nodes that run when this one does, which leaves out the bodies of functions and classes."""
    has_own_scope = ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension
    children = () if isinstance(node, has_own_scope) else ast.iter_child_nodes(node)
    return [node, *(inner for child in children for inner in _own_nodes(child))]


class Statement:
    """What one top-level statement does to the notebook's names."""

    def __init__(self, node: ast.AST) -> None:
        nodes = _own_nodes(node)
        called = [_called_name(part.func) for part in nodes if isinstance(part, ast.Call)]
        stored = [part for part in nodes if isinstance(getattr(part, "ctx", None), ast.Store | ast.Del)]
        discarded = [part.value for part in nodes if isinstance(part, ast.Expr)]
        self.fingerprint = fingerprints.of_statements([node])
        self.measures = any(name in MEASURING for name in called)
        self.makes_a_lab = "Lab" in called
        self.binds = {part.id for part in stored if isinstance(part, ast.Name)}
        self.binds |= {part.name for part in nodes if isinstance(part, ast.FunctionDef | ast.ClassDef)}
        # A call whose result is dropped is there for its effect, on its object or on its arguments.
        calls = [part for part in discarded if isinstance(part, ast.Call) and _root_name(part) not in SHOWING]
        targets = [*(part for part in stored if not isinstance(part, ast.Name)), *calls]
        self.mutates = set(filter(None, map(_root_name, targets)))
        self.mutates |= {part.id for call in calls for part in call.args if isinstance(part, ast.Name)}
        self.is_an_expression = isinstance(node, ast.Expr)


def _called_name(function: ast.AST) -> str:
    return getattr(function, "attr", None) or getattr(function, "id", "")


class History:
    """Holds the statements that have run, in order, against the `saved` ones."""

    def __init__(self, saved: Sequence[ast.AST], ran: Sequence[ast.AST]) -> None:
        self._saved = list(map(Statement, saved))
        self._counts = Counter(statement.fingerprint for statement in self._saved)
        self._last_run = {fingerprints.of_statements([node]): turn for turn, node in enumerate(ran)}
        self._results = {name for one in self._saved if one.measures or one.makes_a_lab for name in one.binds}

    def only_shows(self, node: ast.AST) -> bool:
        """Say whether the statement just looks at something, as `result.table` or `result.plot()` does."""
        statement = Statement(node)
        return statement.is_an_expression and not statement.measures and statement.mutates <= self._results

    def alters_what_is_measured(self, node: ast.AST, measured: int) -> bool:
        """Say whether a statement alters anything of the first `measured` saved ones, other than a result."""
        statement = Statement(node)
        earlier = {name for one in self._saved[:measured] for name in one.binds}
        return bool((statement.mutates | (statement.binds & earlier)) - self._results)

    def has_left_out_a_change(self, running: Sequence[ast.AST]) -> bool:
        """Say whether a saved statement before the `running` ones, which changes something, is not in force.

        That is so if it never ran, or if what it changes has been made again since.
        """
        saved = [statement.fingerprint for statement in self._saved]
        now = [fingerprints.of_statements([node]) for node in running]
        end = max((saved.index(fingerprint) for fingerprint in now if fingerprint in saved), default=0)
        made_at: dict[str, int] = {}
        for statement in self._saved[:end]:
            turn = self._last_run.get(statement.fingerprint, -1)
            changed = (statement.mutates | (statement.binds & made_at.keys())) - self._results
            if not statement.measures and any(turn < made_at.get(name, 0) for name in changed):
                return True
            is_ambiguous = self._counts[statement.fingerprint] > 1
            made_at |= dict.fromkeys(statement.binds, 0 if is_ambiguous else max(turn, 0))
        return False
