"""Find the values on the host that a call reads, so that a change to one of them can be noticed."""

import dis
import pickle
import random
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import is_
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from slowcase_kernels.common import torch_internals

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
NOT_THE_USERS = ("torch", "numpy", "slowcase", "slowcase_kernels")  # even where installed from a checkout
STATEFUL = (torch.nn.Module, torch.optim.Optimizer, LRScheduler)  # which are watched, whoever calls them
WATCHED_WHOLE = (torch.Tensor, torch.optim.Optimizer)
MOST_DEPTH = 3  # of attributes and items, from a variable
MOST_ITEMS = 256  # of a container; of a longer one only the length is watched
MOST_ARRAY_BYTES = 1 << 16


class Source(NamedTuple):
    """Some values that the call may read. `values` returns them as they are now, and `names` names them."""

    values: Callable[[], Collection[Any]]
    names: Callable[[], Collection[str]]


class Names(NamedTuple):
    """The names that a function's code uses."""

    variables: frozenset[str]  # global ones
    attributes: frozenset[str]  # that it reads or sets, or has as text for getattr
    methods: frozenset[str]  # attributes that it only calls, so that `self.step` is not taken for `step()`


@cache
def _names_in(code: CodeType) -> Names:
    variables, methods = set(), set()
    attributes = {constant for constant in code.co_consts if isinstance(constant, str)}
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            variables.add(instruction.argval)
        elif instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr:
            methods.add(instruction.argval)
        elif instruction.opname.endswith("_ATTR"):
            attributes.add(instruction.argval)
    return Names(frozenset(variables), frozenset(attributes), frozenset(methods))


def _is_the_users(module_name: str, path: str) -> bool:
    is_installed = "-packages/" in path or path.startswith((STANDARD_LIBRARY, "<frozen"))
    return not is_installed and module_name.partition(".")[0] not in NOT_THE_USERS


def _is_a_users_class(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return True
    module = sys.modules.get(kind.__module__)
    path = getattr(module, "__file__", None)
    return _is_the_users(kind.__module__, path) if path else module is None


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(now, PLAIN) and isinstance(before, PLAIN) and now == before)


def _random_state(generator: Any) -> str | bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState) or generator is np.random:
        return pickle.dumps(generator.get_state())
    return repr(generator.getstate())


