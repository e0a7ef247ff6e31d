"""Tell whether writing one tensor could change another."""

import numpy as np
import torch

EFFORT = 10_000  # NumPy's bound on a search that is exponential at worst


def _byte_span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


class _Addresses:
    """A tensor's addresses as a NumPy array, which is never read."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{tensor.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        }


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Say whether two elements share an address, as far as torch's own `out=` checks tell."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and not stride for size, stride in axes)


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Say whether two tensors are the same elements in the same order."""
    return (a.data_ptr(), a.shape, a.stride(), a.itemsize) == (b.data_ptr(), b.shape, b.stride(), b.itemsize)


def spans_meet(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Say whether the ranges from each tensor's first byte to its last have a byte in common."""
    if not (first.numel() and second.numel()) or first.is_meta:
        return False
    first_span = _byte_span(first)
    second_span = _byte_span(second)
    return first_span.start < second_span.stop and second_span.start < first_span.stop


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Say whether two tensors may share an element.

    Views that only interleave do not, such as the two halves of each row of a matrix.
    """
    if not spans_meet(first, second):
        return False
    left, right = np.asarray(_Addresses(first)), np.asarray(_Addresses(second))
    return np.may_share_memory(left, right, EFFORT)  # type: ignore[arg-type, unused-ignore]
