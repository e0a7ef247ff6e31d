"""Multiply matrices in pinned host memory, overlapping the copies each way with the arithmetic."""

from collections.abc import Callable, Iterator
from itertools import pairwise, zip_longest

import torch

from slowcase_kernels.common import compiler

PANELS = 6  # more overlap better, but columns then cross the link in pieces too short to fill it
LEAST_PANEL_BYTES = 20 << 20  # a smaller one crosses the link faster than the host can queue its work
INFER_DIRECTION = 4  # cudaMemcpyDefault
Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]


def can_copy(matrix: torch.Tensor) -> bool:
    """Whether blocks of it can cross the link as they are."""
    lines = matrix if matrix.stride(1) == 1 else matrix.T
    return lines.stride(1) == 1 and lines.shape[1] <= lines.stride(0) < 2**28 and matrix.is_pinned()


def suits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Pinned, and small enough that the operands, their parts and the result fit on the GPU."""
    if not (a.numel() and b.numel() and torch.cuda.is_initialized() and can_copy(a) and can_copy(b)):
        return False
    needed = 2 * (a.nbytes + b.nbytes) + len(a) * b.shape[1] * a.itemsize
    return bool(needed < torch.cuda.get_device_properties().total_memory // 2)


def _panels(count: int, depth_bytes: int) -> list[slice]:
    panels = max(1, min(PANELS, count * depth_bytes // LEAST_PANEL_BYTES))
    size = -(-count // (128 * panels)) * 128
    return [slice(*ends) for ends in pairwise([*range(0, count, size), count])]


def schedule(m: int, n: int, depth_bytes: int) -> Iterator[tuple[str, slice, slice]]:
    """Which operand's panel comes next, and the block of the result that it completes.

    Rows of A and columns of B take turns, so the finished corner of the result grows from the start.
    """
    rows_done = columns_done = 0
    for rows, columns in zip_longest(_panels(m, depth_bytes), _panels(n, depth_bytes)):
        if rows:
            yield "A", rows, slice(0, columns_done)
            rows_done = rows.stop
        if columns:
            yield "B", slice(0, rows_done), columns
            columns_done = columns.stop


def _copy(to: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """torch would gather a block of columns on the host first."""
    if not to.stride(1) == source.stride(1) == 1:
        to, source = to.T, source.T
    ends = (number for t in (to, source) for number in (t.data_ptr(), t.stride(0) * t.itemsize))
    size = (to.shape[1] * to.itemsize, len(to))
    compiler.cupy().cuda.runtime.memcpy2DAsync(*ends, *size, INFER_DIRECTION, stream.cuda_stream)


def _on_gpu_like(matrix: torch.Tensor) -> torch.Tensor:
    strides = (matrix.shape[1], 1) if matrix.stride(1) == 1 else (1, len(matrix))
    return torch.empty_strided(matrix.shape, strides, dtype=matrix.dtype, device="cuda")


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, on_gpu: Multiply) -> None:
    """On the current device. It waits, since the host may read the result at once."""
    left, right, result = map(_on_gpu_like, (a, b, out))
    compute, upload, download = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    upload.wait_stream(compute)
    steps, arrivals = list(schedule(len(a), b.shape[1], a.shape[1] * a.itemsize)), []
    try:
        # begin: stage
        for operand, rows, columns in steps:
            _copy(*(left[rows], a[rows]) if operand == "A" else (right[:, columns], b[:, columns]), upload)
            arrivals.append(upload.record_event())
        for (_, rows, columns), arrival in zip(steps[1:], arrivals[1:], strict=True):
            compute.wait_event(arrival)
            on_gpu(left[rows], right[:, columns], result[rows, columns])
            download.wait_stream(compute)
            _copy(out[rows, columns], result[rows, columns], download)
        # end: stage
    finally:
        upload.synchronize()
        download.synchronize()
