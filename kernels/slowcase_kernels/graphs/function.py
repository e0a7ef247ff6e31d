"""`graphed`: decide for each call of a function whether to watch it, run it, capture it or replay it."""

import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import update_wrapper
from pathlib import Path
from types import MethodType
from typing import Any, Self

import torch

from slowcase_kernels.common import torch_internals
from slowcase_kernels.common.torch_internals import pytree
from slowcase_kernels.graphs import optimizers
from slowcase_kernels.graphs.capture import Capture
from slowcase_kernels.graphs.host_state import PLAIN, HostState

MOST_GRAPHS = 6  # each of which keeps the memory of a whole call
MOST_WARMED = 1024  # kinds of call that are remembered as having run once
MOST_FRESH_STARTS = 8  # in a row, with no replay between them
MOST_FAILED_WARM_UPS = 2  # since a second call may still set something up


class NoGraph(Exception):
    """A graph would not do what the call does. The message says why."""


def _detached(result: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)


def _is_data(value: Any) -> bool:
    """Say whether an argument is copied into the graph. A weight is used where it is."""
    return isinstance(value, torch.Tensor) and not (value.is_leaf and value.requires_grad)


def _as_a_key(value: Any) -> object:
    return (type(value), value) if isinstance(value, PLAIN) else id(value)


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def _uncompiled() -> AbstractContextManager[Any]:
    """Return a context in which compiled code runs as Python, and so shows what it reads."""
    return torch.compiler.set_stance("force_eager") if torch_internals.has_compiler() else nullcontext()


def _in_words(error: Exception) -> str:
    """Say what stopped a capture, and at which of the user's lines."""
    message = str(error).strip().partition("\n")[0]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "-packages/" not in frame.filename
        and "slowcase_kernels" not in frame.filename
        and "/lib/python" not in frame.filename
    ]
    return f"at {Path(frames[-1].filename).name}:{frames[-1].lineno}, {message}" if frames else message


