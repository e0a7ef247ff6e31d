"""Plan one call of `cat` from its tensors' shapes and addresses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from slowcase_kernels.common.calls import LATER, Answer, Call
from slowcase_kernels.common.dispatch import is_ampere_or_newer
from slowcase_kernels.common.maps import strides
from slowcase_kernels.common.maps.mapping import LINE, Array
from slowcase_kernels.common.plans import Form, Launch, Plan
from slowcase_kernels.common.runtime import sticky_stretch
from slowcase_kernels.concat import layout as layouts
from slowcase_kernels.concat import paths
from slowcase_kernels.concat.launches import FEW_INPUTS, Table
from slowcase_kernels.concat.layout import Layout, View

WORTH_PLANNING = 256 << 20  # bytes, from which one call may pay for its plan
WORTH_TURNING = 1 << 20  # bytes of each input, from which it pays for a launch of its own
MOST_COPIED = 2 * FEW_INPUTS  # inputs that may be copied one by one


class Join(NamedTuple):
    """All that follows from a call's shapes and strides."""

    result: Form
    dim: int
    layout: Layout
    filled: list[int]  # the positions of the inputs that are not empty

    def table(self, pointers: Sequence[int], out_offset: int, stretch: int | None) -> Table | None:
        """Return the kernel and table for inputs at these addresses, or None if neither kernel suits."""
        grain = math.gcd(self.layout.grain, *[pointers[index] for index in self.filled])
        return paths.choose(self.layout, self.result.dtype.itemsize, grain, out_offset, stretch)


def _dense_order(out: torch.Tensor) -> list[int] | None:
    """Return a dense tensor's axes, outermost first, or None if it is not dense."""
    order = sorted(range(out.ndim), key=out.stride, reverse=True)
    return order if out.permute(order).is_contiguous() else None


def join(tensors: Sequence[torch.Tensor], dim: int, out: torch.Tensor | None) -> Join | None:
    """Describe the joining of tensors of one type and device.

    Return None for an empty result, and for all that torch should refuse.
    """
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
    layout = layouts.describe([views[index] for index in filled], dim, order, tensors[0].itemsize)
    steps = layouts.dense_strides(result, order) if out is None else out.stride()
    return Join(Form(result, steps, tensors[0].dtype), dim, layout, filled)


def _one_by_one(joined: Join, tensors: Sequence[torch.Tensor], out_offset: int) -> list[Launch]:
    """Plan a copy for each input, if there are few, and one is large and transposed.

    Otherwise plan nothing.
    """
    if len(joined.filled) > MOST_COPIED:
        return []
    launches = []
    shift = 0
    is_worth_it = False
    for slot in joined.filled:
        tensor = tensors[slot]
        target = Array(len(tensors), joined.result.strides, (out_offset + shift) % LINE, shift)
        source = strides.array_of(slot, tensor, tensor.ndim)
        launches.append(strides.copy("cat", tensor.shape, tensor.itemsize, target, source))
        if launches[-1].kernel.name == "cat_turned" and tensor.nbytes >= WORTH_TURNING:
            is_worth_it = True
        shift += tensor.shape[joined.dim] * joined.result.strides[joined.dim] * tensor.itemsize
    return launches if is_worth_it else []


def plan(call: Call) -> Answer:
    """Plan one call. None leaves its kind to torch, and LATER only this call."""
    tensors, dim, out, can_wait = call
    first = tensors[0]
    if not isinstance(first, torch.Tensor):
        return None
    if can_wait and first.nbytes * len(tensors) < WORTH_PLANNING:
        return LATER
    dtypes = {getattr(tensor, "dtype", None) for tensor in (*tensors, first if out is None else out)}
    if len(dtypes) > 1 or not is_ampere_or_newer(first.get_device()):
        return None
    joined = join(tensors, dim, out)
    if not joined:
        return None
    out_offset = 0 if out is None else out.data_ptr() % LINE  # a new allocation is always aligned
    pointers = [tensor.data_ptr() for tensor in tensors]
    if table := joined.table(pointers, out_offset, sticky_stretch(first.get_device())):
        return Plan(first.device, joined.result, table.launches(joined.filled, len(tensors)), table.scratch)
    launches = _one_by_one(joined, tensors, out_offset)
    return Plan(first.device, joined.result, launches) if launches else None
