"""Keep a call short on the host: plan once for tensors of a kind, and recognize that kind quickly."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from slowcase_kernels.common.dispatch import is_plain

# What torch.compile's own wrappers use. In one C++ call, a guard checks that tensors have the class,
# dtype, device, shape, strides and flags of earlier ones, in the same mode; reading those from Python
# would take longer than all of torch.cat.
_GUARDS: Any = torch._C._dynamo.guards
MAX_KEYS, MAX_PER_KEY = 512, 8
Plan = TypeVar("Plan")


class Known(NamedTuple, Generic[Plan]):
    matches: Any = None
    plan: Plan | None = None
    tracked: bool = False  # by autograd


class Memo(Generic[Plan]):
    """Calls `make(tensors, *options)` for each new kind of plain tensors. Others have no plan."""

    def __init__(self, make: Callable[..., Plan | None]) -> None:
        self.make = make
        self._known: dict[tuple[object, ...], list[Known[Plan]]] = {}

    def look_up(self, tensors: Sequence[torch.Tensor], *options: object) -> Known[Plan]:
        try:
            key = (len(tensors), tensors[0].shape, tensors[-1].shape, options)
            candidates = self._known.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # not tensors, or ones without a plain shape
            return Known()
        for known in candidates:
            if known.matches(*tensors):
                return known
        if not is_plain(tensors):
            return Known()
        guard = _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        known = Known(guard.check, self.make(tensors, *options), any(t.requires_grad for t in tensors))
        if len(self._known) >= MAX_KEYS:
            self._known.clear()
        self._known[key] = [known, *candidates][:MAX_PER_KEY]
        return known


def new_result(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int
) -> torch.Tensor:
    """`torch.empty_strided`, without its dispatch where that is possible."""
    if torch._C._cuda_getDevice() == device:
        return _GUARDS._empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))