class graphed:
    """Wraps a step so that its calls are replayed as CUDA graphs, wherever that does what the calls would.

    Every call is a real step. The first is watched and the second warms up. From the third on, the tensor
    arguments are copied into a graph, and copies of its results are returned. Arguments of another shape,
    such as a short last batch, warm up and get a graph of their own. A learning rate may change freely
    between calls. A change to another value that the step reads makes it start afresh. A step that cannot be
    a graph runs as it is, with a warning that says why. Results are detached, so the backward pass belongs
    inside.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", "the step")
        self._is_off = not torch.cuda.is_available()
        self._uploads = False
        self._stream: torch.cuda.Stream | None = None
        self._fresh_starts = 0
        self._start_afresh()

    @classmethod
    def uploading(cls, function: Callable[..., Any]) -> Self:
        """Wrap a step that begins by moving its batch to the GPU. That is done for it, before the graph."""
        step = cls(function)
        step._uploads = not step._is_off
        return step

    def _uploaded(self, value: Any) -> Any:
        if not (_is_data(value) and value.is_cpu):
            return value
        # A pinned buffer could be filled again while its copy is still waiting.
        return value.to(self._stream.device if self._stream else "cuda", non_blocking=not value.is_pinned())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _start_afresh(self) -> None:
        self._state = HostState()
        # Each watched call's arguments other than tensors. They are kept, so that their ids stay theirs.
        self._watched: dict[Hashable, list[Any]] = {}
        self._warmed: set[Hashable] = set()
        self._captures: dict[Hashable, Capture] = {}
        self._failed_warm_ups = 0

    def _turn_off(self, reason: str) -> None:
        self._is_off = True
        self._start_afresh()
        warnings.warn(f"{self._name} runs without a CUDA graph: {reason}", stacklevel=1)

    def _run_on_own_stream(self, arguments: Sequence[Any]) -> Any:
        """Run the call where it will be captured, since libraries set up their memory for each stream."""
        if self._stream is None:
            return _detached(self._function(*arguments))
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return _detached(self._function(*arguments))
        finally:
            current.wait_stream(self._stream)

    def _watch(self, arguments: Sequence[Any], others: Sequence[Any]) -> Any:
        """Run the call, and learn which values on the host it reads."""
        state, known = self._state, len(self._state.optimizers)
        with _uncompiled(), state.watching():
            result = _detached(self._function(*arguments))
        for value in (self._function, *others):
            state.add(type(value).__name__, value)
        for optimizer in state.optimizers[known:]:
            optimizers.make_capturable(optimizer)
            optimizers.watch_settings(optimizer, state)
        tensors = [*pytree.tree_leaves((arguments, result)), *state.weights]
        gpus = {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.is_cuda}
        if len(gpus) > 1:
            self._turn_off("it uses several GPUs")
        elif state.prints:
            self._turn_off("it prints")
        else:
            self._stream = self._stream or torch.cuda.Stream(next(iter(gpus), None))
            state.save()
        return result

    def _warm_up(self, arguments: Sequence[Any], kind: Hashable) -> Any:
        """Run the call, and see that it changes nothing on the host, which a graph would not repeat."""
        random_states = self._state.random_states()
        result = self._run_on_own_stream(arguments)
        if self._state.random_states() != random_states:
            self._turn_off("it draws random numbers on the host")
        elif changed := self._state.first_change():
            self._state.save()
            self._failed_warm_ups += 1
            if self._failed_warm_ups == MOST_FAILED_WARM_UPS:
                self._turn_off(f"it changes {changed}, on the host")
        elif len(self._warmed) < MOST_WARMED:
            self._warmed.add(kind)
        return result

    def _capture(self, leaves: Sequence[Any], layout: Any, tensors: Sequence[torch.Tensor]) -> Capture:
        def call(inputs: Sequence[torch.Tensor]) -> Any:
            remaining = iter(inputs)
            own = [next(remaining) if _is_data(leaf) else leaf for leaf in leaves]
            return _detached(self._function(*pytree.tree_unflatten(own, layout)))

        if any(tensor.requires_grad or not tensor.is_cuda for tensor in tensors):
            raise NoGraph("one of its arguments is on the host, or comes from a forward pass outside it")
        assert self._stream
        rates = optimizers.Rates(self._state.optimizers, self._stream.device)
        try:
            return Capture(call, tensors, self._state.weights, rates, self._stream)
        except Exception as error:
            raise NoGraph(_in_words(error)) from None

    def _notice_changes(self, others: Hashable) -> None:
        """Start afresh if a value that the call reads has changed, and give up if that goes on happening."""
        changed = self._state.first_change()
        if changed or len(self._watched) > MOST_GRAPHS:
            self._start_afresh()
        if others not in self._watched:
            self._fresh_starts += 1
        if self._fresh_starts > MOST_FRESH_STARTS:
            self._turn_off(f"{changed or 'an argument that is not a tensor'} changes from call to call")

    def __call__(self, *arguments: Any) -> Any:
        if self._is_off or torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            return _detached(self._function(*arguments))
        if self._uploads:
            arguments = pytree.tree_map(self._uploaded, arguments)
        leaves, layout = pytree.tree_flatten(arguments)
        tensors = list(filter(_is_data, leaves))
        values = [leaf for leaf in leaves if not _is_data(leaf)]
        others = (layout, _modes(), *map(_as_a_key, values))
        self._notice_changes(others)
        if self._is_off:
            return self(*arguments)
        if others not in self._watched:
            self._watched[others] = values
            return self._watch(arguments, values)
        forms = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
        kind = (others, *forms, bytes([weight.grad is None for weight in self._state.weights]))
        if kind not in self._captures:
            if kind not in self._warmed or len(self._captures) == MOST_GRAPHS:
                return self._warm_up(arguments, kind)
            try:
                self._captures[kind] = self._capture(leaves, layout, tensors)
            except NoGraph as reason:
                self._turn_off(str(reason))
                return self(*arguments)
        self._fresh_starts = 0
        return self._captures[kind].replay(tensors)
