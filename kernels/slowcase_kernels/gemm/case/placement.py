"""Matrices in the wrong place, and the reporter's way of timing them."""

import ctypes
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch

from slowcase_kernels.common import compiler

REPEATS = 5
TIMEOUT_SECONDS = 600


class _Memory:
    """Some memory that torch sees as a GPU's, with its owner kept alive."""

    def __init__(self, owner: object, address: int, shape: Sequence[int]) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": "<f4",
            "shape": tuple(shape),
        }


def pinned(x: torch.Tensor) -> torch.Tensor:
    """Return a copy in pinned host memory."""
    return torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)


def mapped(x: torch.Tensor) -> torch.Tensor:
    """Return a GPU tensor with the values of an fp32 one, whose memory is the host's."""
    host = pinned(x)
    return torch.as_tensor(_Memory(host, host.data_ptr(), x.shape), device="cuda")


def managed(n: int, count: int, prefetch: bool) -> list[torch.Tensor]:
    """Return `count` square matrices in managed memory that the host wrote last."""
    size = 4 * n * n
    free, _ = torch.cuda.mem_get_info()
    if count * size > free // 2:
        raise ValueError(
            f"{count} managed matrices of size {n} need {count * size / 2**30:.1f} GiB, over half of the "
            f"{free / 2**30:.1f} GiB that are free. Too much managed memory can hang a GPU."
        )
    cuda = compiler.cupy().cuda
    matrices = []
    for _ in range(count):
        memory = cuda.ManagedMemory(size)
        values = torch.rand(n, n)
        ctypes.memmove(memory.ptr, values.data_ptr(), size)
        if prefetch:
            memory.prefetch(cuda.Stream.null, device_id=torch.cuda.current_device())
        matrices.append(torch.as_tensor(_Memory(memory, memory.ptr, (n, n)), device="cuda"))
    return matrices


def _time_each_call(sizes: Sequence[int], memory: str) -> list[list[float]]:
    """Time each of REPEATS calls at each size, in microseconds, as the reporter did."""
    largest = max(sizes)
    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers switch TF32 on
    if memory == "device":
        matrices = [torch.rand(largest, largest, device="cuda") for _ in range(3)]
    else:
        matrices = managed(largest, 3, prefetch=memory == "prefetched")
    torch.cuda.current_blas_handle()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    times: list[list[float]] = []
    # begin: method
    for n in sizes:
        a, b, c = (matrix.view(-1)[: n * n].view(n, n) for matrix in matrices)
        times.append([])
        for _ in range(REPEATS):  # with no warm-up; the report prints the mean
            start.record()
            torch.mm(a, b, out=c)
            stop.record()
            stop.synchronize()
            times[-1].append(1e3 * start.elapsed_time(stop))
    # end: method
    return times


def reporters_method(sizes: Sequence[int], memory: str) -> Any:
    """Return each call's microseconds, from a fresh process. `memory` is device, managed or prefetched."""
    command = [sys.executable, "-m", __name__, memory, *map(str, sizes)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"The fresh process failed: {last_line}")
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(_time_each_call([int(size) for size in sys.argv[2:]], sys.argv[1])))
