"""The casebook's way of drawing: one colour a contender, labels on the lines, the ceiling shown."""

import base64
import copy
import io
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any, Literal

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

DPI = 150
WIDTH, PHONE_WIDTH = 9, 5.2  # inches
LABELS = {"gbs": "GB/s", "tflops": "TFLOP/s", "time_us": "time (µs)", "value": "value (unit not given)"}
LABEL_POINTS, MAX_LABEL = 9, 60
HANGING = "slowcase-caption"
MARKERS = "osD^vP<>Xh"
_MORE = ["black", "teal", "navy", "magenta", "darkgreen", "maroon", "indigo", "salmon", "slategray", "peru"]
_PALETTE = sns.color_palette("tab10") + sns.color_palette(_MORE)
_slots: dict[str, int] = {}


class _Figure(Figure):
    """Shows in a notebook without pyplot, so no backend setting can make it vanish."""

    caption = ""

    def _repr_png_(self) -> bytes:
        return _png(self)


def _png(drawn: Figure, **options: Any) -> bytes:
    drawn.savefig(buffer := io.BytesIO(), format="png", **options)
    return buffer.getvalue()


def _literal(text: object, most: int = MAX_LABEL) -> str:
    return str(text)[:most].replace("$", r"\$")


def style(name: str) -> dict[str, Any]:
    """The colour and marker that a name gets at first use, and keeps."""
    slot = _slots.setdefault(name, len(_slots))
    return {"color": _PALETTE[slot % len(_PALETTE)], "marker": MARKERS[(slot + slot // 10) % len(MARKERS)]}


def reserve(library: str, fix: str, *others: str) -> None:
    """Call it first: the two then have the same colours on every page, and `others` the next clearest."""
    for name in (library, fix, *others):
        style(name)


def figure(
    panels: int = 1, height: float = 3.8, across: int = 4, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    across = min(panels, across)
    rows = -(-panels // across)
    drawn = _Figure(figsize=(WIDTH, height * rows), layout="constrained")
    with sns.axes_style("whitegrid", {"grid.color": "0.92"}):
        axes = list(drawn.subplots(rows, across, squeeze=False, **sharing).flat)
    for spare in axes[panels:]:
        spare.remove()
    sns.despine(drawn)
    return drawn, axes[:panels]


def add_caption(drawn: Figure, caption: str) -> None:
    """Our own layout makes room for it. In another's figure it hangs below, clear of any label."""
    for earlier in [text for text in drawn.texts if text.get_gid() == HANGING]:
        earlier.remove()
    look: dict[str, Any] = {"x": 0.995, "ha": "right", "fontsize": 8, "color": "0.4"}
    if caption and isinstance(drawn, _Figure) and drawn.get_supxlabel() in ("", drawn.caption):
        drawn.caption = drawn.supxlabel(_literal(caption, 2 * MAX_LABEL), **look).get_text()
    elif caption:
        drawn.text(y=-0.02, s=_literal(caption, 2 * MAX_LABEL), va="top", gid=HANGING, **look)


def _stack(drawn: Figure) -> None:
    """Put the panels under each other, each with the labels that it shared."""
    placed = {ax: place for ax in drawn.axes if (place := ax.get_subplotspec())}
    if drawn.subfigs or any(ax.get_label() == "<colorbar>" for ax in placed):
        return  # what these are cut from cannot be laid out anew
    panels: dict[int, list[Axes]] = {}
    for ax, place in placed.items():
        panels.setdefault(place.num1, []).append(ax)  # twins have one place
    rows = len({place.rowspan.start for place in placed.values()})
    if len(panels) == rows:
        return
    grid = drawn.add_gridspec(len(panels), 1)
    for row, (ax, *twins) in enumerate(panels.values()):
        for each in (ax, *twins):
            each.set_subplotspec(grid[row])
        ax.tick_params(labelleft=True, labelbottom=True)
        ax.set_xlabel(ax.get_xlabel() or max(o.get_xlabel() for o in ax.get_shared_x_axes().get_siblings(ax)))
        ax.set_ylabel(ax.get_ylabel() or max(o.get_ylabel() for o in ax.get_shared_y_axes().get_siblings(ax)))
    drawn.set_figheight(0.9 * drawn.get_figheight() * len(panels) / rows)
    drawn.set_layout_engine("constrained")


def _for_a_phone(drawn: Figure) -> Figure:
    narrow = copy.deepcopy(drawn)
    _stack(narrow)
    narrow.set_figwidth(min(drawn.get_figwidth(), PHONE_WIDTH))
    if isinstance(narrow, _Figure) and narrow.legends:
        narrow.legends.clear()
        legend(narrow, across=3)
    return narrow


def image(drawn: Figure, alt: str, caption: str) -> str:
    """An HTML element that holds the figure, and a narrow one for phones."""

    def address(shown: Figure, **options: Any) -> str:
        return "data:image/png;base64," + base64.b64encode(_png(shown, dpi=DPI, **options)).decode()

    add_caption(drawn, caption)
    hangs = any(text.get_gid() == HANGING for text in drawn.texts)
    wide = address(drawn, bbox_inches="tight" if hangs else None)
    element = f'<img src="{wide}" alt="{escape(alt)}" style="width: 100%; max-width: 900px">'
    with warnings.catch_warnings(action="ignore"):  # about labels too long to fit; "tight" makes room
        narrow = address(_for_a_phone(drawn), bbox_inches="tight")
    return (
        f'<figure><picture><source media="(max-width: 600px)" srcset="{narrow}">{element}</picture></figure>'
    )


def ceiling(ax: Axes, value: float, label: str = "", vertical: bool = False) -> None:
    (ax.axvline if vertical else ax.axhline)(value, color="0.25", linestyle="--", linewidth=1)
    where = {"xy": (value, 1), "xycoords": ("data", "axes fraction"), "ha": "center"} if vertical else {}
    placement: dict[str, Any] = {"xy": (0.01, value), "xycoords": ("axes fraction", "data")} | where
    ax.annotate(label, xytext=(0, 3), textcoords="offset points", fontsize=8, color="0.25", **placement)


def _tick(value: float, _: object) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if value >= max(size, 1e4) and value % size == 0:
            return f"{value / size:g}{unit}"
    return f"{value:,.0f}" if value >= 1 else f"{value:g}"


def log_scale(ax: Axes, axes: Literal["x", "y", "xy"], base: int = 10) -> None:
    for axis in axes:
        (ax.set_xscale if axis == "x" else ax.set_yscale)("log", base=base)
        ticks = ax.xaxis if axis == "x" else ax.yaxis
        ticks.set_major_formatter(FuncFormatter(_tick))
        ticks.set_minor_formatter(NullFormatter())


def _scale_sizes(ax: Axes, sizes: pd.Series) -> None:
    if 0 < 8 * sizes.min() <= sizes.max():
        base = 2 if (np.log2(sizes) % 1 == 0).mean() >= 0.5 else 10
        log_scale(ax, "x", base)
        if base == 2 and sizes.max() > 10_000:  # matplotlib leaves room only for short labels
            ax.xaxis.set_major_locator(LogLocator(base, numticks=5))


def _span(ax: Axes, axis: Literal["x", "y"], values: pd.Series) -> None:
    """From zero, or on a log scale where the values lie far apart."""
    if values.max() > 20 * values.min():
        log_scale(ax, axis)
    else:
        ax.set(**{f"{axis}lim": (0, None)})


def lines(ax: Axes, table: pd.DataFrame, x: str, y: str, by: str = "contender") -> None:
    """A line for each value of `by`, broken where there is no result. Text on `x` keeps its order."""
    positions = table[x] if pd.api.types.is_numeric_dtype(table[x]) else table[x].map(_literal)
    for name, rows in table.assign(**{x: positions}).groupby(by, sort=False):
        if rows[y].notna().any():
            rows = rows.sort_values(x) if pd.api.types.is_numeric_dtype(positions) else rows
            ax.plot(
                rows[x], rows[y], label=f" {_literal(name)}", markersize=4, linewidth=1.5, **style(str(name))
            )


def columns(ax: Axes, wide: pd.DataFrame) -> None:
    """A line for each column, against the index."""
    for name, column in wide.items():
        lines(ax, pd.DataFrame({"contender": name, "x": wide.index, "y": column.to_numpy()}), "x", "y")


def _heights(ax: Axes, line: Line2D) -> np.ndarray:
    """As shares of the panel's."""
    values = np.asarray(line.get_ydata(), dtype=float)
    points = [(1, value) for value in values[np.isfinite(values)]]
    return (ax.transScale + ax.transLimits).transform(points)[:, 1]


def label_lines(ax: Axes) -> None:
    """Name each line at the right edge, moved apart where they end close together. Call it last."""
    ax.autoscale_view()
    named = [line for line in ax.get_lines() if str(line.get_label()).startswith(" ")]
    paths = [_heights(ax, line) for line in named]
    gap = 1.35 * LABEL_POINTS / (ax.bbox.height / ax.figure.dpi * 72)
    # Lines that end together are ordered by where they ran, which is how a reader tells them apart.
    order = np.argsort([path[-1] + np.clip(path.mean() - path[-1], -gap, gap) / 2 for path in paths])
    above = 1 + gap
    for rank, index in enumerate(order[::-1]):
        above = max(min(paths[index][-1], above - gap), (len(named) - 1 - rank) * gap)
        text, colour = str(named[index].get_label()), named[index].get_color()
        ax.annotate(
            text, (1, above), xycoords="axes fraction", va="center", color=colour, fontsize=LABEL_POINTS
        )


def dot_columns(ax: Axes, wide: pd.DataFrame) -> None:
    """A row for each of the index, with a mark for each column."""
    names = [" ".join(map(str, key)) if isinstance(key, tuple) else key for key in wide.index]
    dots(
        ax,
        wide.set_axis(names).rename_axis("row").reset_index().melt("row", var_name="contender"),
        "row",
        "value",
    )


def dots(ax: Axes, table: pd.DataFrame, row: str, x: str, by: str = "contender") -> None:
    """A row for each value of `row`, with a mark on it for each value of `by`."""
    order = list(dict.fromkeys(table[row]))
    for name, rows in table.groupby(by, sort=False):
        if rows[x].notna().any():
            heights = [order.index(value) for value in rows[row]]
            ax.scatter(
                rows[x], heights, label=f" {_literal(name)}", s=26, alpha=0.85, zorder=3, **style(str(name))
            )
    ax.set_yticks(range(len(order)), [_literal(value) for value in order])
    ax.set_ylim(len(order) - 0.5, -0.5)


def legend(drawn: Figure, across: int = 5) -> None:
    """One legend above all panels, for marks that have no line to label."""
    pairs = (zip(*ax.get_legend_handles_labels(), strict=True) for ax in drawn.axes)
    handles = {label: handle for pair in pairs for handle, label in pair}
    drawn.legend(
        handles.values(),
        handles,
        loc="outside upper left",
        ncols=across,
        frameon=False,
        fontsize=LABEL_POINTS,
    )


def race(table: pd.DataFrame, axes: Sequence[str], y: str, peak: float | None, caption: str) -> Figure:
    """Lines where one numeric axis varies, else a row of marks for each case."""
    varying = [axis for axis in axes if table[axis].map(str).nunique() > 1]
    if len(varying) == 1 and table[varying[0]].dtype.kind in "iuf":
        drawn, (ax,) = figure()
        lines(ax, table, varying[0], y)
        ax.set(xlabel=_literal(varying[0]), ylabel=LABELS[y])
        _scale_sizes(ax, table[varying[0]])
        if peak:
            ceiling(ax, peak, "peak bandwidth")
        if y == "time_us":
            _span(ax, "y", table[y])
        else:
            ax.set_ylim(bottom=0)
        label_lines(ax)
    else:
        names = [
            ", ".join(f"{axis}={row[axis]}" for axis in varying if row[axis] is not None)
            for _, row in table.iterrows()
        ]
        rows = table.assign(_row=names if varying else table.contender)[lambda t: t.status == "ok"]
        drawn, (ax,) = figure(height=min(100, 1.6 + 0.25 * rows._row.nunique()))
        if len(rows):
            dots(ax, rows, "_row", y)
        if len(rows) and varying:
            legend(drawn)
        if peak:
            ceiling(ax, peak, "peak bandwidth", vertical=True)
        ax.set(xlabel=LABELS[y], xlim=(0, None))
    add_caption(drawn, caption)
    return drawn


def sweep(table: pd.DataFrame, unit: str, most_lines: int) -> Figure:
    """`value` against the numeric column with the most values, with a line for each mix of the others.

    If no column is numeric, or the lines would be too many, each run gets a row of marks.
    """
    counts = {axis: table[axis].map(str).nunique() for axis in table.columns.drop(["contender", "value"])}
    varying = [axis for axis, count in counts.items() if count > 1] or list(counts)
    numeric = [axis for axis in varying if table[axis].dtype.kind in "iuf"]
    x = max(numeric, key=counts.__getitem__, default=None)

    def names(axes: Sequence[str]) -> list[list[str]]:
        return [[f"{axis.strip()}={row[axis]}" for axis in axes] for row in table.to_dict("records")]

    others = names([axis for axis in varying if axis != x])
    series = [", ".join([name, *more]) for name, more in zip(table.contender, others, strict=True)]
    if x and len(set(series)) <= min(most_lines, len(table) / 2):
        drawn, (ax,) = figure()
        lines(ax, table.assign(contender=series), x, "value")
        ax.set(xlabel=_literal(x), ylabel=unit)
        _scale_sizes(ax, table[x])
        _span(ax, "y", table.value)
        label_lines(ax)
        return drawn
    rows = table.assign(_row=[", ".join(parts) for parts in names(varying)])
    drawn, (ax,) = figure(height=min(100, 1.6 + 0.2 * rows._row.nunique()))
    dots(ax, rows, "_row", "value")
    _span(ax, "x", table.value)
    ax.set(xlabel=unit)
    legend(drawn)
    return drawn
