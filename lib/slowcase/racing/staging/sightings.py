"""Sort the values that a running function uses or names, and look inside those that hold others."""

import gc
import io
import random
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from slowcase.gpu import torch_internals
from slowcase.racing.staging import arrays, variables
from slowcase.racing.staging.uses import Uses
from slowcase.racing.staging.variables import Holder

MOST_OBJECTS = 100_000  # for one function
MOST_ITEMS = 1000  # of a container, that are looked into
MOST_HELD_ITEMS = 100_000  # of a container that is put back; a longer one is a data set
OURS = str(Path(__file__).parents[2])
LIBRARY = re.compile(r"/((site|dist)-packages|lib/python[\d.]+|slowcase_kernels|torchinductor_\w+)/|^<frozen")
NOT_LOOKED_INTO = ("slowcase.", "logging", "IPython", "threading", "queue")
PLAIN_HOLDERS = ("types", "argparse", "collections")  # whose objects hold nothing but the user's values
TRAINERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_users_code(code: CodeType) -> bool:
    """Say whether the code is the user's own, and not a library's."""
    return not LIBRARY.search(code.co_filename) and not code.co_filename.startswith(OURS)


def _is_users_module(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    path: str = vars(sys.modules[name]).get("__file__") or ""
    return bool(path) and not LIBRARY.search(path) and not path.startswith(OURS)


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the global variables and the attributes that the code mentions."""
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


class Value(NamedTuple):
    """A value, with the expression that the user would write for it."""

    name: str
    value: Any
    owner: str = (
        "variable"  # or what it lies in: a "module", an "object" of the user's, or one of a "library"
    )


@dataclass
class Sighting:
    """What was new among some values."""

    uses: Uses = field(default_factory=Uses)
    holders: list[Holder] = field(default_factory=list)  # the user's variables, objects and containers
    in_modules: list[Holder] = field(default_factory=list)  # the attributes of torch's modules
    arrays: dict[str, Any] = field(default_factory=dict)  # that are neither weights nor buffers, by name
    iterators: list[str] = field(default_factory=list)


class Sorter:
    """Sorts each value once, however often it is shown one."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # by id; they are kept, so that no id is given out again
        self._held: set[tuple[int, str]] = set()  # variables, by the id of their scope or cell, and name
        self._new = Sighting()

    def has_seen(self, value: object) -> bool:
        """Say whether the value has been sorted."""
        return id(value) in self._seen

    def sort(self, values: Iterable[Value], code: CodeType | None = None, scope: Any = None) -> Sighting:
        """Sort these values, what they hold, and the variables that `code` names in its global `scope`."""
        self._new = Sighting()
        pending = deque(values)
        if code:
            pending.extend(self._in_globals(code, scope))
        while pending and len(self._seen) < MOST_OBJECTS:
            item = pending.popleft()
            if not self.has_seen(item.value) and type(item.value) not in (int, float, bool, str, type(None)):
                self._seen[id(item.value)] = item.value
                pending.extend(self._sort_one(item))
        return self._new

    def _sort_one(self, item: Value) -> Iterable[Value]:
        """Take note of one value, and return those that it holds."""
        name, value, owner = item
        kind, uses = type(value), self._new.uses  # not isinstance, which asks a stranger for its __class__
        if issubclass(kind, torch.nn.Module):
            return self._in_module(name, value)
        if issubclass(kind, torch.Tensor) and value.requires_grad and value.is_leaf:
            uses.extend(Uses(tensors={name: value}))
        elif issubclass(kind, torch.Tensor | np.ndarray):
            if owner != "library" and arrays.is_array(value):
                self._new.arrays[name] = value
        elif issubclass(kind, TRAINERS):
            uses.optimizers.append(value)
            return [Value("optimizer", getattr(value, "optimizer", None))]
        elif issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom):
            uses.generators.append(value)
        elif issubclass(kind, torch.cuda.CUDAGraph):
            uses.has_graph = True
            return _all_on_a_gpu()
        elif issubclass(kind, dict | list | tuple | deque | set):
            return self._in_container(item)
        elif kind is FunctionType:
            return self._in_function(value)
        elif kind in (MethodType, BuiltinMethodType):
            return [Value(name, value.__self__, owner), Value(name, getattr(value, "__func__", None))]
        elif kind is partial:
            return [Value(name, part, owner) for part in (value.func, value.args, value.keywords)]
        elif not issubclass(kind, ModuleType) and not kind.__module__.startswith(NOT_LOOKED_INTO):
            return self._in_class(value) if issubclass(kind, type) else self._in_object(item)
        return ()

    def _hold(self, holder: Holder, owner: str) -> None:
        if owner != "library":
            (self._new.in_modules if owner == "module" else self._new.holders).append(holder)

    def _in_module(self, name: str, root: torch.nn.Module) -> Iterator[Value]:
        if "_modules" not in vars(root):  # it is being made
            del self._seen[id(root)]
            return
        self._new.uses.modules.append(root)
        self._new.uses.names[id(root)] = name
        parts = [
            (path, part)
            for path, part in root.named_modules(prefix=name)
            if part is root or not self.has_seen(part)
        ]
        for _, part in parts:
            self._seen |= {id(own): own for own in (part, *part.parameters(False), *part.buffers(False))}
        for path, part in parts:
            # A lazy module changes its class when it is first called.
            is_native = any(
                base.__module__.startswith(torch_internals.NATIVE_MODULES) for base in type(part).__mro__
            )
            owner = "library" if is_native or any(map(is_lazy, part.parameters(False))) else "module"
            self._hold(variables.of_attributes(path, part), owner)
            yield from (Value(f"{path}.{key}", value, owner) for key, value in vars(part).items())

    def _in_container(self, item: Value) -> list[Value]:
        name, container, owner = item
        if not isinstance(container, tuple) and len(container) <= MOST_HELD_ITEMS:
            self._hold(variables.of_container(name, container, may_grow=owner == "variable"), owner)
        entries = dict.items(container) if isinstance(container, dict) else enumerate(container)
        return [Value(f"{name}[{key!r}]", part, owner) for key, part in list(islice(entries, MOST_ITEMS))]

    def _in_globals(self, code: CodeType, scope: dict[str, Any]) -> Iterator[Value]:
        names = list(dict.fromkeys(names_in(code)))
        named = [scope[name] for name in names if name in scope]
        imported = [vars(one) for one in named if type(one) is ModuleType and _is_users_module(one.__name__)]
        for one in (scope, *imported):
            new = [name for name in names if self._is_new_variable(one, name)]
            self._hold(variables.of_globals(one, new), "variable")
            yield from (Value(name, one[name]) for name in new if name in one)

    def _is_new_variable(self, scope: object, name: str) -> bool:
        is_new = (id(scope), name) not in self._held
        self._held.add((id(scope), name))
        return is_new

    def _in_function(self, function: FunctionType) -> Iterator[Value]:
        code = function.__code__
        owner = "variable" if is_users_code(code) else "library"
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if self._is_new_variable(cell, name):
                holder = variables.of_cell(name, cell)
                self._hold(holder, owner)
                yield from (Value(name, value, owner) for value in holder.original.values())
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        yield from (Value(f"a default of {function.__name__}", value, owner) for value in defaults)
        if owner == "variable":
            self._hold(variables.of_attributes(function.__name__, function), owner)
            yield from self._in_globals(code, function.__globals__)

    def _in_class(self, kind: type) -> list[Value]:
        if not _is_users_module(kind.__module__):
            return []
        data = {key: value for key, value in vars(kind).items() if not hasattr(type(value), "__get__")}
        keys = [key for key in data if not key.startswith("_")]
        self._hold(variables.of_named_attributes(kind.__name__, kind, keys), "object")
        return [Value(f"{kind.__name__}.{key}", data[key], "object") for key in keys]

    def _in_object(self, item: Value) -> list[Value]:
        name, value, owner = item
        kind = type(value)
        if owner != "library" and hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
            self._new.iterators.append(name)
        is_the_users = _is_users_module(kind.__module__) or kind.__module__ in PLAIN_HOLDERS
        if not is_the_users:
            owner = "library"
        elif owner == "variable":
            owner = "object"
        members = (pair for base in kind.__mro__ for pair in vars(base).items())
        slots = [key for key, member in members if type(member) is MemberDescriptorType and key[:2] != "__"]
        holders = [variables.of_named_attributes(name, value, slots)] if is_the_users and slots else []
        if type(getattr(value, "__dict__", None)) is dict:
            holders.append(variables.of_attributes(name, value))
        for holder in holders:
            self._hold(holder, owner)
        held = [
            Value(f"{name}.{key}", part, owner) for holder in holders for key, part in holder.original.items()
        ]
        return [*held, Value(kind.__name__, kind)]


def _all_on_a_gpu() -> list[Value]:
    """List the modules and optimizers that a CUDA graph could write to."""
    objects = gc.get_objects()
    modules = [one for one in objects if issubclass(type(one), torch.nn.Module) and "_buffers" in vars(one)]
    on_gpu = [one for one in modules if any(t.is_cuda for t in (*one.parameters(False), *one.buffers(False)))]
    trainers = [one for one in objects if issubclass(type(one), TRAINERS)]
    return [Value(type(one).__name__, one) for one in (*on_gpu, *trainers)]
