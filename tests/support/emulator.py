"""Run a kernel's launch on the CPU: the real CUDA source, compiled as C++."""

import ctypes
import re
from functools import cache
from pathlib import Path

import numpy as np

from slowcase_kernels.common import compiler

COMMAND = [
    "g++",
    "-std=c++17",
    "-O1",
    "-fno-exceptions",
    "-w",
    "-fno-strict-aliasing",
    "-fPIC",
    "-ffp-contract=off",
]
STAND_INS = {
    "__grid_constant__ Arguments args": "Arguments& args",
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value))': "*(_Float16*)&bits = value",
    'asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits))': "value = *(const _Float16*)&bits",
}
EVERYWHERE = [(0, 2**64 - 1)] * 2


@cache
def _library(source, name):
    """Compile a kernel's source for the CPU, and load it."""
    access = {compiler.read_source("common/access.cuh"): Path(__file__).with_suffix(".h").read_text()}
    for old, new in (access | STAND_INS).items():
        source = source.replace(old, new)
    # One build serves every size of cat's table.
    source = re.sub(r"#define CAPACITY \d+(?=\n#define SPILLED 0)", "#define CAPACITY 999999", source)
    source += f"\nEMULATE({name}, {2 if '__syncthreads();' in source else 1})"
    return ctypes.CDLL(str(compiler.shared_library(COMMAND, source, ".cpp")))


def launch(kernel, blocks, arguments, shared_bytes, ranges=EVERYWHERE, writes=None):
    """Run a kernel, and return how many of its accesses were misaligned or outside `ranges`.

    The first range may be written, and the others read. `writes` gets a count for each byte of the first.
    """
    memory = np.zeros(len(arguments) + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][: len(arguments)]
    aligned[:] = np.frombuffer(arguments, np.uint8)
    bounds = np.array(ranges, np.uint64)
    counts = None if writes is None else writes.ctypes
    emulate = _library(kernel.source, kernel.name).emulate
    return emulate(
        aligned.ctypes, blocks, shared_bytes or kernel.shared_bytes, bounds.ctypes, len(bounds), counts
    )


def checked(launches, operands, out, scratch=()):
    """Assert that the launches read only the operands, and write each byte of `out` once and no other."""
    buffers = [np.zeros(size, np.uint8) for size in scratch]
    values = [value.data_ptr() if hasattr(value, "data_ptr") else value for value in (*operands, out)]
    values += [buffer.ctypes.data for buffer in buffers]
    storages = [value.untyped_storage() for value in (out, *operands) if hasattr(value, "data_ptr")]
    ranges = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    writes = np.zeros(storages[0].nbytes(), np.uint8)
    for planned in launches:
        assert (
            launch(planned.kernel, planned.blocks, planned.pack(values), planned.shared_bytes, ranges, writes)
            == 0
        )
    steps = [*(stride * out.itemsize for stride in out.stride()), 1]
    writes_to_out = np.lib.stride_tricks.as_strided(
        writes[out.storage_offset() * out.itemsize :], (*out.shape, out.itemsize), steps
    )
    assert (writes_to_out == 1).all() and writes.sum() == writes_to_out.size
