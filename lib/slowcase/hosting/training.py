"""Hear of each backward pass and each step of an optimizer, also of those that a CUDA graph replays."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from slowcase.gpu import torch_internals


class Hooks:
    """Calls its own methods, which a subclass overrides, for the training that the main thread does."""

    def __init__(self) -> None:
        self._owner = os.getpid(), threading.main_thread().ident
        # What each graph holds, in order: the losses that it passes backward, and the optimizers that step.
        self._captured: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
        self._being_captured: list[Any] = []

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """Take note that an optimizer is about to step."""

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """Take note that an optimizer has stepped."""

    def after_backward(self, loss: torch.Tensor) -> None:
        """Take note of a loss, if `running` was asked to. It may be overwritten later."""

    def is_the_main_thread(self) -> bool:
        """Say whether this is the script's own main thread, and not a worker's."""
        return self._owner == (os.getpid(), threading.get_ident())

    def can_act(self) -> bool:
        """Say whether this is the script's main thread, and no CUDA graph is being captured."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return self.is_the_main_thread() and not is_capturing

    def _on_step_begun(self, optimizer: Optimizer, *_: object) -> None:
        if self.can_act():
            self.before_optimizer(optimizer)

    def _on_step_done(self, optimizer: Optimizer, *_: object) -> None:
        if self.can_act():
            self.after_optimizer(optimizer)
        elif self.is_the_main_thread():
            self._being_captured.append(optimizer)

    def _backward(self, original: Callable[..., None], tensors: Any, *arguments: Any, **options: Any) -> None:
        original(tensors, *arguments, **options)
        # Checkpointing starts passes of its own, from several tensors or from large ones.
        if not (isinstance(tensors, torch.Tensor) and tensors.numel() == 1):
            return
        if self.can_act():
            self.after_backward(tensors.detach())
        elif self.is_the_main_thread():
            self._being_captured.append(tensors.detach())

    def _end_capture(self, original: Callable[[Any], None], graph: Any) -> None:
        self._captured[graph], self._being_captured = self._being_captured, []
        original(graph)

    def _replay(self, original: Callable[[Any], None], graph: Any) -> None:
        held = self._captured.get(graph, ())
        optimizers = [each for each in held if isinstance(each, Optimizer)]
        for optimizer in optimizers:
            self._on_step_begun(optimizer)
        original(graph)
        for each in held:
            if isinstance(each, Optimizer):
                self._on_step_done(each)
            elif self.can_act():
                self.after_backward(each)

    @contextmanager
    def running(self, with_losses: bool = False) -> Iterator[None]:
        """Listen during the block."""

        def wrapped(holder: Any, name: str, wrapper: Callable[..., None]) -> Any:
            original = getattr(holder, name)
            return mock.patch.object(holder, name, lambda *given, **named: wrapper(original, *given, **named))

        uncompiled = torch_internals.outside_compiled_code
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(uncompiled(self._on_step_begun)))
            stack.enter_context(register_optimizer_step_post_hook(uncompiled(self._on_step_done)))
            stack.enter_context(wrapped(torch.cuda.CUDAGraph, "capture_end", self._end_capture))
            stack.enter_context(wrapped(torch.cuda.CUDAGraph, "replay", self._replay))
            if with_losses:
                stack.enter_context(wrapped(torch.autograd, "backward", uncompiled(self._backward)))
            yield
