"""torch.cat's history as rungs of our own."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from slowcase_kernels.common.calls import Call
from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.plans import Plan
from slowcase_kernels.common.runtime import Kernel
from slowcase_kernels.concat import plans
from slowcase_kernels.concat.tiles import UNIT_TYPES

BATCH = 128  # inputs in one launch
NARROW_THREADS = 512  # in a block whose threads load one element each
WIDE_THREADS = 128
NARROW_BLOCKS_PER_SM = 2


@cache
def _kernel(name: str, itemsize: int, items: int) -> Kernel:
    element = "u64" if itemsize == 8 else UNIT_TYPES[itemsize]
    prelude = defines(NAME=name, Element=element, ITEMS=items, BATCH=BATCH)
    return Kernel("concat/case/history.cu", name, NARROW_THREADS if items == 1 else WIDE_THREADS, prelude)


@dataclass(frozen=True)
class Rung:
    """One stage of torch.cat's history, which is called as `cat` is."""

    name: str
    load_bytes: Mapping[int, int]  # by element size; other sizes load one element
    blocks_per_sm: float = math.inf  # the cap on each input's blocks, where loads are wide

    def form(self, itemsize: int) -> tuple[int, float] | None:
        """Return the bytes of a load and the cap on blocks, or None where it loads one element."""
        return (self.load_bytes[itemsize], self.blocks_per_sm) if itemsize in self.load_bytes else None

    def kernel(self, itemsize: int) -> Kernel:
        """Return history.cu as this rung runs it on elements of this size."""
        return _kernel(self.name, itemsize, self.load_bytes.get(itemsize, itemsize) // itemsize)

    def __call__(self, tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
        if not all(t.is_contiguous() and t.data_ptr() % 16 == 0 and t.numel() < 2**31 for t in tensors):
            raise NotImplementedError(
                "these rungs take only contiguous, aligned inputs of under 2^31 elements"
            )
        first = tensors[0]
        shape = [*first.shape[:dim], sum(t.shape[dim] for t in tensors), *first.shape[dim + 1 :]]
        out = first.new_empty(shape)
        rows = math.prod(shape[:dim])
        kernel = self.kernel(first.itemsize)
        load = self.load_bytes.get(first.itemsize)
        sms = torch.cuda.get_device_properties(first.device).multi_processor_count
        start = 0
        for batch in (tensors[index : index + BATCH] for index in range(0, len(tensors), BATCH)):
            needed = -(-max(t.nbytes for t in batch) // (kernel.threads * (load or 1)))
            blocks = int(min(needed, self.blocks_per_sm * sms)) if load else NARROW_BLOCKS_PER_SM * sms
            table = b""
            for tensor in batch:
                table += struct.pack(
                    "Q3I4x", tensor.data_ptr(), tensor.numel(), tensor.numel() // rows, start
                )
                start += tensor.numel() // rows
            arguments = struct.pack(f"Q2I{24 * BATCH}s", out.data_ptr(), out.numel() // rows, blocks, table)
            kernel.launch(first.get_device(), blocks * len(batch), arguments)
        return out


# begin: rungs
RUNGS = {
    # Before the report: one element a thread.
    "one element": Rung("one_element", load_bytes={}),
    # The report: 16-byte loads for 4- and 8-byte types, and as many blocks as the largest input needs.
    "wide loads": Rung("wide_loads", load_bytes={4: 16, 8: 16}),
    # Its first follow-up: a cap, so that small inputs do not get the largest one's blocks.
    "capped grid": Rung("capped_grid", load_bytes={4: 16, 8: 16}, blocks_per_sm=32),
    # Its second: 8-byte loads for 2-byte types.
    "half loads": Rung("half_loads", load_bytes={2: 8, 4: 16, 8: 16}, blocks_per_sm=32),
}
# end: rungs


def kernel_of_cat(tensors: Sequence[torch.Tensor], dim: int) -> Kernel:
    """Return the kernel that `cat` launches for these tensors."""
    plan = plans.plan(Call(tensors, dim, None))
    if not isinstance(plan, Plan):
        raise ValueError("cat hands these tensors to torch.")
    return plan.launches[-1].kernel
