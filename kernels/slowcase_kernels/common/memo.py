"""Recognize tensors of a kind from Python, for when there is no native launcher."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from slowcase_kernels.common.dispatch import is_plain
from slowcase_kernels.common.torch_internals import is_intercepted, matcher

MAX_KEYS = 512
MAX_PER_KEY = 8
Plan = TypeVar("Plan")


class Planned(NamedTuple, Generic[Plan]):
    """A kind of tensors: the test that recognizes it, and what was made for it."""

    matches: Any = None
    plan: Plan | None = None
    tracked: bool = False  # by autograd


class Memo(Generic[Plan]):
    """A cache that calls `make(tensors, *options)` for each new kind of plain tensors.

    Others have no plan.
    """

    def __init__(self, make: Callable[..., Plan | None]) -> None:
        self.make = make
        self._known: dict[tuple[object, ...], list[Planned[Plan]]] = {}

    def look_up(self, tensors: Sequence[torch.Tensor], *options: object) -> Planned[Plan]:
        """Return what is kept for tensors of this kind, making it first if the kind is new."""
        if is_intercepted():  # which TensorGuards does not always notice
            return Planned()
        try:
            key = (len(tensors), tensors[0].shape, tensors[-1].shape, options)
            candidates = self._known.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # not tensors, or ones without a plain shape
            return Planned()
        for known in candidates:
            if known.matches(*tensors):
                return known
        if not is_plain(tensors):
            return Planned()
        is_tracked = any(tensor.requires_grad for tensor in tensors)
        known = Planned(matcher(tensors), self.make(tensors, *options), is_tracked)
        if len(self._known) >= MAX_KEYS:
            self._known.clear()
        self._known[key] = [known, *candidates][:MAX_PER_KEY]
        return known
