"""The cost model that picks a tiling from a product's sizes. Needs no GPU.

Its constants are microseconds on an H200, fitted to some 5,000 timings of 150 shapes with a cold cache.
"""

import math
from functools import cache
from typing import NamedTuple

from slowcase_kernels.gemm.tiling import DEPTH, Tiling

# As many as fit in registers, by consumers and slabs.
MAX_ROWS = {(1, 1): 256, (2, 1): 256, (3, 1): 192, (2, 2): 208}
MISALIGNMENT = {16: 1.0, 32: 0.6, 64: 0.4, 128: 0.0}  # the extra work for L2, by the alignment of rows
SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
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


@cache
def candidates(a_along_k: bool) -> list[Tiling]:
    """An A that is not contiguous along K comes in whole slabs."""
    step = 16 if a_along_k else 64
    return [
        Tiling(rows, *shape, share)
        for shape, most in MAX_ROWS.items()
        for rows in range(step, most + 1, step)
        for share in ("", "A", "B", "AB")
    ]


def _slowest(*times: float) -> float:
    """Limits that are nearly equal also get in each other's way."""
    return float(sum([time**6 for time in times]) ** (1 / 6))


def cost(tiling: Tiling, product: Product, sms: int) -> float:
    m, n, k, a_pitch, b_pitch, _ = product
    rows, columns, splits = tiling.rows, tiling.columns, tiling.splits
    tiles = math.prod(tiling.grid(m, n)) * tiling.cluster * splits
    waves = -(-tiles // tiling.usable(sms))
    busy = tiles / (waves * sms)  # a busy card lowers its clock
    misaligned = sum(
        extent * MISALIGNMENT[math.gcd(2 * pitch, 128)] / (2 if operand in tiling.share else 1)
        for operand, extent, pitch in (("A", rows, a_pitch), ("B", columns, b_pitch))
    )
    arithmetic = (15.0e-6 * rows * columns + 120e-6 * (rows + columns)) * (1 + 0.28 * busy)
    step = _slowest(arithmetic, 0.028 + 850e-6 * (rows + columns), 1.41e-3 * misaligned * (1 + busy))
    on_chip = waves * (-(-k // (DEPTH * splits)) * step + 36e-6 * rows * columns)
    in_memory = 2 * (m * k + k * n + m * n) / 4.4e6
    summing = 3 + splits * (0.03 + 1.73e-6 * m * n) if splits > 1 else 0
    return 2.2 + _slowest(on_chip, in_memory) + (0.25 if tiling.share else 0) + summing


def suitable(product: Product) -> list[Tiling]:
    m, n, k = product[:3]
    options = [t for t in candidates(product.a_along_k) if t.rows < m + 64 and t.columns < n + 64]
    if m * n <= FEW_RESULTS and k >= 1024:
        least = -(-k // SPLIT_DEPTH) if k > MAX_UNSPLIT else 1
        counts = sorted({least, *(count for count in SPLITS if least < count <= k // (4 * DEPTH))} - {1})
        plain = [t for t in options if not t.share and t.columns <= 128 and t.rows.bit_count() <= 2]
        split = [t._replace(splits=count) for t in plain for count in counts]
        options = options + split if least == 1 else split
    return options


def choose(product: Product, sms: int) -> Tiling:
    return min(suitable(product), key=lambda tiling: cost(tiling, product, sms))
