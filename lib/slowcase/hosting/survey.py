"""Take a running script's inventory: follow its calls from the start, and watch one step closely."""

import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import Enum
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from slowcase.hosting import frames, loops, naming
from slowcase.hosting.inventory import Call, Inventory, Model
from slowcase.hosting.line_watcher import LineWatcher
from slowcase.hosting.loops import Place
from slowcase.hosting.outline import Stepping
from slowcase.hosting.step_counter import StepCounter

WATCHED_TURNS = 4
DATASET_DEPTH, MOST_TRANSFORMS = 4, 32
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _receiver(frame: FrameType) -> Any:
    """Return the first argument of a call that has just begun, also where it is one of `*args`."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
    return first[0] if not code.co_argcount and isinstance(first, tuple) and first else first


def _own_path(module: Any) -> str | None:
    return vars(module).get(loops.OWN_PATH) if type(module) is ModuleType else None


def _attributes_of(value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a dataset, and of the datasets and transforms that it holds."""
    if depth > DATASET_DEPTH or isinstance(value, type | ModuleType | torch.Tensor):
        return
    is_a_short_list = isinstance(value, list | tuple) and len(value) <= MOST_TRANSFORMS
    items = [("", item) for item in value] if is_a_short_list else []
    parts = [*items, *getattr(value, "__dict__", {}).items()]
    for key, part in parts:
        yield str(key), part
        yield from _attributes_of(part, depth + 1)


def _can_be_shared(dataset: Any) -> bool:
    """Say whether workers can share it out. Each would read all of a stream, or copy its own generator."""
    has_a_generator = any(isinstance(part, GENERATORS) for _, part in _attributes_of(dataset))
    return not has_a_generator and not isinstance(dataset, IterableDataset)


