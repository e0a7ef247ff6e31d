"""Decide when a public function may take tensors from torch, and register it as a torch operator."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from slowcase_kernels.common.runtime import ROCM
from slowcase_kernels.common.torch_internals import is_intercepted

PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
_LIBRARY = torch.library.Library("slowcase", "FRAGMENT")
Function = Callable[..., Any]


def is_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Say whether all are ordinary strided memory, with no tracer, transform or mode that expects torch."""
    if not set(map(type, tensors)) <= PLAIN_TYPES or is_intercepted():
        return False
    return all(t.layout is torch.strided and not (t.is_nested or t.is_quantized) for t in tensors)


@cache
def is_ampere_or_newer(device: int) -> bool:
    """Say whether the device is an NVIDIA GPU of compute capability 8.0 or more."""
    return not ROCM and torch.cuda.get_device_capability(device) >= (8, 0)


def operator(schema: str, forward: Function, *, fake: Function, keep: Function, backward: Function) -> Any:
    """Register and return an operator, which is what autograd and torch.compile see.

    `fake` gives the result's form, and `keep` saves what `backward` needs.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, forward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"slowcase::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"slowcase::{name}", backward, setup_context=keep, lib=_LIBRARY)
    return getattr(torch.ops.slowcase, name).default
