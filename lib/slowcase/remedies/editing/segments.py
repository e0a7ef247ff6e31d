"""Choose the runs of statements that become CUDA graphs, and say what stands in the way of the others."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from slowcase.hosting.inventory import Line
from slowcase.remedies.editing import liveness
from slowcase.remedies.editing.calls import called_names
from slowcase.remedies.editing.changes import Extraction
from slowcase.remedies.editing.draft import Draft
from slowcase.remedies.editing.liveness import Liveness, reads, writes
from slowcase.remedies.editing.statements import JUMPS, Statements

DECORATOR = "@slowcase_kernels.graphed"
# The names of calls that only write a value out, or compute one for that.
REPORTING = re.compile(
    "print|append|extend|write|log|info|debug|warning|add_scalars?|set_postfix|set_description|format"
    "|item|tolist|detach|cpu|numpy|float|int|round|len|size|sum|mean|max|min|argmax|time|perf_counter"
)
FEWEST_OPERATORS = 12  # in one call; a replay costs the host about as much as half of these
MOST_OPERATORS = 20_000


@dataclass
class Segment:
    """Statements of one block that could be a graph. `deferred` ones lie among them, and can follow."""

    statements: list[ast.stmt] = field(default_factory=list)
    deferred: list[ast.stmt] = field(default_factory=list)
    tail: ast.Assign | ast.Expr | None = None  # a last one whose value the graph computes, and does not store

    @property
    def all(self) -> list[ast.stmt]:
        """The statements whose work the graph holds."""
        return [*self.statements, self.tail] if self.tail else self.statements


def _commute(statement: ast.stmt, others: Sequence[ast.stmt]) -> bool:
    """Say whether the statement and the others share no variable that one of them assigns."""
    return not (reads(statement) & writes(*others) or writes(statement) & (reads(*others) | writes(*others)))


class ScopeSearch:
    """Looks for segments in one function, or at the top of one module.

    If it `compiles` them too, each ends with its backward pass: a compiled optimizer would not follow a
    schedule.
    """

    def __init__(
        self, file: Statements, path: Sequence[ast.stmt], is_entered_once: bool, trains: bool, compiles: bool
    ) -> None:
        self.obstacles: list[str] = []
        self._file = file
        self._scope = liveness.scope_of(file.source.tree, path)
        self._outer = list(path[: path.index(self._scope)]) if isinstance(self._scope, ast.stmt) else []
        self._lives = Liveness(self._scope)
        self._lines = file.lines_of(*self._scope.body)
        # Its function can stay beside the loop, and see the variables, only if the graph is then made once.
        self._stays_inside = isinstance(self._scope, ast.Module) or is_entered_once
        self._trains = trains
        self._compiles = compiles

    def _needed_before(self, segment: Segment, outputs: set[str]) -> set[str]:
        tail_reads = reads(segment.tail.value) if segment.tail else set()
        return self._lives.before(segment.statements, outputs | tail_reads)

    def _outputs(self, segment: Segment) -> set[str]:
        live = self._lives.after[segment.all[-1]] | self._lives.shared | reads(*segment.deferred)
        live |= reads(*segment.tail.targets) if isinstance(segment.tail, ast.Assign) else set()
        written = writes(*segment.statements)
        # A result that nothing reads is still what a check compares.
        return written & live if self._trains else written & (live | (written - reads(*self._scope.body)))

    def _why_it_varies(self, segment: Segment, loop: liveness.Loop | None) -> str | None:
        """Name an input that is no tensor and changes in each turn, so that no graph would be used twice."""
        if not loop:
            return None
        nodes = list(ast.walk(loop))
        counters = writes(*(node.target for node in nodes if isinstance(node, ast.For | ast.AugAssign)))
        uploaded = self._file.uploaded_by(*segment.all)
        for name in sorted(self._needed_before(segment, set()) & writes(loop) - uploaded):
            kind = self._file.kind_at(name, segment.all[0].lineno, self._lines)
            if kind in ("other", "host tensors") or (kind in ("plain", None) and name in counters):
                return f"{self._file.place(segment.all[-1])} reads {name}, which is not a tensor on the GPU"
        return None

    def _can_be_deferred(self, statement: ast.stmt) -> bool:
        """Say whether it only logs, and so would do the same after the optimizer's step."""
        lines = self._file.lines_of(statement)
        # A branch that the watched step did not take shows nothing, so its calls must be known as harmless.
        was_seen_whole = bool(lines) and not liveness.blocks_of(statement)
        if not was_seen_whole and not all(map(REPORTING.fullmatch, called_names(statement))):
            return False
        uses_the_model = any(
            line.reads_weights or line.calls_a_model or line.steps or line.runs_backward for line in lines
        )
        nodes = list(ast.walk(statement))
        has_a_model = any(
            self._file.kind_at(name, statement.lineno, self._lines) == "model" for name in reads(statement)
        )
        reads_gradients = any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in nodes)
        return not (
            uses_the_model or has_a_model or reads_gradients or any(isinstance(node, JUMPS) for node in nodes)
        )

    def _awaits_backward(self, statements: Sequence[ast.stmt]) -> bool:
        """Say whether they end with a forward pass, whose backward pass must be in the same graph."""
        for statement in reversed(statements):
            lines = self._file.lines_of(statement)
            if any(line.runs_backward for line in lines):
                return False
            if any(line.calls_a_model and line.builds_gradients for line in lines):
                return self._trains
        return self._trains and any(line.builds_gradients for line in self._file.lines_of(*statements))

    def _is_unfinished(self, statements: Sequence[ast.stmt]) -> bool:
        has_no_step = not any(line.steps for line in self._file.lines_of(*statements))
        has_backward = any(line.runs_backward for line in self._file.lines_of(*statements))
        return self._awaits_backward(statements) or (has_backward and has_no_step)

    def _obstacles_to(self, statement: ast.stmt) -> list[str]:
        if shared := writes(statement) & self._lives.shared:
            return [f"{self._file.place(statement)} sets {min(shared)}, which a function reads"]
        return self._file.obstacles(statement)

    def _with_tail(self, segment: Segment, statement: ast.stmt, loop: liveness.Loop | None) -> Segment | None:
        """Return the segment ended by a statement like `values[t] = critic(x)`, without its target."""
        only_stores = (
            isinstance(statement, ast.Assign) and len(statement.targets) == 1 and not writes(statement)
        )
        if not (isinstance(statement, ast.Assign) and only_stores and segment.statements) or segment.deferred:
            return None
        ended = Segment(segment.statements, [], statement)
        return None if self._why_it_varies(ended, loop) else ended

    def _grown(self, block: Sequence[ast.stmt], loop: liveness.Loop | None) -> Segment:
        """Return the longest segment that begins with the block's first statement, before any trimming."""
        segment = Segment()
        met: list[str] = []  # the obstacles of the statements that are not in it
        for statement in takewhile(lambda each: not self._file.holds_the_steps(each), block):
            longer = Segment([*segment.statements, statement], segment.deferred)
            obstacles = self._obstacles_to(statement)
            if not obstacles and (varying := self._why_it_varies(longer, loop)):
                if ended := self._with_tail(segment, statement, loop):
                    return ended
                obstacles = [varying]
            met += obstacles
            if not obstacles and _commute(statement, segment.deferred):
                segment = longer
                if self._compiles and any(line.runs_backward for line in self._file.lines_of(statement)):
                    break
            elif obstacles and self._is_unfinished(segment.statements) and self._can_be_deferred(statement):
                segment.deferred = [*segment.deferred, statement]
            else:
                calls_a_model = any(line.calls_a_model for line in self._file.lines_of(statement))
                is_searched_later = bool(liveness.blocks_of(statement))
                if (calls_a_model and not is_searched_later) or self._awaits_backward(segment.statements):
                    self.obstacles += met
                break
        return segment

    def _is_sound(self, segment: Segment, earlier: Sequence[ast.stmt]) -> bool:
        """Say whether its results are tensors, and no gradient has to flow into it or out of it."""
        last = segment.all[-1]
        kinds = [
            self._file.kind_at(name, (last.end_lineno or 0) + 1, self._lines)
            for name in self._outputs(segment)
        ]
        if any(kind in ("other", "model", "host tensors") for kind in kinds) or self._awaits_backward(
            segment.all
        ):
            return False
        if not self._file.lines_of(last) and "zero_grad" not in ast.unparse(last):
            return False
        has_backward = any(line.runs_backward for line in self._file.lines_of(*segment.all))
        return not (has_backward and self._awaits_backward(earlier))

    def _trimmed(self, segment: Segment, earlier: Sequence[ast.stmt]) -> Segment | None:
        """Drop statements from its end until it is sound. None if too little is left."""
        while segment.all and not self._is_sound(segment, earlier):
            statements = segment.statements if segment.tail else segment.statements[:-1]
            end = statements[-1].lineno if statements else 0
            segment = Segment(statements, [each for each in segment.deferred if each.lineno < end])
        lines = self._file.lines_of(*segment.all)
        if (
            not lines
            or not FEWEST_OPERATORS <= self._file.operators(*segment.all) / lines[0].runs <= MOST_OPERATORS
        ):
            return None
        if any(line.steps for line in lines) and not any(line.runs_backward for line in lines):
            return None  # a fused optimizer does as much for that
        has_a_loop = any(isinstance(node, liveness.Loop) for each in segment.all for node in ast.walk(each))
        if self._compiles and (has_a_loop or any(line.steps for line in lines)):  # a loop would be unrolled
            return None
        last = segment.all[-1]
        segment.deferred = [each for each in segment.deferred if each.lineno < last.lineno]
        if isinstance(last, ast.Expr) and not self._trains and not self._outputs(segment):
            return Segment(
                segment.statements[:-1], segment.deferred, last
            )  # so that its result can be checked
        return segment

    def segments(
        self, block: Sequence[ast.stmt] | None = None, loops: Sequence[liveness.Loop] = ()
    ) -> Iterator[tuple[Segment, Sequence[liveness.Loop]]]:
        """Yield each segment in a block, with the loops round it."""
        block = self._scope.body if block is None else block
        index = 0
        while index < len(block):
            statement, segment = block[index], None
            clears = "zero_grad" in ast.unparse(statement) and not self._compiles
            can_begin = self._file.lines_of(statement) or clears
            if can_begin and (loops or not self._stays_inside):
                segment = self._trimmed(
                    self._grown(block[index:], loops[-1] if loops else None), block[:index]
                )
            if segment:
                yield segment, loops
                index = block.index(segment.all[-1])
            elif self._file.lines_of(statement) and not isinstance(statement, ast.FunctionDef | ast.ClassDef):
                inner_loops = [*loops, statement] if isinstance(statement, liveness.Loop) else loops
                for inner in liveness.blocks_of(statement):
                    yield from self.segments(inner, inner_loops)
            index += 1

    def _name_for(self, segment: Segment, outputs: Sequence[str]) -> str:
        lines = self._file.lines_of(*segment.all)
        steps = any(line.steps for line in lines)
        if any(line.runs_backward for line in lines):
            name = "train_step" if steps else "forward_and_backward"
        else:
            name = f"compute_{outputs[0] if outputs else 'step'}"
        return f"graphed_{name}" if name in self._file.source.names else name

    def extraction(self, segment: Segment, loops: Sequence[liveness.Loop], draft: Draft) -> Extraction:
        """Return the change that makes a graphed function of the segment."""
        nodes = sorted(
            (node for each in segment.all for node in ast.walk(each) if isinstance(node, ast.Name)),
            key=lambda node: (node.lineno, node.col_offset),
        )
        in_order = list(dict.fromkeys(node.id for node in nodes))
        outputs = [name for name in in_order if name in self._outputs(segment)]
        needed = self._needed_before(segment, set(outputs))
        if isinstance(self._scope, ast.Module) or self._stays_inside:
            variables, anchor, is_a_method = writes(loops[0]), loops[0].lineno, False
        else:
            in_a_class = bool(self._outer) and isinstance(self._outer[-1], ast.ClassDef)
            is_a_method = in_a_class and [each.arg for each in self._scope.args.args[:1]] == ["self"]
            variables = liveness.own_variables(self._scope) - ({"self"} if is_a_method else set())
            anchor = self._outer[-1].lineno if in_a_class and not is_a_method else self._scope.lineno
        inputs = [name for name in in_order if name in needed & variables]
        uploaded = self._file.uploaded_by(*segment.all)
        inputs += [name for name in in_order if name in uploaded and name not in inputs]
        name = draft.unused_name(self._file.path, self._name_for(segment, outputs))
        # The compiler takes torch.autograd.grad only if no result stays attached to autograd.
        is_traced_whole = self._compiles and any(
            line.differentiates for line in self._file.lines_of(*segment.all)
        )
        decorators = f"{DECORATOR}.uploading" if uploaded else DECORATOR
        decorators += "\n@torch.compile" if self._compiles else ""
        return Extraction(
            first=segment.all[0].lineno,
            last=segment.all[-1].lineno,
            deferred=[statement.lineno for statement in segment.deferred],
            anchor=anchor,
            header=f"{decorators}\ndef {name}({', '.join(['self', *inputs] if is_a_method else inputs)}):",
            call=f"{'self.' if is_a_method else ''}{name}({', '.join(inputs)})",
            outputs=outputs,
            results=[f"{name}.detach()" for name in outputs] if is_traced_whole else outputs,
            returns_last_value=bool(segment.tail),
        )


