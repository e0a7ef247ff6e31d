"""Watch one call of a contender for the kernels and tensors that it touches, and any compiler."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from slowcase.assembly import nvidia
from slowcase.assembly.view import disassemble
from slowcase.errors import UsageError
from slowcase.racing import inspection
from slowcase.racing.staging import arrays
from slowcase.tracing.places import COMPILERS, COMPILING_FUNCTIONS

CUPYS = ("RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel")
CUPYS_HEADERS = (
    "complex.cuh",
    "carray.cuh",
    "atomics.cuh",
    "math_constants.h",
)  # for the code that it writes
MOST_REBUILT = 12


def _is_kernel(value: object) -> bool:
    """By class, since asking a stranger for an attribute could run anything."""
    kind = type(value)
    return kind.__name__ in ("CompiledKernel", *CUPYS) or (
        hasattr(kind, "binary") and hasattr(kind, "launch")
    )


def _is_cupys(value: object) -> bool:
    return type(value).__name__ in CUPYS and type(value).__module__.startswith("cupy")


def _cupy_sources(kernel: Any, symbol: str) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Those that may hold the symbol, each with its options and its templates' names."""
    if type(kernel).__name__ == "RawKernel":
        if kernel.code and kernel.name == symbol:
            yield kernel.code, kernel.options, kernel.__getstate__()["name_expressions"]
    elif type(kernel).__name__ == "RawModule":
        if kernel.code and (symbol.startswith("_Z") or symbol in kernel.code):
            yield kernel.code, kernel.options, kernel.name_expressions
    elif symbol.startswith(kernel.name):
        options = getattr(kernel, "options", None) or getattr(kernel, "kwargs", {}).get("options", ())
        headers = "".join(f"#include <cupy/{header}>\n" for header in CUPYS_HEADERS)
        yield from ((f"{headers}#line 1\n{code}", options, None) for code in kernel.cached_codes.values())


def _as_cupy_builds(source: str, options: tuple[str, ...], templates: Any, arch: str) -> bytes:
    from cupy._core import core
    from cupy.cuda import compiler

    flags = (*core.assemble_cupy_compiler_options(tuple(options)), "-ftz=true", "-lineinfo")
    with suppress(compiler.CompileException):  # it may be for nvcc
        cubin, _ = compiler.compile_using_nvrtc(source, flags, arch[3:], "source", templates)
        return bytes(cubin) + b"\0"  # CuPy cuts off the last byte, as it would a string's
    return b""


class KernelFinder:
    """Whatever the call's Python functions returned, held in a variable, or named from their modules."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.kernels: dict[int, Any] = {}
        self.arrays: dict[int, Any] = {}
        self.compiler = ""
        before = sys.getprofile()
        sys.setprofile(self._look)
        try:
            self.returned = call()
        finally:
            sys.setprofile(before)

    def _look(self, frame: FrameType, event: str, returned: object) -> None:
        if event != "return":
            return
        if frame.f_code.co_name in COMPILING_FUNCTIONS and (
            found := COMPILERS.search(frame.f_code.co_filename)
        ):
            self.compiler = {"torch": "torch.compile", "triton": "Triton", "cupy": "CuPy"}[
                found[0].partition("/")[0]
            ]
        named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
        for value in (returned, *frame.f_locals.values(), *named):
            if _is_kernel(value):
                self.kernels[id(value)] = value
            elif (
                str(type(value).__module__).partition(".")[0] in ("torch", "cupy")
                and type(value).__name__ in arrays.ON_GPUS
            ):
                self.arrays[id(value)] = value

    def _cupys(self) -> Iterator[Any]:
        """Those that were seen, and then all others: CuPy launches from compiled code."""
        yield from filter(_is_cupys, self.kernels.values())
        yield from (one for one in gc.get_objects() if _is_cupys(one) and id(one) not in self.kernels)

    def _with_sources(self, name: str) -> list[Any]:
        """Those that were seen, or else all that are loaded: slowcase's own are launched from C++."""

        def is_named(kernel: Any) -> bool:
            return _is_kernel(kernel) and hasattr(type(kernel), "source") and kernel.name == name

        if seen := list(filter(is_named, self.kernels.values())):
            return seen
        ours = (one for one in gc.get_objects() if type(one).__name__ == "Kernel" and is_named(one))
        return [kernel for kernel in ours if getattr(kernel, "is_loaded", False)]

    def rebuilds(self, symbol: str, binary: bytes, arch: str) -> Iterator[bytes]:
        """Cubins with line information, from each source that the symbol may be in."""
        likeliest_first = sorted(self._with_sources(symbol), key=lambda kernel: kernel.binary(arch) != binary)
        for kernel in likeliest_first[:MOST_REBUILT]:
            with suppress(UsageError):
                yield nvidia.compile_source(kernel.source, arch, ["-std=c++17", "-lineinfo"])
        sources = (source for kernel in self._cupys() for source in _cupy_sources(kernel, symbol))
        yield from filter(None, (_as_cupy_builds(*source, arch) for source in islice(sources, MOST_REBUILT)))

    def code(self, name: str, registers: int, arch: str) -> dict[str, Any] | None:
        """For a kernel whose binary CUPTI has not given. None unless just one kernel can be meant."""
        seen = [kernel for kernel in self.kernels.values() if getattr(kernel, "name", None) == name]
        candidates = seen or self._with_sources(name)
        found = []
        for kernel in candidates or [one for one in self._cupys() if getattr(one, "name", None) == name]:
            with suppress(UsageError):
                found.append(disassemble(kernel, arch))
        if len(found) > 1:
            found = [code for code in found if code["registers"] == registers]
        if not found or any(code != found[0] for code in found):
            return None
        return inspection.summary(found[0])
