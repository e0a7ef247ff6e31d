"""Every private name of torch's that the workbench uses. torch has no public form of these."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

__all__ = ["SPIN_KERNEL", "OperatorWatcher", "has_compiler", "is_profiling", "pytree", "spin"]
SPIN_KERNEL = "spin_kernel"
# Or torch 2.13's profiler prints a line at each start and stop, of which a race has hundreds.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def spin(ticks: int) -> None:
    """Queue a kernel, SPIN_KERNEL, that only waits."""
    torch.cuda._sleep(ticks)


def has_context(device: int) -> bool:
    """Say whether this process has begun to use that GPU."""
    return torch._C._cuda_hasPrimaryContext(device)


def distributions_validate() -> bool:
    """Say whether torch.distributions checks its arguments by default."""
    return torch.distributions.Distribution._validate_args


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def mark(name: str) -> None:
    """Leave an empty operator in the profiler's record. The public way takes ten times as long."""
    with torch._C._profiler._RecordFunctionFast(name):
        pass


def schema(operator: Any) -> Any:
    return operator._schema


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


@contextmanager
def fetching_batches_through(wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Of every DataLoader that has workers."""
    kind, fetch = _MultiProcessingDataLoaderIter, _MultiProcessingDataLoaderIter.__next__
    with mock.patch.object(kind, "__next__", lambda batches: wrapper(lambda: fetch(batches))):
        yield


def has_compiler() -> bool:
    """Whether torch.compile has been imported, which takes seconds."""
    return "torch._dynamo" in sys.modules


class OperatorWatcher(TorchDispatchMode):
    """Is shown each of torch's operators that runs while it is `watching`. Compiled code runs eagerly."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw(func, (args, kwargs or {}), result)
        return result

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        raise NotImplementedError

    @contextmanager
    def watching(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager") if has_compiler() else nullcontext(), self:
            yield
