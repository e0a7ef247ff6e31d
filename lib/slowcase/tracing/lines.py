"""Follow the program line by line, and leave a mark in the profiler's record at each change of place."""

import re
import sys
import sysconfig
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from slowcase.casebook.fingerprints import GENERATED
from slowcase.gpu import torch_internals
from slowcase.model.trace import Operator, Trace
from slowcase.tracing.nesting import Nesting
from slowcase.tracing.places import COMPILERS, COMPILING_FUNCTIONS, Place, Places

MARK = "slowcase place "
MAX_MARKS_A_LINE = 5000  # a loop of plain Python could leave millions
OURS, STANDARD = str(Path(__file__).parents[1]), sysconfig.get_path("stdlib")
PLUMBING = re.compile(
    r"-packages/(torch|triton|numpy|cupy|IPython|ipykernel|typing_ext)|^<frozen|torchinductor_|<eval_with"
)
NOTEBOOK = re.compile(r"ipykernel_\d+|<ipython-input")


@cache
def _owner(code: CodeType) -> str:
    """Whose code it is. Nobody's, if no place in it is of interest."""
    path = code.co_filename
    if COMPILERS.search(path):
        return "compiler" if code.co_name in COMPILING_FUNCTIONS else ""
    if PLUMBING.search(path) or GENERATED.search(path) or path.startswith(OURS):
        return ""
    if "-packages/" in path:
        return "library"
    return "" if path.startswith(STANDARD) else "user"


@cache
def _line(code: CodeType, number: int) -> str:
    if NOTEBOOK.search(code.co_filename):
        return f"{code.co_qualname}, line {number} of its cell"
    return f"{Path(code.co_filename).name}:{number}"


class Follower:
    def __init__(self) -> None:
        self.places: dict[Place, int] = {}
        self._names: dict[int, str] = {}  # of modules, by id
        self._stack: list[tuple[str, str, str, bool]] = [
            ("", "", "", False)
        ]  # user, library, module, compiling
        self._visits = Counter[str]()
        self._last: object = None
        # Or torch.compile would compile these too.
        wrap: Any = torch.compiler.disable if torch_internals.has_compiler() else lambda function: function
        self._on_call, self._on_event = wrap(self._called), wrap(self._moved)

    def _module(self, module: torch.nn.Module) -> str:
        if id(module) not in self._names:
            self._names = {id(inner): name for name, inner in module.named_modules()} | self._names
        name, kind = self._names[id(module)], type(module).__name__
        return f"{name} ({kind})" if name else kind

    def _mark(self) -> None:
        if (now := self._stack[-1]) != self._last:
            self._last = user, library, module, is_compiling = now
            place = Place(" > ".join(filter(None, (user, library))), module, is_compiling)
            torch_internals.mark(f"{MARK}{self.places.setdefault(place, len(self.places))}")

    def _called(self, frame: FrameType, event: str, value: Any) -> Any:
        code, (user, library, module, is_compiling) = frame.f_code, self._stack[-1]
        first = (
            frame.f_locals.get(code.co_varnames[0])
            if code.co_name == "forward" and code.co_argcount
            else None
        )
        if is_compiling or not (isinstance(first, torch.nn.Module) or _owner(code)):
            return None
        module = self._module(first) if isinstance(first, torch.nn.Module) else module
        self._stack.append((user, library, module, _owner(code) == "compiler"))
        frame.f_trace_lines = _owner(code) in ("user", "library")
        self._moved(frame, "line" if frame.f_trace_lines else "call", None)
        return self._on_event

    def _moved(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "return" and len(self._stack) > 1:
            self._stack.pop()
        elif event == "line":
            user, _, *rest = self._stack[-1]
            line = _line(frame.f_code, frame.f_lineno)
            self._stack[-1] = (line, "", *rest) if _owner(frame.f_code) == "user" else (user, line, *rest)  # type: ignore[assignment]
        now = self._stack[-1]
        self._visits[key := now[0] + now[1] + now[2]] += 1
        if self._visits[key] <= MAX_MARKS_A_LINE:
            self._mark()
        return self._on_event

    @contextmanager
    def following(self, running: FrameType | None = None) -> Iterator[None]:
        """`running` is the innermost frame of a program that has begun already."""
        frames, before = [], sys.gettrace()
        while running:
            frames.append(running)
            running = running.f_back
        for frame in reversed(frames):
            frame.f_trace = self._called(frame, "call", None)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            for frame in frames:
                frame.f_trace = None


def _landmarks(operators: list[Operator]) -> dict[tuple[str, int], Operator]:
    """torch's outermost operators, each known by its name and how many of that name came before."""
    nesting, seen, found = Nesting(operators), Counter[str](), {}
    for index, operator in enumerate(operators):
        if not operator.name.startswith("slowcase ") and nesting.outermost(index) == index:
            seen[operator.name] += 1
            found[operator.name, seen[operator.name]] = operator
    return found


def places_in(timed: Trace, followed: Trace, follower: Follower) -> Places:
    """Following slows the host, so it has a call of its own. Its marks move to the times of the other."""
    theirs, ours = _landmarks(timed.operators), _landmarks(followed.operators)
    pairs = [(ours[key], theirs[key]) for key in ours if key in theirs]
    anchors = [(followed.operators[0].start, timed.operators[0].start)] if followed.operators else []
    for before, after in sorted(edge for a, b in pairs for edge in ((a.start, b.start), (a.end, b.end))):
        if after >= anchors[-1][1]:
            anchors.append((before, after))
    anchors.append(tuple(max(operator.end for operator in trace.operators) for trace in (followed, timed)))  # type: ignore[arg-type]
    known, starts, found = list(follower.places), [before for before, _ in anchors], Places()
    for mark in (operator for operator in followed.operators if operator.name.startswith(MARK)):
        index = min(bisect_right(starts, mark.start), len(anchors) - 1)
        (since, new_since), (until, new_until) = anchors[index - 1 : index + 1]
        time = new_since + (mark.start - since) * (new_until - new_since) // max(1, until - since)
        found.add(time, known[int(mark.name.removeprefix(MARK))])
    return found
