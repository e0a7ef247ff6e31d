"""A kernel and its table of inputs, complete but for the addresses."""

import struct
from collections.abc import Iterator, Sequence

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.plans import Addresses, Launch, Part
from slowcase_kernels.common.runtime import Kernel, shared_kernel

CAPACITIES = (256, 1024, 4096, 16384, 32000)  # bytes of table; a launch takes 32,764 of parameters
FEW_INPUTS = 4  # up to which a search through the table needs no hints
UPLOAD = Kernel("concat/upload.cu", "cat_upload", 256, f"#define CAPACITY {CAPACITIES[-1]}")


class Table:
    """One of cat's kernels, with the table that table.cuh reads."""

    def __init__(
        self, stem: str, prelude: str, grid: tuple[int, int, int], header: bytes, inputs: int, rest: bytes
    ) -> None:
        """Specialize the kernel in `stem`.cu for the size of its table.

        `grid` is blocks, threads and shared bytes. `rest` is what follows the inputs' addresses.
        """
        self._blocks, threads, self._shared_bytes = grid
        size = 8 * inputs + -(-len(rest) // 8) * 8
        self.scratch = [size] if size > CAPACITIES[-1] else []  # for a table that is too long for a launch
        # Where the table has spilled, the launch carries only its address.
        capacity = 8 if self.scratch else next(room for room in CAPACITIES if room >= size)
        prelude += defines(CAPACITY=capacity, SPILLED=bool(self.scratch))
        self.kernel = shared_kernel(f"concat/{stem}.cu", f"cat_{stem}", threads, prelude)
        self._header = header
        self._rest = rest.ljust(max(size, capacity) - 8 * inputs, b"\0")

    def _uploads(self, inputs: Sequence[int], scratch: int) -> Iterator[Launch]:
        """Yield the launches that write a long table into the slot `scratch`."""
        most = CAPACITIES[-1] // 8
        words = self.scratch[0] // 8
        for first in range(0, words, most):
            slots = inputs[first : first + most]
            count = min(most, words - first)
            room = 8 * (most - len(slots))
            rest = self._rest[8 * max(0, first - len(inputs)) :][:room].ljust(room, b"\0")
            parts: list[Part] = [
                Addresses([scratch], 8 * first),
                struct.pack("Q", count),
                Addresses(slots),
                rest,
            ]
            yield Launch(UPLOAD, -(-count // UPLOAD.threads), parts)

    def launches(self, inputs: Sequence[int], result: int) -> list[Launch]:
        """Return the launches, from the slots of the inputs and of the result."""
        parts: list[Part]
        if not self.scratch:
            parts = [self._header, Addresses([result, *inputs]), self._rest]
            return [Launch(self.kernel, self._blocks, parts, self._shared_bytes)]
        scratch = result + 1
        parts = [self._header, Addresses([result, scratch])]
        return [*self._uploads(inputs, scratch), Launch(self.kernel, self._blocks, parts, self._shared_bytes)]
