"""Every private name of torch's that the kernels use. Those that only save time have a public fallback."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

pytree: Any = _pytree
Function = TypeVar("Function")
_GUARDS: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def is_intercepted() -> bool:
    """Say whether a tracer, transform or dispatch mode expects to see torch's own operators."""
    modes = torch._C._len_torch_dispatch_stack()
    transforms = torch._C._are_functorch_transforms_active()
    return bool(modes or transforms or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def in_forward_ad() -> bool:
    """Say whether forward-mode gradients are being computed."""
    return forward_ad._current_level >= 0


def has_compiler() -> bool:
    """Say whether torch.compile has been imported, which takes seconds."""
    return "torch._dynamo" in sys.modules


def version(tensor: torch.Tensor) -> int:
    """Return a count of the tensor's changes in place."""
    return tensor._version


def registries(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the dicts that hold a module's own children, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def copy_all(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Copy the second tensor of each pair into the first, in a few launches."""
    if pairs:
        torch._foreach_copy_([into for into, _ in pairs], [source for _, source in pairs])


def allow_uncaptured_steps(optimizer: torch.optim.Optimizer) -> None:
    """Keep a capturable optimizer from warning that it is being run outside a graph."""
    vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True


def constant_when_compiled(function: Function) -> Function:
    """Mark a function as `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _kind(tensors: Sequence[torch.Tensor]) -> object:
    """Return all that `matcher` compares, or None for tensors that have no strides."""
    if any(t.layout is not torch.strided or t.is_nested for t in tensors):
        return None
    forms = [(type(t), t.dtype, t.device, t.shape, t.stride()) for t in tensors]
    flags = [(t.requires_grad, t.is_neg(), t.is_conj()) for t in tensors]
    return forms, flags, torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a test that others have these tensors' class, type, device, layout and flags, in this mode.

    TensorGuards does that in one C++ call. From Python it takes longer than all of torch.cat.
    """
    has_repeats = len(set(map(id, tensors))) < len(tensors)  # which TensorGuards never lets pass
    guards = getattr(_GUARDS, "TensorGuards", None)
    if guards and not has_repeats:
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]
    kind = _kind(tensors)
    return lambda *others: all(map(torch.is_tensor, others)) and _kind(others) == kind
