"""Notice GPU tensors whose memory is not the GPU's own."""

import ctypes
from collections.abc import Sequence

import torch

from slowcase.driver import libcuda

MEMORY_TYPE, IS_MANAGED, HOST = 2, 8, 1  # from the driver's CUpointer_attribute and CUmemorytype
MANAGED = "an operand is in managed memory, which may be read across the bus"
ON_HOST = "an operand is in host memory, so every read or write of it crosses the bus"


def _attribute(address: int, attribute: int) -> int:
    value = ctypes.c_uint64()
    error = libcuda().cuPointerGetAttribute(ctypes.byref(value), attribute, ctypes.c_uint64(address))
    return 0 if error else value.value


def warning(tensors: Sequence[torch.Tensor]) -> str | None:
    """For the inputs of a race on a GPU. A CPU tensor of no dimensions is only a number."""
    addresses = [t.data_ptr() for t in tensors if t.is_cuda and t.numel() and not torch.version.hip]
    if any(_attribute(address, IS_MANAGED) for address in addresses):
        return MANAGED
    mapped = any(_attribute(address, MEMORY_TYPE) == HOST for address in addresses)
    return ON_HOST if mapped or any(t.is_cpu and t.ndim for t in tensors) else None
