"""Where in the program the host was at each moment."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from slowcase.casebook.fingerprints import GENERATED
from slowcase.model.trace import Frame, Trace

COMPILERS = re.compile(r"torch/_dynamo/convert_frame|triton/compiler/compiler|cupy/cuda/compiler")
COMPILING_FUNCTIONS = ("compile", "_compile", "_compile_module_with_cache")  # in those files
# The profiler cuts a path at the folder that it was imported from.
PLUMBING = re.compile(
    r"(.*/)?(torch|triton|typing|threading|contextlib|runpy|functools|collections|importlib)\b|<"
)


class Place(NamedTuple):
    where: str = ""  # a file and a line
    module: str = ""
    is_compiling: bool = False


@dataclass
class Places:
    """Each place holds from its time until the next."""

    times: list[int] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)

    def add(self, time: int, place: Place) -> None:
        if not self.places or place != self.places[-1]:
            self.times.append(max([time, *self.times[-1:]]))
            self.places.append(place)

    def at(self, time: int) -> Place:
        before = bisect_right(self.times, time)
        return self.places[before - 1] if before else Place()

    def during(self, start: int, end: int) -> Counter[Place]:
        """The time spent in each."""
        first, last = bisect_right(self.times, start), bisect_right(self.times, end)
        edges, found = [start, *self.times[first:last], end], Counter[Place]()
        for place, since, until in zip(
            [self.at(start), *self.places[first:last]], edges, edges[1:], strict=False
        ):
            found[place] += until - since
        return found


@cache
def _inside(outer: Place, frame: str) -> Place:
    if frame.startswith("nn.Module: "):
        return outer._replace(module=frame.removeprefix("nn.Module: "))
    if outer.is_compiling or COMPILERS.search(frame):
        return outer._replace(is_compiling=True)
    found = re.fullmatch(r"(?:.*[/\\])?(.+)\((\d+)\): (.+)", frame)
    if not found or PLUMBING.match(frame) or GENERATED.search(frame):
        return outer
    return outer._replace(where=f"{found[1]}:{found[2]} ({found[3]})")


def _from_frames(frames: Sequence[Frame]) -> Places:
    found, stack = Places(), list[tuple[int, Place]]()

    def leave(until: float) -> None:
        while stack and stack[-1][0] <= until:
            end, _ = stack.pop()
            found.add(end, stack[-1][1] if stack else Place())

    for frame in frames:
        leave(frame.start)
        stack.append((frame.end, _inside(stack[-1][1] if stack else Place(), frame.name)))
        found.add(frame.start, stack[-1][1])
    leave(float("inf"))
    return found


def of_trace(trace: Trace) -> Places:
    """From the frames of the thread that has the most. A frame's line is that of its `def`."""
    threads = Counter(frame.thread for frame in trace.frames).most_common(1)
    return _from_frames([frame for frame in trace.frames if frame.thread == threads[0][0]])
