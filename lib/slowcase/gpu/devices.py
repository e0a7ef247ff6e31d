"""Find which GPUs this process works on. A model on `cuda:1` does not make that GPU the current one."""

from contextlib import AbstractContextManager, nullcontext

import torch

from slowcase.gpu import torch_internals


def in_use() -> list[int]:
    """List the GPUs on which this process has a context. Asking makes none on the others."""
    if not torch.cuda.is_initialized():
        return []
    return [device for device in range(torch.cuda.device_count()) if torch_internals.has_context(device)]


def fullest() -> int | None:
    """Return the GPU that holds most of torch's memory, or None if no GPU is in use."""
    devices = in_use()
    if len(devices) < 2:
        return next(iter(devices), None)
    return max(devices, key=torch.cuda.memory_allocated)


def made_current(device: int | None) -> AbstractContextManager[object]:
    """Return a context in which that GPU is the current one. With None it changes nothing."""
    return nullcontext() if device is None else torch.cuda.device(device)
