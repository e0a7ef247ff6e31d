"""Capture one call as a CUDA graph, and replay it on new arguments."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from slowcase_kernels.common import torch_internals
from slowcase_kernels.common.torch_internals import pytree
from slowcase_kernels.graphs.host_state import PLAIN
from slowcase_kernels.graphs.optimizers import Rates


@contextmanager
def _waits_refused() -> Iterator[None]:
    """Make torch raise where the host would wait for the GPU, before that spoils the capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Capture the block. If that fails, leave the GPU usable, and raise the failure's first cause."""
    before = torch.cuda.current_stream()
    torch.clear_autocast_cache()  # its casts of the weights would be read long after they were freed
    try:
        # Other threads, such as a DataLoader's that pins memory, may go on using CUDA.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"), _waits_refused():
            yield
    except Exception as error:
        torch.cuda.set_stream(before)
        with (
            suppress(RuntimeError),
            warnings.catch_warnings(action="ignore"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            pass  # a capture that ends well takes the random generator out of its capturing state
        raise error.__context__ or error from None
    finally:
        torch.clear_autocast_cache()


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):  # so that it counts its changes
        return tensor.detach().clone()


class Capture:
    """A graph of `call`, which takes a list of tensors. Making one runs the call's Python, but no GPU work.

    The gradients of `weights` are arguments and results too, so the caller may clear, add to or read them.
    """

    def __init__(
        self,
        call: Callable[[Sequence[torch.Tensor]], Any],
        tensors: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        rates: Rates,
        stream: torch.cuda.Stream,
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._rates = rates
        self._inputs = list(map(_own_copy, tensors))
        versions = list(map(torch_internals.version, self._inputs))
        gradients = [weight.grad for weight in weights]
        try:
            with rates.in_the_groups(), _capturing(self._graph, stream):
                self._outputs, self._layout = pytree.tree_flatten(call(self._inputs))
            self._gradients_after = [(weight, weight.grad) for weight in weights]
        finally:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
        self._gradients_before = [(weight, weight.grad) for weight in weights if weight.grad is not None]
        self._changed_inputs = [
            number
            for number, tensor in enumerate(self._inputs)
            if torch_internals.version(tensor) != versions[number]
        ]
        for output in self._outputs:
            if not (isinstance(output, PLAIN) or getattr(output, "is_cuda", False)):
                raise TypeError(f"it returns a {type(output).__name__} that is not a tensor on the GPU")

    def replay(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Do the call's GPU work on these arguments, and return copies of its results."""
        moved = [(own, weight.grad) for weight, own in self._gradients_before if weight.grad is not own]
        with torch.no_grad():
            for own, tensor in zip(self._inputs, tensors, strict=True):
                own.copy_(tensor)
            torch_internals.copy_all(moved)
            self._rates.follow_the_schedule()
            for weight, gradient in self._gradients_after:
                if weight.grad is not gradient:
                    weight.grad = gradient
            self._graph.replay()
            for number in self._changed_inputs:
                tensors[number].copy_(self._inputs[number])
            # The next replay overwrites the graph's own outputs.
            outputs = [output if isinstance(output, PLAIN) else output.clone() for output in self._outputs]
        return pytree.tree_unflatten(outputs, self._layout)
