"""Recognize indices that differ, and yet pick equal values."""

from collections.abc import Sequence

import torch

LEAST_INDEX_BYTES = 4  # narrower integers are not taken for indices


def _picks_extremes(picked: torch.Tensor, source: torch.Tensor, axis: int) -> bool:
    """Say whether the picked values are the least or the greatest, as in a sort, top-k or argmax."""
    count = picked.shape[axis]
    ordered = picked.sort(axis).values
    whole = source.sort(axis).values
    return any(
        torch.equal(ordered, whole.narrow(axis, start, count)) for start in (0, whole.shape[axis] - count)
    )


def _tie_along(got: torch.Tensor, want: torch.Tensor, source: torch.Tensor, axis: int) -> bool:
    """Say whether both sets of indices pick the same extreme values along this axis of the source."""
    if want.ndim < source.ndim:
        got, want = got.unsqueeze(axis), want.unsqueeze(axis)
    length = source.shape[axis]
    wanted_rest = want.shape[:axis] + want.shape[axis + 1 :]
    source_rest = source.shape[:axis] + source.shape[axis + 1 :]
    if wanted_rest != source_rest or want.shape[axis] > length:
        return False
    if any(indices.min() < 0 or indices.max() >= length for indices in (got, want)):
        return False
    picked = source.gather(axis, want)
    has_repeats = (got.sort(axis).values.diff(dim=axis) == 0).any()
    return (
        not has_repeats
        and torch.equal(source.gather(axis, got), picked)
        and _picks_extremes(picked, source, axis)
    )


def pick_equal_values(got: torch.Tensor, want: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    """Say whether `got` and `want`, taken as indices into one of the inputs, differ only among ties."""
    if want.itemsize < LEAST_INDEX_BYTES:
        return False
    for source in (tensor for tensor in inputs if not tensor.is_complex() and tensor.numel()):
        source = source.reshape(-1) if want.ndim == 0 else source
        ours, theirs = (indices.to(source.device, torch.long) for indices in (got, want))
        axes = range(source.ndim) if source.ndim - want.ndim in (0, 1) else ()
        if any(_tie_along(ours, theirs, source, axis) for axis in axes):
            return True
    return False
