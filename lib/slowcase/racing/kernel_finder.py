"""Watch one call of a contender for the kernels and tensors that it touches, and any compiler."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch

from slowcase.assembly import nvidia
from slowcase.assembly.view import disassemble
from slowcase.errors import UsageError
from slowcase.model.kernels import Code
from slowcase.racing import inspection
from slowcase.racing.staging import arrays
from slowcase.tracing.places import COMPILERS, COMPILING_FUNCTIONS

CUPYS = ("RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel")
# What CuPy includes in the code that it writes.
CUPYS_HEADERS = ("complex.cuh", "carray.cuh", "atomics.cuh", "math_constants.h")
COMPILERS_NAMES = {"torch": "torch.compile", "triton": "Triton", "cupy": "CuPy"}  # by package
MOST_REBUILT = 12


def _is_kernel(value: object) -> bool:
    """Say whether it is a kernel, by its class: asking a stranger for an attribute could run anything."""
    kind = type(value)
    return kind.__name__ in ("CompiledKernel", *CUPYS) or (
        hasattr(kind, "binary") and hasattr(kind, "launch")
    )


def _is_cupys(value: object) -> bool:
    return type(value).__name__ in CUPYS and type(value).__module__.startswith("cupy")


def _defines(source: str, symbol: str) -> bool:
    """Say whether the source names the symbol's function, as a whole word: "turn" is not in "return"."""
    name = symbol
    if mangled := re.match(r"_Z\D*(\d+)", symbol):  # which gives the length of its first name, and then that
        name = symbol[mangled.end() :][: int(mangled[1])]
    return name.startswith("_GLOBAL__N") or bool(re.search(rf"\b{re.escape(name)}\b", source))


def _cupy_sources(kernel: Any, symbol: str) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield a CuPy kernel's sources that may hold the symbol, each with its options and templates' names."""
    if type(kernel).__name__ == "RawKernel":
        if kernel.code and kernel.name == symbol:
            yield kernel.code, kernel.options, kernel.__getstate__()["name_expressions"]
    elif type(kernel).__name__ == "RawModule":
        if kernel.code and _defines(kernel.code, symbol):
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


def _is_an_array(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in arrays.ON_GPUS and str(kind.__module__).partition(".")[0] in ("torch", "cupy")


class KernelFinder:
    """Collects what a call's Python functions return, hold in a variable, or name from their modules."""

    def __init__(self) -> None:
        self.kernels: dict[int, Any] = {}
        self.compiler = ""  # that ran
        self._arrays: WeakValueDictionary[int, Any] = (
            WeakValueDictionary()
        )  # or a step's activations would stay

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look at each function that returns in the block."""
        before = sys.getprofile()
        sys.setprofile(self._look)
        try:
            yield
        finally:
            sys.setprofile(before)

    def _look(self, frame: FrameType, event: str, returned: object) -> None:
        if event != "return":
            return
        code = frame.f_code
        if code.co_name in COMPILING_FUNCTIONS and (compiler := COMPILERS.search(code.co_filename)):
            self.compiler = COMPILERS_NAMES[compiler[0].partition("/")[0]]
        named = (frame.f_globals.get(name) for name in code.co_names)
        for value in (returned, *frame.f_locals.values(), *named):
            if _is_kernel(value):
                self.kernels[id(value)] = value
            elif _is_an_array(value):
                self._arrays[id(value)] = value

    def lasting_tensors(self) -> list[torch.Tensor]:
        """Return the GPU's memory behind the arrays that were seen, and that have outlived the call."""
        tensors = []
        for array in list(self._arrays.values()):
            with suppress(RuntimeError):  # it has no memory of its own, as under vmap
                tensors += [part for part in arrays.parts(array) if part.is_cuda and part.data_ptr()]
        return tensors

    def _cupys(self) -> Iterator[Any]:
        """Yield the CuPy kernels that were seen, then all others: CuPy launches from compiled code."""
        yield from filter(_is_cupys, self.kernels.values())
        yield from (value for value in gc.get_objects() if _is_cupys(value) and id(value) not in self.kernels)

    def _with_sources(self, name: str) -> list[Any]:
        """Return our kernels of that name: those seen, or else all loaded, since C++ launches them."""

        def is_named(kernel: Any) -> bool:
            return _is_kernel(kernel) and hasattr(type(kernel), "source") and kernel.name == name

        if seen := list(filter(is_named, self.kernels.values())):
            return seen
        ours = (value for value in gc.get_objects() if type(value).__name__ == "Kernel" and is_named(value))
        return [kernel for kernel in ours if getattr(kernel, "is_loaded", False)]

    def rebuilds(self, symbol: str, binary: bytes, arch: str) -> Iterator[bytes]:
        """Yield cubins with line information, from each source that the symbol may be in."""
        likeliest_first = sorted(self._with_sources(symbol), key=lambda kernel: kernel.binary(arch) != binary)
        for kernel in likeliest_first[:MOST_REBUILT]:
            with suppress(UsageError):
                yield nvidia.compile_source(kernel.source, arch, ["-std=c++17", "-lineinfo"])
        # CuPy has modules of its own, which must not use up the tries before a kernel of that very name.
        cupys = sorted(self._cupys(), key=lambda kernel: getattr(kernel, "name", None) != symbol)
        sources = (source for kernel in cupys for source in _cupy_sources(kernel, symbol))
        yield from filter(None, (_as_cupy_builds(*source, arch) for source in islice(sources, MOST_REBUILT)))

    def code(self, name: str, registers: int, arch: str) -> Code | None:
        """Return the code of a kernel whose binary CUPTI has not given, if just one kernel can be meant."""
        candidates = [kernel for kernel in self.kernels.values() if getattr(kernel, "name", None) == name]
        candidates = candidates or self._with_sources(name)
        candidates = candidates or [
            kernel for kernel in self._cupys() if getattr(kernel, "name", None) == name
        ]
        codes = []
        for kernel in candidates:
            with suppress(UsageError):
                codes.append(disassemble(kernel, arch))
        if len(codes) > 1:
            codes = [code for code in codes if code["registers"] == registers]
        if not codes or any(code != codes[0] for code in codes):
            return None
        return inspection.summary(codes[0])
