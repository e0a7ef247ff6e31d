"""Notice GPU tensors whose memory is not the GPU's own."""

from collections.abc import Sequence

import torch

MANAGED = "an operand is in managed memory, which may be read across the bus"
ON_HOST = "an operand is in host memory, so every read or write of it crosses the bus"


def _places(address: int) -> tuple[bool, bool]:
    """Say whether the address is in managed memory, and whether it is in the host's."""
    from cuda.bindings import driver

    ask = driver.cuPointerGetAttribute
    kinds = driver.CUpointer_attribute
    _, managed = ask(kinds.CU_POINTER_ATTRIBUTE_IS_MANAGED, address)
    _, memory = ask(kinds.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    return bool(managed), memory == driver.CUmemorytype.CU_MEMORYTYPE_HOST


def warning(tensors: Sequence[torch.Tensor]) -> str | None:
    """Return a warning if an input of a race on a GPU is not in that GPU's memory.

    A CPU tensor of no dimensions is only a number, and needs none.
    """
    places = [
        _places(tensor.data_ptr())
        for tensor in tensors
        if tensor.is_cuda and tensor.numel() and not torch.version.hip
    ]
    if any(managed for managed, _ in places):
        return MANAGED
    mapped = any(on_host for _, on_host in places)
    return ON_HOST if mapped or any(tensor.is_cpu and tensor.ndim for tensor in tensors) else None
