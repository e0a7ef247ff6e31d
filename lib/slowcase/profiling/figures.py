"""A profile's time line and roofline."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from slowcase import plots
from slowcase.model.step import COMMUNICATION, TRANSFER, Operation, Step

OTHER = "no model"
MOST_POINTS, LEAST_SHARE = 300, 0.001


def _colour(family: str) -> Any:
    return plots.style(family)["color"] if family else "0.6"


def timeline(step: Step, idle: Mapping[str, float], caption: str) -> Figure:
    drawn, (top, bottom) = plots.figure(2, height=2.1, across=1)
    parts = {"busy": step.busy_us} | {f"idle: {r}": us for r, us in idle.items() if us >= step.wall_us / 200}
    bars = top.barh(list(parts), np.array(list(parts.values())) / 1e3, color=["0.3", *["0.7"] * len(idle)])
    top.bar_label(bars, [f" {us / step.wall_us:.0%}" for us in parts.values()], fontsize=8)
    top.set(xlabel="share of the wall time (ms)", xlim=(0, 1.08 * step.wall_us / 1e3))
    families = list(dict.fromkeys(family for *_, family in step.timeline))
    for row, family in enumerate(families):
        spans = [(start / 1e3, (end - start) / 1e3) for start, end, kind in step.timeline if kind == family]
        bottom.broken_barh(spans, (row - 0.4, 0.8), color=_colour(family), linewidth=0.3)
    bottom.set_yticks(range(len(families)), [family or OTHER for family in families])
    bottom.set_xlabel("time as traced, with a slowed host (ms)")
    for ax in (top, bottom):
        ax.invert_yaxis()
    plots.add_caption(drawn, caption)
    return drawn


def _name_the_two_longest(ax: Axes, points: list[tuple[float, float, Operation]]) -> None:
    """One name goes under the lower mark and one over the higher, so that they cannot meet."""
    places: dict[str, tuple[float, float]] = {}
    for x, y, operation in points:
        places.setdefault(operation.name, (x, y))
    xs = [x for x, *_ in points]
    lower_first = sorted(list(places)[:2], key=lambda name: places[name][1])
    for name, rise in zip(lower_first, (-14, 8), strict=False):
        ax.annotate(
            name.removeprefix("aten::")[:30],
            places[name],
            (0, rise),
            ha="right" if places[name][0] > math.sqrt(min(xs) * max(xs)) else "left",
            textcoords="offset points",
            fontsize=8,
            parse_math=False,
        )


def _scatter(ax: Axes, points: list[tuple[float, float, Operation]], busy_us: float) -> None:
    for family in dict.fromkeys(operation.family for *_, operation in points):
        own = [(x, y, 8 + 900 * o.us / busy_us) for x, y, o in points if o.family == family]
        ax.scatter(*zip(*own, strict=True), color=_colour(family), alpha=0.6, linewidths=0)
        ax.plot([], [], "o", color=_colour(family), label=family)
    if points:
        xs = [x for x, *_ in points]
        plots.log_scale(ax, "x", base=10 if max(xs) > 100 * min(xs) else 2)
        plots.log_scale(ax, "y", base=2)
        ax.margins(y=0.15)
        _name_the_two_longest(ax, points)
    else:
        ax.text(0.5, 0.5, "no such operator has a model", ha="center", transform=ax.transAxes)


def roofline(step: Step, caption: str) -> Figure:
    """Operators with no arithmetic to speak of have a panel of their own. A mark's area is its time."""
    drawn, (left, right) = plots.figure(2)
    known = [o for o in step.operations if o.us and o.bytes and o.family not in (COMMUNICATION, TRANSFER)]
    known = [operation for operation in known[:MOST_POINTS] if operation.us >= LEAST_SHARE * step.busy_us]
    products = [(o.flops / o.bytes, o.flops / o.us / 1e6, o) for o in known if o.flops]
    passes = [(o.bytes / o.calls / 1e6, o.bytes / o.us / 1e3, o) for o in known if not o.flops]
    _scatter(left, products, step.busy_us)
    _scatter(right, passes, step.busy_us)
    left.set(xlabel="arithmetic intensity (FLOP a byte)", ylabel="TFLOP/s")
    right.set(xlabel="MB a call", ylabel="GB/s")
    if (ceilings := step.ceilings) and passes:
        plots.ceiling(right, ceilings.gbs, "memory bandwidth")
    for precision in {o.precision for *_, o in products} & ceilings.tflops.keys() if ceilings else ():
        assert ceilings
        rate, sizes = ceilings.tflops[precision], [x for x, *_ in products]
        ridge = 1e3 * rate / ceilings.gbs
        xs = np.array([min(*sizes, ridge) / 2, ridge, 2 * max(*sizes, ridge)])
        left.plot(xs, np.minimum(rate, xs * ceilings.gbs / 1e3), "--", color="0.25", linewidth=1)
        left.annotate(precision, (xs[-1], rate), (0, 3), textcoords="offset points", ha="right", fontsize=8)
    if known:
        drawn.legend(loc="outside upper center", ncols=7, frameon=False, fontsize=8)
    plots.add_caption(drawn, caption)
    return drawn
