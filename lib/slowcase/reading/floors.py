"""Point out times that stay flat while the work grows: a fixed cost, not a slow kernel."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from slowcase.model.measurements import Case, describe

FLAT_WITHIN = 1.2  # the most that a floor's longest time may be, over its shortest
LEAST_GROWTH = 8  # of the work, along a floor
LEAST_CASES = 3
MAX_NOTES = 10


class Point(NamedTuple):
    """One contender's time in one case."""

    work: float
    time_us: float
    sizes: dict[str, Any]


def _series(cases: Sequence[Case]) -> dict[tuple[str, str], list[Point]]:
    """Group the points by their contender, and by the values of the axes that are not sizes."""
    series = defaultdict(list)
    for case in cases:
        values = case.values.items()
        sizes = {axis: value for axis, value in values if type(value) in (int, float) and axis != "device"}
        others = describe({axis: value for axis, value in values if axis not in sizes and value is not None})
        # Of several plain axes, some may not be sizes at all.
        only_size = next(iter(sizes.values())) if len(sizes) == 1 else 0
        for name, entry in case.entries.items():
            if not (entry.time_ns and sizes):
                continue
            time_ns = statistics.median(entry.time_ns)
            moved = (getattr(entry, "gbs", None) or 0) * time_ns
            work = case.flops or case.bytes or moved or only_size
            if work > 0:
                series[name, others].append(Point(work, time_ns / 1e3, sizes))
    return series


def _flat_start(points: Sequence[Point]) -> list[Point]:
    """Return the points from the least work on, for as long as their times stay flat."""
    points = sorted(points, key=lambda point: point.work)
    low = high = points[0].time_us
    flat = []
    for point in points:
        low = min(low, point.time_us)
        high = max(high, point.time_us)
        if high > FLAT_WITHIN * low:
            break
        flat.append(point)
    return flat


def floors(cases: Sequence[Case]) -> list[str]:
    """Return a note for each series of a contender's times that starts with a floor."""
    notes = []
    for (name, _), points in _series(cases).items():
        flat = _flat_start(points)
        if len(flat) < LEAST_CASES:
            continue
        growth = flat[-1].work / flat[0].work
        if growth >= LEAST_GROWTH:
            time = statistics.median(point.time_us for point in flat)
            notes.append(
                f"{name[:60]} has a floor of about {time:.3g} us from {describe(flat[0].sizes)} "
                f"to {describe(flat[-1].sizes)}, while the work grows {growth:,.0f} times: "
                "that is a fixed cost, not the kernel's speed."
            )
    return notes[:MAX_NOTES]
