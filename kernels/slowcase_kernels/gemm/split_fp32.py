"""fp32 products on fp16 tensor cores, after Ootomo and Yokota (2022): x = high + low, and three products.

Each row of A and column of B is scaled so that its largest value is just under 2^15. Values under 2^6 are
then "small", and those under 2^-3 "tiny": their low part loses up to 2^-25. A row's risk is its small
values plus 48 times its tiny ones. While the worst row's and the worst column's add up to at most 3K/4,
every sum has K/4 terms of at least 2^12 and at most K/64 tiny factors, so those losses stay under 2^-26
of |A||B|. Otherwise, and for infinities and NaNs, a product in fp64 runs instead. The GPU decides which.
"""

import struct

import torch

from slowcase_kernels.common.plans import Launch
from slowcase_kernels.common.tensor_maps import Matrix
from slowcase_kernels.gemm import hopper, portable
from slowcase_kernels.gemm.portable import Tile
from slowcase_kernels.gemm.tiling import Tiling

MAX_DEPTH = 1 << 24  # risks are counted in 32 bits
TILING = Tiling(rows=128, consumers=2, share="A", direct=True)
IN_DOUBLE = Tile(128, 64, depth=16, warps=4)
STRIPS = {True: (4, 512), False: (32, 64)}  # a program's rows and depth, by whether rows are contiguous


def suits(m: int, n: int, k: int) -> bool:
    """Below these sizes cuBLAS is faster end to end, or splits K and is more accurate."""
    return min(m, n, k) >= 256 and m * n >= 1 << 20 and m * n * k >= 1 << 32 and k <= MAX_DEPTH


def risk_limit(depth: int) -> int:
    return 3 * depth // 4


def _take(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    """Slicing costs the host microseconds, for which the GPU waits."""
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


class SplitOperand:
    """A, or the transpose of B, with room for its parts. The other tensors start as zeros."""

    def __init__(
        self, whole: torch.Tensor, largest: torch.Tensor, row_risks: torch.Tensor, risk: torch.Tensor
    ) -> None:
        self.whole, self.largest, self.row_risks, self.risk = whole, largest, row_risks, risk
        self.parts = whole.new_empty((len(whole), -(-whole.shape[1] // 32) * 64), dtype=torch.float16)
        self._done = 0

    def split_up_to(self, stop: int) -> None:
        from slowcase_kernels.gemm import triton_kernels

        if stop <= self._done:
            return
        new, self._done = slice(self._done, stop), stop
        x, largest, parts, risks = (
            _take(tensor, new) for tensor in (self.whole, self.largest, self.parts, self.row_risks)
        )
        (count, depth), (rows, strip) = x.shape, STRIPS[x.stride(1) == 1]
        grid = (-(-count // rows) * -(-depth // strip),)
        source = (x, largest, count, depth, *x.stride())
        with portable.on_device_of(x):
            triton_kernels.find_largest[grid](*source, rows, strip)
            triton_kernels.split[grid](*source, parts, parts.shape[1], risks, self.risk, rows, strip)


class SplitProduct:
    """Computes blocks of A B. Each row of A and column of B is split once, when a block first reaches it."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor, sms: int) -> None:
        m, n = len(a), b.shape[1]
        zeros = a.new_zeros(2 * (m + n) + 2, dtype=torch.int32).split([m, n, m, n, 2])
        self._risks, self._sms = zeros[4], sms
        self._left = SplitOperand(a, zeros[0], zeros[2], self._risks[0])
        self._right = SplitOperand(b.T, zeros[1], zeros[3], self._risks[1])

    def __call__(self, rows: slice, columns: slice, out: torch.Tensor) -> None:
        left, right = self._left, self._right
        left.split_up_to(rows.stop)
        right.split_up_to(columns.stop)
        (m, n), pitch, limit = out.shape, left.parts.shape[1], risk_limit(left.whole.shape[1])
        operands = (hopper.Operand(Matrix(pitch, count, pitch), along_k=True) for count in (m, n))
        pipeline = hopper.Pipeline((m, n, pitch), next(operands), next(operands), TILING, self._sms)
        scales = (_take(left.largest, rows).data_ptr(), _take(right.largest, columns).data_ptr())
        rest = struct.pack("6Qi12x", out.data_ptr(), *out.stride(), *scales, self._risks.data_ptr(), limit)
        parts = _take(left.parts, rows).data_ptr(), _take(right.parts, columns).data_ptr()
        kernel = hopper.kernel("single", TILING, torch.float16, (True, True), False)
        Launch(kernel, pipeline.blocks, [*pipeline.parts(0, 1), rest]).run(out.get_device(), parts)
        a, b = _take(left.whole, rows), _take(right.whole, columns).T
        portable.by_pointers(a, b, out, IN_DOUBLE, in_double=True, gate=(self._risks, limit))


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, sms: int) -> None:
    SplitProduct(a, b, sms)(slice(0, len(a)), slice(0, b.shape[1]), out)
