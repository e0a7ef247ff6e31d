"""Watch more calls of a step, for what a trace cannot show: its operands and its kernels' insides."""

import ctypes
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from slowcase.assembly.from_files import CLOSED_FILES
from slowcase.errors import UsageError
from slowcase.gpu import injection, machine, pointers
from slowcase.model.kernels import Kernel, Limits
from slowcase.model.step import COMPILING, Operands, Step
from slowcase.racing import inspection
from slowcase.racing.duplicates import DuplicateCounter
from slowcase.racing.kernel_finder import KernelFinder
from slowcase.tracing.summary import USES_INDICES

USUAL_SM_SIZE = 65536  # registers, and bytes of shared memory, where torch does not say


def limits_of_this_gpu() -> Limits:
    """Return what bounds the blocks on the current GPU."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Limits(
        sms=card.multi_processor_count,
        threads=card.max_threads_per_multi_processor,
        registers=getattr(card, "regs_per_multiprocessor", USUAL_SM_SIZE),
        shared_bytes=getattr(card, "shared_memory_per_multiprocessor", USUAL_SM_SIZE),
        mhz=getattr(card, "clock_rate", 0) // 1000,
        capability=10 * card.major + card.minor,
    )


def described(tensors: Sequence[torch.Tensor]) -> Operands:
    """Return the size, place and type of these operands. Tensors at one address count once."""
    return Operands(
        bytes=sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values()),
        placement=pointers.warning([tensor for tensor in tensors if tensor.is_cuda]),
        has_fp64=any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors),
    )


@contextmanager
def _inspected(device: int, reset: Callable[[], object], folder: Path) -> Iterator[None]:
    """Have the launches in the block inspected, into `folder`."""
    if torch.version.hip:
        raise UsageError("only NVIDIA's kernels can be inspected")
    library = ctypes.CDLL(str(injection.library()))
    reset()
    torch.cuda.synchronize(device)
    try:
        if status := library.slowcase_inspect(bytes(folder), CLOSED_FILES.encode()):
            raise UsageError(f"CUPTI gave error {status}, as when a profiler holds it")
        yield
        torch.cuda.synchronize(device)
    finally:
        library.slowcase_stop_inspecting()


def _launch_of(kernel: Kernel) -> tuple[str, int, int]:
    return kernel.full_name, kernel.blocks, kernel.threads


class Insides:
    """What is seen of a step on the current GPU, and inside the chosen ones of its `kernels`."""

    def __init__(self, step: Step, kernels: Sequence[Kernel]) -> None:
        self._kernels = kernels
        self._uses_indices = any(USES_INDICES.search(operation.name) for operation in step.operations)
        self._device = torch.cuda.current_device()
        self._limits = limits_of_this_gpu()
        self._machine = machine.this_machine()
        self._operands = Operands()
        self._compiler = ""

    def runs(self, reset: Callable[[], object] = lambda: None) -> Generator[None, None, None]:
        """Yield each time that the caller is to run the step once, which is up to four times."""
        arch, finder = str(self._machine.arch), KernelFinder()
        reset()
        with finder.watching():
            yield
        self._operands, self._compiler = described(finder.lasting_tensors()), finder.compiler
        if self._uses_indices:
            counter = DuplicateCounter()
            reset()
            with counter.watching():
                yield
            self._operands.duplicates = counter.worst
        rebuilds = partial(finder.rebuilds, arch=arch)
        yield from inspection.runs(self._kernels, arch, partial(_inspected, self._device, reset), rebuilds)
        for kernel in self._kernels:
            kernel.code = kernel.code or finder.code(kernel.name, kernel.registers, arch)

    def add_to(self, step: Step) -> None:
        """Put what the runs have seen into this step, which may be of another of the program's calls."""
        step.limits, step.peak_gbs, step.operands = self._limits, self._machine.peak_gbs, self._operands
        inspected = {_launch_of(kernel): kernel for kernel in self._kernels}
        step.kernels = [
            replace(inspected.get(_launch_of(kernel), kernel), count=kernel.count, us=kernel.us)
            for kernel in step.kernels
        ]
        for stall in step.stalls:
            if stall.reason == COMPILING and self._compiler:
                stall.what = self._compiler
