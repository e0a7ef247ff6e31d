"""Choose the kernel that suits a layout."""

from slowcase_kernels.concat import tiles, words
from slowcase_kernels.concat.launches import FEW_INPUTS, Table
from slowcase_kernels.concat.layout import Layout

WIDE = 600  # bytes in the mean input's row, from which few words straddle two inputs
FEW_ROWS = 8  # below which there are no tiles
# torch's kernel is better where the mean run is shorter than both of these.
LEAST_RUN_BYTES = 16
LEAST_RUN_ELEMENTS = 4
SMALL = 256 << 10  # bytes of output, below which latency is all that counts


def choose(layout: Layout, itemsize: int, grain: int, out_offset: int, stretch: int | None) -> Table | None:
    """Return the kernel and its table, or None where torch's element-by-element kernel is the better one."""
    rows, row_bytes, sources, _ = layout
    pitches = [source.pitch for source in sources]
    if None in pitches:
        mean_run = row_bytes / sum([source.width // source.run for source in sources])
        if mean_run < min(LEAST_RUN_BYTES, LEAST_RUN_ELEMENTS * itemsize):
            return None
        if any(len(source.axes) > words.MAX_AXES for source in sources):
            return None
    elif rows >= FEW_ROWS and out_offset % 16 == 0 and max(row_bytes, *filter(None, pitches), 0) < 2**31:
        whole_words = grain == 16 and (len(sources) <= FEW_INPUTS or rows * row_bytes < SMALL)
        narrow = row_bytes < WIDE * len(sources) and not whole_words
        table = tiles.plan(layout, grain) if narrow else None
        if table:
            return table
    return words.plan(layout, grain, out_offset, stretch)
