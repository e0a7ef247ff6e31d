"""The cost model that picks a tiling from a product's sizes. Needs no GPU.

Its constants are microseconds, fitted to some 4,000 timings of 220 shapes on an H200 and an H100.
"""

import math
from functools import cache
from typing import NamedTuple

from slowcase_kernels.gemm.tiling import DEPTH, Tiling

# As many as fit in registers, by consumers and slabs.
MAX_ROWS = {(1, 1): 256, (2, 1): 256, (3, 1): 192, (2, 2): 208}
MAX_ODD_ROWS = MAX_ROWS | {(3, 1): 160, (2, 2): 112}  # where threads store the result
HUNGRY = Tiling(256, 2)  # as fast as its neighbours when rested, but 2% slower at the power limit
MISALIGNMENT = {16: 741e-6, 32: 562e-6, 64: 590e-6, 128: 0.0}  # L2's extra work, by the alignment of rows
SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
CLUSTERS, SKINNY = (2, 4, 8), 128  # the splits that one launch sums, and the most rows that it does so for
FEW_RESULTS = 1_500_000  # up to which splitting K is considered
# Tensor cores truncate as they add. Past this depth cuBLAS, which splits K, would be more accurate.
MAX_UNSPLIT, SPLIT_DEPTH = 12288, 8192


class Product(NamedTuple):
    m: int
    n: int
    k: int
    a_pitch: int  # in elements
    b_pitch: int
    a_along_k: bool = True
    is_written_in_bulk: bool = True


@cache
def candidates(a_along_k: bool) -> list[Tiling]:
    """An A that is not contiguous along K comes in whole slabs."""
    step = 16 if a_along_k else 64
    return [
        Tiling(rows, *shape, share)
        for shape, most in MAX_ROWS.items()
        for rows in range(step, most + 1, step)
        for share in ("", "A", "B", "AB")
        if share or Tiling(rows, *shape) != HUNGRY
    ]


def _slowest(*times: float) -> float:
    """Limits that are nearly equal also get in each other's way."""
    return float(sum([time**6 for time in times]) ** (1 / 6))


def _summing(tiling: Tiling, results: int) -> float:
    if tiling.joined:
        return 0.65 + 0.11 * tiling.splits + 216e-6 * tiling.rows * tiling.columns
    return 1.0 + tiling.splits * (0.137 + 1.15e-6 * results) if tiling.splits > 1 else 0


def cost(tiling: Tiling, product: Product, sms: int) -> float:
    m, n, k, a_pitch, b_pitch = product[:5]
    rows, columns, splits = tiling.rows, tiling.columns, tiling.splits
    tiles = math.prod(tiling.grid(m, n)) * tiling.cluster * splits
    waves = -(-tiles // tiling.usable(sms))
    busy = tiles / (waves * sms)  # a busy card lowers its clock, and shares its L2
    misaligned = sum(
        extent * MISALIGNMENT[math.gcd(2 * pitch, 128)] / (2 if operand in tiling.share else 1)
        for operand, extent, pitch in (("A", rows, a_pitch), ("B", columns, b_pitch))
    )
    arithmetic = (11.8e-6 * rows * columns + 47.6e-6 * rows + 225e-6 * columns) * (1 + 0.577 * busy)
    fetching = 0.05 + 487e-6 * (rows + columns) * (1 + 0.7 * busy)
    step = _slowest(arithmetic, fetching, misaligned * (1 + 2.18 * busy))
    on_chip = waves * (-(-k // (DEPTH * splits)) * step + 51.4e-6 * rows * columns)
    in_memory = 2 * (m * k + k * n + m * n) / 5.23e6
    return 1.8 + _slowest(on_chip, in_memory) + 0.37 * len(tiling.share) + _summing(tiling, m * n)


def _split(options: list[Tiling], m: int, k: int, least: int) -> list[Tiling]:
    counts = sorted({least, *(count for count in SPLITS if least < count <= k // (4 * DEPTH))} - {1})
    plain = [
        t for t in options if not t.share and t.slabs == 1 and t.columns <= 128 and t.rows.bit_count() <= 2
    ]
    split = [t._replace(splits=count) for t in plain for count in counts]
    joined = [t._replace(joined=True) for t in split if t.splits in CLUSTERS and t.rows <= SKINNY]
    # Few rows take so little time that a second launch would show, unless it allows many more splits.
    return joined + [t for t in split if m > SKINNY or t.splits > CLUSTERS[-1]]


def suitable(product: Product) -> list[Tiling]:
    m, n, k = product[:3]
    options = [t for t in candidates(product.a_along_k) if t.rows < m + 64 and t.columns < n + 64]
    if not product.is_written_in_bulk:
        options = [t for t in options if t.rows <= MAX_ODD_ROWS[t.consumers, t.slabs]]
    if m * n <= FEW_RESULTS and k >= 1024:
        least = -(-k // SPLIT_DEPTH) if k > MAX_UNSPLIT else 1
        options = _split(options, m, k, least) + (options if least == 1 else [])
    return options


def choose(product: Product, sms: int) -> Tiling:
    return min(suitable(product), key=lambda tiling: cost(tiling, product, sms))
