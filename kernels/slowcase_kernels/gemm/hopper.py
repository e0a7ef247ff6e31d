"""Specialize the Hopper kernels, and lay out their launches."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.plans import Addresses, Launch, Part, TensorMap
from slowcase_kernels.common.runtime import Kernel
from slowcase_kernels.common.tensor_maps import MAP_BYTES, Matrix, as_rows
from slowcase_kernels.gemm.tiling import DEPTH, Tiling

TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
BAND_ROWS = 2048  # of the result, whose tiles are taken together so that running ones share cache lines
WARPGROUP = 128  # threads
REDUCER_THREADS = 256


class Operand(NamedTuple):
    """A, or the transpose of B, as bulk copies read it."""

    matrix: Matrix
    along_k: bool

    @classmethod
    def of(cls, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Operand | None":
        """Describe a matrix whose last axis is K. Return None if bulk copies cannot read it."""
        if matrix := as_rows(shape, strides):
            return cls(matrix, along_k=True)
        matrix = as_rows(shape[::-1], strides[::-1])
        return matrix and cls(matrix, along_k=False)

    def box_rows(self, extent: int, parts: int) -> int:
        """Return the rows of one bulk copy, when `parts` blocks share the fetching of a tile's `extent`."""
        return (extent if self.along_k else DEPTH) // parts


@cache
def kernel(
    stem: str,
    tiling: Tiling,
    dtype: torch.dtype,
    along_k: tuple[bool, bool],
    partial: bool,
    biased: bool = False,
    in_bulk: bool = False,
) -> Kernel:
    """Return `stem`.cu specialized for a tiling, whose splits are those that the kernel itself adds up."""
    sums = range(tiling.rows // 2)
    prelude = defines(
        TYPE=TYPES[dtype],
        ROWS=tiling.rows,
        A_ALONG_K=along_k[0],
        B_ALONG_K=along_k[1],
        NAMES='"{}"'.format(", ".join(f"%{3 + i}" for i in sums)),
        SUMS=", ".join(f'"+f"(sums[{i}])' for i in sums),
        CONSUMERS=tiling.consumers,
        SLABS=tiling.slabs,
        STAGES=tiling.stages,
        SHARE_A=tiling.sharing("A"),
        SHARE_B=tiling.sharing("B"),
        IN_BULK=in_bulk,
        BUFFERS=tiling.buffers.number,
        PIECE_ROWS=f"{tiling.buffers.rows}u",
        BOX_ROWS=tiling.box_rows,
        PARTIAL=partial,
        JOINED=tiling.splits,
        INBOX_BYTES=tiling.inbox_bytes,
        BIASED=biased,
    )
    threads = WARPGROUP * (tiling.consumers + 1)  # the last warpgroup is the producer's
    return Kernel(
        f"gemm/{stem}.cu",
        f"matmul_{stem}",
        threads,
        prelude,
        tiling.shared_bytes,
        hopper_only=True,
        starts_early=stem == "half",
    )


@cache
def reducer(dtype: torch.dtype) -> Kernel:
    """Return the kernel that adds up the partial sums of a split matmul."""
    return Kernel(
        "gemm/reduce.cu",
        "matmul_reduce",
        REDUCER_THREADS,
        defines(TYPE=TYPES[dtype]),
        hopper_only=True,
        starts_early=True,
    )


class Pipeline:
    """pipeline.cuh's Problem, complete but for the operands' addresses."""

    def __init__(self, sizes: tuple[int, int, int], a: Operand, b: Operand, tiling: Tiling, sms: int) -> None:
        m, n, k = sizes
        self._a = a.matrix, a.box_rows(tiling.rows, tiling.sharing("A"))
        self._b = b.matrix, b.box_rows(tiling.columns, tiling.sharing("B"))
        down, across = tiling.grid(m, n)
        steps = -(-k // DEPTH)
        split_steps = -(-steps // tiling.splits)
        self.splits = -(-steps // split_steps)
        works = down * across * self.splits
        if tiling.joined:
            self.blocks = works
        else:
            self.blocks = tiling.cluster * min(works, tiling.usable(sms) // tiling.cluster)
        band = min(down, BAND_ROWS // (tiling.rows * tiling.sharing("B")))
        last_row = max(0, -(-m // 8) * 8 - tiling.rows)
        last_column = max(0, -(-n // 8) * 8 - tiling.columns)
        self._sizes = struct.pack(
            "10I24x", m, n, last_row, last_column, down, across, band, steps, split_steps, works
        )

    def parts(self, a: int, b: int, a_shift: int = 0, b_shift: int = 0) -> list[Part]:
        """Return the Problem's parts, from the operands' slots and their shifts in bytes."""
        return [TensorMap(a, *self._a, a_shift), TensorMap(b, *self._b, b_shift), self._sizes]


class Slots(NamedTuple):
    """Where a half-precision matmul finds each of its arrays."""

    a: int
    b: int
    bias: int
    out: int
    partials: int


class HalfMatmul:
    """The planner of a half-precision matmul. `out` is None for a result that bulk copies cannot write."""

    def __init__(
        self,
        sizes: tuple[int, int, int],
        operands: tuple[Operand, Operand],
        out: Matrix | None,
        dtype: torch.dtype,
        tiling: Tiling,
        sms: int,
        biased: bool = False,
    ) -> None:
        self._shape = sizes[:2]
        self._dtype = dtype
        self._biased = biased
        self._pipeline = Pipeline(sizes, *operands, tiling, sms)
        splits = self._pipeline.splits
        partial = splits > 1 and not tiling.joined
        self.scratch = [4 * splits * sizes[0] * sizes[1]] if partial else []
        tiling = tiling._replace(direct=splits > 1, splits=1 if partial else splits)
        tiling = tiling._replace(joined=tiling.splits > 1)
        self._out = (out, tiling.box_rows) if out and not tiling.direct else None
        along_k = operands[0].along_k, operands[1].along_k
        self._kernel = kernel("half", tiling, dtype, along_k, partial, biased, in_bulk=bool(self._out))

    def launches(self, slots: Slots, out_strides: Sequence[int]) -> list[Launch]:
        """Return the matmul's launch, and after it the reducer's if there are partial sums."""
        pipeline = self._pipeline
        strides = struct.pack("2Q", *out_strides)
        parts = pipeline.parts(slots.a, slots.b)
        parts += [TensorMap(slots.out, *self._out) if self._out else bytes(MAP_BYTES)]
        parts += [Addresses([slots.partials if self.scratch else slots.out]), strides]
        parts += [Addresses([slots.bias]) if self._biased else bytes(8), bytes(32)]
        launches = [Launch(self._kernel, pipeline.blocks, parts)]
        if self.scratch:
            m, n = self._shape
            adder = reducer(self._dtype)
            sizes = struct.pack("3I4x", m * n, n, pipeline.splits)
            blocks = -(-m * n // adder.threads)
            launches.append(Launch(adder, blocks, [Addresses([slots.partials, slots.out]), strides, sizes]))
        return launches
