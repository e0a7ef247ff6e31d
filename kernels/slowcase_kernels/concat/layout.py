"""Describe a concatenation in bytes: the output is rows, and each input fills some columns of every row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Axis = tuple[int, int]  # size, and stride in bytes
View = tuple[Sequence[int], Sequence[int]]  # a tensor's shape and strides


class Source(NamedTuple):
    """How to walk one input in the output's order."""

    width: int  # bytes that it gives to each row
    run: int  # bytes that are contiguous
    axes: tuple[Axis, ...]  # outside the run, innermost first

    @property
    def pitch(self) -> int | None:
        """The step from row to row, if that is all there is to know."""
        if self.run != self.width or len(self.axes) > 1:
            return None
        return self.axes[0][1] if self.axes else self.width

    @property
    def extent(self) -> int:
        """The bytes from the input's address to its end."""
        return self.run + sum((size - 1) * stride for size, stride in self.axes)


class Layout(NamedTuple):
    """A whole concatenation, in bytes."""

    rows: int
    row_bytes: int
    sources: tuple[Source, ...]
    grain: int  # the largest power of two, up to 16, that divides every run and stride


def _is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Say whether a tensor suggests that memory format, by torch's rule, ambiguous cases included."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[axis] == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def memory_order(views: Sequence[View], rank: int) -> list[int]:
    """Return the axes of torch.cat's result, outermost first."""
    if all(_is_channels_last(*view) for view in views):
        return [0, *range(2, rank), 1]
    return list(range(rank))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a dense tensor whose axes lie in `order`, outermost first."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def _merged(view: View, order: Sequence[int], itemsize: int) -> list[Axis]:
    """Return the fewest axes that walk the same addresses, innermost first."""
    shape, strides = view
    axes: list[Axis] = []
    for axis in reversed(order):
        size = shape[axis]
        stride = strides[axis] * itemsize
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size > 1:
            axes.append((size, stride))
    return axes


def describe(views: Sequence[View], dim: int, order: Sequence[int], itemsize: int) -> Layout:
    """Return the layout of inputs that are not empty, in a dense output whose axes lie in `order`."""
    outer, inner = order[: order.index(dim)], order[order.index(dim) :]
    known: dict[View, Source] = {}
    for view in views:
        if view not in known:
            axes = _merged(view, inner, itemsize)
            width = itemsize * math.prod([size for size, _ in axes])
            run = itemsize
            if axes and axes[0][1] == itemsize:  # the innermost axis is contiguous
                run *= axes.pop(0)[0]
            known[view] = Source(width, run, (*axes, *_merged(view, outer, itemsize)))
    sources = tuple([known[view] for view in views])
    runs = [source.run for source in known.values()]
    strides = [stride for source in known.values() for _, stride in source.axes]
    grain = math.gcd(16, *runs, *strides)
    rows = math.prod([views[0][0][axis] for axis in outer])
    return Layout(rows, sum([source.width for source in sources]), sources, grain)
