"""Plan a launch of tiles.cu: cut the output into tiles, and lay each out in shared memory."""

import math
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.plans import divisor
from slowcase_kernels.concat.launches import Table
from slowcase_kernels.concat.layout import Layout

# Threads and bytes in a tile. Many narrow inputs need a large one, to read more than a few words of each.
ORDINARY = (256, 16 << 10)
CROWDED = (512, 32 << 10)
CROWD = 32  # inputs, from which narrow ones take the large tile
NARROW = 16  # the most bytes in their mean row
SMALLEST_TILE = 2 << 10
SMALLEST_WINDOW = 32  # bytes of a row in one group
FEW_PIECES = 8  # up to which every piece moves on to other banks
ENOUGH_BLOCKS = 512  # a small output takes smaller tiles, to spread over the whole card
MAX_SHARED = 48 << 10
UNIT_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}


class Piece(NamedTuple):
    """tiles.cu's Piece, before it has a slot."""

    start: int
    input: int
    offset: int
    pitch: int
    width: int
    stride: int


def _stride(width: int, pitch: int, unit: int) -> int:
    """Return the step between rows in shared memory: the pitch, unless its gaps waste more than padding."""
    padded = width + 2 * (16 - unit)  # the aligned words round one row must not touch the next row's
    return min(pitch, padded + (pitch - padded) % 16)


def _groups(layout: Layout, unit: int, tile_bytes: int) -> list[list[Piece]]:
    """Cut the row where whole rows would leave each input too short a stretch to read."""
    # This width makes the stretches that are read as long as those that are written.
    balanced = math.isqrt(tile_bytes * layout.row_bytes // len(layout.sources))
    if layout.row_bytes <= 2 * balanced:
        window = layout.row_bytes
    else:
        window = max(SMALLEST_WINDOW, 1 << (balanced.bit_length() - 1))
    groups: list[list[Piece]] = []
    start = 0
    for index, source in enumerate(layout.sources):
        pitch = source.pitch or 0
        offset = 0
        while offset < source.width:
            if start % window == 0:
                groups.append([])
            width = min(source.width - offset, window - start % window)
            groups[-1].append(Piece(start, index, offset, pitch, width, _stride(width, pitch, unit)))
            start += width
            offset += width
    return groups


def _slots(group: Sequence[Piece], rows: int, word: int) -> list[int]:
    """Return where each piece starts in shared memory, and where the last one ends.

    Neighbouring threads read neighbouring pieces, so each output word moves on to other banks.
    """
    slots = []
    end = 0
    bank = 0
    rows_in_warp = max(1, 32 * word // sum(piece.width for piece in group))
    for piece in group:
        slots.append(end + (bank - end) % 128)
        end = slots[-1] + ((rows - 1) * piece.stride + piece.width + 30) // 16 * 16
        if len(group) <= FEW_PIECES or piece.start // word != (piece.start + piece.width) // word:
            bank += -(-((rows_in_warp - 1) * piece.stride + piece.width) // 16) * 16
    return [*slots, end]


def _period(row_bytes: int, window: int, word: int, grouped: bool, threads: int) -> int:
    """Return how many rows give most threads one word each, and end on as round an address as can be."""
    least = word // math.gcd(row_bytes, word)
    if grouped:
        row_words = window // word
        if least > 1:  # rows start inside a word, so they may touch one more
            row_words += 1
        return least * max(1, threads // (least * row_words))
    for alignment in (128, 32, word):
        rows = alignment // math.gcd(row_bytes, alignment)
        if rows * row_bytes <= threads * word:
            return rows * (threads * word // (rows * row_bytes))
    return least


def plan(layout: Layout, unit: int) -> Table | None:
    """Plan for inputs that each have a pitch, and an aligned output.

    Return None if no tile fits in shared memory.
    """
    rows, row_bytes, sources, _ = layout
    word = max(unit, 4)
    crowded = len(sources) >= CROWD and row_bytes <= NARROW * len(sources)
    threads, largest_tile = CROWDED if crowded else ORDINARY
    tile_bytes = max(SMALLEST_TILE, min(largest_tile, rows * row_bytes // ENOUGH_BLOCKS))
    groups = _groups(layout, unit, tile_bytes)
    grouped = len(groups) > 1
    window = sum(piece.width for piece in groups[0])
    period = _period(row_bytes, window, word, grouped, threads)
    staged = max(sum(max(piece.stride, piece.width) for piece in group) for group in groups)
    while period * staged > tile_bytes and period % (2 * word) == 0:
        period //= 2
    tile_rows = period * max(1, min(round(tile_bytes / staged / period), -(-rows // period)))
    slots = [_slots(group, tile_rows, word) for group in groups]
    columns_slot = max(placed[-1] for placed in slots)
    shared = columns_slot + 4 * window // unit
    if shared > MAX_SHARED:
        return None

    entry = struct.Struct("4I2H").pack
    pieces = [
        entry(piece.start, piece.input, piece.offset, piece.pitch, slot, piece.stride)
        for group, placed in zip(groups, slots, strict=True)
        for piece, slot in zip(group, placed, strict=False)
    ]
    table = b"".join(pieces) + entry(row_bytes, 0, 0, 0, 0, 0)
    places = (8 * len(sources), 8 * len(sources) + len(table), columns_slot)
    table += struct.pack(f"{len(groups) + 1}I", *accumulate(map(len, groups), initial=0))
    # Enough threads to a piece that the block covers a group's pieces in about two passes.
    lanes_log2 = max(2, (min(threads, 2 * threads // max(map(len, groups))) or 1).bit_length() - 1)
    header = struct.pack(
        "3Q7I4x", *divisor(len(groups)), rows, row_bytes, tile_rows, period, lanes_log2, *places
    )
    ragged = grouped and row_bytes % word > 0
    prelude = defines(
        Unit=UNIT_TYPES[unit], Word=UNIT_TYPES[word], GROUPED=grouped, RAGGED=ragged, SCATTERED=crowded
    )
    blocks = len(groups) * -(-rows // tile_rows)
    return Table("tiles", prelude, (blocks, threads, shared), header, len(sources), table)
