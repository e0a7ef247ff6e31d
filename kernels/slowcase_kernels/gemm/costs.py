"""The cost model that picks a tiling from a product's sizes. Needs no GPU.

Its constants are microseconds, fitted to some 7,000 timings of 280 shapes on an H200 and an H100.
"""

import math
from functools import cache
from typing import NamedTuple

from slowcase_kernels.gemm.tiling import DEPTH, Tiling

# As many as fit in registers, by consumers and slabs.
MAX_ROWS = {(1, 1): 256, (2, 1): 256, (3, 1): 192, (2, 2): 208}
MAX_ODD_ROWS = MAX_ROWS | {(3, 1): 160, (2, 2): 112}  # where threads store the result
HUNGRY = Tiling(256, 2)  # as fast as its neighbours when rested, but 2% slower at the power limit
MISALIGNMENT = {16: 1050e-6, 32: 564e-6, 64: 584e-6, 128: 0.0}  # L2's extra work, by the alignment of rows
SHARES = ("", "A", "B", "AB", "AA", "BB", "AAB", "ABB")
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
        for share in SHARES
        if share or Tiling(rows, *shape) != HUNGRY
    ]


def _slowest(*times: float) -> float:
    """Limits that are nearly equal also get in each other's way."""
    return float(sum([time**6 for time in times]) ** (1 / 6))


def _summing(tiling: Tiling, results: int, waves: int) -> float:
    if tiling.joined:
        return waves * (0.365 + 0.082 * tiling.splits + 150e-6 * tiling.rows * tiling.columns)
    return 0.96 + tiling.splits * (0.145 + 1.85e-6 * results) if tiling.splits > 1 else 0


def _in_l2(tiling: Tiling, product: Product) -> float:
    """For a stage of one block. Joined neighbours work on different parts of K, so they share no lines."""
    of_a = tiling.rows / tiling.sharing("A") * (558e-6 + MISALIGNMENT[math.gcd(2 * product.a_pitch, 128)])
    of_b = tiling.columns / tiling.sharing("B") * (1110e-6 + MISALIGNMENT[math.gcd(2 * product.b_pitch, 128)])
    return (of_a + of_b) * (1.74 if tiling.joined else 1)


def cost(tiling: Tiling, product: Product, sms: int) -> float:
    m, n, k = product[:3]
    rows, columns, splits = tiling.rows, tiling.columns, tiling.splits
    tiles = math.prod(tiling.grid(m, n)) * tiling.cluster * splits
    waves = -(-tiles // tiling.usable(sms))
    busy = tiles / (waves * sms)  # a busy card lowers its clock, and shares its L2
    arithmetic = (14.2e-6 * rows * columns + 98.7e-6 * rows + 149e-6 * columns) * (1 + 0.292 * busy)
    step = _slowest(arithmetic, 0.042 + 732e-6 * (rows + columns), _in_l2(tiling, product) * (0.223 + busy))
    on_chip = waves * (-(-k // (DEPTH * splits)) * step + 58.6e-6 * rows * columns)
    in_memory = 2 * (m * k + k * n + m * n) / 5.68e6
    return 1.8 + _slowest(on_chip, in_memory) + (0.8 if tiling.share else 0) + _summing(tiling, m * n, waves)


def _split(options: list[Tiling], m: int, k: int, least: int) -> list[Tiling]:
    counts = sorted({least, *(count for count in SPLITS if least < count <= k // (4 * DEPTH))} - {1})
    plain = [t for t in options if not t.share and t.columns <= 128 and t.rows.bit_count() <= 2]
    split = [t._replace(splits=count) for t in plain for count in counts]
    joined = [t._replace(joined=True) for t in split if t.splits in CLUSTERS and t.rows <= SKINNY]
    # Few rows take so little time that a second launch would show, unless it allows many more splits.
    return joined + [t for t in split if m > SKINNY or t.splits > CLUSTERS[-1]]


def suitable(product: Product) -> list[Tiling]:
    m, n, k = product[:3]
    options = [t for t in candidates(product.a_along_k) if t.rows < m + 64 and t.columns < n + 64]
    if product.a_pitch % 64 == product.b_pitch % 64 == 0:  # only misaligned rows repay larger clusters
        options = [t for t in options if t.cluster <= 2]
    if not product.is_written_in_bulk:
        options = [t for t in options if t.rows <= MAX_ODD_ROWS[t.consumers, t.slabs]]
    if m * n <= FEW_RESULTS and k >= 1024:
        least = -(-k // SPLIT_DEPTH) if k > MAX_UNSPLIT else 1
        options = _split(options, m, k, least) + (options if least == 1 else [])
    return options


def choose(product: Product, sms: int) -> Tiling:
    return min(suitable(product), key=lambda tiling: cost(tiling, product, sms))
