"""Load a kernel on first use, and launch it on torch's stream."""

import ctypes
import os
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from slowcase_kernels.common import compiler
from slowcase_kernels.common.torch_internals import current_stream

DEFAULT_SHARED_LIMIT = 48 << 10  # bytes, past which a kernel must ask for its shared memory
STICKY_FROM = 4  # times the stretch that releases lines, which is slower than plain loads
ROCM = bool(torch.version.hip)


def device_arch(device: int) -> str:
    """Return the device's architecture as the compilers name it, such as sm_90."""
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


@cache
def sticky_stretch(device: int) -> int | None:
    """Return how many bytes at a stream's end must release access.cuh's sticky lines.

    On a card where those are not used, return None.
    """
    card = torch.cuda.get_device_properties(device)
    return card.L2_cache_size if card.major == 9 and not ROCM else None


@dataclass(eq=False)
class Kernel:
    """A `__global__` function that takes one struct. `prelude` is the text that specializes its file."""

    file: str
    name: str
    threads: int
    prelude: str = ""
    shared_bytes: int = 0
    cooperative: bool = False  # its blocks wait for each other, so all must be on the card at once
    hopper_only: bool = False
    starts_early: bool = False  # it waits by itself for the kernel before; the native launcher lets it
    parameters: int = 1  # if there are more, each is packed in 8 bytes
    _loaded: dict[int, tuple[int, int]] = field(default_factory=dict, repr=False)

    @property
    def source(self) -> str:
        """The whole text that is compiled."""
        return f"#define THREADS {self.threads}\n{self.prelude}\n{compiler.read_source(self.file)}"

    def binary(self, arch: str) -> bytes:
        """Return the cubin that runs on `arch`, such as sm_90. This needs no GPU."""
        return compiler.cubin(self.source, self.file, "sm_90a" if self.hopper_only else arch)

    def _load(self, device: int) -> tuple[int, int]:
        from cuda.bindings.driver import CUfunction_attribute

        cuda = compiler.cupy().cuda
        with torch.cuda.device(device):
            cuda.runtime.setDevice(device)  # binds the context in a thread that has none yet
            module = cuda.driver.moduleLoadData(self.binary(device_arch(device)))
            function = cuda.driver.moduleGetFunction(module, self.name)
            if self.shared_bytes > DEFAULT_SHARED_LIMIT:
                limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function, int(limit), self.shared_bytes)
            self._loaded[device] = function, cuda.driver.ctxGetCurrent()
        return self._loaded[device]

    @property
    def is_loaded(self) -> bool:
        """Whether it has been loaded on any device."""
        return bool(self._loaded)

    def loaded(self, device: int) -> tuple[int, int]:
        """Return the driver's handles of the function and of its context, loading it on first use."""
        return self._loaded.get(device) or self._load(device)

    def blocks_per_sm(self, device: int) -> int:
        """Return how many of its blocks fit on one SM at once."""
        function, _ = self.loaded(device)
        occupancy = compiler.cupy().cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return int(occupancy(function, self.threads, self.shared_bytes))

    def launch(self, device: int, blocks: int, arguments: bytes, shared_bytes: int = 0) -> None:
        """Queue the kernel on torch's current stream. `arguments` is its struct, packed."""
        if ROCM:
            self._launch_portably(device, blocks, arguments)
            return
        function, context = self.loaded(device)
        driver = compiler.cupy().cuda.driver
        stream = current_stream(device)
        start = ctypes.cast(ctypes.c_char_p(arguments), ctypes.c_void_p).value or 0
        pointers = array("Q", range(start, start + 8 * self.parameters, 8))
        address, _ = pointers.buffer_info()
        shape = (blocks, 1, 1, self.threads, 1, 1, shared_bytes or self.shared_bytes)
        current = driver.ctxGetCurrent()
        if current != context:
            driver.ctxSetCurrent(context)
        try:
            if self.cooperative:
                driver.launchCooperativeKernel(function, *shape, stream, address)
            else:
                driver.launchKernel(function, *shape, stream, address, 0)
        finally:
            if current and current != context:
                driver.ctxSetCurrent(current)

    @cached_property
    def _portable(self) -> Any:
        return compiler.cupy().RawKernel(self.source, self.name, ("-std=c++17",))

    def _launch_portably(self, device: int, blocks: int, arguments: bytes) -> None:
        """Launch through the interface that CuPy has for both vendors, which costs the host more."""
        cuda = compiler.cupy().cuda
        struct = np.frombuffer(arguments, dtype=f"V{len(arguments)}")
        with cuda.Device(device), cuda.Stream.from_external(torch.cuda.current_stream(device)):
            self._portable((blocks,), (self.threads,), (struct,), shared_mem=self.shared_bytes)


@cache
def shared_kernel(file: str, name: str, threads: int, prelude: str, shared_bytes: int = 0) -> Kernel:
    """Return one Kernel for all the plans that use it, since what is loaded stays on the GPU."""
    return Kernel(file, name, threads, prelude, shared_bytes)


def compile_ahead(kernels: Iterable[Kernel]) -> None:
    """Compile kernels side by side for the current device. Each would otherwise wait for its first use."""
    arch = device_arch(torch.cuda.current_device())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda kernel: kernel.binary(arch), set(kernels)))
