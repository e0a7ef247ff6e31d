"""A planned launch: a kernel and its table, complete but for the addresses."""

import struct
from functools import cache

import torch

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.runtime import Kernel

CAPACITIES = (256, 1024, 4096, 16384, 32000)  # bytes of table; a launch takes 32,764 of parameters
FEW_INPUTS = 4
UPLOAD = Kernel("concat/upload.cu", "cat_upload", 256, f"#define CAPACITY {CAPACITIES[-1]}")


def divisor(value: int) -> tuple[int, int]:
    """table.cuh's Divisor."""
    return value, min(2**64 // value, 2**64 - 1)


@cache
def _kernel(stem: str, threads: int, prelude: str) -> Kernel:
    return Kernel(f"concat/{stem}.cu", f"cat_{stem}", threads, prelude)


class Launch:
    def __init__(
        self,
        stem: str,
        prelude: str,
        grid: tuple[int, int, int],
        header: bytes,
        inputs: int,
        table: bytes,
    ) -> None:
        """`grid` is blocks, threads and shared bytes. `table` is what follows the inputs' addresses."""
        self.blocks, threads, self.shared_bytes = grid
        size = 8 * inputs + len(table)
        self.spilled = size > CAPACITIES[-1]
        capacity = 8 if self.spilled else next(capacity for capacity in CAPACITIES if capacity >= size)
        self.kernel = _kernel(stem, threads, prelude + defines(CAPACITY=capacity, SPILLED=self.spilled))
        self._header, self._table = header, table
        # The last field pads the table with zeros.
        room = (-(-size // 8) * 8 if self.spilled else capacity) - 8 * inputs
        self._pack = struct.Struct(f"={len(header)}s{1 + inputs}Q{room}s").pack

    def __call__(self, device: int, out: int, pointers: list[int]) -> None:
        arguments = self._pack(self._header, out, *pointers, self._table)
        if self.spilled:
            fixed = len(self._header) + 8
            table = self._upload(device, arguments[fixed:])
            arguments = arguments[:fixed] + struct.pack("Q", table.data_ptr())
        self.kernel.launch(device, self.blocks, arguments, self.shared_bytes)

    @staticmethod
    def _upload(device: int, table: bytes) -> torch.Tensor:
        memory = torch.empty(len(table), dtype=torch.uint8, device=device)
        for start in range(0, len(table), CAPACITIES[-1]):
            part = table[start : start + CAPACITIES[-1]]
            arguments = struct.pack(f"QQ{CAPACITIES[-1]}s", memory.data_ptr() + start, len(part) // 8, part)
            UPLOAD.launch(device, -(-len(part) // 8 // UPLOAD.threads), arguments)
        return memory
