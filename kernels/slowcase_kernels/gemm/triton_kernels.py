"""The Triton matmuls. Importing this imports Triton."""

import triton
import triton.language as tl


@triton.jit
def _origin(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's place, down and across.

    Tiles go down a band of BAND rows before they go across, so that running ones share cache lines.
    """
    in_band = BAND * tl.cdiv(n, COLUMNS)
    top = tile // in_band * BAND
    height = tl.minimum(tl.cdiv(m, ROWS) - top, BAND)
    return top + tile % in_band % height, tile % in_band // height


@triton.jit
def _block(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor
) -> tl.tensor:
    """Return the pointers to these rows and columns of a matrix."""
    return base + rows[:, None] * row_stride + columns[None, :] * column_stride


@triton.jit
def _add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if sums.dtype == tl.float64:
        left, right = left.to(tl.float64), right.to(tl.float64)
    return tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)


@triton.jit
def by_pointers(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, a_m: tl.tensor,
    a_k: tl.tensor, b_k: tl.tensor, b_n: tl.tensor, c_m: tl.tensor, c_n: tl.tensor, risks: tl.tensor,
    risk_limit: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EXTRA: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
    RAGGED: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply, with a program for each tile of ROWS by COLUMNS + EXTRA.

    Given `risks`, it does so only if they pass the limit.
    """
    if risks is not None:  # noqa: SIM102 (the first test is the compiler's)
        if tl.load(risks) + tl.load(risks + 1) <= risk_limit:
            return
    down, across = _origin(tl.program_id(0), m, n, ROWS, COLUMNS + EXTRA, BAND)
    rows, depths = down.to(INDEX) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH).to(INDEX)
    first = across.to(INDEX) * (COLUMNS + EXTRA)
    columns = first + tl.arange(0, COLUMNS)
    # Loads wrap round at the edges, where a mask would have to be applied in every step.
    left, right = _block(a, rows % m, depths, a_m, a_k), _block(b, depths, columns % n, b_k, b_n)
    sums = tl.zeros((ROWS, COLUMNS), SUM)
    if EXTRA:
        more_columns = first + COLUMNS + tl.arange(0, EXTRA)
        more_right = _block(b, depths, more_columns % n, b_k, b_n)
        more_sums = tl.zeros((ROWS, EXTRA), SUM)
    # begin: pointers
    for step in range(tl.cdiv(k, DEPTH)):
        start = tl.cast(step, INDEX) * DEPTH
        inside = depths < k - start if RAGGED else tl.full([DEPTH], 1, tl.int1)
        rows_of_a = tl.load(left + start * a_k, inside[None, :], 0.0)
        sums = _add_product(sums, rows_of_a, tl.load(right + start * b_k, inside[:, None], 0.0))
        if EXTRA:  # a second accumulator beside the first: 128 + 64 makes a tile 192 wide
            more = tl.load(more_right + start * b_k, inside[:, None], 0.0)
            more_sums = _add_product(more_sums, rows_of_a, more)
    # end: pointers
    tl.store(_block(c, rows, columns, c_m, c_n), sums, (rows < m)[:, None] & (columns < n))
    if EXTRA:
        tl.store(_block(c, rows, more_columns, c_m, c_n), more_sums, (rows < m)[:, None] & (more_columns < n))


@triton.jit
def by_descriptors(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, more_b: tl.tensor, more_c: tl.tensor, m: tl.tensor,
    n: tl.tensor, k: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EXTRA: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply, with a program for each SM, which takes tile after tile and moves them by bulk copy."""
    tiles = tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS + EXTRA)
    # Flattened, a loop with two matmuls makes ptxas wait after every matrix instruction.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=EXTRA == 0):
        down, across = _origin(tile, m, n, ROWS, COLUMNS + EXTRA, BAND)
        row, column = down * ROWS, across * (COLUMNS + EXTRA)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        if EXTRA:
            more_sums = tl.zeros((ROWS, EXTRA), tl.float32)
        for start in range(0, k, DEPTH):
            left, right = a.load([row, start]), b.load([start, column])
            if EXTRA:
                more_sums = tl.dot(left, more_b.load([start, column + COLUMNS]), more_sums)
            sums = tl.dot(left, right, sums)
        c.store([row, column], sums.to(c.dtype))
        if EXTRA:
            more_c.store([row, column + COLUMNS], more_sums.to(c.dtype))


@triton.jit
def clear(counters: tl.tensor, COUNT: tl.constexpr) -> None:
    """Set COUNT counters to zero in each program."""
    tl.store(counters + tl.program_id(0) * COUNT + tl.arange(0, COUNT), 0)


@triton.jit
def _strip(
    x: tl.tensor, count: tl.tensor, depth: tl.tensor, x_row: tl.tensor, x_k: tl.tensor,
    number: tl.tensor, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Load the strip of ROWS by DEPTH with this number, and return its rows, its ks and its values."""
    strips = tl.cdiv(depth, DEPTH)
    rows = (number // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    ks = (number % strips).to(tl.int64) * DEPTH + tl.arange(0, DEPTH)
    return rows, ks, tl.load(_block(x, rows, ks, x_row, x_k), (rows < count)[:, None] & (ks < depth), 0.0)


@triton.jit
def find_largest(
    x: tl.tensor, largest: tl.tensor, count: tl.tensor, depth: tl.tensor, x_row: tl.tensor, x_k: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Find the bits of each row's largest magnitude. As whole numbers they order alike, with NaN on top."""
    rows, _, values = _strip(x, count, depth, x_row, x_k, tl.program_id(0), ROWS, DEPTH)
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    tl.atomic_max(largest + rows, bits, rows < count, sem="relaxed")


@triton.jit
def split(
    x: tl.tensor, largest: tl.tensor, count: tl.tensor, depth: tl.tensor, x_row: tl.tensor, x_k: tl.tensor,
    parts: tl.tensor, pitch: tl.tensor, row_risks: tl.tensor, risk: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row in two fp16 parts, and raise `risk` to the worst row's. See split_fp32.py."""
    backwards = tl.num_programs(0) - 1 - tl.program_id(0)  # starts with what find_largest left in the cache
    rows, ks, values = _strip(x, count, depth, x_row, x_k, backwards, ROWS, DEPTH)
    top = tl.load(largest + rows, rows < count, 0)
    # begin: split
    scale = (268 - tl.maximum(top >> 23, 14) << 23).to(tl.float32, bitcast=True)
    scaled = values * scale[:, None]  # by a power of two, so that the row's largest is just under 2^15
    high = scaled.to(tl.float16)
    low = (scaled - high.to(tl.float32)).to(tl.float16)
    # end: split
    interleaved = tl.max_contiguous(tl.multiple_of(ks // 32 * 64 + ks % 32, 32), 32)
    places = parts + rows[:, None] * pitch + interleaved
    inside = (rows < count)[:, None] & (interleaved < pitch)
    tl.store(places, high, inside)
    tl.store(places + 32, low, inside)

    small = (tl.abs(scaled) < 64) & (ks < depth)
    tiny = (tl.abs(scaled) < 0.125) & (values != 0)
    risks = tl.sum(small.to(tl.int32) + 48 * tiny.to(tl.int32), 1)
    risks = tl.where(top >= 0x7F800000, DEPTH, tl.where(top == 0, 0, risks))
    so_far = tl.atomic_add(row_risks + rows, risks, risks > 0, sem="relaxed")
    worst = tl.max(tl.where(risks > 0, so_far + risks, 0))
    tl.atomic_max(risk, worst, worst > 0, sem="relaxed")
