"""Watch one call of a function, and announce each object with state before the call can change it.

torch's global hooks come too late for that: `zero_grad()` and `train()` run before any forward pass, and
schedulers and scalers have no hooks. So Python's own hook for calls is used. It shows the object of every
method, wherever that object is kept, and the variables that each of the user's functions names.
"""

import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from slowcase.gpu import torch_internals
from slowcase.racing.staging import sightings, variables
from slowcase.racing.staging.sightings import Sighting, Sorter, Value

WITH_STATE = (torch.nn.Module, torch.cuda.CUDAGraph, *sightings.TRAINERS, *sightings.GENERATORS)
CONSTRUCTING = ("__init__", "__setstate__")
# An object that the call itself makes is saved only here, once it has been moved, initialized and loaded.
AT_WORK = ("_call_impl", "step", "zero_grad", "scale")
# As a function's arguments, these have most likely just been made, and are no state.
MADE_FOR_A_CALL = (torch.Tensor, np.ndarray, list, tuple, dict, Iterator)
ADVANCING = {"next", "__next__", "send"}
MOST_VISITS = 20  # of one of the user's functions, at which its arguments are looked at
# Their objects count calls and fill caches, which is no state of the user's program.
BOOKKEEPERS = ("torch", "triton", "cupy", "numpy", "slowcase", "slowcase_kernels", "IPython", "ipykernel")


class FirstUses:
    """Calls `on_new` with what is new, each time that the watched code comes to something new."""

    def __init__(self, on_new: Callable[[Sighting], None]) -> None:
        self.own_ns = 0  # that watching has added to the calls
        self.advances_iterators = False
        self.has_system_randomness = False
        self._on_new = on_new
        self._sorter = Sorter()
        self._visits = Counter[CodeType]()
        self._made_in_the_call: dict[
            int, object
        ] = {}  # by id; they are kept, so that no id is given out again
        self._of_libraries: dict[int, object] = {}
        torch_internals.never_compile(self._on_call.__code__)

    def show(self, name: str, value: object) -> None:
        """Announce a value that no call would reveal in time, such as the function itself."""
        self._on_new(self._sorter.sort([Value(name, value)]))

    def _on_method(self, frame: FrameType) -> None:
        owner = frame.f_locals.get("self")
        kind, method = type(owner), frame.f_code.co_name
        if self._sorter.has_seen(owner) and issubclass(kind, WITH_STATE):
            return
        if issubclass(kind, random.SystemRandom):
            self.has_system_randomness = True
        elif method in CONSTRUCTING:
            self._made_in_the_call[id(owner)] = owner
        elif id(owner) in self._made_in_the_call and method not in AT_WORK:
            return
        elif issubclass(kind, WITH_STATE):
            is_a_compilers = issubclass(kind, torch.fx.GraphModule) or torch_internals.is_in_inductor(
                frame.f_back
            )
            if not is_a_compilers:
                self.show(kind.__name__, owner)
        elif not sightings.is_users_code(frame.f_code):
            self._on_object_of_a_library(owner)

    def _on_object_of_a_library(self, owner: object) -> None:
        package = type(owner).__module__.partition(".")[0]
        is_new = id(owner) not in self._of_libraries and id(owner) not in self._made_in_the_call
        if is_new and package not in BOOKKEEPERS and package not in sys.stdlib_module_names:
            self._of_libraries[id(owner)] = owner
            attributes = getattr(owner, "__dict__", None)
            if type(attributes) is dict and attributes:  # one that has none yet is being copied
                self._on_new(Sighting(holders=[variables.of_counters(owner)]))

    def _on_users_function(self, frame: FrameType) -> None:
        code = frame.f_code
        self._visits[code] += 1
        if self._visits[code] > MOST_VISITS:
            return
        values = [
            Value(name, value)
            for name, value in frame.f_locals.items()
            if id(value) not in self._made_in_the_call and not issubclass(type(value), MADE_FOR_A_CALL)
        ]
        self.advances_iterators |= not ADVANCING.isdisjoint(code.co_names)
        is_first = self._visits[code] == 1
        self._on_new(self._sorter.sort(values, code if is_first else None, frame.f_globals))

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        start, code = time.perf_counter_ns(), frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self":
            self._on_method(frame)
        if sightings.is_users_code(code) and code.co_name != "<module>":
            self._on_users_function(frame)
        self.own_ns += time.perf_counter_ns() - start

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch this thread's calls, but for those that torch.compile makes while it compiles."""
        before = sys.gettrace()
        with torch_internals.around_compiling(
            lambda: sys.settrace(before), lambda: sys.settrace(self._on_call)
        ):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(before)