def extract_all(draft: Draft, compiles: bool) -> tuple[list[Line], list[str]]:
    """Make a graphed function of each segment in the step. Returns their lines, and what stood in the way."""
    inventory = draft.inventory
    lines = {(line.path, line.number): line for line in inventory.lines}
    files = {path: Statements(path, draft.sources[path], inventory) for path, _ in lines}
    trains = any(line.runs_backward for line in lines.values())

    def callers(line: Line) -> list[Line]:
        chain = [line]
        while chain[-1].caller and lines[chain[-1].caller] not in chain:
            chain.append(lines[chain[-1].caller])
        return chain[1:]

    def is_in_a_loop(line: Line) -> bool:
        return any(
            isinstance(each, liveness.Loop)
            for each in liveness.path_to(line.number, files[line.path].source.tree)
        )

    graphed: list[Line] = []
    obstacles: list[str] = []
    searched: set[ast.AST] = set()
    for line in sorted(lines.values(), key=lambda line: len(callers(line))):
        file = files[line.path]
        path = liveness.path_to(line.number, file.source.tree)
        scope = liveness.scope_of(file.source.tree, path)
        if scope in searched or any(caller in graphed for caller in callers(line)):
            continue
        searched.add(scope)
        is_entered_once = any(map(file.holds_the_steps, scope.body)) and not any(
            map(is_in_a_loop, callers(line))
        )
        search = ScopeSearch(file, path, is_entered_once, trains, compiles)
        for segment, loops in search.segments():
            draft.extract(line.path, search.extraction(segment, loops, draft))
            for module in ("torch", "slowcase_kernels") if compiles else ("slowcase_kernels",):
                draft.needs_import(line.path, module)
            graphed += file.lines_of(*segment.all)
        obstacles += search.obstacles
    return graphed, list(dict.fromkeys(obstacles))
