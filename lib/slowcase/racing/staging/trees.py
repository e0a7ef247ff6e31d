"""Open nested inputs and results: tuples, mappings, dataclasses and other libraries' own containers."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Number
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from slowcase.gpu.torch_internals import pytree
from slowcase.racing.staging import arrays

Path = tuple[str | int, ...]
CONSTANTS = (Number, str, bytes, type(None), slice, range, frozenset, enum.Enum, np.generic, np.dtype)
TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, type(...), ModuleType)
MAX_DEPTH = 12


class Node(NamedTuple):
    """One place in a nested value: a container, or a leaf."""

    path: Path
    value: Any
    is_leaf: bool
    in_object: bool  # it is, or lies in, something that has state of its own, such as a KV cache


def is_constant(value: Any) -> bool:
    """Say whether the value has no state that a call could change, as a number or a string has none."""
    return isinstance(value, CONSTANTS + TORCH_CONSTANTS)


def _plain_children(value: Any) -> dict[Any, Any] | None:
    """Return a plain container's items by key, or None if the value is no such container."""
    if isinstance(value, Mapping):
        return {str(key): value[key] for key in sorted(value, key=str)}
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name, None) for name in sorted(part.name for part in fields(value))}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not hasattr(value, "__dict__") and not pytree.tree_is_leaf(value):  # such as a deque
        return dict(enumerate(pytree.tree_leaves(value, lambda item: item is not value)))
    return None


def walk(value: Any, path: Path = (), in_object: bool = False, above: tuple[int, ...] = ()) -> Iterator[Node]:
    """Yield every node, parents first. Arrays, modules and other callables are leaves.

    `above` has the ids of the containers on the way down, so that a cycle ends.
    """
    children = None
    if not (is_constant(value) or arrays.is_array(value) or id(value) in above or len(path) > MAX_DEPTH):
        children = _plain_children(value)
        if children is None and hasattr(value, "__dict__") and not callable(value):
            children = dict(sorted(vars(value).items()))
            in_object = True
    yield Node(path, value, children is None, in_object)
    for key, child in (children or {}).items():
        yield from walk(child, (*path, key), in_object, (*above, id(value)))


def label(noun: str, path: Path) -> str:
    """Return a name for the node at this path, such as input[0]['mask']."""
    return noun + "".join(f"[{key!r}]" for key in path)
