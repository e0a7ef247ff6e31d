"""The simulation's kernels, specialized for a grid, and the choice of their shapes. It needs no GPU."""

from functools import cache
from typing import NamedTuple

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.runtime import Kernel
from slowcase_kernels.plasma.model import REPORT_EVERY

ONE = 1 << 16  # a particle's weight in grid.cuh
THREADS = 512
PADDING = 2 * THREADS  # a streaming block's round
SOLVE_THREADS = 128
GRID_BYTES = 42 << 10  # the most shared memory for a block's grid
MAX_ROUNDS = 16  # of a streaming block
SHORT_ROUNDS = 4  # of a short one
SHORT_UP_TO_CELLS = 256
MAX_EACH = 24  # particles in a resident thread. Its 128 registers hold 12 to 16, and the rest spill
MAX_RESIDENT_BLOCKS = 1022  # resident.cu counts them in ten bits
# So many totals lie together, every so many words: a sector in every other cache line.
GROUP = 4
SPACING = 32

LOAD = Kernel("plasma/load.cu", "load", THREADS)


def _grid_bytes(cells: int, copies: int) -> int:
    """Return the size of grid.cuh's Grid."""
    return 16 * (cells + 2) * -(-copies // 4) + 4 * (cells + 3) * copies


def _copies(cells: int) -> int:
    """Return the most copies of each node's weight that fit in a grid."""
    return next(copies for copies in (32, 16, 8, 4, 2, 1) if _grid_bytes(cells, copies) <= GRID_BYTES)


def _grid(cells: int) -> str:
    return defines(CELLS=cells, COPIES=_copies(cells))


@cache
def solve(cells: int, weight: str = "u64") -> Kernel:
    """Return the kernel that finds the field from weights of type "u64" or "float"."""
    return Kernel("plasma/solve.cu", "solve", SOLVE_THREADS, _grid(cells) + defines(Weight=weight))


@cache
def stream(cells: int, name: str, sticky: bool = False) -> Kernel:
    """Return a kernel that passes once over the particles. `name` is push, deposit or push_and_deposit."""
    prelude = defines(NAME=f"stream_{name}", PUSH="push" in name, DEPOSIT="deposit" in name, STICKY=sticky)
    return Kernel("plasma/stream.cu", f"stream_{name}", THREADS, _grid(cells) + prelude)


@cache
def resident(cells: int, each: int) -> Kernel:
    """Return the kernel that keeps `each` particles in every thread's registers."""
    prelude = _grid(cells) + defines(EACH=each, GROUP=GROUP, SPACING=SPACING, REPORT_EVERY=REPORT_EVERY)
    shared_bytes = _grid_bytes(cells, _copies(cells)) + 24 * (cells + 1) + 32
    return Kernel("plasma/resident.cu", "resident", THREADS, prelude, shared_bytes, cooperative=True)


class Share(NamedTuple):
    """How the particles are dealt to blocks and threads."""

    blocks: int  # for both species together
    each: int  # particles, or pairs of them, for each thread


def streaming_share(particles: int, sms: int, short: bool = False) -> Share:
    """Give each block as much as still fills the card, since each sets up a grid of its own.

    On a long stream over a small grid, `short` blocks are faster: together they keep to a narrower
    stretch of memory.
    """
    rounds = -(-particles // PADDING)
    each = min(SHORT_ROUNDS if short else MAX_ROUNDS, -(-rounds // (2 * sms)))
    return Share(2 * -(-rounds // each), each)


def resident_share(particles: int, sms: int) -> Share | None:
    """Deal the particles to one block an SM, or return None if they do not fit in its registers."""
    threads = THREADS * (min(sms, MAX_RESIDENT_BLOCKS) // 2)
    if particles > MAX_EACH * threads:
        return None
    each = -(-particles // threads)
    return Share(2 * -(-particles // (each * THREADS)), each)
