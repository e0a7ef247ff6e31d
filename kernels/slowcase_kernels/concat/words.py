"""Plan a launch of words.cu."""

import struct
from bisect import bisect_right
from itertools import accumulate

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.plans import divisor
from slowcase_kernels.common.runtime import STICKY_FROM
from slowcase_kernels.concat.launches import FEW_INPUTS, Table
from slowcase_kernels.concat.layout import Layout, Source

THREADS = 128
WORDS = 2  # for each thread
STRIDED_WORDS = 4  # strides take longer to work out, so more must be in flight
MAX_AXES = 4
MAX_HINTS = 1024
SHORT = 16 << 20  # bytes of output, below which one more wait for memory shows


def _strided_segment(start: int, source: Source) -> list[int]:
    """Return the fields of words.cu's Segment, as it is when STRIDED."""
    *inner, (_, outermost) = source.axes or [(1, 0)]
    sizes, strides = zip(*inner, *[(1, 0)] * (MAX_AXES - 1 - len(inner)), strict=True)
    divisors = [number for size in (source.run, *sizes) for number in divisor(size)]
    return [start, source.extent, *divisors, *strides, outermost]


def plan(layout: Layout, grain: int, out_offset: int, stretch: int | None) -> Table:
    """Plan for any layout.

    `grain` also divides every input's address, and `out_offset` is the output's modulo 128.
    """
    rows, row_bytes, sources, _ = layout
    count = len(sources)
    total = rows * row_bytes
    starts = list(accumulate([source.width for source in sources], initial=0))
    pitches = [source.pitch for source in sources]
    strided = None in pitches
    fields: list[int] = []
    for start, source, pitch in zip(starts, sources, pitches, strict=False):
        if strided or pitch is None:
            fields += _strided_segment(start, source)
        else:
            fields += (start, pitch)
    segments = struct.pack(f"{len(fields) + 1}Q", *fields, row_bytes)

    # A hint for each stretch of 2^shift columns names the input that it starts in.
    shift = ((row_bytes - 1) // min(2 * count, MAX_HINTS)).bit_length()
    columns = range(0, row_bytes + (1 << shift), 1 << shift) if count > FEW_INPUTS else ()
    hints = [min(bisect_right(starts, column), count) - 1 for column in columns]

    aligned = grain == 16 and out_offset % 16 == 0
    head = 0 if aligned else min(-out_offset % 128, total)
    words, tail = divmod(total - head, 16)
    per_thread = STRIDED_WORDS if strided else WORDS
    blocks = -(-words // (per_thread * THREADS)) or 1
    # Only where whole lines are read, in order, can the last blocks release them all.
    is_dense = pitches == [source.width for source in sources]
    sticky = bool(stretch and total >= STICKY_FROM * stretch and is_dense)
    release_from = blocks - stretch // (per_thread * THREADS * 16) if sticky and stretch else 0
    places = (8 * count, 8 * count + len(segments), shift)
    header = struct.pack(
        "4Q7I4x", *divisor(row_bytes), rows - 1, words, head, tail, count, release_from, *places
    )
    eager = not (aligned or strided) and total < SHORT
    small = max(total, *[source.extent for source in sources]) < 2**32 - 32
    prelude = defines(ALIGNED=aligned, STRIDED=strided, HINTED=bool(hints), STICKY=sticky, WORDS=per_thread)
    prelude += defines(Index="u32" if small else "u64", SCATTERED=False, EAGER=eager)
    table = segments + struct.pack(f"{len(hints)}I", *hints)
    return Table("words", prelude, (blocks, THREADS, 0), header, count, table)
