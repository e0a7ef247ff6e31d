"""The cost model that picks a tiling from a matmul's sizes. It needs no GPU.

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
CLUSTERS = (2, 4, 8)  # the splits that one launch sums
SKINNY = 128  # the most rows that it does so for
# Splitting K is considered up to this many results, and from this K.
FEW_RESULTS = 1_500_000
LEAST_DEPTH_TO_SPLIT = 1024
LEAST_SPLIT_STAGES = 4  # of K in each split
MOST_SPLIT_COLUMNS = 128  # in the tile of a matmul that is split
# Tensor cores truncate as they add. Past this depth cuBLAS, which splits K, would be more accurate.
MAX_UNSPLIT = 12288
SPLIT_DEPTH = 8192  # the most in each split, past MAX_UNSPLIT
MOST_OVERHANG = 64  # a tile is less than this much larger than the matrix


class Matmul(NamedTuple):
    """All that the cost of a matmul depends on: A is m by k, and B is k by n."""

    m: int
    n: int
    k: int
    a_pitch: int  # in elements
    b_pitch: int
    a_along_k: bool = True
    is_written_in_bulk: bool = True


@cache
def candidates(a_along_k: bool) -> list[Tiling]:
    """List the tilings that fit in registers. An A that is not contiguous along K comes in whole slabs."""
    step = 16 if a_along_k else 64
    return [
        Tiling(rows, *shape, share)
        for shape, most in MAX_ROWS.items()
        for rows in range(step, most + 1, step)
        for share in SHARES
        if share or Tiling(rows, *shape) != HUNGRY
    ]


def _slowest(*times: float) -> float:
    """Return a smooth maximum, since limits that are nearly equal also get in each other's way."""
    return float(sum([time**6 for time in times]) ** (1 / 6))


def _summing(tiling: Tiling, results: int, waves: int) -> float:
    """Estimate the time that it takes to add up the splits of K."""
    if tiling.joined:
        return waves * (0.365 + 0.082 * tiling.splits + 150e-6 * tiling.rows * tiling.columns)
    if tiling.splits > 1:
        return 0.96 + tiling.splits * (0.145 + 1.85e-6 * results)
    return 0


def _in_l2(tiling: Tiling, matmul: Matmul) -> float:
    """Estimate L2's time for one stage of one block.

    Joined neighbours work on different parts of K, so they share no lines.
    """
    of_a = tiling.rows / tiling.sharing("A") * (558e-6 + MISALIGNMENT[math.gcd(2 * matmul.a_pitch, 128)])
    of_b = tiling.columns / tiling.sharing("B") * (1110e-6 + MISALIGNMENT[math.gcd(2 * matmul.b_pitch, 128)])
    return (of_a + of_b) * (1.74 if tiling.joined else 1)


def cost(tiling: Tiling, matmul: Matmul, sms: int) -> float:
    """Estimate a matmul's microseconds with this tiling, on a card with so many SMs."""
    m, n, k = matmul[:3]
    rows = tiling.rows
    columns = tiling.columns
    splits = tiling.splits
    tiles = math.prod(tiling.grid(m, n)) * tiling.cluster * splits
    waves = -(-tiles // tiling.usable(sms))
    busy = tiles / (waves * sms)  # a busy card lowers its clock, and shares its L2
    arithmetic = (14.2e-6 * rows * columns + 98.7e-6 * rows + 149e-6 * columns) * (1 + 0.292 * busy)
    step = _slowest(arithmetic, 0.042 + 732e-6 * (rows + columns), _in_l2(tiling, matmul) * (0.223 + busy))
    on_chip = waves * (-(-k // (DEPTH * splits)) * step + 58.6e-6 * rows * columns)
    in_memory = 2 * (m * k + k * n + m * n) / 5.68e6
    return 1.8 + _slowest(on_chip, in_memory) + (0.8 if tiling.share else 0) + _summing(tiling, m * n, waves)


def _split(options: list[Tiling], m: int, k: int, least: int) -> list[Tiling]:
    """List the ways to split K with these tilings, in at least `least` parts."""
    most = k // (LEAST_SPLIT_STAGES * DEPTH)
    counts = sorted({least, *(count for count in SPLITS if least < count <= most)} - {1})
    plain = [
        tiling
        for tiling in options
        if not tiling.share and tiling.columns <= MOST_SPLIT_COLUMNS and tiling.rows.bit_count() <= 2
    ]
    split = [tiling._replace(splits=count) for tiling in plain for count in counts]
    joined = [
        tiling._replace(joined=True)
        for tiling in split
        if tiling.splits in CLUSTERS and tiling.rows <= SKINNY
    ]
    # Few rows take so little time that a second launch would show, unless it allows many more splits.
    return joined + [tiling for tiling in split if m > SKINNY or tiling.splits > CLUSTERS[-1]]


def suitable(matmul: Matmul) -> list[Tiling]:
    """List the tilings that are worth costing for a matmul."""
    m, n, k = matmul[:3]
    options = [
        tiling
        for tiling in candidates(matmul.a_along_k)
        if tiling.rows < m + MOST_OVERHANG and tiling.columns < n + MOST_OVERHANG
    ]
    if matmul.a_pitch % 64 == matmul.b_pitch % 64 == 0:  # only misaligned rows repay larger clusters
        options = [tiling for tiling in options if tiling.cluster <= 2]
    if not matmul.is_written_in_bulk:
        options = [
            tiling for tiling in options if tiling.rows <= MAX_ODD_ROWS[tiling.consumers, tiling.slabs]
        ]
    if m * n <= FEW_RESULTS and k >= LEAST_DEPTH_TO_SPLIT:
        least = -(-k // SPLIT_DEPTH) if k > MAX_UNSPLIT else 1
        split = _split(options, m, k, least)
        options = split + options if least == 1 else split
    return options


def choose(matmul: Matmul, sms: int) -> Tiling:
    """Return the suitable tiling that costs least."""
    return min(suitable(matmul), key=lambda tiling: cost(tiling, matmul, sms))
