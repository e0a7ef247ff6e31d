"""One way for the Hopper kernel to cut up a matmul, and how it then spends shared memory."""

import math
from typing import NamedTuple

SHARED_BYTES = 227 << 10  # the most that a block can have
DEPTH = 64  # of a stage, in K
MAX_STAGES = 12
# A ring with this many stages, and this many bytes in them, leaves the rest to the result's buffers.
ENOUGH_STAGES = 4
ENOUGH_IN_FLIGHT = 150 << 10


class Buffers(NamedTuple):
    """The buffers in shared memory through which each consumer's results leave."""

    number: int
    rows: int


class Tiling(NamedTuple):
    """A tile's shape, and how blocks share the work. pipeline.cuh and half.cu explain the fields."""

    rows: int
    consumers: int
    slabs: int = 1
    share: str = ""  # each "A" or "B" doubles the blocks that fetch that operand together
    splits: int = 1
    direct: bool = False  # threads store the result from their registers
    joined: bool = False  # one cluster adds up a tile's splits: at most 8, of one slab, sharing nothing

    @property
    def columns(self) -> int:
        """The tile's width."""
        return 64 * self.consumers * self.slabs

    @property
    def cluster(self) -> int:
        """The number of blocks that fetch operands together."""
        return 1 << len(self.share)

    def sharing(self, operand: str) -> int:
        """Return how many blocks fetch the operand "A" or "B" together."""
        return 1 << self.share.count(operand)

    def usable(self, sms: int) -> int:
        """Return how many of the SMs can be busy at once.

        A cluster must lie in one group of 16 or so SMs, which larger clusters do not fill.
        """
        blocks = self.splits if self.joined else self.cluster
        return sms if blocks <= 2 else sms * 10 // 11

    @property
    def stage_bytes(self) -> int:
        """The shared memory of one stage, with its two barriers."""
        return 2 * DEPTH * (self.rows + self.columns) + 16

    @property
    def inbox_bytes(self) -> int:
        """The shared memory for a joined block's share of the tile's rows, from every split."""
        rows = -(-self.rows // (8 * self.splits)) * 8
        return 4 * self.splits * rows * self.columns if self.joined else 0

    def _buffer_bytes(self, buffers: Buffers) -> int:
        size = self.consumers * buffers.number * buffers.rows * 128
        if self.joined:
            size += self.inbox_bytes + 8  # and the inbox's barrier
        return size

    def _stages_beside(self, buffers: Buffers) -> int:
        return min(MAX_STAGES, (SHARED_BYTES - self._buffer_bytes(buffers)) // self.stage_bytes)

    @property
    def buffers(self) -> Buffers:
        """The largest buffers that leave room for enough stages.

        The more of a tile they hold, the sooner the next one starts; but the stages come first.
        """
        if self.direct:
            return Buffers(0, 64)
        least = Buffers(2, 32)
        enough = min(self._stages_beside(least), max(ENOUGH_STAGES, -(-ENOUGH_IN_FLIGHT // self.stage_bytes)))
        larger = (Buffers(count, 64) for count in (4, 3, 2) if 64 * (count - 1) < self.rows * self.slabs)
        return next((buffers for buffers in larger if self._stages_beside(buffers) >= enough), least)

    @property
    def box_rows(self) -> int:
        """The rows of the result that one bulk copy stores."""
        return math.gcd(self.rows, self.buffers.rows)

    @property
    def stages(self) -> int:
        """The number of stages in the ring."""
        return self._stages_beside(self.buffers)

    @property
    def shared_bytes(self) -> int:
        """All the shared memory of one block."""
        return self.stages * self.stage_bytes + self._buffer_bytes(self.buffers)

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Return how many clusters' tiles cover a result of m by n, down and across."""
        height = self.rows * self.sharing("B")
        width = self.columns * self.sharing("A")
        return -(-m // height), -(-n // width)
