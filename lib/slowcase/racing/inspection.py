"""Look inside a program's longest kernels: read their code, and run counting copies of them."""

import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slowcase.assembly import binaries, instrumenting, mix, nvidia, patterns
from slowcase.assembly.from_files import CLOSED_KERNELS
from slowcase.assembly.summary import Disassembly
from slowcase.errors import UsageError
from slowcase.gpu import injection
from slowcase.gpu.injection import Launch
from slowcase.model.kernels import Launches
from slowcase.model.trace import Activity, demangled

Run = Callable[[Path], None]  # the program, with its launches inspected into a folder
# From a symbol and its cubin: cubins with line information, that may be of it.
Rebuilds = Callable[[str, bytes], Iterable[bytes]]
MOST_INSPECTED = 3
CLOSED = "it is NVIDIA's closed code"
NOT_LAUNCHED = "its launch was not seen, as in a CUDA graph"
NO_PTX = "it comes with no PTX, which nvcc's -lineinfo keeps"


@dataclass
class Order:
    kernel: Launches
    launch: Launch
    copy: instrumenting.Copy
    lines: binaries.Lines


def summary(code: Disassembly) -> dict[str, Any]:
    sizes = {"instructions": len(code["instructions"]), "loops": len(code["loops"])}
    return (
        dict(code)
        | sizes
        | {"mix": {kind: list(part) for kind, part in mix.of(code["instructions"]).items()}}
    )


def _with_line_information(launch: Launch, code: Disassembly, rebuilds: Rebuilds) -> Path | None:
    """The binary that ran, or another of the very same instructions."""
    assert launch.binary
    binary = launch.binary.read_bytes()
    if binaries.embedded_ptx(binary):
        return launch.binary
    for cubin in rebuilds(launch.symbol, binary):
        (path := launch.binary.with_suffix(".rebuilt")).write_bytes(cubin)
        with suppress(UsageError):
            if nvidia.read_file(path, launch.symbol)["instructions"] == code["instructions"]:
                return path
    return None


def _order(kernel: Launches, launch: Launch | None, arch: str, rebuilds: Rebuilds) -> Order:
    """Fills in the kernel's code. Raises a ValueError that says why it cannot be measured."""
    if launch and (launch.is_closed or re.search(CLOSED_KERNELS, launch.symbol)):
        raise ValueError(CLOSED)
    if not (launch and launch.binary):
        raise ValueError(NOT_LAUNCHED)
    code = nvidia.read_file(launch.binary, launch.symbol)
    kernel["code"], text, lines = summary(code), None, binaries.Lines({}, {})
    if cubin := _with_line_information(launch, code, rebuilds):
        text, lines = binaries.embedded_ptx(cubin.read_bytes()), binaries.source_lines(cubin, launch.symbol)
        parts = mix.of(code["instructions"]).items()
        kernel["lines"] = {kind: lines.of_instructions.get(part.position, "") for kind, part in parts}
    else:
        with suppress(UsageError):  # the launcher may hold no code of its own
            text = binaries.ptx_in_program(launch.launcher, launch.symbol, arch)
    if not text:
        raise ValueError(NO_PTX)
    return Order(
        kernel, launch, instrumenting.counting_copy(text, launch.symbol, launch.blocks, launch.threads), lines
    )


def _count(orders: Sequence[Order], run: Run, folder: Path) -> None:
    listed = []
    for number, order in enumerate(orders):
        (folder / f"{number}.ptx").write_text(order.copy.text)
        launch = order.launch
        listed.append(f"{launch.symbol} {launch.blocks} {launch.threads} {' '.join(order.copy.variables)}\n")
    (folder / "orders").write_text("".join(listed))
    run(folder)
    _, failures = injection.read_launches(folder)
    for number, order in enumerate(orders):
        if not (path := folder / f"{number}.counts").exists():
            failure = number in failures and f"its counting copy failed with {failures[number]}"
            order.kernel["unmeasured"] = failure or "it did not run again in the same shape"
            continue
        order.kernel["counts"], worst = patterns.count(order.copy, path.read_bytes(), order.launch.threads)
        if order.lines.of_ptx:
            order.kernel["lines"] |= {name: order.lines.near(line) for name, line in worst.items()}


def look_inside(
    kernels: Sequence[tuple[Activity, Launches]], arch: str, run: Run, rebuilds: Rebuilds = lambda *_: ()
) -> None:
    """Fills in the longest kernels' code and counts, or why they have none. Runs the program up to twice."""
    if not (kernels := kernels[:MOST_INSPECTED]):
        return
    with tempfile.TemporaryDirectory() as finding, tempfile.TemporaryDirectory() as counting:
        try:
            run(Path(finding))
            launches, _ = injection.read_launches(Path(finding))
            by_name = {
                (name, *one[1:3]): one for one in launches for name in (one.symbol, demangled(one.symbol))
            }
            orders = []
            for first, kernel in kernels:
                try:
                    orders.append(
                        _order(kernel, by_name.get((first.name, first.blocks, first.threads)), arch, rebuilds)
                    )
                except ValueError as error:
                    kernel["unmeasured"] = str(error).rstrip(".")
            if orders:
                _count(orders, run, Path(counting))
        except UsageError as error:
            for _, kernel in kernels:
                kernel.setdefault("unmeasured", str(error).rstrip("."))
