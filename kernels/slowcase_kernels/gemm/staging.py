"""Multiply matrices in pinned host memory, overlapping the copies each way with the arithmetic."""

from collections.abc import Callable, Iterator
from itertools import zip_longest

import torch

from slowcase_kernels.common import compiler

TAPER = 3  # a panel takes a third of what is left, so that little remains to do after the last
LEAST_PANEL_BYTES = 8 << 20  # a smaller one crosses the link faster than the host can queue its work
LEAST_ROWS = 256
LEAST_COLUMNS = 1024  # fewer columns cross the link in pieces too short to fill it
MAX_PITCH = 2**28  # elements
Block = Callable[[slice, slice, torch.Tensor], object]  # writes those rows and columns of a matmul's result


def can_copy(matrix: torch.Tensor) -> bool:
    """Say whether blocks of a matrix can cross the link as they are."""
    lines = matrix if matrix.stride(1) == 1 else matrix.T
    return lines.stride(1) == 1 and lines.shape[1] <= lines.stride(0) < MAX_PITCH and matrix.is_pinned()


def suits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Say whether both are pinned, and the operands, their parts and the result fit on the GPU."""
    if not (a.numel() and b.numel() and torch.cuda.is_initialized() and can_copy(a) and can_copy(b)):
        return False
    needed = 2 * (a.nbytes + b.nbytes) + len(a) * b.shape[1] * a.itemsize
    return bool(needed < torch.cuda.get_device_properties().total_memory // 2)


def _panels(count: int, depth_bytes: int, least: int) -> Iterator[slice]:
    """Cut `count` rows or columns into panels that get smaller, down to `least` of them."""
    least = max(least, LEAST_PANEL_BYTES // depth_bytes)
    start = 0
    while left := count - start:
        size = -(-max(least, left // TAPER) // LEAST_ROWS) * LEAST_ROWS
        stop = count if left - size < least else start + size
        yield slice(start, stop)
        start = stop


def schedule(m: int, n: int, depth_bytes: int) -> Iterator[tuple[str, slice, slice]]:
    """Yield which operand's panel comes next, and the block of the result that it completes.

    Columns of B and rows of A take turns, so the finished corner of the result grows from the start.
    """
    rows_done = columns_done = 0
    panels = _panels(n, depth_bytes, LEAST_COLUMNS), _panels(m, depth_bytes, LEAST_ROWS)
    for columns, rows in zip_longest(*panels):
        if columns:
            yield "B", slice(0, rows_done), columns
            columns_done = columns.stop
        if rows:
            yield "A", rows, slice(0, columns_done)
            rows_done = rows.stop


def _copy(to: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """Queue a strided copy across the link. torch would gather a block of columns on the host first."""
    if not to.stride(1) == source.stride(1) == 1:
        to, source = to.T, source.T
    target = (to.data_ptr(), to.stride(0) * to.itemsize)
    origin = (source.data_ptr(), source.stride(0) * source.itemsize)
    size = (to.shape[1] * to.itemsize, len(to))
    runtime = compiler.cupy().cuda.runtime
    runtime.memcpy2DAsync(*target, *origin, *size, runtime.memcpyDefault, stream.cuda_stream)


def _on_gpu_like(matrix: torch.Tensor) -> torch.Tensor:
    """Allocate a dense matrix on the GPU that is contiguous along the same axis."""
    strides = (matrix.shape[1], 1) if matrix.stride(1) == 1 else (1, len(matrix))
    return torch.empty_strided(matrix.shape, strides, dtype=matrix.dtype, device="cuda")


def multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    in_blocks: Callable[[torch.Tensor, torch.Tensor], Block],
) -> None:
    """Multiply into `out` on the current device, and wait, since the host may read the result at once."""
    left, right, result = map(_on_gpu_like, (a, b, out))
    compute = torch.cuda.current_stream()
    upload = torch.cuda.Stream()
    download = torch.cuda.Stream()
    upload.wait_stream(compute)
    block = in_blocks(left, right)
    steps = list(schedule(len(a), b.shape[1], a.shape[1] * a.itemsize))
    arrivals = []
    try:
        # begin: stage
        for operand, rows, columns in steps:
            if operand == "A":
                _copy(left[rows], a[rows], upload)
            else:
                _copy(right[:, columns], b[:, columns], upload)
            arrivals.append(upload.record_event())
        for (_, rows, columns), arrival in zip(steps[1:], arrivals[1:], strict=True):
            compute.wait_event(arrival)
            block(rows, columns, result[rows, columns])
            download.wait_stream(compute)
            _copy(out[rows, columns], result[rows, columns], download)
        # end: stage
    finally:
        upload.synchronize()
        download.synchronize()
