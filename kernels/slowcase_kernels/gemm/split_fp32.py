"""fp32 matmuls on fp16 tensor cores, after Ootomo and Yokota (2022): x = high + low, and three matmuls.

Each row of A and column of B is scaled so that its largest value is just under 2^15. Values under 2^6 are
then "small", and those under 2^-3 "tiny": their low part loses up to 2^-25. A row's risk is its small
values plus 48 times its tiny ones. While the worst row's and the worst column's add up to at most 3K/4,
every sum has K/4 terms of at least 2^12 and at most K/64 tiny factors, so those losses stay under 2^-26
of |A||B|. Otherwise, and for infinities and NaNs, a matmul in fp64 runs instead. The GPU decides which.
"""

import struct

import torch

from slowcase_kernels.common.calls import Call, Operation
from slowcase_kernels.common.plans import Addresses, Form, Launch, Plan
from slowcase_kernels.common.tensor_maps import Matrix
from slowcase_kernels.gemm import hopper, plans, portable, staging, triton_launches
from slowcase_kernels.gemm.portable import Tile
from slowcase_kernels.gemm.tiling import SHARED_BYTES, Tiling
from slowcase_kernels.gemm.triton_launches import Pointer

A, B, OUT, A_PARTS, B_PARTS, COUNTERS = range(6)  # the slots
CLEARED = 1024  # counters, by one program
# Below these sizes cuBLAS is faster end to end, or splits K and is more accurate.
LEAST_SIDE = 256
LEAST_RESULTS = 1 << 20
LEAST_MULTIPLICATIONS = 1 << 32
MAX_DEPTH = 1 << 24  # risks are counted in 32 bits
TILING = Tiling(rows=128, consumers=2, share="A", direct=True)
IN_DOUBLE = Tile(128, 64, depth=16, warps=4)
# A splitting program's rows and depth, where rows are contiguous and where they are not.
CONTIGUOUS_STRIP = (4, 512)
STRIDED_STRIP = (32, 64)


def suits(m: int, n: int, k: int) -> bool:
    """Say whether a matmul of these sizes is better split than left to cuBLAS."""
    is_large = min(m, n, k) >= LEAST_SIDE and m * n >= LEAST_RESULTS and m * n * k >= LEAST_MULTIPLICATIONS
    return is_large and k <= MAX_DEPTH


def risk_limit(depth: int) -> int:
    """Return the most that the two operands' risks may add up to, for a matmul with this K."""
    return 3 * depth // 4


def _counter(index: int) -> Pointer:
    return Pointer(COUNTERS, "i32", 4 * index)


