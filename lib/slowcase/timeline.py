"""Show where the time goes in work that is too long, or keeps too much state, to be raced."""

import statistics
import warnings
from collections import Counter
from typing import TypedDict

from slowcase import timing
from slowcase.errors import TraceLost
from slowcase.gpu import tracer
from slowcase.gpu.device import Device
from slowcase.model.trace import short_name
from slowcase.timing import Call


class Timeline(TypedDict):
    """One call's times in microseconds, by the name of each kernel, copy or fill."""

    busy: dict[str, float]
    idle_before: dict[str, float]  # the tracer slows the host, so short gaps read long
    span: float


def wall_us(call: Call, repeats: int = 5) -> float:
    """Return the median time until the GPU has finished, after one call to warm up."""
    clock = timing.GpuClock(Device("warm"))
    walls = [clock.wall(call, reset=lambda: None).end_to_end for _ in range(1 + repeats)]
    return statistics.median(walls[1:]) / 1e3


def trace(call: Call) -> Timeline:
    """Return the time line of one call's activities on one stream, from the GPU's own record.

    If there is no record, it holds only the call's wall time.
    """
    walls: list[int] = []

    def run() -> None:
        walls.append(timing.WallClock().wall(call, reset=lambda: None).end_to_end)

    try:
        activities = sorted(tracer.record(run).activities, key=lambda activity: activity.start)
    except TraceLost:
        activities = []
    if not activities:
        warnings.warn("The trace has no kernel, so only the call's wall time is known.", stacklevel=1)
        if not walls:
            run()
        return Timeline(busy={}, idle_before={}, span=walls[0] / 1e3)
    busy: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    for before, activity in zip([None, *activities], activities, strict=False):
        name = short_name(activity.name)
        busy[name] += activity.end - activity.start
        idle[name] += max(0, activity.start - before.end) if before else 0
    return Timeline(
        busy={name: time / 1e3 for name, time in busy.items()},
        idle_before={name: time / 1e3 for name, time in idle.items()},
        span=(activities[-1].end - activities[0].start) / 1e3,
    )
