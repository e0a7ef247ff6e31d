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
from slowcase.model.trace import Frame, Operator, Trace
from slowcase.tracing.host import FETCHING
from slowcase.tracing.nesting import Nesting
from slowcase.tracing.places import COMPILERS, COMPILING_FUNCTIONS, Place, Places

MARK = "slowcase place "
MAX_MARKS_A_LINE = 5000  # a loop of plain Python could leave millions
OURS = str(Path(__file__).parents[1])
STANDARD = sysconfig.get_path("stdlib")
PLUMBING = re.compile(
    r"-packages/(torch|triton|numpy|cupy|IPython|ipykernel|typing_ext)|^<frozen|torchinductor_|<eval_with"
)
NOTEBOOK = re.compile(r"ipykernel_\d+|<ipython-input")

# The user's line, a library's line under it, the torch module, and whether a compiler is running.
Position = tuple[str, str, str, bool]


@cache
def _owner(code: CodeType) -> str:
    """Return whose code it is: "user", "library" or "compiler", or "" if no place in it is of interest."""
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
    """Return the name by which a line of this code is shown."""
    if NOTEBOOK.search(code.co_filename):
        return f"{code.co_qualname}, line {number} of its cell"
    return f"{Path(code.co_filename).name}:{number}"


class Follower:
    """A trace function for Python, which marks each change of place. `places` gives each place's number."""

    def __init__(self) -> None:
        self.places: dict[Place, int] = {}
        self._names: dict[int, str] = {}  # of modules, by id
        self._stack: list[Position] = [("", "", "", False)]
        self._visits = Counter[str]()
        self._last: object = None
        # Without the wrapper, torch.compile would compile these two methods as well.
        wrap: Any = torch.compiler.disable if torch_internals.has_compiler() else lambda function: function
        self._on_call = wrap(self._called)
        self._on_event = wrap(self._moved)

    def _module(self, module: torch.nn.Module) -> str:
        """Return a module's path within the outermost module that has run, with its class."""
        if id(module) not in self._names:
            self._names = {id(inner): name for name, inner in module.named_modules()} | self._names
        name = self._names[id(module)]
        kind = type(module).__name__
        return f"{name} ({kind})" if name else kind

    def _mark(self) -> None:
        """Leave a mark with the number of the present place, unless the last mark has it."""
        now = self._stack[-1]
        if now != self._last:
            self._last = now
            user, library, module, is_compiling = now
            place = Place(" > ".join(filter(None, (user, library))), module, is_compiling)
            number = self.places.setdefault(place, len(self.places))
            torch_internals.mark(f"{MARK}{number}")

    def _called(self, frame: FrameType, event: str, value: Any) -> Any:
        """Enter a frame, and return its trace function, or None if it is not to be followed."""
        code = frame.f_code
        user, library, module, is_compiling = self._stack[-1]
        receiver = None
        if code.co_name == "forward" and code.co_argcount:
            receiver = frame.f_locals.get(code.co_varnames[0])
        if is_compiling or not (isinstance(receiver, torch.nn.Module) or _owner(code)):
            return None
        module = self._module(receiver) if isinstance(receiver, torch.nn.Module) else module
        self._stack.append((user, library, module, _owner(code) == "compiler"))
        frame.f_trace_lines = _owner(code) in ("user", "library")
        self._moved(frame, "line" if frame.f_trace_lines else "call", None)
        return self._on_event

    def _moved(self, frame: FrameType, event: str, value: Any) -> Any:
        """Follow a frame to its next line, or out of it."""
        if event == "return" and len(self._stack) > 1:
            self._stack.pop()
        elif event == "line":
            user, _, module, is_compiling = self._stack[-1]
            line = _line(frame.f_code, frame.f_lineno)
            if _owner(frame.f_code) == "user":
                self._stack[-1] = (line, "", module, is_compiling)
            else:
                self._stack[-1] = (user, line, module, is_compiling)
        user, library, module, _ = self._stack[-1]
        key = user + library + module
        self._visits[key] += 1
        if self._visits[key] <= MAX_MARKS_A_LINE:
            self._mark()
        return self._on_event

    @contextmanager
    def following(self, running: FrameType | None = None) -> Iterator[None]:
        """Follow the code in the block. `running` is the innermost frame of a program already begun."""
        before = sys.gettrace()
        frames = []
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


def _landmarks(trace: Trace) -> dict[tuple[str, int], Operator | Frame]:
    """Return the outermost operators and the DataLoaders' fetches, by name and number."""
    nesting = Nesting(trace.operators)
    # A fetch's length differs most from one call to the next.
    spans: list[Operator | Frame] = [span for span in trace.ranges if span.name.startswith(FETCHING)]
    for index, operator in enumerate(trace.operators):
        if not operator.name.startswith("slowcase ") and nesting.outermost(index) == index:
            spans.append(operator)
    seen = Counter[str]()
    landmarks = {}
    for span in spans:
        seen[span.name] += 1
        landmarks[span.name, seen[span.name]] = span
    return landmarks


def _anchors(timed: Trace, followed: Trace) -> list[tuple[int, int]]:
    """Return the moments that both calls have, in order, each as its time in `followed` and in `timed`."""
    in_timed = _landmarks(timed)
    edges = []
    for key, span in _landmarks(followed).items():
        if key in in_timed:
            edges += [(span.start, in_timed[key].start), (span.end, in_timed[key].end)]
    anchors = [(followed.operators[0].start, timed.operators[0].start)] if followed.operators else []
    for followed_time, timed_time in sorted(edges):
        if timed_time >= anchors[-1][1]:
            anchors.append((followed_time, timed_time))
    followed_end = max(operator.end for operator in followed.operators)
    timed_end = max(operator.end for operator in timed.operators)
    return [*anchors, (followed_end, timed_end)]


def places_in(timed: Trace, followed: Trace, follower: Follower) -> Places:
    """Return the places that were marked in the `followed` call, moved to the times of the `timed` one.

    Following slows the host, so it has a call of its own.
    """
    anchors = _anchors(timed, followed)
    starts = [followed_time for followed_time, _ in anchors]
    by_number = list(follower.places)
    places = Places()
    for mark in (operator for operator in followed.operators if operator.name.startswith(MARK)):
        index = min(bisect_right(starts, mark.start), len(anchors) - 1)
        (since, new_since), (until, new_until) = anchors[index - 1 : index + 1]
        time = new_since + (mark.start - since) * (new_until - new_since) // max(1, until - since)
        places.add(time, by_number[int(mark.name.removeprefix(MARK))])
    return places