class SplitOperand:
    """A, or the transpose of B. The counters hold both operands' risks, then each one's two for each row."""

    def __init__(self, whole: torch.Tensor, slot: int, first_counter: int) -> None:
        self._slot = slot
        self._offset = whole.data_ptr() % 16
        self._done = 0  # rows that have been split
        count, self.depth = whole.shape
        self.strides = whole.stride()
        self.pitch = -(-self.depth // 32) * 64  # of the parts, in elements
        padded = -(-count // 4) * 4  # so that each array starts at a multiple of 16 bytes
        self._largest = first_counter
        self._risks = first_counter + padded
        self.next_counter = first_counter + 2 * padded

    def whole(self, row: int) -> Pointer:
        """Point at a row of the operand as it was given."""
        return Pointer(self._slot, "fp32", 4 * row * self.strides[0], self._offset)

    def parts(self, row: int) -> Pointer:
        """Point at a row's fp16 parts."""
        return Pointer(self._slot + A_PARTS, "fp16", 2 * row * self.pitch)

    def largest(self, row: int) -> Pointer:
        """Point at the counter that holds a row's largest magnitude."""
        return _counter(self._largest + row)

    def split_up_to(self, stop: int) -> list[Launch]:
        """Return the launches that split those rows before `stop` that are not split yet."""
        if stop <= self._done:
            return []
        start = self._done
        self._done = stop
        x_row, x_k = self.strides
        rows, strip = CONTIGUOUS_STRIP if x_k == 1 else STRIDED_STRIP
        blocks = -(-(stop - start) // rows) * -(-self.depth // strip)
        source: dict[str, Pointer | int] = {"x": self.whole(start), "largest": self.largest(start)}
        source |= {"count": stop - start, "depth": self.depth, "x_row": x_row, "x_k": x_k}
        results: dict[str, Pointer | int] = {"parts": self.parts(start), "pitch": self.pitch}
        results |= {"row_risks": _counter(self._risks + start), "risk": _counter(self._slot)}
        return [
            triton_launches.launch("find_largest", blocks, source, ROWS=rows, DEPTH=strip),
            triton_launches.launch("split", blocks, source | results, ROWS=rows, DEPTH=strip),
        ]


class SplitMatmul:
    """The planner of blocks of A B. Each row of A and column of B is split when a block first reaches it."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor, sms: int) -> None:
        self._left = left = SplitOperand(a, A, first_counter=4)
        self._right = right = SplitOperand(b.T, B, left.next_counter)
        self._sms = sms
        self._limit = risk_limit(len(b))
        blocks = -(-right.next_counter // CLEARED)
        self.scratch = [2 * len(a) * left.pitch, 2 * b.shape[1] * right.pitch, 4 * CLEARED * blocks]
        self.first = triton_launches.launch("clear", blocks, {"counters": _counter(0)}, COUNT=CLEARED)

    def block(self, rows: slice, columns: slice, out: torch.Tensor) -> list[Launch]:
        """Return the launches that write these rows and columns of the result into `out`."""
        launches = self._left.split_up_to(rows.stop) + self._right.split_up_to(columns.stop)
        corner = rows.start, columns.start
        return [*launches, self._from_parts(*corner, out), self._in_double(*corner, out)]

    def _from_parts(self, row: int, column: int, out: torch.Tensor) -> Launch:
        """Plan single.cu on the parts, for the block whose corner is at this row and column."""
        left, right = self._left, self._right
        m, n = out.shape
        pitch = left.pitch
        a_parts = hopper.Operand(Matrix(pitch, m, pitch), along_k=True)
        b_parts = hopper.Operand(Matrix(pitch, n, pitch), along_k=True)
        pipeline = hopper.Pipeline((m, n, pitch), a_parts, b_parts, TILING, self._sms)
        parts = pipeline.parts(A_PARTS, B_PARTS, left.parts(row).shift, right.parts(column).shift)
        parts += [Addresses([OUT]), struct.pack("2Q", *out.stride())]
        counters = left.largest(row), right.largest(column), _counter(0)
        parts += [Addresses([COUNTERS], counter.shift) for counter in counters]
        kernel = hopper.kernel("single", TILING, torch.float16, (True, True), False)
        return Launch(kernel, pipeline.blocks, [*parts, struct.pack("i12x", self._limit)])

    def _in_double(self, row: int, column: int, out: torch.Tensor) -> Launch:
        """Plan the same block with sums in fp64. That kernel ends at once unless the risks pass the limit."""
        left, right = self._left, self._right
        m, n = out.shape
        strides = (*left.strides, *right.strides[::-1], *out.stride())
        sizes, constants = portable.pointer_arguments((m, n, left.depth), strides, IN_DOUBLE, in_double=True)
        arguments: dict[str, Pointer | int] = {"a": left.whole(row), "b": right.whole(column)}
        arguments["c"] = Pointer(OUT, "fp32", offset=out.data_ptr() % 16)
        arguments |= sizes | {"risks": _counter(0), "risk_limit": self._limit}
        stages = IN_DOUBLE.stages(SHARED_BYTES, itemsize=4)
        return triton_launches.launch(
            "by_pointers", IN_DOUBLE.covering(m, n), arguments, **constants, num_stages=stages
        )


def _plan(call: Call) -> Plan:
    a, b = call.operands
    out = call.out
    sms = plans.hopper_sms(a.get_device())
    assert out is not None and sms
    matmul = SplitMatmul(a, b, sms)
    launches = [matmul.first, *matmul.block(slice(0, len(a)), slice(0, b.shape[1]), out)]
    return Plan(a.device, Form.of(out), launches, matmul.scratch)


MATMUL = Operation(_plan)


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply on Hopper, into an `out` that overlaps nothing."""
    if MATMUL.run((a, b), 0, out, True) is None:  # as under a dispatch mode, where no plan is kept
        _plan(Call((a, b), 0, out)).run((a, b), out)


def in_blocks(a: torch.Tensor, b: torch.Tensor, sms: int) -> staging.Block:
    """Return a function that computes any block of the result, splitting each row and column only once."""
    matmul = SplitMatmul(a, b, sms)
    device = a.get_device()
    scratch = [a.new_empty(size, dtype=torch.uint8) for size in matmul.scratch]
    matmul.first.run(device, [0] * COUNTERS + [scratch[-1].data_ptr()])

    def block(rows: slice, columns: slice, out: torch.Tensor) -> None:
        addresses = [tensor.data_ptr() for tensor in (a, b, out, *scratch)]
        for launch in matmul.block(rows, columns, out):
            launch.run(device, addresses)

    return block