class Survey(StepCounter):
    """Watches the second step, and then calls `on_done`."""

    def __init__(self, stepping: Stepping, on_gpu: bool, on_done: Callable[[], None]) -> None:
        super().__init__(stepping)
        self._period = stepping.period
        self._on_done = on_done
        self._watcher = LineWatcher(on_gpu)
        self._watching = ExitStack()
        self._is_in_the_step = False
        self._turns = Counter[Place]()
        self._skipped: Place | None = None
        self._calls: dict[
            tuple[str, CodeType, int], Call
        ] = {}  # by instruction, since a `with` can end where one does
        self._made: dict[Call, Any] = {}
        self._read_datasets: dict[int, Any] = {}
        self._stepping_lines: list[tuple[str, int]] = []
        self._on_gpu = on_gpu
        self._assignments: dict[int, tuple[str, tuple[str, int]]] = {}  # of modules to attributes, by id
        self._models: dict[nn.Module, Model | None] = {}
        self._held_modules: set[nn.Module] = set()  # inside those models

    def follow_calls(self) -> None:
        """Look at each call that this thread makes from now on."""
        sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "call":
            self._on_call(frame)
        elif event == "c_call" and self._is_in_the_step and frames.is_users(frame):
            self._note_call(frame, f"{called.__module__}.{called.__qualname__}")

    def _note_call(self, caller: FrameType, function: str) -> Call:
        instruction = caller.f_code.co_filename, caller.f_code, caller.f_lasti
        if instruction not in self._calls:
            self._calls[instruction] = Call(frames.site_of(caller), function)
        call = self._calls[instruction]
        call.is_in_the_step |= self._is_in_the_step
        return call

    def _on_call(self, frame: FrameType) -> None:
        name, caller = frame.f_code.co_qualname, frame.f_back
        if name == "Module._call_impl" and self._is_in_the_step:
            self._note_model(_receiver(frame), frame)
        elif name == "DataLoader.__iter__":
            dataset = _receiver(frame).dataset
            self._read_datasets[id(dataset)] = dataset
        if not caller or not frames.is_users(caller) or frames.is_users(frame):
            return
        module = frame.f_globals.get("__name__", "")
        if name == "Module.__setattr__" and isinstance(frame.f_locals["value"], nn.Module):
            if caller.f_locals.get("self") is _receiver(frame):
                place = caller.f_code.co_filename, caller.f_lineno
                self._assignments[id(frame.f_locals["value"])] = f"self.{frame.f_locals['name']}", place
        elif not module.startswith("slowcase."):
            call = self._note_call(caller, f"{module}.{name}")
            receiver = _receiver(frame)
            call.takes_a_model |= isinstance(receiver, nn.Module)
            # A constructor may be decorated, so it is known by the object, which is still empty.
            if call not in self._made and getattr(receiver, "__dict__", None) == {}:
                self._made[call] = receiver

    def _note_model(self, module: nn.Module, frame: FrameType) -> None:
        if module in self._held_modules or next(module.parameters(), None) is None:
            return
        self._held_modules.update(module.modules())
        self._models = {
            other: model for other, model in self._models.items() if other not in module.modules()
        }
        self._models[module] = None
        for user in reversed(list(filter(frames.is_users, frames.outwards(frame)))):
            if expression := naming.expression_for(module, user):
                place = user.f_code.co_filename, user.f_lineno
                # A method that a framework calls in each step is no place to set the model up.
                if not (expression.startswith("self") and id(module) in self._assignments):
                    self._models[module] = naming.described(
                        module, expression, place, is_assigned_there=False
                    )
                    return
        if id(module) in self._assignments:
            self._models[module] = naming.described(module, *self._assignments[id(module)], True)

    def tick(self, place: Place, is_last: bool = False) -> bool:
        """Watch only the first few turns of a loop within the step, since the rest are alike."""
        if self._skipped and not self._skipped.running_frame() and place != self._skipped:  # it has returned
            self._turns[self._skipped], self._skipped = 0, None
        if self._is_in_the_step and self._skipped in (None, place) and self.can_act():
            self._turns[place] = 0 if is_last else self._turns[place] + 1
            self._skipped = place if self._turns[place] > WATCHED_TURNS else None
            self._watcher.only_count(place.running_frame() if self._skipped else None)
        return super().tick(place, is_last) or self._is_in_the_step

    def after_step(self, place: Place | None) -> None:
        if self.steps == self._period:
            users = filter(frames.is_users, frames.outwards(sys._getframe()))
            self._stepping_lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in users]
            self._is_in_the_step = True
            self._watching.enter_context(self._watcher)
        elif self.steps == 2 * self._period:
            sys.setprofile(None)
            self._on_done()

    def _settings_of(self, made: Any) -> dict[str, Any]:
        attributes = dict(made.defaults if isinstance(made, torch.optim.Optimizer) else vars(made))
        if isinstance(made, DataLoader):
            attributes["is_read"] = id(made.dataset) in self._read_datasets
            attributes["can_be_shared"] = _can_be_shared(made.dataset)
            attributes["dataset_attributes"] = " ".join(key for key, _ in _attributes_of(made.dataset))
        values = {key: value.value if isinstance(value, Enum) else value for key, value in attributes.items()}
        return {key: value for key, value in values.items() if type(value) in (bool, int, str, type(None))}

    def inventory(self) -> Inventory:
        """Return what has been seen."""
        for call, made in self._made.items():
            if vars(made):
                call.made = frames.classes_of(made)
                call.settings = self._settings_of(made)
        cudnn = torch.backends.cudnn
        return Inventory(
            self._on_gpu,
            {"cudnn.benchmark": cudnn.benchmark, "cudnn.deterministic": cudnn.deterministic},
            self._stepping_lines,
            sorted(path for module in list(sys.modules.values()) if (path := _own_path(module))),
            all(map(_can_be_shared, self._read_datasets.values())),
            list(self._calls.values()),
            list(filter(None, self._models.values())),
            list(self._watcher.lines.values()),
            list(self._watcher.uploads.values()),
        )