class HostState:
    """The variables, attributes and settings that watched calls have read, and their values at one moment."""

    def __init__(self) -> None:
        self.optimizers: list[torch.optim.Optimizer] = []
        self.weights: list[torch.Tensor] = []  # every tensor seen that can be given a gradient
        self.prints = False
        self._generators: list[Any] = [torch.default_generator, np.random, random]
        self._seen: dict[int, Any] = {}  # holds each object, so that its id is not used again
        self._attributes = {"training"}  # that the calls' code names, of whatever object
        self._methods: set[str] = set()
        self._sources: list[Source] = [Source(self._describe_weights, lambda: ["a weight"])]
        self._saved: list[list[Any]] = []

    def _describe_weights(self) -> list[int]:
        return [hash(tuple([(weight.data_ptr(), weight.requires_grad) for weight in self.weights]))]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Take in all that the functions which are called in the block could read."""
        receivers: dict[int, Any] = {}
        functions: dict[CodeType, dict[str, Any]] = {}  # with their global variables

        def on_event(frame: FrameType, event: str, called: Any) -> None:
            code = frame.f_code
            self.prints |= event == "c_call" and called is print
            if event != "call":
                return
            has_self = code.co_varnames[:1] == ("self",) and code.co_name != "__init__"
            receiver = frame.f_locals.get("self") if has_self else None
            is_stateful = issubclass(type(receiver), STATEFUL)
            if is_stateful:
                receivers[id(receiver)] = receiver
            if is_stateful or _is_the_users(frame.f_globals.get("__name__", ""), code.co_filename):
                functions[code] = frame.f_globals

        before = sys.getprofile()
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(before)
        # This call may read more of the objects that an earlier one did.
        self._seen = {key: value for key, value in self._seen.items() if isinstance(value, WATCHED_WHOLE)}
        for code in functions:
            self._attributes |= _names_in(code).attributes
            self._methods |= _names_in(code).methods
        for code, variables in functions.items():
            if _is_the_users(variables.get("__name__", ""), code.co_filename):
                self._add_entries("{1}", "", variables, _names_in(code).variables, depth=0)
        for receiver in receivers.values():
            self.add(type(receiver).__name__, receiver)

    def _add_entries(
        self, form: str, owner: str, entries: Mapping[str, Any], wanted: Iterable[str], depth: int
    ) -> None:
        """Watch some of a namespace's entries. `form` makes an entry's name from `owner` and its key."""
        keys = [key for key in wanted if key in entries]
        names = [form.format(owner, key) for key in keys]
        if keys:
            self._sources.append(Source(lambda: list(map(entries.get, keys)), lambda: names))
        for name, key in zip(names, keys, strict=True):
            self.add(name, entries[key], depth)

    def _add_attributes(self, name: str, holder: Any, depth: int) -> None:
        own = getattr(holder, "__dict__", {})
        read = [
            key
            for key, value in own.items()
            if key in self._attributes or (key in self._methods and callable(value))
        ]
        if isinstance(holder, torch.nn.Module):  # these hold its weights, its children and its hooks
            read = [key for key in read if not (key.startswith("_") and isinstance(own[key], dict | set))]
        self._add_entries("{}.{}", name, own, read, depth + 1)
        # A default in its class may be changed there or hidden by the object, and a slot is in the class too.
        inherited = [
            key
            for kind in filter(_is_a_users_class, type(holder).__mro__)
            for key, value in vars(kind).items()
            if key in self._attributes
            and (isinstance(value, MemberDescriptorType) or not hasattr(value, "__get__"))
        ]
        names = [f"{name}.{key}" for key in inherited]
        if inherited:
            self._sources.append(
                Source(lambda: [getattr(holder, key, None) for key in inherited], lambda: names)
            )
        for full_name, key in zip(names, inherited, strict=True):
            self.add(full_name, getattr(holder, key, None), depth + 1)

    def _add_closure(self, function: FunctionType, depth: int) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        filled = {name: cell for name, cell in cells.items() if "empty" not in repr(cell)}
        self._sources.append(Source(lambda: [cell.cell_contents for cell in filled.values()], filled.keys))
        for name, cell in filled.items():
            self.add(name, cell.cell_contents, depth)

    def _add_items(self, name: str, items: Any, depth: int) -> None:
        """Watch a list, a tuple or a dict."""
        self._sources.append(Source(lambda: [len(items)], lambda: [name]))
        if len(items) > MOST_ITEMS:
            return
        keys = list(items) if isinstance(items, Mapping) else range(len(items))
        names = [f"{name}[{key!r}]" for key in keys]
        values = items.values if isinstance(items, Mapping) else lambda: items
        self._sources.append(Source(values, lambda: names))
        for item_name, item in zip(names, list(values()), strict=True):
            self.add(item_name, item, depth + 1)

    def _add_module(self, name: str, module: torch.nn.Module, depth: int) -> None:
        self._add_attributes(name, module, depth)
        for key, child in module.named_children():
            self.add(f"{name}.{key}", child, depth)
        for key, weight in module.named_parameters(recurse=False):
            self.add(f"{name}.{key}", weight, depth)
        for registry in filter(None, torch_internals.registries(module)):
            names = [f"{name}.{key}" for key in registry]
            self._sources.append(Source(registry.values, names.copy))

    def _add_optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.append(optimizer)
        self._sources.append(Source(lambda: [optimizer.state, optimizer.param_groups], lambda: [name, name]))
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self.add("a weight", weight)

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
            self.weights.append(tensor)
        elif tensor.is_cpu and tensor.layout is torch.strided and tensor.nbytes <= MOST_ARRAY_BYTES:
            self._sources.append(Source(lambda: [repr(tensor.tolist())], lambda: [name]))

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        """Watch a value that the call can reach, and what that holds."""
        if isinstance(value, PLAIN) or depth > MOST_DEPTH or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= MOST_ARRAY_BYTES:
                self._sources.append(Source(lambda: [value.tobytes()], lambda: [name]))
        elif isinstance(value, torch.Generator):
            self._generators += [value] if value.device.type == "cpu" else []
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append(value)
        elif isinstance(value, torch.nn.Module):
            self._add_module(name, value, depth)
        elif isinstance(value, torch.optim.Optimizer):
            self._add_optimizer(name, value)
        elif isinstance(value, Mapping | list | tuple):
            self._add_items(name, value, depth)
        elif isinstance(value, FunctionType):
            if _is_the_users(value.__module__ or "", value.__code__.co_filename):
                self._add_closure(value, depth)
            self.add(name, getattr(value, "__wrapped__", None), depth)
        elif isinstance(value, ModuleType):
            if _is_the_users(value.__name__, getattr(value, "__file__", None) or STANDARD_LIBRARY):
                self._add_attributes(name, value, depth)
        elif isinstance(value, type):
            if _is_a_users_class(value):
                self._add_attributes(name, value, depth)
        elif callable(value) and hasattr(value, "__self__"):
            self.add(type(value.__self__).__name__, value.__self__, depth)
        elif not isinstance(value, torch.amp.GradScaler):
            # A scaler makes a new, empty record in each step, and keeps its scale on the GPU.
            self._add_attributes(name, value, depth)

    def add_source(self, source: Source) -> None:
        """Watch further values, which the caller knows how to find."""
        self._sources.append(source)

    def save(self) -> None:
        """Remember the values as they are now."""
        self._saved = [list(source.values()) for source in self._sources]

    def first_change(self) -> str | None:
        """Name a value that is not as it was when last saved, if there is one."""
        for source, saved in zip(self._sources, self._saved, strict=False):
            now = source.values()
            if len(now) == len(saved) and all(map(is_, now, saved)):
                continue
            names = list(source.names())
            for name, value, before in zip(names, now, saved, strict=False):
                if not _is_same(value, before):
                    return name
            if len(now) != len(saved):
                return names[-1] if names else "a container"
        return None

    def random_states(self) -> list[str | bytes]:
        """Return the states of the generators on the host."""
        return list(map(_random_state, self._generators))
