"""Look inside a program's longest kernels: read their code, and run counting copies of them."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from slowcase.assembly import binaries, instrumenting, mix, nvidia, patterns
from slowcase.assembly.from_files import CLOSED_KERNELS
from slowcase.assembly.summary import Disassembly
from slowcase.errors import UsageError
from slowcase.gpu import injection
from slowcase.gpu.injection import Launch
from slowcase.model.kernels import Code, Costly, Kernel
from slowcase.model.trace import demangled

Inspected = Callable[
    [Path], AbstractContextManager[None]
]  # has the program's launches inspected into a folder
# From a symbol and its cubin: cubins with line information, that may be of it.
Rebuilds = Callable[[str, bytes], Iterable[bytes]]
CLOSED = "it is NVIDIA's closed code"
NOT_LAUNCHED = "its launch was not seen, as in a CUDA graph"
OTHER_CODE = "its source gives other machine code when it is built again"
NO_PTX = "it comes with no PTX, which nvcc's -lineinfo keeps"


@dataclass
class Order:
    """A request to run a kernel's counting copy before one of its launches."""

    kernel: Kernel
    launch: Launch
    copy: instrumenting.Copy
    lines: binaries.Lines


def summary(code: Disassembly) -> Code:
    """Return what the rules read of a kernel's disassembly."""
    return Code(
        instructions=len(code["instructions"]),
        loads=code["loads"],
        stores=code["stores"],
        shared_loads=code["shared_loads"],
        atomics=code["atomics"],
        swap_loops=len(code["loops"]),
        matrix=code["matrix"],
        registers=code["registers"],
        shared_bytes=code["shared_bytes"],
        local_bytes=code["local_bytes"],
        costly={
            kind: Costly(part.instructions, part.share) for kind, part in mix.of(code["instructions"]).items()
        },
    )


def _with_line_information(
    launch: Launch, code: Disassembly, rebuilds: Rebuilds
) -> tuple[Path, Disassembly] | None:
    """Return the binary that ran if it has line information, or else one that is built from its source.

    Returns None if its source is unknown, and raises a ValueError if no rebuild of that matches.
    """
    assert launch.binary
    binary = launch.binary.read_bytes()
    if binaries.embedded_ptx(binary):
        return launch.binary, code
    others: dict[tuple[str, ...], tuple[Path, Disassembly]] = {}  # by their instructions
    for number, cubin in enumerate(rebuilds(launch.symbol, binary)):
        path = launch.binary.with_suffix(f".rebuilt-{number}")
        path.write_bytes(cubin)
        with suppress(UsageError):
            rebuilt = nvidia.read_file(path, launch.symbol)
            if rebuilt["instructions"] == code["instructions"]:
                return path, rebuilt
            others[tuple(rebuilt["instructions"])] = path, rebuilt
    # CuPy's disk cache may hold what another process built, and NVRTC's output can differ between processes.
    # All of CuPy's kernels have their sources, so if only one fits, it is this kernel's.
    fitting = [pair for pair in others.values() if pair[1]["shared_bytes"] == code["shared_bytes"]]
    if len(fitting) == 1 and "cupy" in str(launch.launcher):
        return fitting[0]
    if others:
        raise ValueError(OTHER_CODE)
    return None


def _order(kernel: Kernel, launch: Launch | None, arch: str, rebuilds: Rebuilds) -> Order:
    """Fill in the kernel's code, and return its order. Raises a ValueError that says why it can have none."""
    if launch and (launch.is_closed or re.search(CLOSED_KERNELS, launch.symbol)):
        raise ValueError(CLOSED)
    if not (launch and launch.binary):
        raise ValueError(NOT_LAUNCHED)
    code = nvidia.read_file(launch.binary, launch.symbol)
    kernel.code = summary(code)
    text, lines = None, binaries.Lines({}, {})
    if with_lines := _with_line_information(launch, code, rebuilds):
        cubin, rebuilt = with_lines
        text, lines = binaries.embedded_ptx(cubin.read_bytes()), binaries.source_lines(cubin, launch.symbol)
        parts = mix.of(rebuilt["instructions"]).items()
        kernel.lines = {kind: lines.of_instructions.get(part.position, "") for kind, part in parts}
    else:
        with suppress(UsageError):  # the launcher may hold no code of its own
            text = binaries.ptx_in_program(launch.launcher, launch.symbol, arch)
    if not text:
        raise ValueError(NO_PTX)
    return Order(
        kernel, launch, instrumenting.counting_copy(text, launch.symbol, launch.blocks, launch.threads), lines
    )


def _orders(kernels: Sequence[Kernel], folder: Path, arch: str, rebuilds: Rebuilds) -> list[Order]:
    """Return an order for each kernel that can be counted, by the launches that were seen into `folder`."""
    launches, _ = injection.read_launches(folder)
    by_shape = {
        (name, launch.blocks, launch.threads): launch
        for launch in launches
        for name in (launch.symbol, demangled(launch.symbol))
    }
    orders = []
    for kernel in kernels:
        try:
            orders.append(
                _order(
                    kernel, by_shape.get((kernel.full_name, kernel.blocks, kernel.threads)), arch, rebuilds
                )
            )
        except ValueError as error:
            kernel.unmeasured = str(error).rstrip(".")
    return orders


def _place(orders: Sequence[Order], folder: Path) -> None:
    """Write the orders where the library in the program looks for them."""
    listed = []
    for number, order in enumerate(orders):
        (folder / f"{number}.ptx").write_text(order.copy.text)
        launch = order.launch
        listed.append(f"{launch.symbol} {launch.blocks} {launch.threads} {' '.join(order.copy.variables)}\n")
    (folder / "orders").write_text("".join(listed))


def _collect(orders: Sequence[Order], folder: Path) -> None:
    """Give each kernel the counts that its copy has left in `folder`."""
    _, failures = injection.read_launches(folder)
    for number, order in enumerate(orders):
        path = folder / f"{number}.counts"
        if path.exists():
            order.kernel.counts, worst = patterns.count(order.copy, path.read_bytes(), order.launch.threads)
            if order.lines.of_ptx:
                order.kernel.lines |= {name: order.lines.near(line) for name, line in worst.items()}
        elif number in failures:
            order.kernel.unmeasured = f"its counting copy failed with {failures[number]}"
        else:
            order.kernel.unmeasured = "it did not run again in the same shape"


def runs(
    kernels: Sequence[Kernel], arch: str, inspected: Inspected, rebuilds: Rebuilds = lambda *_: ()
) -> Iterator[None]:
    """Fill in the kernels' code and counts, or why they have none. Yields each time the program is to run."""
    if not kernels:
        return
    with tempfile.TemporaryDirectory() as finding, tempfile.TemporaryDirectory() as counting:
        try:
            with inspected(Path(finding)):
                yield
            if orders := _orders(kernels, Path(finding), arch, rebuilds):
                _place(orders, Path(counting))
                with inspected(Path(counting)):
                    yield
                _collect(orders, Path(counting))
        except UsageError as error:
            for kernel in kernels:
                kernel.unmeasured = kernel.unmeasured or str(error).rstrip(".")
