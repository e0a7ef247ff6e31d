"""What one call of `cat` needs to know, worked out from its tensors' shapes and kept for the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from slowcase_kernels.common.runtime import sticky_stretch
from slowcase_kernels.concat import layout as layouts
from slowcase_kernels.concat import paths
from slowcase_kernels.concat.launches import Launch
from slowcase_kernels.concat.layout import Layout, View


@dataclass
class Plan:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: int
    layout: Layout
    filled: list[int] | None  # the positions of the inputs that are not empty; None if that is all of them
    _launches: dict[tuple[int, int], Launch | None] = field(default_factory=dict)

    @cached_property
    def extents(self) -> list[int]:
        return [source.extent for source in self.layout.sources]

    def launch_for(self, out: int, pointers: Sequence[int]) -> Launch | None:
        key = math.gcd(self.layout.grain, *pointers), out % 128
        if key not in self._launches:
            stretch = sticky_stretch(self.device) if self.device >= 0 else None
            self._launches[key] = paths.choose(self.layout, self.dtype.itemsize, *key, stretch)
        return self._launches[key]


def _dense_order(out: torch.Tensor) -> list[int] | None:
    order = sorted(range(out.ndim), key=out.stride, reverse=True)
    return order if out.permute(order).is_contiguous() else None


def make(tensors: Sequence[torch.Tensor], dim: int, out: torch.Tensor | None) -> Plan | None:
    """For tensors of one type and device. None for an empty result, and for all that torch should refuse."""
    views: list[View] = [(tuple(tensor.shape), tensor.stride()) for tensor in tensors]
    # For old programs' sake, torch lets a tensor of shape (0,) join anything.
    shapes = [shape for shape, _ in views if shape != (0,)]
    if not shapes or not -len(shapes[0]) <= dim < len(shapes[0]):
        return None
    rank = len(shapes[0])
    dim %= rank
    before, after = shapes[0][:dim], shapes[0][dim + 1 :]
    if any(len(shape) != rank or shape[:dim] != before or shape[dim + 1 :] != after for shape in set(shapes)):
        return None
    result = (*before, sum([shape[dim] for shape in shapes]), *after)
    order = layouts.memory_order(views, rank) if out is None else _dense_order(out)
    if 0 in result or order is None or (out is not None and out.shape != result):
        return None
    filled = [index for index, (shape, _) in enumerate(views) if 0 not in shape]
    first = tensors[0]
    layout = layouts.describe([views[index] for index in filled], dim, order, first.itemsize)
    strides = layouts.dense_strides(result, order)
    return Plan(
        result,
        strides,
        first.dtype,
        first.get_device(),
        layout,
        None if len(filled) == len(views) else filled,
    )
